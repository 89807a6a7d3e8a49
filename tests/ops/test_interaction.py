"""The pairwise dot products and their gradients."""

import itertools

import interaction_reference as reference
import numpy as np
import pytest
from guard import Guarded
from helpers import byte_swapped, read_only, spread, unaligned
from hypothesis import given, settings
from hypothesis import strategies as st
from interaction_reference import whole_numbers
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import pyembed as pe

DTYPES = [np.float32, np.float16, bfloat16]


def both(gradient, dense, pooled, **options):
    gradients = pe.interact_backward(gradient, dense, pooled, **options)
    return pe.interact(dense, pooled, **options), *gradients


def oracle(gradient, dense, pooled):
    return reference.interact(dense, pooled), *reference.interact_backward(gradient, dense, pooled)


def assert_exact(results, expected, dtype=np.float32):
    for result, due in zip(results, expected, strict=True):
        assert_array_equal(result, due.astype(dtype), strict=True)


def test_a_small_case_by_hand(isa):
    result, of_dense, of_pooled = both([[1, 2, 10, 100, 1000]], [[1, 2]], [[3, 4, 5, 6]])
    assert result.tolist() == [[1, 2, 11, 17, 39]]
    assert of_dense.tolist() == [[531, 642]]
    assert of_pooled.tolist() == [[5010, 6020, 3100, 4200]]


def test_every_number_of_features_and_every_width(isa, rng):
    shapes = [(count, dim) for count in range(50) for dim in (1, 16, 37)]
    for count, dim in shapes + [(count, dim) for count in (1, 11) for dim in range(1, 150)]:
        arrays = whole_numbers(rng, 3, count, dim)
        assert_exact(both(*arrays), oracle(*arrays))


@pytest.mark.parametrize(("count", "dim"), [(600, 3), (2, 70_001), (150, 1024)])
def test_samples_larger_than_a_threads_scratch_memory(isa, rng, count, dim):
    pe.set_num_threads(2)
    arrays = whole_numbers(rng, 3, count, dim)
    assert_exact(both(*arrays), oracle(*arrays))


@pytest.mark.parametrize("dim", [3, 21, 32])
def test_every_mix_of_dtypes_rounds_once(isa, rng, dim):
    for *dtypes, dtype in itertools.product(DTYPES, repeat=4):
        arrays = whole_numbers(rng, 2, 9, dim, dtypes)
        assert_exact(both(*arrays, dtype=dtype), oracle(*arrays), dtype)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.integers(0, 40), st.integers(1, 300))
def test_errors_stay_within_the_bound_on_every_isa(seed, count, dim):
    rng = np.random.default_rng(seed)
    arrays = [
        (rng.standard_normal(each.shape) * 10 ** rng.uniform(-3, 3, each.shape)).astype("f4")
        for each in whole_numbers(rng, 2, count, dim)
    ]
    sizes, steps = oracle(*map(np.abs, arrays)), (dim / 4 + 16, count + 2, count + 2)
    for isa in pe.available_isas():
        with pe.use_isa(isa):
            results = both(*arrays)
        for result, due, size, step in zip(results, oracle(*arrays), sizes, steps, strict=True):
            assert (np.abs(result - due) <= step * 2.0**-24 * size).all()


def test_neither_threads_nor_the_batch_change_a_bit(isa, rng):
    arrays = [rng.standard_normal(each.shape, "f4") for each in whole_numbers(rng, 501, 26, 36)]
    pe.set_num_threads(1)
    alone = both(*arrays)
    assert_exact(both(*(each[7:8] for each in arrays)), [each[7:8] for each in alone])
    pe.set_num_threads(3)
    assert_exact(both(*arrays), alone)


@pytest.mark.parametrize("odd", [np.nan, np.inf])
@pytest.mark.parametrize("dim", [5, 16])
def test_a_value_that_is_not_finite_reaches_only_its_own_sums(isa, rng, odd, dim):
    clean = whole_numbers(rng, 2, 18, dim)
    for which, array in enumerate(clean):
        for column in range(array.shape[1]):
            arrays = [each.copy() for each in clean]
            arrays[which][0, column] = odd
            with np.errstate(invalid="ignore"):
                assert_exact(both(*arrays), oracle(*arrays))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_array_against_a_guard_page(isa, rng, dtype):
    rooms = [Guarded() for _ in range(4)]
    for count, dim in itertools.product([0, 1, 2, 5, 16], [*range(1, 18), 31, 33, 64, 65]):
        arrays = whole_numbers(rng, 2, count, dim, [dtype] * 3)
        expected = oracle(*arrays)
        for at_end in True, False:
            *placed, out = map(
                Guarded.place, rooms, [*arrays, np.zeros_like(arrays[0])], [at_end] * 4
            )
            gradients = pe.interact_backward(*placed, dtype=dtype)
            assert_exact([pe.interact(*placed[1:], out=out), *gradients], expected, dtype)


@pytest.mark.parametrize(
    "bend",
    [
        unaligned,
        spread,
        read_only,
        byte_swapped,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda array: array.astype("f8"),
        lambda array: array.astype("i2"),
        lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
        lambda array: np.concatenate([array, array], axis=-1)[..., : array.shape[-1]],
        lambda array: np.flip(np.flip(array, 1).copy(), 1),
        lambda array: array.swapaxes(0, -2).copy().swapaxes(0, -2),
    ],
)
@pytest.mark.parametrize("dim", [1, 7, 16])
def test_arrays_in_any_layout(rng, bend, dim):
    gradient, dense, flat = whole_numbers(rng, 4, 5, dim)
    for pooled in flat, flat.reshape(4, 5, dim):
        arrays = gradient, dense, pooled
        assert_exact(both(*map(bend, arrays)), oracle(*arrays))


