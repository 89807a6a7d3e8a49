"""The recall that an Index is asked for, and its choice between the graph and exact search."""

import numpy as np
import pytest
from index_reference import checked_recall, embeddings

import pyembed as pe
from pyembed._index.calibration import KS, Calibration

pytestmark = pytest.mark.slow


def recall_alone(index, queries, k, **options):
    """A query at a time, since a batch over so few rows is searched exactly."""
    return np.mean([checked_recall(index, each[None], k, **options) for each in queries])


@pytest.fixture(scope="module", params=["dot", "cosine", "l2"])
def index(request):
    return pe.Index(embeddings(np.random.default_rng(0), 30_000, 96), request.param)


@pytest.mark.parametrize("k", [1, 7, 10, 60, 150])
def test_it_meets_the_recall_with_little_to_spare(index, rng, k):
    queries = embeddings(rng, 1000 if k == 1 else 200, 96)
    for target in 0.8, 0.95, 0.99:
        beam = index._follower.calibration.beam_for(k, target)
        found = recall_alone(index, queries, k, recall=target)
        assert target - 0.02 <= found
        assert target == 0.99 or (beam and (beam <= k + 7 or found < target + 0.12))


def test_filters_keep_the_recall(index, rng):
    queries = embeddings(rng, 150, 96)
    assert recall_alone(index, queries, 10, where=rng.random(30_000) < 0.4) > 0.93
    assert recall_alone(index, queries, 10, where=index.items[:, 0] > 0) > 0.93
    seen = pe.top_k(queries, index.items, 30, metric=index.metric)[1]
    pairs = zip(queries[:, None], seen, strict=True)
    assert np.mean([checked_recall(index, each, 10, exclude=own) for each, own in pairs]) > 0.93


def test_a_filter_that_passes_only_rows_which_are_never_the_best(rng):
    rows = embeddings(rng, 30_000, 96) * rng.lognormal(0, 0.4, (30_000, 1)).astype("f4")
    index, lengths, queries = pe.Index(rows), np.linalg.norm(rows, axis=1), embeddings(rng, 60, 96)
    for share in 0.99, 0.97, 0.9, 0.7:
        assert recall_alone(index, queries, 10, where=lengths < np.quantile(lengths, share)) > 0.93


def test_exact_search_takes_over(index, rng):
    queries = embeddings(rng, 30, 96)
    assert recall_alone(index, queries, 10, recall=1) == 1
    assert recall_alone(index, queries, 5000, recall=0.5) == 1
    assert recall_alone(index, queries, 10, recall=0.5, where=rng.random(30_000) < 0.01) == 1
    assert recall_alone(index, queries, 10, recall=0.5) < 1


def test_real_queries_that_are_unlike_the_rows(rng):
    rows, queries = embeddings(rng, 30_000, 96), rng.standard_normal((800, 96), np.float32)
    span = np.linalg.svd(rows[:999], full_matrices=False)[2][:8]
    queries -= 0.7 * queries @ span.T @ span
    assert recall_alone(pe.Index(rows, "cosine"), queries[500:], 10, recall=0.9) < 0.85
    index = pe.Index(rows, "cosine", queries=queries[:500])
    assert recall_alone(index, queries[500:], 10, recall=0.9) > 0.88


def test_rows_that_codes_cannot_tell_apart(rng):
    centres = 1000 * rng.standard_normal((4, 32), np.float32)
    rows = centres[np.arange(12_100) % 4] + rng.standard_normal((12_100, 32), np.float32)
    index = pe.Index(rows[100:], "l2")
    assert recall_alone(index, rows[:100], 10) > 0.93
    assert "0.95: exact" in repr(index)


def test_repr_shows_the_size_and_the_calibration(index):
    beam = index._follower.calibration.beam_for(10, 0.95)
    assert f"30,000 x 96 by {index.metric}, 7.9 MB" in repr(index)
    assert f"0.95: {beam}," in repr(index)


def test_between_and_beyond_what_was_measured():
    calibration = Calibration([100, 400], [[0.8] * len(KS), [0.9] * (len(KS) - 1) + [0.85]])
    assert calibration.beam_for(10, 0.5) == 100
    assert calibration.beam_for(10, 0.849) == 198
    assert calibration.beam_for(10, 0.91) == calibration.beam_for(70, 0.9) == 0
    assert calibration.beam_for(250, 0.85) == 1000
    assert calibration.beam_for(5000, 0.85) == 0
