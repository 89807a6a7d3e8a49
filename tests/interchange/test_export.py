"""`pyembed.export` and `pyembed export`."""

import os
import tracemalloc

import numpy as np
import pytest
from commands import MATRIX, contents, files_here, refusal, run, write
from numpy.testing import assert_array_equal
from reference import FORMATS

import pyembed as pe
from pyembed._interchange import exporting

WORDS = [f"wörd\u00a0{number}" for number in range(297)] + ["7", "=1+1", '"']
WITH_KEYS = ["t.parquet", "t.npz", "t.vec", "t.bin"]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(exporting, "_VALUES_PER_STEP", 64 * 70)


@pytest.mark.parametrize("name", WITH_KEYS)
@pytest.mark.parametrize(
    "keys",
    [WORDS, np.arange(-5, 295), np.arange(300, dtype="u8") + 2**63 + 1],
    ids=["str", "i8", "u8"],
)
def test_keys_and_values_come_back(name, keys):
    values = MATRIX * np.geomspace(1e-30, 1e30, 300, dtype="f4")[:, None]
    pe.export(name, values, keys)
    is_spelt = name in ("t.vec", "t.bin") and keys is not WORDS
    found = contents(pe.read(name, key_type="int" if is_spelt else None))
    assert list(found.items()) == list(zip(pe.Vocabulary(keys), values.tolist(), strict=True))


@pytest.mark.parametrize("name", ["t.parquet", "t.npz", "T.NPY", "t.safetensors"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_decoded(name, format):
    table = pe.quantize(MATRIX, format)
    pe.export(name, pe.LiveTable(table) if format == "int8" else table)
    (found,) = pe.read(name).values()
    assert_array_equal(found, table.dequantize())


@pytest.mark.parametrize("name", WITH_KEYS)
def test_no_rows(name):
    pe.export(name, MATRIX[:0], [])
    assert [len(each) for each in pe.read(name).values()] == [0, 0]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        *((name, WORDS, "cannot hold the keys.*keys=False") for name in ("t.npy", "t.safetensors")),
        *(
            (name, [*WORDS[1:], key], "cannot hold the key")
            for name in ("t.vec", "t.bin")
            for key in ("a\nb", "a b", "", "a\0")
        ),
        ("t.npz", [*WORDS[1:], "a\0"], "NUL"),
        ("t.vec", None, "needs a key for each row"),
        ("t.npz", WORDS[1:], "299 keys, but the table has 300 rows"),
        ("t.npz", ["a"] * 300, "'a'"),
        ("t.xlsx", None, "must end in one of .parquet"),
    ],
)
def test_a_refusal_leaves_the_old_file(name, keys, message):
    write({name: b"old"})
    before = files_here()
    with pytest.raises(ValueError, match=message):
        pe.export(name, MATRIX, keys)
    assert files_here() == before


def test_the_command():
    pe.save("f.safetensors", {"w": MATRIX, "words": pe.Vocabulary(WORDS)})
    run("export f.safetensors t.npz")
    assert np.load("t.npz")["key"].tolist() == WORDS
    assert "give --force" in refusal("export f.safetensors t.npz")
    run("export f.safetensors t.npz --force --no-keys")
    assert list(np.load("t.npz")) == ["embedding"]
    assert "give --no-keys" in refusal("export f.safetensors t.npy")
    assert "is the source" in refusal("export f.safetensors f.safetensors --force --no-keys")
    pe.save("f", {"a": MATRIX, "b": -MATRIX})
    assert "--table" in refusal("export f t.npy")
    run("export f t.npy --table b")
    assert_array_equal(np.load("t.npy"), -MATRIX)
    assert sorted(os.listdir()) == ["f", "f.safetensors", "t.npy", "t.npz"]


@pytest.mark.parametrize("name", ["t.npz", "t.bin"])
def test_the_values_are_never_whole_in_memory(name):
    table, keys = pe.quantize(np.tile(MATRIX, (20, 4)), "int2"), pe.Vocabulary(np.arange(6000))
    tracemalloc.start()
    pe.export(name, table, keys)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < os.path.getsize(name) / 5


def test_a_saved_batch_shows_whose_keys_are_whose():
    tables = {name: pe.quantize(MATRIX[:2] + at, "fp32") for at, name in enumerate("abc")}
    remappings = {"a": pe.Vocabulary(["tea", "rye"]), "b": None, "c": {70: 1, 50: 0}}
    pe.save("f", {**tables, "batch": pe.TableBatch(tables, index_remapping=remappings)})
    run("export f a.npz --table a")
    assert list(contents(pe.read("a.npz"))) == ["tea", "rye"]
    run("export f b.npz --table b")
    assert list(contents(pe.read("b.npz"))) == [0, 1]
    assert "--no-keys" in refusal("export f c.npz --table c")
    run("export f c.npz --table c --no-keys")


@pytest.mark.parametrize(
    "others",
    [
        {"b": MATRIX[:4], "first": pe.Vocabulary(["x", "y"])},
        {"item": MATRIX[:3] + 1},
    ],
    ids=["spare rows", "named for another"],
)
def test_an_equal_length_alone_does_not_give_a_table_keys(others):
    pe.save("f", {"user": MATRIX[:3], "item_ids": pe.Vocabulary([5, 6, 7]), **others})
    assert "which vocabulary" in refusal("export f a.npz --table user")


def test_a_long_first_key_comes_back():
    pe.export("k.bin", MATRIX[:2], keys := ["x" * 5000, "b"])
    assert contents(pe.read("k.bin")) == dict(zip(keys, MATRIX[:2].tolist(), strict=True))
