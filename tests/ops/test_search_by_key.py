"""A result among a Collection's keys can be scored and searched again."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pyembed as pe


@pytest.mark.parametrize("keys", [["tea", "rye", "oat"], np.uint64([2**63 + 1, 5, 7])])
@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_scoring_a_result_gives_its_scores(rng, keys, k, metric):
    items = pe.Collection.from_table(rng.standard_normal((3, 5), np.float32), keys)
    for queries in rng.standard_normal((2, 5)), rng.standard_normal(5):
        scores, found = pe.top_k(queries, items, k, metric=metric)
        assert_array_equal(pe.score(queries, items, found, metric=metric), scores, strict=True)


def test_scoring_a_matrix_of_strings():
    items = pe.Collection.from_table(np.float32([[1], [10]]), ["tea", "rye"])
    assert pe.score([[1], [2]], items, np.array([["rye"], ["tea"]])).tolist() == [[10], [2]]
    assert pe.score([1], items, np.array([None])).tolist() == [-np.inf]
    with pytest.raises(KeyError, match="'oat'"):
        pe.score([1], items, np.array([None, "oat"]))


def test_a_filter_on_few_candidates():
    rows, columns = np.arange(5000, dtype="f4")[:, None], {"shelf": np.arange(5000) % 2}
    items = pe.Collection.from_table(rows, np.arange(5000), columns=columns)
    for given, due in ([4, 7, 9, pe.NO_ROW], [[9, 7]] * 2), ([[1, 2], [8]], [[1], []]):
        found = pe.top_k([[1], [1]], items, 3, rows=given, where={"shelf": 1})[1]
        assert [each[each != pe.NO_ROW].tolist() for each in found] == due


def test_messages_for_a_filler_and_for_keys_in_a_plain_table():
    items = pe.Collection.from_table(np.eye(2, dtype="f4"), [7, 8], columns={"n": [1, 2]})
    with pytest.raises(KeyError, match=r"keys\[2\] .* fills a short result"):
        items.column("n", pe.top_k([1, 0], items, 3)[1])
    with pytest.raises(TypeError, match="not strings; a Collection"):
        pe.embedding(["tea"], np.eye(2, dtype="f4"))
