"""Recall holds when a few rows are, or were, the answers to many queries."""

import pickle

import numpy as np
import pytest

import pyembed as pe

COUNT = 20000


@pytest.fixture
def draw(rng):
    basis = rng.standard_normal((8, 24)) / 3
    return lambda n: np.float32(rng.standard_normal((n, 8)) @ basis + rng.normal(0, 0.1, (n, 24)))


@pytest.fixture
def items(draw):
    columns = {"boost": np.zeros(COUNT, "f4")}
    return pe.Collection.from_table(draw(COUNT), np.arange(COUNT), columns=columns)


def recall(index, queries, k, exclude=None):
    shares = []
    for at, query in enumerate(queries):
        left_out = None if exclude is None else exclude[at]
        options = {"metric": index.metric, "bias": index.bias, "exclude": left_out}
        exact = pe.top_k(query, index.items, k, **options)[1]
        shares.append(np.isin(exact, index.top_k(query, k, exclude=left_out)[1]).mean())
    return np.mean(shares)


@pytest.mark.parametrize(("count", "boost"), [(20, 0.5), (1, 2)])
def test_boosted_rows_are_found_now_and_after_a_pickle(items, draw, count, boost):
    index, queries = pe.Index(items, "cosine", "boost"), draw(200)
    assert recall(index, queries, 1) > 0.9
    items.upsert(np.arange(count), None, {"boost": boost})
    assert recall(index, queries, 1) > 0.9
    assert recall(pickle.loads(pickle.dumps(index)), queries, 1) > 0.9


def test_one_long_row_is_found(items, draw):
    index, queries = pe.Index(items), draw(200)
    assert recall(index, queries, 1) > 0.9
    items.upsert([-1], draw(1) * 30)
    assert recall(index, queries, 1) > 0.9


def test_the_best_rows_may_be_removed(items, draw):
    index, queries = pe.Index(items), draw(200)
    assert recall(index, queries, 10) > 0.9
    items.remove(np.unique(pe.top_k(draw(2000), items, 3)[1]))
    assert recall(index, queries, 10) > 0.9


def test_the_best_rows_may_be_excluded(items, draw):
    index, queries = pe.Index(items, "cosine"), draw(100)
    assert recall(index, queries, 10, pe.top_k(queries, items, 200, metric="cosine")[1]) > 0.9


def test_a_boost_may_come_in_small_steps(items, draw):
    index, queries = pe.Index(items, "cosine", "boost"), draw(200)
    for boost in np.linspace(0, 0.8, 41):
        items.upsert(np.arange(10), None, {"boost": boost})
        index.top_k(queries[0], 10)
    assert recall(index, queries, 1) > 0.9


def test_new_rows_do_not_hide_a_boost(items, draw):
    index, queries = pe.Index(items, "cosine", "boost"), draw(200)
    items.upsert(np.arange(10), None, {"boost": 0.4})
    items.upsert(COUNT + np.arange(300), draw(300))
    assert recall(index, queries, 1) > 0.9


@pytest.mark.parametrize("count", [50, 600])
def test_the_beam_narrows_again_when_a_boost_ends(items, draw, count):
    index = pe.Index(items, "cosine", "boost")
    usual = index._follower.calibration.beam_for(10, 0.95)
    for boost in 0.5, 0:
        items.upsert(np.arange(count), None, {"boost": boost})
        index.top_k(draw(1), 10)
    assert 0 < index._follower.calibration.beam_for(10, 0.95) <= 5 * usual


def test_variants_of_one_popular_row_do_not_trap_walks(items, draw, rng):
    shared = draw(1)
    index = pe.Index(items, "cosine", "boost", queries=draw(500) + shared)
    variants = shared + rng.normal(0, 0.01, (30, 24))
    items.upsert(COUNT + np.arange(30), variants, {"boost": 0.15})
    assert recall(index, draw(300) + shared, 3) > 0.9


def test_rows_that_tie_are_not_popular(items, draw):
    index = pe.Index(items, queries=np.concatenate([draw(200), np.zeros((20, 24))]))
    items.upsert([COUNT], draw(1) / 10)
    index.top_k(draw(1), 10)
    assert not len(index._follower.builder.seeds)
