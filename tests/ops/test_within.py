"""`within` gives exactly the rows whose scores reach a threshold."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from search_reference import KIND_NAMES, KINDS, METRICS, random_table, scores_and_bounds

import pyembed as pe
from pyembed._ops import search


def assert_matches(result, scores, thresholds, metric):
    """`scores` are NaN where a row may not come."""
    offsets, rows, found = result
    assert (offsets.dtype, found.dtype, len(offsets)) == (np.int64, np.float32, len(scores) + 1)
    assert (offsets[0], offsets[-1], len(found)) == (0, len(rows), len(rows))
    sign = -1 if metric == "l2" else 1
    limits = np.broadcast_to(np.float32(thresholds), len(scores))
    for own, limit, ends in zip(scores, limits, itertools.pairwise(offsets), strict=True):
        due = np.flatnonzero(sign * own >= sign * limit)
        due = due[np.argsort(-sign * own[due], kind="stable")]
        assert_array_equal(rows[slice(*ends)], due)
        assert_array_equal(found[slice(*ends)], own[due])


@pytest.mark.parametrize("kind", KINDS, ids=KIND_NAMES)
def test_a_row_that_just_reaches_the_threshold_comes(isa, rng, kind):
    table = random_table(rng, kind, 2100, 21)
    for metric, count in zip(rng.permutation(METRICS).tolist(), [1, 7, 25], strict=True):
        queries, bias = rng.standard_normal((count, 21)), rng.random(2100) if count == 7 else None
        scores = pe.score(queries, table, metric=metric, bias=bias)
        exact, bounds = scores_and_bounds(queries, table, metric, bias)
        assert (np.abs(scores - exact) <= bounds + 1e-6).all()
        places = rng.integers(0, 150, count)
        thresholds = np.sort(scores)[np.arange(count), places if metric == "l2" else ~places]
        result = pe.within(queries, table, thresholds, metric=metric, bias=bias)
        assert_matches(result, scores, thresholds, metric)


@pytest.mark.parametrize("threshold", [-np.inf, -1e300, 0, 2, np.inf])
@pytest.mark.parametrize("threads", [1, 3])
def test_ties_and_scores_that_are_not_finite(rng, threshold, threads):
    pe.set_num_threads(threads)
    table, queries = rng.integers(-1, 2, (2500, 3)).astype("f4"), rng.integers(1, 3, (40, 3))
    table[:3, 0] = np.nan, np.inf, -np.inf
    with np.errstate(over="ignore"):
        assert_matches(pe.within(queries, table, threshold), queries @ table.T, threshold, "dot")


def test_more_queries_than_a_batch(rng):
    table, queries = rng.integers(0, 9, (30, 2)).astype("f4"), rng.integers(0, 9, (2500, 2))
    thresholds, scores = rng.integers(0, 9, 2500), np.square(queries[:, None] - table).sum(2)
    assert_matches(pe.within(queries, table, thresholds, metric="l2"), scores, thresholds, "l2")


@pytest.mark.parametrize("kind", [np.asarray, pe.LiveTable])
def test_candidates_exclusions_and_a_mask(rng, kind):
    values, queries = rng.standard_normal((300, 8), np.float32), rng.standard_normal((4, 8))
    table, where = kind(values), rng.random(300) < 0.7
    if kind is pe.LiveTable:
        table.update(np.arange(50), values[:50])
    rows, exclude = rng.integers(0, 300, (4, 200)), [[], [1, 2], list(range(150)), [pe.NO_ROW]]
    scores = pe.score(queries, values)
    for own, given, left_out in zip(scores, rows, exclude, strict=True):
        own[~(np.isin(range(300), given) & where) | np.isin(range(300), left_out)] = np.nan
    result = pe.within(queries, table, 0.5, rows=rows, exclude=exclude, where=where)
    assert_matches(result, scores, 0.5, "dot")


def test_duplicates_in_a_collection():
    items = pe.Collection(2, columns={"shelf": "i2"})
    items.upsert(
        list("abcde"), [[1, 0], [2, 0], [3, 0.1], [0, 1], [5, 0]], {"shelf": [1] * 4 + [2]}
    )
    items.remove(["b"])
    options = {"metric": "cosine", "exclude": ["z"], "where": {"shelf": 1}}
    offsets, keys, _ = pe.within([[1.0, 0], [-1, 0]], items, 0.99, **options)
    assert (offsets.tolist(), keys.tolist()) == ([0, 2, 2], ["a", "c"])
    assert pe.within([1.0, 0], items, 2.5)[1].tolist() == ["e", "c"]


def test_no_queries_and_no_rows():
    assert [len(each) for each in pe.within(np.ones((0, 2)), np.ones((3, 2)), 0)] == [1, 0, 0]
    assert pe.within(np.ones((2, 2)), np.ones((0, 2)), 0)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"threshold": np.nan}, ValueError, "threshold.* nan"),
        ({"threshold": [1, 2, 3]}, ValueError, "each of the 2 queries"),
        ({"threshold": "1"}, TypeError, "threshold"),
        ({"rows": [0, 3]}, IndexError, r"rows\[1\]"),
        ({"exclude": [-1]}, IndexError, r"exclude\[0\]"),
        ({"queries": [[1, 1], [1, np.inf]]}, ValueError, "must be finite"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        pe.within(
            **{"queries": np.ones((2, 2)), "table": np.ones((3, 2)), "threshold": 0} | options
        )


def test_a_result_past_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(search, "memory_limit", lambda: 1 << 20)
    assert len(pe.within(np.ones((9, 2)), np.ones((1000, 2)), 0)[1]) == 9000
    with pytest.raises(ValueError, match="threshold lets through more rows"):
        pe.within(np.ones((90, 2)), np.ones((1000, 2)), 0)
