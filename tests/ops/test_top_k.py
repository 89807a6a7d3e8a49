import numpy as np
import pytest
from helpers import W, run_python
from search_reference import KIND_NAMES, KINDS, METRICS, assert_best, random_table

import pyembed as pe

ONES = np.ones(8, np.float32)
INF = np.inf


def listed(result):
    return [part.tolist() for part in result]


def test_fewer_rows_than_k():
    assert listed(pe.top_k(ONES, W, 6)) == [
        [8000, 800, 80, 8, -INF, -INF],
        [3, 2, 1, 0, pe.NO_ROW, pe.NO_ROW],
    ]
    assert listed(pe.top_k(ONES, W[:0], 2)) == [[-INF] * 2, [pe.NO_ROW] * 2]
    assert listed(pe.top_k([ONES], W, 2, metric="l2", rows=[0])) == [[[0, INF]], [[0, pe.NO_ROW]]]
    assert listed(pe.top_k(ONES, W, 1, rows=[])) == [[-INF], [pe.NO_ROW]]
    assert [part.shape for part in pe.top_k(np.empty((0, 8)), W, 3)] == [(0, 3)] * 2


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("k", [1, 2, 4])
def test_a_tie_goes_to_the_lower_row(isa, metric, k):
    for rows in None, [3, 1, 2, 0]:
        assert pe.top_k(ONES, W[[1] * 4], k, metric=metric, rows=rows)[1].tolist() == [*range(k)]


