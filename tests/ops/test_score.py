import numpy as np
import pytest
import reference
from helpers import W, byte_swapped, read_only, spread, unaligned
from search_reference import KIND_NAMES, KINDS, METRICS, assert_scored, random_table

import pyembed as pe

ONES = np.ones(8, np.float32)
WIDTHS = [1, 3, 8, 15, 16, 31, 33, 64, 67, 100, 128, 257]


def test_examples():
    assert pe.score(ONES, W).tolist() == [8, 80, 800, 8000]
    assert pe.score([ONES, -ONES], W, [3, 0, 3]).tolist() == [[8000, 8, 8000], [-8000, -8, -8000]]
    assert pe.score(ONES, W, [1], metric="l2").tolist() == [648]
    assert pe.score(ONES, W, [2, 0], metric="l2", bias=[0.5, 0, 1, 0]).tolist() == [78409, 0.5]
    assert pe.score(-ONES, W, metric="cosine") == pytest.approx([-1] * 4)


@pytest.mark.parametrize("kind", KINDS, ids=KIND_NAMES)
def test_every_path_gives_the_same_bits_within_the_bound(isa, rng, kind):
    for dim in WIDTHS:
        count = int(rng.integers(65, 140))
        table, rows = random_table(rng, kind, count, dim), rng.integers(0, count, 70)
        queries = rng.standard_normal((rng.integers(3, 9), dim), np.float32)
        for metric in METRICS:
            bias = rng.standard_normal(count) if rng.random() < 0.3 else None
            options = {"metric": metric, "bias": bias}
            scores = pe.score(queries, table, **options)
            assert_scored(scores, queries, table, metric, bias)
            assert np.array_equal([pe.score(q, table, **options) for q in queries], scores)
            assert np.array_equal(pe.score(queries, table, rows, **options), scores[:, rows])
            for size in 1, 3, 7:
                own = rng.integers(0, count, (len(queries), size))
                expected = np.take_along_axis(scores, own, 1)
                assert np.array_equal(pe.score(queries, table, own, **options), expected)


@pytest.mark.parametrize("kind", KINDS, ids=KIND_NAMES)
@pytest.mark.parametrize(("dim", "threads"), [(5, 1), (200, 3)])
def test_many_short_bags(isa, rng, kind, dim, threads):
    """With empty bags, gaps, a long bag, and a product that overflows on its way."""
    table, queries = random_table(rng, kind, 30, dim), rng.standard_normal((2500, dim), np.float32)
    queries[7] = np.resize([3e38, -3e38], dim)
    lengths = rng.integers(0, 4, len(queries))
    lengths[7] = 150
    rows = rng.integers(0, 30, lengths.sum())
    owners, is_gap = np.repeat(np.arange(len(queries)), lengths), rng.random(len(rows)) < 0.01
    bags = np.split(np.where(is_gap, pe.NO_ROW, rows), lengths.cumsum()[:-1])
    pe.set_num_threads(threads)
    for metric in METRICS:
        expected = pe.score(queries, table, metric=metric)[owners, rows]
        expected[is_gap] = np.inf if metric == "l2" else -np.inf
        np.testing.assert_array_equal(pe.score(queries, table, bags, metric=metric), expected)


@pytest.mark.parametrize("dim", [4096, 4097, 9001])
@pytest.mark.parametrize("fmt", ["fp16", "int2"])
def test_wide_rows(isa, rng, fmt, dim):
    table = random_table(rng, (fmt, "torch"), 19, dim)
    queries = rng.standard_normal((4, dim), np.float32)
    for metric in METRICS:
        assert_scored(pe.score(queries, table, metric=metric), queries, table, metric)


@pytest.mark.parametrize(("num_queries", "count"), [(1, 40_000), (9, 5000), (2500, 40)])
def test_threads_and_batches_change_nothing(rng, num_queries, count):
    table = random_table(rng, ("int4", "tbe"), count, 40)
    queries = rng.standard_normal((num_queries, 40), np.float32)
    lengths = rng.multinomial(50_000, rng.dirichlet(np.full(num_queries, 0.3)))
    bags = [rng.integers(0, count, length) for length in lengths]
    shared = rng.integers(0, count, count)
    pe.set_num_threads(1)
    scores = pe.score(queries, table)
    assert_scored(scores, queries, table, "dot")
    flat = np.concatenate([row[bag] for row, bag in zip(scores, bags, strict=True)])
    for threads in 1, 2, 7:
        pe.set_num_threads(threads)
        assert np.array_equal(pe.score(queries, table), scores)
        assert np.array_equal(pe.score(queries, table, shared), scores[:, shared])
        assert np.array_equal(pe.score(queries, table, bags).ravel(), flat)


