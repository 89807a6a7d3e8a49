"""Inputs that are read in bulk: many small tensors, and columns of categories."""

import numpy as np
import pyarrow as pa
import pytest

import pyembed as pe

TABLE = np.random.default_rng(0).standard_normal((40, 3), np.float32)
WORDS = [f"word{row}" for row in range(40)]


def test_categories_are_found_as_their_words_are():
    codes = np.random.default_rng(0).integers(0, 4, 300)
    categories = ["word7", "stranger", "word0", "word39", "unused"]
    column, words = pa.DictionaryArray.from_arrays(codes, categories), np.take(categories, codes)
    vocabulary, rows = pe.Vocabulary(WORDS), np.array([7, -1, 0, 39])[codes]
    np.testing.assert_array_equal(vocabulary.rows(column, -1), rows)
    np.testing.assert_array_equal(vocabulary.rows(column[100:], -1), rows[100:])
    with pytest.raises(KeyError, match=rf"keys\[{rows.argmin()}\] = 'stranger'"):
        vocabulary.rows(column)

    items = pe.Collection(3)
    items.upsert(WORDS, TABLE)
    expected = np.where(rows[:, None] < 0, 0, TABLE[rows])
    for lookup in (
        pe.TableBatch({"word": TABLE}, index_remapping={"word": vocabulary}, on_missing="drop"),
        pe.TableBatch({"word": items}, on_missing="drop"),
    ):
        np.testing.assert_array_equal(lookup({"word": column}), expected)

    learnt = pe.Vocabulary()
    np.testing.assert_array_equal(learnt.keys(learnt.extend(column)), words)
    assert len(learnt) == 4


def test_many_small_tensors_are_read_as_each_one_is():
    torch = pytest.importorskip("torch")
    lists = [list(range(length % 5, length)) for length in range(30)]
    tensors = [torch.tensor(bag, dtype=torch.int32) for bag in lists]
    np.testing.assert_array_equal(pe.embedding_bag(tensors, TABLE), pe.embedding_bag(lists, TABLE))
    for stranger, error, message in [
        (torch.tensor([True]), TypeError, r"input\[30\]\[0\]"),
        (torch.tensor([1.0]), TypeError, r"input\[30\]\[0\]"),
        (torch.tensor([40], dtype=torch.int32), IndexError, r"input\[30\]\[0\] = 40"),
        (torch.tensor([[1]], dtype=torch.int32), ValueError, "nested too deep"),
        (torch.tensor(1, dtype=torch.int32), ValueError, r"input\[30\] must be a list"),
        (torch.ones(1, dtype=torch.int32, device="meta"), ValueError, "on the device meta"),
    ]:
        with pytest.raises(error, match=message):
            pe.embedding_bag([*tensors, stranger], TABLE)