def test_zeros_of_either_sign_tie():
    table = np.float32([[0], [0], [0]])
    assert pe.top_k([-1], table, 3, bias=[-0.0, 0.0, -0.0])[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("fmt", ["fp32", "int8"])
@pytest.mark.parametrize("num_queries", [1, 2, 40])
def test_distances_do_not_cancel(isa, fmt, num_queries):
    values = np.repeat(np.float32([[10003], [10002], [10001], [10000]]), 8, axis=1)
    scores, rows = pe.top_k(values[[3] * num_queries], pe.quantize(values, fmt), 4, metric="l2")
    assert listed([scores, rows]) == [[[0, 8, 32, 72]] * num_queries, [[3, 2, 1, 0]] * num_queries]


def test_nan_is_never_among_the_best_but_infinity_is(isa):
    table = W.copy()
    table[2, 3] = np.nan
    assert pe.top_k(ONES, table, 2)[1].tolist() == [3, 1]
    assert pe.top_k(ONES, table, 4)[1].tolist() == [3, 1, 0, pe.NO_ROW]
    result = pe.top_k(ONES, W, 4, bias=[INF, np.nan, -INF, 0])
    assert listed(result) == [[INF, 8000, -INF, -INF], [0, 3, 2, pe.NO_ROW]]


def test_an_updated_row_has_its_new_cosine():
    table = np.eye(3, dtype=np.float32)
    assert pe.top_k([0, 3, 4], table, 1, metric="cosine")[1] == 2
    table[0] = [0, 30, 40]
    assert listed(pe.top_k([0, 3, 4], table, 1, metric="cosine")) == [[pytest.approx(1)], [0]]


def test_candidates_and_exclusions():
    two = [ONES, -ONES]
    assert pe.top_k(ONES, W, 3, rows=[1, 3, 1, 3, 3])[1].tolist() == [3, 1, pe.NO_ROW]
    assert pe.top_k(two, W, 2, exclude=[0, 3, 3])[1].tolist() == [[2, 1], [1, 2]]
    assert pe.top_k(two, W, 2, exclude=[[3], []])[1].tolist() == [[2, 1], [0, 1]]
    assert pe.top_k(two, W, 2, rows=[[0], [2, 1, 3]], exclude=[1])[1].tolist() == [
        [0, pe.NO_ROW],
        [2, 3],
    ]
    assert pe.top_k(ONES, W, 1, exclude=range(4))[1].tolist() == [pe.NO_ROW]


def test_a_sparse_matrix_excludes_what_it_stores():
    bought = pytest.importorskip("scipy.sparse").csr_matrix([[0, 0, 7, 1], [2, 0, 0, 0]])
    assert pe.top_k([ONES, -ONES], W, 2, exclude=bought)[1].tolist() == [[1, 0], [1, 2]]


@pytest.mark.parametrize("kind", KINDS, ids=KIND_NAMES)
def test_random_searches(isa, rng, kind):
    """Few distinct rows make ties, and candidates repeat."""
    for _ in range(8):
        count, dim = int(rng.choice([5, 70, 700, 2300])), int(rng.integers(1, 80))
        table = random_table(rng, kind, int(rng.choice([3, count])), dim)
        picks = rng.integers(0, len(table), count)
        table = table[picks] if isinstance(table, np.ndarray) else table.take(picks)
        queries = rng.standard_normal((rng.choice([1, 2, 5, 25]), dim), np.float32)
        k, metric = int(rng.choice([1, 7, 60, 900])), str(rng.choice(METRICS))
        given = {"bias": rng.integers(0, 3, count) if rng.random() < 0.3 else None}
        each = dict(given)
        for name in "rows", "exclude":
            bags = [rng.integers(0, count, rng.integers(0, 2 * count)) for _ in queries]
            forms = [(None, None), (bags[0], [bags[0]] * len(bags)), (bags, bags)]
            given[name], each[name] = forms[rng.integers(3)]
        result = pe.top_k(queries, table, k, metric=metric, **given)
        assert_best(result, queries, table, k, metric, **each)


@pytest.mark.parametrize("order", ["random", "rising", "equal"])
@pytest.mark.parametrize(("num_queries", "k"), [(1, 10), (1, 30_000), (6, 300)])
def test_threads_change_nothing(rng, order, num_queries, k):
    values = rng.standard_normal((40_000, 24), np.float32)
    queries = rng.standard_normal((num_queries, 24), np.float32)
    picks = {"rising": np.argsort(values @ queries[0]), "equal": [0] * len(values)}
    table = pe.quantize(values[picks.get(order, slice(None))], "int8")
    candidates, exclude = rng.integers(0, 40_000, (num_queries, 60_000)), np.arange(0, 40_000, 3)
    pe.set_num_threads(1)
    whole = pe.top_k(queries, table, k, exclude=exclude)
    some = pe.top_k(queries, table, k, rows=candidates)
    assert_best(whole, queries, table, k, exclude=[exclude] * num_queries)
    assert_best(some, queries, table, k, rows=candidates)
    for threads in 2, 7:
        pe.set_num_threads(threads)
        assert np.array_equal(pe.top_k(queries, table, k, exclude=exclude), whole)
        assert np.array_equal(pe.top_k(queries, table, k, rows=candidates), some)


def test_many_batches_of_queries(rng):
    table, queries = random_table(rng, ("int4", "torch"), 60, 9), rng.standard_normal((2100, 9))
    exclude = [rng.integers(0, 60, q % 9) for q in range(len(queries))]
    pe.set_num_threads(3)
    assert_best(pe.top_k(queries, table, 4, exclude=exclude), queries, table, 4, exclude=exclude)


def test_memory_does_not_grow_with_queries_by_rows():
    """The scores would take 400 MB, and the decoded table 32."""
    run_python("""
        import resource, numpy as np, pyembed as pe
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        pe.set_num_threads(2)
        rng = np.random.default_rng(0)
        queries = rng.standard_normal((400, 32), np.float32)
        table = pe.Table.from_packed(np.tile(pe.quantize(queries, "int4").packed, (625, 1)), "int4")
        before = peak()
        pe.top_k(queries, table, 10)
        assert peak() - before < 8 << 20
    """)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 0}, ValueError, "k must be at least 1 .*, not 0"),
        ({"k": -1}, ValueError, "k must be at least 1 .*, not -1"),
        ({"k": 2**64}, ValueError, "k must be .* below"),
        ({"k": 2**39}, MemoryError, "k is too large"),
        ({"k": 2.0}, TypeError, "k must be an integer, not float"),
        ({"exclude": [1, 4]}, IndexError, r"exclude\[1\] = 4 is out of range for a table of 4"),
        ({"exclude": [[], [0, -1]]}, IndexError, r"exclude\[1\]\[1\] = -1 is out"),
        ({"exclude": [[0]]}, ValueError, "exclude has 1 bags, .* each of the 2 queries"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        pe.top_k([ONES, ONES], W, **{"k": 2} | arguments)