def test_every_way_to_prefetch(rng, tuning):
    table, rows = random_table(rng, ("int8", "torch"), 50, 400), rng.integers(0, 50, 2500)
    queries = rng.standard_normal((3, 400), np.float32)
    expected = pe.score(queries, table)[:, rows]
    tuning(l2_bytes=0, warm_bytes=0, l3_bytes=0)
    assert np.array_equal(pe.score(queries, table, rows), expected)
    assert np.array_equal(pe.score(queries[0], table, rows), expected[0])


def test_the_shape_follows_the_bags():
    two = [ONES, -ONES]
    assert pe.score(two, W, np.array([[0, 1], [2, 3]])).tolist() == [[8, 80], [-800, -8000]]
    assert pe.score(two, W, [[0, 1], [2, 3]], out=np.empty(4, "f4"))[2] == -800
    assert pe.score(two, W, [[1], [2, 0, 2]]).tolist() == [80, -800, -8, -800]
    assert pe.score(two, W, [[], [3]]).tolist() == [-8000]
    assert pe.score(ONES, W, [[3, 0]]).tolist() == [8000, 8]
    assert pe.score(two, W, range(2)).shape == (2, 2)


def test_columns_and_sparse_matrices_are_flat():
    pa, sparse = pytest.importorskip("pyarrow"), pytest.importorskip("scipy.sparse")
    two = [ONES, -ONES]
    assert pe.score(two, W, pa.array([[1], [2]])).tolist() == [80, -800]
    assert pe.score(two, W, pa.array([None, [2, 0]])).tolist() == [-800, -8]
    assert pe.score(two, W, sparse.csr_array([[0, 5, 0, 2], [3, 0, 0, 0]])).tolist() == [
        *(80, 8000, -8)
    ]


def test_nothing_to_do():
    assert pe.score(ONES, W[:0]).shape == (0,)
    assert pe.score(np.empty((0, 8)), W).shape == (0, 4)
    assert pe.score([ONES] * 3, W, []).shape == (3, 0)
    for metric in METRICS:
        assert pe.score(np.empty((3, 0)), W[:, :0], metric=metric).tolist() == [[0] * 4] * 3


@pytest.mark.parametrize("form", [unaligned, spread, read_only, byte_swapped, np.asfortranarray])
def test_arguments_as_users_have_them(rng, form):
    table = rng.standard_normal((30, 20), np.float32)
    queries, bias = rng.integers(-9, 9, (5, 20)), rng.integers(-9, 9, 30)
    rows = rng.integers(0, 30, (5, 6))
    expected = pe.score(queries.astype("f4"), table, rows, bias=bias.astype("f4"))
    for real, integer in ("f4", "i4"), ("f8", "u1"), ("f2", "u8"), ("i8", "i2"):
        given = form(queries.astype(real)), table, form(rows.astype(integer))
        assert np.array_equal(pe.score(*given, bias=form(bias.astype(real))), expected)


def test_tables_are_read_in_place(isa, rng):
    wide, queries = rng.standard_normal((90, 50), np.float32), rng.standard_normal((4, 21))
    wide[:, :5] = wide[:, 26:] = np.nan
    for table in wide[:, 5:26], wide[::-2, 5:26], np.broadcast_to(wide[0, 5:26], (70, 21)):
        for metric in METRICS:
            assert_scored(pe.score(queries, table, metric=metric), queries, table, metric)
    halves = unaligned(wide[:, 5:26].astype(reference.BF16))
    assert_scored(pe.score(queries[0], halves), queries[0], halves, "dot")


def test_a_row_is_not_spoilt_by_its_neighbours(isa):
    table = np.ones((99, 5), np.float32)
    table[1::2] = [np.nan, np.inf, 0, 0, 0]
    for metric, expected in zip(METRICS, [5, 1, 0], strict=True):
        for queries in np.ones(5), np.ones((4, 5)):
            scores = pe.score(queries, table, metric=metric)
            assert np.allclose(scores[..., ::2], expected)
            assert np.isnan(scores[..., 1::2]).all()


@pytest.mark.parametrize("num_queries", [1, 5])
def test_cosine_takes_any_magnitude(isa, rng, num_queries):
    powers = 10.0 ** np.arange(-36, 38)[:, None]
    table = np.vstack([rng.standard_normal((74, 19)) * powers, np.zeros(19)]).astype(np.float32)
    for size in 0, 1e-36, 1, 1e37:
        queries = (rng.standard_normal((num_queries, 19)) * size).astype(np.float32)
        scores = pe.score(queries, table, metric="cosine")
        assert_scored(scores, queries, table, "cosine")
        assert not scores[:, -1].any()
    assert np.abs(pe.score(table, table, metric="cosine")).max() == 1


