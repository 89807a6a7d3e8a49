"""`pyembed.read`, on arrays with keys beside them, on parts and on our own files."""

import io
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import MATRIX, TEA_AND_RYE, contents, refusal, run, write
from helpers import run_python
from numpy.testing import assert_array_equal

import pyembed as pe
from pyembed._interchange import conversion

VALUES = np.float32(list(TEA_AND_RYE.values()))
IMPORTED_FROM = os.path.dirname(pe.__path__[0])


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(conversion, "_VALUES_PER_STEP", 64 * 70)


def as_fvecs(matrix):
    return np.c_[np.full(len(matrix), matrix.shape[1], "i4"), matrix.view("i4")].tobytes()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["U", "S"])
def test_words_beside_vectors(save, dtype):
    save("t.npz", vectors=VALUES, words=np.array(["tea", "rye"], dtype), counts=[3, 3])
    assert contents(pe.read("t.npz")) == TEA_AND_RYE


def test_other_arrays_beside_vectors():
    np.savez("t.npz", vectors=VALUES, names=["tea", "rye"])
    with pytest.warns(UserWarning, match="names"):
        assert list(pe.read("t.npz")) == ["vectors"]
    assert contents(pe.read("t.npz", key="names")) == TEA_AND_RYE
    np.savez("t.npz", vectors=VALUES, words=np.array(["tea", "rye"], object))
    assert "dtype=str" in refusal("quantize t.npz out --format fp32")
    write({"t": {"user_emb": MATRIX, "user_ids": np.arange(300) // 2, "item_emb": VALUES}})
    assert "repeats 0 in row 1" in refusal("quantize t out --format fp32")
    with pytest.warns(UserWarning, match="repeated keys"):
        found = pe.read("t", key="user_ids")
    assert_array_equal(found["user_emb"], MATRIX[::2])
    assert_array_equal(found["item_emb"], VALUES)


def test_fvecs():
    write({"t.fvecs": as_fvecs(MATRIX), "t": as_fvecs(MATRIX)})
    assert_array_equal(pe.read("t.fvecs")["t"], MATRIX)
    assert "--source-format" in refusal("quantize t out --format fp32")
    assert_array_equal(pe.read("t", source_format="fvecs")["t"], MATRIX)
    for content, cause in [
        (as_fvecs(MATRIX)[:-4], "truncated"),
        (as_fvecs(VALUES) + as_fvecs(MATRIX[:1, :5]), "row 2: it has 5 values"),
        (b"\xff" * 8, "starts with a width"),
        (b"", "empty"),
    ]:
        write({"t.fvecs": content})
        assert cause in refusal("quantize t.fvecs out --format fp32")


@pytest.mark.parametrize("suffix", ["npy", "npz", "fvecs"])
def test_parts_of_a_matrix(suffix):
    os.mkdir("t")
    parts = np.split(np.arange(300), np.arange(1, 12) * 23)
    for number, rows in enumerate(parts):
        if (name := f"t/shard_{number}.{suffix}").endswith("fvecs"):
            write({name: as_fvecs(MATRIX[rows])})
        elif suffix == "npy":
            np.save(name, MATRIX[rows])
        else:
            np.savez(name, t=MATRIX[rows], ids=rows)
    assert contents(pe.read("t")) == dict(enumerate(MATRIX.tolist()))
    np.save("t/shard_12.npy", VALUES)
    cause = "cannot follow" if suffix == "npy" else "not the parts of one table"
    assert cause in refusal("quantize t out --format fp32")


def test_a_table_file_keeps_all_else_that_it_holds():
    keys, counts = pe.Vocabulary(np.arange(300) * 7), np.arange(5)
    batch = pe.TableBatch({"a": MATRIX, "b": VALUES}, index_remapping={"a": keys})
    pe.save("t", {"w": MATRIX, "same": MATRIX, "n": counts, "batch": batch}, metadata={"by": "me"})
    run("quantize t out --format int4")
    assert pe.read_metadata("out") == {"by": "me"}
    write({"copy": Path("t").read_bytes()})
    in_memory = pe.read("copy", "int4")
    write({"copy": b""})  # which nothing may depend on now
    for found in pe.load("out"), in_memory:
        assert list(found) == ["w", "same", "n", "batch"]
        assert found["w"] is found["same"]
        assert_array_equal(found["n"], counts)
        assert list(found["batch"].vocabularies["a"]) == list(keys)
        for table in found["w"], found["batch"].tables["a"]:
            assert_array_equal(table.packed, pe.quantize(MATRIX, "int4").packed)
    run("quantize t out --format w=int8 --ignore n")
    found = pe.load("out")
    assert list(found) == ["w", "same", "batch"]
    assert [table.format for table in found["batch"].tables.values()] == ["int8", "fp32"]
    assert "is the source" in refusal("quantize t ./t --format int8")


def test_a_training_checkpoint():
    batch = pe.TableBatch({"a": MATRIX.copy()})
    pe.save("t", {"batch": batch, "optimizer": pe.Optimizer(batch, "adam")})
    assert "--ignore 'optimizer'" in run("quantize t out --format int8")
    assert pe.load("out")["batch"].tables["a"].format == "int8"
    assert isinstance(pe.load("out")["optimizer"], pe.Optimizer)
    assert list(pe.read("t", "int8", ignore="optimizer")) == ["batch"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"format": "int3"}, ValueError),
        ({"format": {1: "int8"}}, TypeError),
        ({"tensors": [1]}, TypeError),
        ({"key": 0}, TypeError),
        ({"key": "absent"}, ValueError),
        ({"source_format": "xlsx"}, ValueError),
        ({"encoding": "rot13"}, ValueError),
    ],
)
def test_bad_arguments_are_named(options, error):
    np.save("t.npy", VALUES)
    with pytest.raises(error, match=next(iter(options))):
        pe.read("t.npy", **options)


def test_reading_and_exporting_are_imported_when_they_are_used():
    code = "import sys, pyembed; print('pyembed._interchange' in sys.modules)"
    assert run_python(code, PYTHONPATH=IMPORTED_FROM).stdout == "False\n"
    assert pickle.loads(pickle.dumps([pe.read, pe.export])) == [pe.read, pe.export]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    for action in lambda: pe.export("t.npy", MATRIX), lambda: pe.read("t.npy"):
        monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
        screen.isatty = lambda: is_terminal
        action()
        assert ("0%" in screen.getvalue()) == is_terminal


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npy", "npz", "safetensors", "bin"])
def test_memory_beyond_the_result_stays_flat(suffix):
    row, peaks = np.tile(MATRIX[0], 8), []
    spelt = ",".join(map("{:.2f}".format, row))
    for count in 10_000, 100_000:  # the values grow by 184 MB
        if suffix in ("csv", "jsonl"):
            line = spelt if suffix == "csv" else f'{{"v": [{spelt}]}}'
            write({f"t.{suffix}": f"{line}\n".encode() * count})
        else:
            keys = range(count) if suffix == "bin" else None
            pe.export(f"t.{suffix}", np.broadcast_to(row, (count, 512)), keys)
        code = f"""
            import pyembed, re
            result = next(iter(pyembed.read("t.{suffix}", "fp16").values()))
            peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())
            print(1024 * int(peak[1]) - result.nbytes)
        """
        peaks.append(int(run_python(code, PYTHONPATH=IMPORTED_FROM).stdout))
    assert peaks[1] - peaks[0] < 50e6
