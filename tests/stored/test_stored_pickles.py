"""Pickles that the first release wrote. They must keep opening, and must never be written again."""

import pickle

import numpy as np
import pytest
import reference
from helpers import ROOT
from numpy.testing import assert_array_equal
from reference import BF16, KINDS

import pyembed as pe

MATRIX = np.arange(-7, 8).reshape(3, 5) / 4


@pytest.fixture(params=["as stored", "pickled again"])
def stored(request, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/data")  # mapped tables name their file from here

    def unpickle(name):
        with open(f"{name}.pickle", "rb") as file:
            value = pickle.load(file)
        return value if request.param == "as stored" else pickle.loads(pickle.dumps(value))

    return unpickle


def assert_every_format(tables):
    assert list(tables) == [f"{fmt}-{layout}" for fmt, layout in KINDS]
    for table, (fmt, layout) in zip(tables.values(), KINDS, strict=True):
        assert (table.shape, table.format, table.layout) == ((3, 5), fmt, layout)
        assert_array_equal(table.packed, reference.encode(MATRIX, fmt, layout))
        assert_array_equal(table.dequantize(), reference.decode(table).astype("f4"))


def test_tables_in_memory(stored):
    tables = stored("version-1-tables")
    padded, e5m2 = tables.pop("padded"), tables.pop("e5m2")
    assert_every_format(tables)
    assert padded.packed.shape == (3, 12)
    assert_array_equal(padded.dequantize(), tables["int4-tbe"].dequantize())
    assert (e5m2.exponent_bits, e5m2.exponent_bias) == (5, 15)
    assert_array_equal(e5m2.dequantize(), MATRIX)


def test_mapped_tables(stored):
    mapped = stored("version-1-mapped")
    assert_every_format(mapped["tables"])
    assert_array_equal(mapped["batch"]([0, 2], [0, 2]), [MATRIX[0] + MATRIX[2]])


def test_a_batch_with_dense_and_hashed_remappings(stored):
    lookup = stored("version-1-batches")["pooled"]
    assert (lookup.features, lookup.bad_index_count) == (tuple("abcde"), 1)
    bags = [[0, 1, 2], [0, 1], [2**40, -5], [9, 2], [-5, 7, 8]]
    pooled = lookup(np.concatenate(bags), lengths=list(map(len, bags)))
    assert pooled.dtype == np.float16
    assert pooled[0].tolist() == np.repeat([1001, 55, 1000, 100, 10], 8).tolist()
    assert lookup.bad_index_count == 2


def test_a_batch_of_sequences(stored):
    rows = stored("version-1-batches")["sequence"]([3, 9, 2], lengths=[2, 1])
    assert (rows.dtype, rows[:, 0].tolist()) == (BF16, [1000, 1, 100])


def test_public_functions_and_classes(stored):
    members = stored("version-1-functions")
    assert members.pop("Table.from_packed") == pe.Table.from_packed
    assert len(members) == 24
    assert members == {name: getattr(pe, name) for name in members}


def test_an_error_from_a_worker_process(stored):
    error = stored("version-1-error")
    assert isinstance(error, MemoryError)
    assert isinstance(error, ValueError)
    assert "more than this machine can hold" in str(error)
