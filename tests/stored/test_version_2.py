"""The pickles and files that `0300b8e` wrote. They must keep opening, with the meaning of then."""

import pickle

import numpy as np
import pytest
import reference
from helpers import ROOT
from numpy.testing import assert_allclose, assert_array_equal
from reference import KINDS

import pyembed as pe

MATRIX = np.arange(-7, 8).reshape(3, 5) / 4
W = np.float32([[1], [10], [100]]).repeat(4, 1)
MSE_ROWS = [[228, 3, 8, 62, 35, 197], [164, 3, 207, 44, 178, 175], [144, 3, 8, 62, 230, 56]]
READERS = {
    "pickle": lambda name: unpickle(name),
    "pickled again": lambda name: pickle.loads(pickle.dumps(unpickle(name))),
    "file": lambda name: pe.load(file_of(name)),
    "reference to a file": lambda name: unpickle("mapped"),
}


def unpickle(name):
    with open(f"version-2-{name}.pickle", "rb") as file:
        return pickle.load(file)


def file_of(name):
    return f"version-2-{name if name == 'optimizers' else 'objects'}.safetensors"


@pytest.fixture(autouse=True)
def in_the_data_folder(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/data")  # mapped tables name their file from here


@pytest.fixture(params=[*READERS, "saved again"])
def stored(request, tmp_path):
    def saved_again(name):
        pe.save(tmp_path / "again", pe.load(file_of(name)))
        return pe.load(tmp_path / "again")

    return READERS.get(request.param, saved_again)


def test_tables_of_every_format():
    tables = unpickle("tables")
    for fmt, layout in KINDS:
        table = tables[f"{fmt}-{layout}"]
        assert (table.shape, table.format, table.layout) == ((3, 5), fmt, layout)
        assert_array_equal(table.packed, reference.encode(MATRIX, fmt, layout))
    assert_array_equal(tables["live slice"].packed, tables["int8-torch"].packed[1:])


def test_tables_with_settings(stored):
    tables = stored("tables")
    assert (tables["e5m2"].exponent_bits, tables["e5m2"].exponent_bias) == (5, 15)
    assert_array_equal(tables["e5m2"].dequantize(), MATRIX)
    assert (tables["mse"].format, tables["mse"].packed.tolist()) == ("int2", MSE_ROWS)
    assert_array_equal(tables["live"].packed, reference.encode(MATRIX, "int8", "torch"))


def test_vocabularies(stored):
    keys = stored("keys")
    assert keys["words"].rows(["é", "tea", "rye"]).tolist() == [2, 0, 1]
    assert keys["ids"].rows([2, 2**40, -5]).tolist() == [2, 0, 1]
    assert keys["unsigned"].keys().tolist() == [2**63 + 5, 7]
    assert keys["empty"].extend(["oat"]).tolist() == [0]


@pytest.mark.parametrize("source", ["pickle", "file"])
def test_a_vocabulary_and_a_live_table_still_serve_and_can_become_a_collection(source):
    keys = unpickle("keys") if source == "pickle" else pe.load(file_of("keys"), live=True)
    assert type(keys["rows"]) is pe.LiveTable
    keys["rows"].update(0, np.full(4, 2))
    assert keys["pair"]({"item": [["tea"], ["é", "z"]]})[:, 0].tolist() == [2, 50]
    items = pe.Collection.from_table(keys["rows"], keys["words"])
    items.upsert("oat", np.full(4, 1000))
    assert pe.embedding_bag([["oat", "tea"]], items)[0, 0] == 501


def test_a_batch_that_had_the_default_on_missing_still_prunes(stored):
    bags = {"a": [[1, -1]], "b": [[0, 1]], "c": [[2**40, 9]], "d": [[2, 9]], "e": [["tea", "z"]]}
    pooled = stored("batches")["default"](bags)
    assert (pooled.dtype, pooled[0, ::4].tolist()) == (np.float16, [5, 50, 5, 50, 0.5])


def test_a_batch_keeps_its_counts():
    assert unpickle("batches")["default"].missing_counts == dict.fromkeys("abcde", 1)


def test_a_batch_with_policies(stored):
    lookup = stored("batches")["policies"]
    bags = {"a": [[2, 9]], "b": [[-5]], "c": [[2, 9]], "d": [[-5, 2, 9]]}
    assert lookup(bags)[0, ::4].tolist() == [100, 10, 50.5, 100]
    with pytest.raises(KeyError):
        lookup(bags | {"b": [[9]]})


@pytest.mark.parametrize("source", ["pickle", "pickled again", "file"])
@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad", "adam", "half"])
def test_an_optimizer_goes_on_as_it_would_have(source, name):
    optimizer = READERS[source]("optimizers")[name]
    assert (optimizer.steps, optimizer.learning_rate) == (2, 0.25)
    for step in 2, 3:
        bags = {"item": [[0, 1, -1], [step % 3]], "again": [[10, 99], [20, 30]]}
        optimizer.step(np.cos(np.arange(20).reshape(2, 10) + step), bags)
    rows = optimizer.lookup({"item": [0, 1, 2], "again": [30, 20, 10]})
    with np.load("version-2-resumed.npz") as resumed:
        assert_allclose(rows, np.tile(resumed[name], 2), atol=1e-3 if name == "half" else 1e-6)


def test_a_reference_needs_the_same_rows_but_not_the_same_file(tmp_path, monkeypatch):
    name, whole = file_of("mapped"), pe.load(file_of("mapped"))
    with open("version-2-mapped.pickle", "rb") as file:
        pickled = file.read()
    monkeypatch.chdir(tmp_path)
    pe.save(name, whole)
    table = pickle.loads(pickled)["mse"]
    pe.save(name, whole | {"mse": pe.quantize(MATRIX, "int2")})
    with pytest.raises(ValueError, match="replaced or damaged since table 'mse' was loaded"):
        pickle.loads(pickled)
    assert table.packed.tolist() == MSE_ROWS


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", ["version-1.safetensors", "version-2-objects.safetensors"])
def test_old_files_are_checked(tmp_path, name, mmap):
    with open(name, "rb") as file:
        whole = bytearray(file.read())
    assert pe.load(name, mmap=mmap)
    whole[-1] ^= 1
    (tmp_path / name).write_bytes(whole)
    with pytest.raises(ValueError, match="is damaged: the checksum is wrong"):
        pe.load(tmp_path / name, mmap=mmap)


def test_arrays_and_metadata():
    assert pe.load(file_of("bias"))["bias"].tolist() == [1, 2, 3]
    assert pe.read_metadata(file_of("bias")) == {"by": "0300b8e"}


def test_public_functions_and_classes():
    members = unpickle("functions")
    assert members.pop("Table.from_packed") == pe.Table.from_packed
    assert len(members) == 31
    assert members == {name: getattr(pe, name) for name in members}


@pytest.mark.parametrize(
    ("name", "kinds", "words"),
    [
        ("too large", (MemoryError, ValueError), "more than this machine can hold"),
        ("missing id", (KeyError, IndexError), "has no row in table 0"),
        ("missing feature", (KeyError, ValueError), "lacks the feature 'b'"),
        ("repeated key", (ValueError,), "keys[1] repeats keys[0]"),
        ("bad index", (IndexError,), "out of range"),
    ],
)
def test_errors_from_worker_processes(name, kinds, words):
    error = unpickle("errors")[name]
    assert all(isinstance(error, kind) for kind in kinds)
    assert words in str(error)
