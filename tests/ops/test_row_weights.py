"""embedding_bag's row_weights and normalize, which the kernels apply."""

import ml_dtypes
import numpy as np
import pytest
import reference
from helpers import W, make_bags, make_table, pool, spread

import pyembed as pe

LENGTHS = [0, 1, 2, 7, 40, 0, 1500, 3] + [1, 2] * 40


def unit(rows):
    rows = rows.astype(np.float64)
    largest = np.abs(rows).max(axis=1, keepdims=True)
    rows = rows / np.where(largest > 0, largest, 1)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)


@pytest.mark.parametrize(
    ("fmt", "dim"),
    [("fp32", 5), ("fp16", 64), ("fp8", 33), ("int8", 200), ("int4", 37), ("int2", 8)],
)
def test_row_weights_multiply_the_weights_of_samples(isa, rng, fmt, dim):
    table, (ids, offsets) = make_table(rng, fmt, dim), make_bags(rng, 50, LENGTHS, np.int32)
    factors, weights = (rng.standard_normal(n).astype(np.float16) for n in (50, len(ids)))
    for given in factors, spread(factors.astype(np.float32)), factors.tolist():
        result = pool(ids, table, offsets, "mean", row_weights=given, padding_idx=3)
        reference.assert_pooled(result, table, ids, offsets, "mean", factors[ids], 3)
    result = pool(ids, table, offsets, "sum", weights, row_weights=factors)
    product = factors[ids].astype(np.float64) * weights
    reference.assert_pooled(result, table, ids, offsets, "sum", product)


def test_row_weights_keep_float64_and_skip_unused_rows(isa):
    factors = [1 + 2.0**-40, np.nan, np.inf, 2]
    result = pe.embedding_bag(
        [[0, 1], [3]], W.astype("f8"), mode="mean", row_weights=factors, padding_idx=1
    )
    assert result[:, 0].tolist() == [1 + 2.0**-40, 2000]


@pytest.mark.parametrize("dim", [1, 7, 64, 100, 1000, 4100])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_normalize_gives_unit_length(isa, rng, dim, mode):
    table, (ids, offsets) = make_table(rng, "int8", dim), make_bags(rng, 50, LENGTHS)
    expected = unit(pool(ids, table, offsets, mode))
    result = pool(ids, table, offsets, mode, normalize=True)
    np.testing.assert_allclose(result, expected, rtol=2e-6)
    for dtype in np.float16, ml_dtypes.bfloat16:
        wide = np.full((len(LENGTHS), dim + 3), 7, dtype)
        pool(ids, table, offsets, mode, normalize=True, out=wide[:, 1:-2])
        assert np.array_equal(wide[:, 1:-2], result.astype(dtype))
        assert (wide[:, [0, -2, -1]] == 7).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normalize_at_the_ends_of_the_range(isa, dtype):
    info = np.finfo(dtype)
    sizes = [info.max / 8, info.tiny, info.smallest_subnormal, 0, np.nan]
    table = np.array(sizes, dtype)[:, None] * np.array([3, -4] + [0] * 17, dtype)
    result = pe.embedding_bag([[0], [1], [2], [3], [], [4]], table, normalize=True)
    np.testing.assert_allclose(result[:3, :2], [[0.6, -0.8]] * 3, rtol=4 * info.eps)
    assert not result[3:5].any() and np.isnan(result[5]).all()


def test_a_half_precision_sum_is_normalised_before_it_overflows(isa):
    result = pe.embedding_bag([[3] * 100], W.astype(np.float16), mode="sum", normalize=True)
    assert result.tolist() == [[np.float16(8**-0.5)] * 8]


def test_rows_too_wide_for_the_scratch(isa, rng):
    table, bags = rng.standard_normal((3, 40_000)).astype(np.float16), [[0, 1], [], [2]]
    expected = pe.embedding_bag(bags, table, normalize=True, dtype="float32")
    np.testing.assert_allclose(expected, unit(pe.embedding_bag(bags, table, dtype="f4")), 2e-6)
    out = np.empty((40_000, 3), np.float16).T
    assert pe.embedding_bag(bags, table, normalize=True, out=out) is out
    for result in out, pe.embedding_bag(bags, table, normalize=True):
        assert result.dtype == np.float16 and np.array_equal(result, expected.astype(np.float16))


def test_threads_change_no_bit(isa, rng):
    table, (ids, offsets) = (
        make_table(rng, "int4", 96),
        make_bags(rng, 50, rng.integers(0, 40, 4000)),
    )
    options, results = {"row_weights": rng.random(50), "normalize": True}, []
    for threads in 1, 3:
        pe.set_num_threads(threads)
        results.append(pool(ids, table, offsets, **options))
    assert np.array_equal(*results)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"row_weights": [1, 2, 3]}, ValueError, r"shape \(3,\), .* 4 rows"),
        ({"row_weights": np.ones((4, 1))}, ValueError, r"shape \(4, 1\)"),
        ({"row_weights": [1, None, 1, 1]}, ValueError, r"nulls, the first at row_weights\[1\]"),
        ({"row_weights": np.ones(4), "mode": "max"}, ValueError, "row_weights works with mode"),
        ({"row_weights": np.ones(4)}, IndexError, r"input\[1\]\[1\] = 1099511627776"),
        ({"normalize": "l2"}, TypeError, "normalize must be True or False"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        pe.embedding_bag([[0], [1, 2**40]], W, **{"mode": "sum", **options})