@pytest.mark.parametrize("kind", KINDS[:-1], ids=KIND_NAMES[:-1])
def test_a_row_is_at_no_distance_from_itself(isa, rng, kind):
    table = random_table(rng, kind, 9, 45)
    assert not pe.score(table.dequantize(), table, metric="l2").diagonal().any()


def test_out():
    queries = np.float32([ONES, -ONES])
    for out in np.empty((2, 4), "f4"), np.empty((2, 9), "f4")[::-1, 1:5], np.empty((4, 2), "f4").T:
        assert pe.score(queries, W, out=out) is out
        assert np.array_equal(out, queries @ W.T)
    out = unaligned(np.zeros((2, 3), "f4"))[:, :2]
    assert pe.score(queries, W, np.array([[0, 1], [2, 3]]), out=out).tolist()[1] == [-800, -8000]
    with pytest.raises(ValueError, match="out shares memory"):
        pe.score(queries, W, out=queries[:, :4])
    with pytest.raises(ValueError, match=r"out has shape \(4,\)"):
        pe.score(queries, W, out=np.empty(4, "f4"))
    with pytest.raises(TypeError, match="out has dtype float64"):
        pe.score(ONES, W, out=np.empty(4))


def test_a_bad_query_leaves_out_untouched():
    queries, out = np.ones((3000, 8)), np.zeros((3000, 4), "f4")
    queries[2999, 5] = np.nan
    with pytest.raises(ValueError, match=r"queries\[2999, 5\] = nan"):
        pe.score(queries, W, out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rows": [0, 4]}, IndexError, r"rows\[1\] = 4 is out of range for a table of 4 rows"),
        ({"rows": [-1]}, IndexError, r"rows\[0\] = -1 is out"),
        ({"rows": [2**32 + 1] * 9}, IndexError, r"rows\[0\] = 4294967297 is out"),
        ({"rows": [[0], [1, 7]]}, IndexError, r"rows\[1\]\[1\] = 7 is out"),
        ({"rows": [[0, 1], [9, 1]]}, IndexError, r"rows\[1, 0\] = 9 is out"),
        ({"rows": [[0], [1], [1, 2]]}, ValueError, "rows has 3 bags, .* each of the 2 queries"),
        ({"rows": [0.5]}, TypeError, "rows"),
        ({"rows": np.ones(4, bool)}, TypeError, "rows must hold integers, not bool"),
        ({"rows": 2}, ValueError, "rows must have 1 or 2 dimensions"),
        ({"queries": np.ones(7)}, ValueError, r"queries has shape \(7,\), .* width of 8"),
        ({"queries": np.ones((1, 1, 8))}, ValueError, "queries must have 1 or 2 dimensions"),
        ({"queries": 1.0}, ValueError, "queries must have 1 or 2 dimensions"),
        ({"queries": ["a"] * 8}, TypeError, "queries must hold real numbers"),
        ({"queries": [0] * 7 + [np.inf]}, ValueError, r"queries\[7\] = inf, but .* finite"),
        ({"queries": [1e39] * 8}, ValueError, r"queries\[0\] = 1e\+39, but .* in float32"),
        ({"table": W.astype(int)}, TypeError, "table must be a float array or a Table"),
        ({"table": W[0]}, ValueError, "table must have 2 dimensions"),
        ({"metric": "ip"}, ValueError, "metric must be one of 'dot', 'cosine', 'l2', not 'ip'"),
        ({"bias": [1, 2]}, ValueError, r"bias has shape \(2,\), .* 4 rows"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    arguments = {"queries": [ONES, ONES], "table": W} | arguments
    with pytest.raises(error, match=message):
        pe.score(**arguments)
    with pytest.raises(error, match=message):
        pe.top_k(k=2, **arguments)


def test_the_first_bad_row_is_reported_by_any_thread_count():
    rows = np.zeros(200_000, np.int32)
    rows[[70_001, 150_000, 199_999]] = 4
    for threads in 1, 5:
        pe.set_num_threads(threads)
        with pytest.raises(IndexError, match=r"rows\[70001\]"):
            pe.top_k(ONES, W, 1, rows=rows)


def test_a_result_too_large_is_refused():
    table = np.broadcast_to(W[0], (2**40, 8))
    with pytest.raises(MemoryError, match="more than this machine can hold"):
        pe.score(ONES, table)
    assert pe.score(ONES, table, [2**40 - 1]).tolist() == [8]
    assert pe.top_k(ONES, table, 2, rows=[2**39, 2**33])[1].tolist() == [2**33, 2**39]
