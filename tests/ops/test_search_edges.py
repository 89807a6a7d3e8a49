"""Short results, shapes, and values near the ends of float32."""

import numpy as np
import pytest

import pyembed as pe
from pyembed._kernels import search

W = np.float32([[1], [10], [100]])
NO_ROW = -(2**63)


@pytest.mark.parametrize(("metric", "worst"), [("dot", -np.inf), ("l2", np.inf)])
def test_a_short_result_is_filled_with_no_row(isa, metric, worst):
    scores, rows = pe.top_k([1.0], W, 3, exclude=[2], metric=metric)
    assert (rows[2], scores[2]) == (NO_ROW, worst)
    with pytest.raises(IndexError):
        W[rows]
    np.testing.assert_array_equal(pe.score([1.0], W, rows, metric=metric), scores)
    assert pe.top_k([1.0], W, 2, exclude=rows)[1].tolist() == [2, NO_ROW]
    assert pe.top_k([1.0], W, 3, rows=rows.tolist())[1].tolist() == [1, 0, NO_ROW]
    assert pe.top_k([1.0], W[:0], 1, rows=[NO_ROW] * 9)[1].tolist() == [NO_ROW]


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("count", [5, 70, 5000])
@pytest.mark.parametrize("fmt", ["fp32", "int4"])
def test_no_row_is_passed_over_anywhere(isa, rng, fmt, count, own):
    table, bias = pe.quantize(rng.standard_normal((6000, 9)), fmt), rng.standard_normal(6000)
    queries = rng.standard_normal((7, 9))
    rows = np.stack([rng.permutation(6000)[:count] for _ in queries])[slice(None) if own else 0]
    expected = pe.score(queries, table, rows, bias=bias)
    is_gap = rng.random(rows.shape) < 0.3
    rows, expected = np.where(is_gap, NO_ROW, rows), np.where(is_gap, -np.inf, expected)
    np.testing.assert_array_equal(pe.score(queries, table, rows, bias=bias), expected)
    scores, best = pe.top_k(queries, table, 5, rows=rows, bias=bias)
    np.testing.assert_array_equal(scores, -np.sort(-expected)[:, :5])
    np.testing.assert_array_equal(pe.score(queries, table, best, bias=bias), scores)


@pytest.mark.parametrize("argument", ["rows", "exclude"])
def test_only_no_row_is_passed_over(isa, argument):
    for bad in [[-1], [NO_ROW + 1], np.uint64([2**63])]:
        with pytest.raises(IndexError, match=rf"{argument}\[0\]"):
            pe.top_k([1.0], W, 1, **{argument: bad})
    many = np.zeros(20_000, int)
    many[[3, 700, 19_999]] = NO_ROW, 3, 4
    for rows, place in [(many, "700"), (many[None], "0, 700")]:
        with pytest.raises(IndexError, match=rf"{argument}\[{place}\] = 3"):
            pe.top_k([[1.0]], W, 1, **{argument: rows})


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda bags: tuple(map(tuple, bags)),
        lambda bags: list(map(np.array, bags)),
        lambda bags: pytest.importorskip("pyarrow").array(bags),
    ],
)
def test_the_type_of_rows_decides_the_shape(form):
    queries = np.ones((2, 1))
    assert pe.score(queries, W, form([[0, 1], [1, 2]])).tolist() == [1, 10, 10, 100]
    assert pe.score(queries, W, form([[0, 1], [2]])).tolist() == [1, 10, 100]
    assert pe.score(queries, W, form([[], []])).shape == (0,)
    assert pe.score(queries, W, np.array([[0, 1], [1, 2]])).tolist() == [[1, 10], [10, 100]]


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("fmt", ["fp32", "bf16", "int8"])
def test_a_dot_product_does_not_overflow_on_the_way(isa, rng, fmt, count):
    table = pe.quantize(rng.normal(0, 1e-20, (3000, 64)), fmt)
    queries = np.float32(rng.uniform(0.5e37, 1e37, (count, 64)))
    expected = queries.astype(float) @ table.dequantize().astype(float).T
    scores = pe.score(queries, table)
    np.testing.assert_allclose(scores, expected, atol=1e13)
    np.testing.assert_array_equal(pe.top_k(queries, table, 4)[0], -np.sort(-scores)[:, :4])


def test_terms_that_overflow_may_still_cancel(isa):
    rows = np.float32([[2.0**100, -(2.0**100)], [2.0**100, 2.0**100], [1, 0], [np.nan, 0]])
    np.testing.assert_array_equal(pe.score([2.0**50] * 2, rows), [0, np.inf, 2.0**50, np.nan])
    wide = pe.quantize([[-1e38, 1e38, 1e38, 1e38, -1e38]], "int8")
    np.testing.assert_allclose(pe.score(np.ones(5), wide), [1e38], rtol=1e-5)


@pytest.mark.parametrize("size", [1e-38, 1e-30, 1e-19, 1e-15, 1e15, 1e30, 1e37])
@pytest.mark.parametrize(("fmt", "count"), [("fp32", 24), ("int8", 1), ("int8", 8)])
def test_cosines_are_sieved_at_any_size(isa, rng, fmt, count, size):
    table = pe.quantize(rng.normal(0, size, (4096, 32)), fmt)
    queries, values = rng.standard_normal((count, 32)), table.dequantize().astype(float)
    lengths = np.linalg.norm(queries, axis=1)[:, None] * np.linalg.norm(values, axis=1)
    scores = pe.score(queries, table, metric="cosine")
    np.testing.assert_allclose(scores, queries @ values.T / lengths, atol=2e-5)
    search.start_probe(None)
    try:
        best = pe.top_k(queries, table, 3, metric="cosine")[1]
    finally:
        spared = search.stop_probe()
    np.testing.assert_array_equal(best, np.argsort(-scores, kind="stable")[:, :3])
    assert spared > 0.8 * scores.size or not 1e-31 < size < 1e31


@pytest.mark.parametrize("threads", [1, 3])
def test_long_bags_beside_short_ones_are_searched_whole(isa, rng, threads):
    pe.set_num_threads(threads)
    table = np.arange(9000, dtype=np.float32)[:, None]
    bags = [np.sort(rng.permutation(9000)[:count]) for count in [3, 0, 8000, 600, 20, 0, 512, 7]]
    best = pe.top_k(np.ones((8, 1)), table, 9000, rows=bags)[1]
    assert [each[each != NO_ROW].tolist() for each in best] == [bag[::-1].tolist() for bag in bags]


def test_sets_serve_where_order_does_not_matter():
    assert pe.top_k([1.0], W, 2, exclude={2})[1].tolist() == [1, 0]
    assert pe.top_k([1.0], W, 1, rows=frozenset([0, 1]), exclude=set())[1].tolist() == [1]
    assert pe.top_k([[1.0], [1.0]], W, 1, exclude=[{1, 2}, set()])[1].tolist() == [[0], [2]]
    with pytest.raises(TypeError, match="set"):
        pe.score([1.0], W, {0, 1})
