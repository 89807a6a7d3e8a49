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