@pytest.mark.parametrize("dim", [16, 48])
def test_aligned_rows_are_used_in_place_and_give_the_same_bits(isa, rng, dim):
    gradient, dense, _ = whole_numbers(rng, 40, 20, dim)
    values = Guarded(1 << 20).place(rng.standard_normal((40, 40, dim), "f4"), at_end=False)
    for pooled in (
        values[:, :20],
        values[::-1, ::-2],
        values[:20].swapaxes(0, 1),
        np.broadcast_to(values[:, :1], (40, 20, dim)),
    ):
        results = both(gradient, dense, pooled)
        assert_exact(results, both(gradient, dense, unaligned(pooled)))
        for result, due in zip(results, oracle(gradient, dense, pooled), strict=True):
            np.testing.assert_allclose(result, due, atol=1e-3)


def test_one_dense_vector_and_one_gradient_for_all_samples(rng):
    gradient, dense, pooled = whole_numbers(rng, 6, 3, 8)
    arrays = np.broadcast_to(np.float32(1), gradient.shape), np.broadcast_to(dense[0], (6, 8))
    assert_exact(both(*arrays, pooled), oracle(*arrays, pooled))


def test_empty_arrays():
    shapes = [each.shape for each in both(np.ones((0, 7)), np.ones((0, 4)), np.ones((0, 8)))]
    assert shapes == [(0, 7), (0, 4), (0, 8)]
    result, of_dense, of_pooled = both(np.ones((2, 3)), np.ones((2, 0)), np.ones((2, 2, 0)))
    assert (result.tolist(), of_dense.shape, of_pooled.shape) == ([[0] * 3] * 2, (2, 0), (2, 2, 0))
    assert pe.interact(np.ones((2**40, 0), "f4"), np.ones((2**40, 0), "f4")).shape == (2**40, 0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_table_batch_is_trained_through_it(rng, dtype):
    tables = [rng.integers(-3, 4, (4, 8)).astype("f4") for _ in range(3)]
    lookup, ids, offsets = pe.TableBatch(tables, dtype=dtype), [0, 1, 2, 3] * 3, np.arange(13)
    (gradient, dense, _), pooled = whole_numbers(rng, 4, 3, 8), lookup(ids, offsets)
    before = np.hstack(tables)
    results, expected = both(gradient, dense, pooled), oracle(gradient, dense, before)
    assert_exact(results, expected)
    pe.Optimizer(lookup, "sgd", learning_rate=1).step(results[2], ids, offsets)
    assert_array_equal(np.hstack(tables), before - expected[2])


def test_out_may_be_part_of_a_wider_matrix(isa, rng):
    _, dense, pooled = whole_numbers(rng, 3, 4, 5)
    for columns in slice(2, 17), slice(0, 30, 2):
        wide, expected = np.full((2, 3, 30), 7, "f2")
        out, expected[:, columns] = wide[:, columns], reference.interact(dense, pooled)
        assert pe.interact(dense, pooled, out=out) is out
        assert_array_equal(wide, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dense": np.ones(4)}, ValueError, r"dense must have shape \(batch, width\)"),
        ({"dense": np.ones((2, 0))}, ValueError, "pooled has shape"),
        ({"dense": None}, (TypeError, ValueError), "dense"),
        ({"pooled": 1.0}, ValueError, "pooled has shape"),
        ({"pooled": np.ones((3, 8))}, ValueError, r"pooled has shape \(3, 8\), but dense"),
        ({"pooled": np.ones((2, 9))}, ValueError, r"must be \(2, features \* 4\)"),
        ({"pooled": np.ones((2, 4, 2))}, ValueError, r"or \(2, features, 4\)"),
        ({"pooled": np.ones((2, 8), "c8")}, TypeError, "pooled must hold real numbers"),
        ({"pooled": np.ones((2, 12))}, ValueError, r"out has shape \(2, 7\)"),
        ({"dtype": "float16"}, TypeError, "out has dtype float32"),
        ({"dtype": "int32"}, TypeError, "dtype must be float32"),
        ({"dtype": "float64", "out": None}, TypeError, "must be float32, float16 or bfloat16"),
        ({"out": np.ones((2, 7))}, TypeError, "must be float32, float16 or bfloat16"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(changes, error, message):
    out = np.full((2, 7), 7, "f4")
    with pytest.raises(error, match=message):
        pe.interact(**{"dense": np.ones((2, 4)), "pooled": np.ones((2, 8)), "out": out} | changes)
    assert (out == 7).all()


def test_other_refusals():
    dense, pooled = np.ones((2, 4), "f4"), np.ones((2, 8), "f4")
    with pytest.raises(ValueError, match="out shares memory"):
        pe.interact(dense, pooled, out=pooled[:, :7])
    with pytest.raises(ValueError, match=r"grad_output has shape \(2, 8\), but .* \(2, 7\)"):
        pe.interact_backward(pooled, dense, pooled)
    with pytest.raises(ValueError, match="more than this machine can hold"):
        pe.interact(dense, np.broadcast_to(dense[:, None], (2, 2**40, 4)))
