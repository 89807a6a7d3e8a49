import json
import os
import pickle
import signal
import stat
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import W, make_table, run_python
from numpy.testing import assert_array_equal
from reference import BF16, KINDS
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

import pyembed as pe

DATA = Path(__file__).parents[1] / "data"
NOTHING = '{"names":{},"tables":{},"arrays":{},"objects":{}}'


@pytest.fixture
def path(tmp_path):
    file = tmp_path / "tables.safetensors"
    pe.save(file, {"w": pe.quantize(W, "int4")})
    return file


def describe(table):
    exponent = table.exponent_bits, table.exponent_bias
    return table.shape, table.format, table.layout, exponent, table.method, table.packed.tobytes()


@pytest.mark.parametrize("mmap", [False, True])
def test_round_trip(rng, path, mmap):
    tables = {f"{f} {layout}": make_table(rng, f, 13, layout) for f, layout in KINDS[::-1]}
    padded = np.pad(tables["int4 tbe"].packed, [(0, 0), (0, 5)])
    tables |= {
        'ü "名"\n\0': pe.quantize(W / 8, "fp8", exponent_bits=5, exponent_bias=15),
        "mse": pe.quantize(W, "int4", method="mse"),
        "minmax": pe.quantize(W, "int2", method="minmax"),
        "": pe.quantize(W[:0], "int2"),
        "padded and strided": pe.Table.from_packed(padded[::-2], "int4", dim=13, layout="tbe"),
    }
    pe.save(path, tables)
    loaded = pe.load(str(path), mmap=mmap)
    assert list(loaded) == list(tables)
    for name, stored in load_file(path).items():
        assert describe(loaded[name]) == describe(tables[name])
        assert describe(pickle.loads(pickle.dumps(loaded[name]))) == describe(tables[name])
        assert_array_equal(stored, tables[name].packed)


@pytest.mark.parametrize("dtype", ["f4", "f2", BF16], ids=str)
def test_float_matrices_are_saved_as_they_are_and_aligned(path, dtype):
    pe.save(path, {"naïve": W.astype(dtype)[:, 2:]})
    table = pe.load(path, mmap=True)["naïve"]
    assert_array_equal(table.dequantize(), W[:, 2:])
    assert table.packed.ctypes.data % 64 == 0


def test_no_tables(path):
    pe.save(path, {})
    assert pe.load(path) == {}


def test_version_1_files_and_pickles_still_open():
    """These files were written once and must never be written again."""
    matrix = np.arange(-7, 8).reshape(3, 5) / 4
    tables = pe.load(DATA / "version-1.safetensors")
    assert list(tables) == [f"{f}-{layout}" for f, layout in KINDS]
    for table, (fmt, layout) in zip(tables.values(), KINDS, strict=True):
        assert (table.shape, table.format, table.layout) == ((3, 5), fmt, layout)
        assert_array_equal(table.packed, reference.encode(matrix, fmt, layout))
    lookup = pickle.loads((DATA / "version-1.pickle").read_bytes())
    assert lookup([99, 0], [0, 1, 2])[0].tolist() == [100] * 8 + [1000] * 8


def test_a_file_may_be_saved_over_itself_and_through_a_link(path, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(path)
    path.chmod(0o640)
    pe.save(link, pe.load(link) | {"more": W})
    assert list(pe.load(path)) == ["w", "more"]
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o640)


def test_new_files_get_the_usual_permissions(path, tmp_path):
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode


@pytest.mark.parametrize("killed", [False, True], ids=["disk full", "killed"])
def test_a_failed_save_leaves_the_old_file(path, killed):
    before = path.read_bytes()
    code = f"""
        import resource, signal, numpy as np, pyembed as pe
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        pe.save({str(path)!r}, {{"big": np.ones((1000, 100), "f4")}})
    """
    done = run_python(code, check=False)
    assert path.read_bytes() == before
    if killed:
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "OSError: cannot save" in done.stderr
        assert os.listdir(path.parent) == [path.name]


def test_every_truncation_is_refused(path):
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"tables\.safetensors is truncated"):
            pe.load(path)


@pytest.mark.parametrize(
    ("metadata", "fields", "message"),
    [
        ({"pyembed.version": "4"}, {}, "upgrade pyembed"),
        ({"pyembed.contents": "{"}, {}, "unreadable"),
        ({"pyembed.contents": NOTHING}, {}, r"lists \[\] but holds \['w'\]"),
        ({}, {"method": "best"}, "method must be one of"),
        ({}, {"dim": 100}, "table 'w', rows are 8 bytes long"),
        ({}, {"rows": 5}, "5 rows"),
        ({}, {"format": "int3"}, "format must be one of"),
        ({}, {"layout": "tbe"}, "fails its checksum"),
    ],
)
def test_inconsistent_and_newer_files(path, metadata, fields, message):
    with safe_open(path, "numpy") as file:
        stored = file.metadata()
    contents = json.loads(stored["pyembed.contents"])
    contents["tables"]["w"] |= fields
    save_file(load_file(path), path, stored | {"pyembed.contents": json.dumps(contents)} | metadata)
    with pytest.raises(ValueError, match=message):
        pe.load(path)


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"w": None},
        {"__metadata__": {"a": 1}},
        {"__metadata__": {"a": "\udc80"}},
        {"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 8]}},
        {"w": {"dtype": "U8", "shape": [-2, -4], "data_offsets": [0, 8]}},
        {"w": {"dtype": "U8", "shape": [8.0], "data_offsets": [0, 8]}},
        {"w": {"dtype": "U8", "shape": [4], "data_offsets": [4, 8]}},
        {"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}},
        {name: {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]} for name in "ab"},
    ],
)
def test_a_header_that_does_not_describe_the_file(path, header):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(ValueError, match=r"tables\.safetensors is "):
        pe.load(path)
    with pytest.raises(SafetensorError):
        safe_open(path, "numpy")


def test_a_checkpoint_is_not_a_table_file(path):
    save_file({"w": W}, path)
    with pytest.raises(ValueError, match="pyembed quantize"):
        pe.load(path)


@pytest.mark.parametrize(
    ("tables", "error", "message"),
    [
        ([W], TypeError, "mapping"),
        ({1: W}, TypeError, "strings"),
        ({"__metadata__": W}, ValueError, "cannot store the name"),
        ({"\udc80": W}, ValueError, "cannot store the name"),
        ({"w": W.astype("f8")}, TypeError, r"tables\['w'\]"),
    ],
)
def test_bad_tables_leave_the_file_alone(path, tables, error, message):
    with pytest.raises(error, match=message):
        pe.save(path, tables)
    assert list(pe.load(path)) == ["w"]


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        pe.save(tmp_path / "a" / "b", {})
    with pytest.raises(ValueError, match="not a regular file"):
        pe.save(tmp_path, {})
    with pytest.raises(FileNotFoundError):
        pe.load(tmp_path / "a")
    with pytest.raises(TypeError, match="path"):
        pe.load(3)
