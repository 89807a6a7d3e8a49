import numpy as np
import pytest
import reference
from helpers import spread, unaligned
from numpy.testing import assert_array_equal

import pyembed as pe

DTYPES = ["?", "f2", "f4", ">i4", "M8[s]", "c16", "S4", "u1,u1"]
X = np.arange(6).reshape(2, 3)


def scramble(rng, array):
    """The same values in another memory layout."""
    order = rng.permutation(array.ndim)
    transposed = array.transpose(order).copy().transpose(np.argsort(order))
    return [array, array, spread(array), unaligned(array), transposed][rng.integers(5)]


def random_source(rng, shape, dtype):
    raw = rng.integers(0, 2 if dtype == "?" else 256, (*shape, np.dtype(dtype).itemsize), np.uint8)
    return raw.view(dtype)[..., 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_shapes_match_the_oracle(isa, rng, dtype):
    for _ in range(60):
        rank = rng.integers(1, 5)
        shape = rng.integers(1, [0, 300, 90, 20, 7][rank], rank)
        source, dim = scramble(rng, random_source(rng, shape, dtype)), rng.integers(-rank, rank)
        index_shape = shape.copy() if rng.random() < 0.5 else rng.integers(0, shape + 1)
        index_shape[dim] = rng.integers(0, 2 * shape[dim] + 1)
        index = rng.integers(0, shape[dim], index_shape).astype(rng.choice(["i4", "i8", "u2"]))
        result = pe.gather(source, dim, scramble(rng, index))
        assert (result.dtype, result.shape) == (source.dtype, index.shape)
        assert result.tobytes() == reference.gather(source, dim, index).tobytes()
        chosen = spread(index.ravel()[:40])
        result, expected = pe.index_select(source, dim, chosen), source.take(chosen, dim)
        assert (result.shape, result.tobytes()) == (expected.shape, expected.tobytes())


@pytest.mark.parametrize("shape", [(256, 515), (3, 3000, 70), (9000, 40), (2, 200_000), (400_000,)])
@pytest.mark.parametrize("threads", [1, 3])
def test_large_inputs_along_every_axis(isa, rng, shape, threads):
    pe.set_num_threads(threads)
    source = rng.random(shape, "f4")
    for dim, size in enumerate(shape):
        index = rng.integers(0, size, shape)
        assert_array_equal(pe.gather(source, dim, index), np.take_along_axis(source, index, dim))
        chosen = rng.integers(0, size, size)
        assert_array_equal(pe.index_select(source, dim, chosen), source.take(chosen, dim))
        index.flat[rng.integers(index.size)] = size
        with pytest.raises(IndexError, match=f"= {size} is out of range"):
            pe.gather(source, dim, index)


def test_cost_does_not_follow_the_source():
    huge = np.broadcast_to(np.arange(4), (2**40, 4))
    assert pe.gather(huge, 0, [[2**39, 5]]).tolist() == [[0, 1]]
    assert pe.index_select(huge, 0, [2**39]).tolist() == [[0, 1, 2, 3]]


def test_the_index_is_not_broadcast():
    assert pe.gather(X, 1, [[2, 0]]).tolist() == [[2, 0]]


def test_scalars():
    assert pe.gather(7, 0, 0).shape == pe.index_select(7, -1, [0]).shape == ()
    assert pe.gather([4, 5], 0, 1) == 5
    assert pe.gather(7, 0, [0, 0]).tolist() == [7, 7]
    assert pe.index_select(X, 1, 2).tolist() == [[2], [5]]


def test_out():
    out = np.zeros((2, 2), X.dtype).T
    assert pe.index_select(X, 1, [2, 0], out=out) is out
    assert out.tolist() == [[2, 0], [5, 3]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pe.gather(X, 1, [[0, -1]]), IndexError, r"index\[0, 1\] = -1 .* size 3"),
        (lambda: pe.index_select(X, 0, [0, 2]), IndexError, r"index\[1\] = 2 .* size 2"),
        (lambda: pe.index_select(X[:, :0], 0, [2]), IndexError, r"index\[0\] = 2"),
        (lambda: pe.index_select(X[:0], 0, [0]), IndexError, "size 0"),
        (lambda: pe.gather(X, 2, [[0]]), IndexError, "dim=2"),
        (lambda: pe.gather(X, 0, [0]), ValueError, "rank of input"),
        (lambda: pe.gather(X, 0, [[0] * 4]), ValueError, "exceeds"),
        (lambda: pe.index_select(X, 0, [[0]]), ValueError, "at most 1 dimension"),
        (lambda: pe.gather(X.astype("O"), 0, [[0]]), TypeError, "Python objects"),
        (lambda: pe.gather(X.astype("S3"), 0, [[0]]), TypeError, "bytes long"),
        (lambda: pe.gather(X, 0, X * 0.0), TypeError, "index must hold integers"),
        (lambda: pe.gather(X, 0, X * 0, out=X), ValueError, "shares memory"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (0,), (2, 0, 2)])
def test_an_empty_index_of_any_rank_gathers_nothing(shape):
    for source in [np.arange(3.0), np.zeros((2, 2))]:
        result = pe.gather(source, 0, np.empty(shape, int))
        assert (result.shape, result.dtype) == (shape, source.dtype)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_bad_index_is_found_wherever_it_is(isa, rng, threads, dim):
    pe.set_num_threads(threads)
    source = np.zeros((40, 50, 300), "f4")
    index = rng.integers(0, 40, source.shape).transpose(2, 0, 1).copy().transpose(1, 2, 0)
    index[31, 7, 201] = 300
    with pytest.raises(IndexError, match=r"index\[31, 7, 201\] = 300"):
        pe.gather(source, dim, index)
    with pytest.raises(IndexError, match=r"index\[201\] = 300"):
        pe.index_select(source, dim, index[31, 7])
