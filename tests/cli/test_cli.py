import json
import os
import signal
import sys

import helpers
import numpy as np
import pytest
from commands import MATRIX, refusal, run, write, write_shards
from helpers import run_python
from numpy.testing import assert_array_equal
from reference import BF16, FORMATS
from safetensors.numpy import save_file

import pyembed as pe
from pyembed._interchange import conversion

IMPORTED_FROM = os.path.dirname(pe.__path__[0])
SMALL = "bench --num-tables 3 --num-embeddings 50 --batch-size 4 --iters 3"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(conversion, "_VALUES_PER_STEP", 64 * 70)


def test_info():
    assert pe.get_isa() in run("info")


@pytest.mark.parametrize(
    "options",
    [
        *(f"--weights-precision {format}" for format in FORMATS),
        "--pooling max --mixed --alpha 1.2 --reuse 0.5 --output-dtype bf16",
        "--pooling mean --weighted --index-remapping --warmup-runs 1 --isa SCALAR --threads 3",
        "--weights-precision fp8 --fp8-exponent-bits 5 --fp8-exponent-bias 40",
    ],
)
def test_bench_options(options):
    assert "GB/s" in run(f"{SMALL} {options}")


@pytest.mark.parametrize(("pooling", "results"), [("sum", 1), ("none", 20)])
def test_bench_counts_bytes_as_fbgemm_does(pooling, results):
    record = json.loads(run(f"{SMALL} --json --pooling {pooling}"))
    assert record["bytes_per_batch"] == 3 * 4 * 128 * (20 * 0.5 + results * 2)
    assert record["gb_per_second"] == pytest.approx(
        record["bytes_per_batch"] / record["median_us"] / 1e3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--pooling summ", "'summ' is not one of"),
        ("--isa mmx", "--isa='mmx'"),
        ("--num-embeddings 2000000000 --num-tables 9999", "of memory"),
        ("--pooling none --weighted", "--weighted"),
        ("--alpha nan", "finite"),
    ],
)
def test_bench_errors(options, message):
    assert message in run(f"bench {options}", fails=True)


def test_inspect():
    pe.save("t", {"item": pe.quantize(MATRIX, "int4"), "\x1b[2J": MATRIX[:1]})
    listing = run("inspect t --verify")
    assert "item 300 64 int4 torch 10.8kB ok" in " ".join(listing.split())
    assert r"'\x1b[2J'" in listing
    with open("t", "r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"junk")
    assert "needs --verify" in run("inspect t")
    assert "wrong for ['item']" in run("inspect t --verify", fails=True)


def test_which_tables_are_obvious():
    tables = [f"sparse.embedding_bags.{n}.weight" for n in ("sentiment", "project_id", "dense")]
    tables += ["transformer.wte.weight", "userEmbedding", "embeddings.word_embeddings.weight"]
    others = [
        "ensemble.0.weight",
        "embeddings.position_embeddings.weight",
        "patch_embed.proj.weight",
    ]
    save_file(dict.fromkeys(tables + others, MATRIX), "model.safetensors")
    run("quantize . out --format int8")
    assert set(pe.load("out")) == set(tables)


def write_model():
    write_shards(
        "model",
        a={"model.embed_tokens.weight": MATRIX.astype(BF16)},
        b={"pos_embed.weight": MATRIX, "head.weight": MATRIX},
    )


def test_quantize_takes_the_obvious_table_from_shards():
    write_model()
    report = run("quantize model out --format int2")
    assert "Taking model.embed_tokens.weight;" in report
    (table,) = pe.load("out").values()
    assert_array_equal(table.packed, pe.quantize(MATRIX.astype(BF16), "int2").packed)


@pytest.mark.parametrize(
    "names", ["head.weight pos_embed.weight", "head.weight --tensor pos_embed.weight"]
)
def test_quantize_takes_named_tables(names):
    write_model()
    report = run(f"quantize model out --format int4 --method mse --tensor {names}")
    expected = pe.quantize(MATRIX, "int4", method="mse")
    assert (
        f"{np.linalg.norm(expected.dequantize() - MATRIX) / np.linalg.norm(MATRIX):.4g}" in report
    )
    assert list(pe.load("out")) == ["head.weight", "pos_embed.weight"]
    assert_array_equal(pe.load("out")["head.weight"].packed, expected.packed)


@pytest.mark.parametrize(
    "stored", [MATRIX, np.asfortranarray(MATRIX, ">f8"), MATRIX[:0]], ids=["plain", "odd", "empty"]
)
def test_quantize_npy(stored):
    np.save("my items.npy", stored)
    assert "mse" not in run(["quantize", "my items.npy", "out", "--format", "int8"])
    assert_array_equal(pe.load("out")["my items"].packed, pe.quantize(stored, "int8").packed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model/b.safetensors out", "choose among these with --tensor:\n  head.weight  (300, 64)"),
        ("model out --tensor nope", "no float matrix 'nope'"),
        ("model model/a.safetensors", "exists and is no table file"),
        ("nan.npy ./nan.npy", "exists and is no table file"),
        ("nan.npy out", "row 250 of matrix"),
        ("nan.npy nowhere/out", "no folder"),
        ("missing.npy out", "no file"),
        ("model/model.safetensors.index.json out", "not safetensors"),
    ],
)
def test_quantize_errors_leave_nothing_behind(arguments, message):
    write_model()
    np.save("nan.npy", np.where(np.arange(300)[:, None] == 250, np.nan, MATRIX))
    assert message in run(f"quantize {arguments} --format int4", fails=True)
    assert sorted(os.listdir()) == ["model", "nan.npy"]


def test_an_interrupt_leaves_no_partial_file(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    np.save("w.npy", MATRIX)
    monkeypatch.setattr(os, "fsync", interrupt)
    assert "Aborted" in run("quantize w.npy out --format int4", fails=True)
    assert os.listdir() == ["w.npy"]


@pytest.mark.parametrize("has_unnamed_files", [True, False])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_half_way_leaves_nothing(name, has_unnamed_files):
    np.save("w.npy", MATRIX)
    code = f"""
        import os, signal
        from pyembed._files import replacing
        from pyembed.cli import main
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        if not {has_unnamed_files}:
            replacing._open_unnamed = lambda *_: None
        os.fsync = lambda _: signal.raise_signal(signal.{name})
        main("quantize w.npy out --format int4".split())
    """
    done = run_python(code, check=False, PYTHONPATH=IMPORTED_FROM)
    assert done.returncode == (1 if name == "SIGINT" else 128 + getattr(signal, name))
    assert "Traceback" not in done.stderr
    assert os.listdir() == ["w.npy"]


def test_a_hang_up_does_not_stop_a_command_under_nohup(monkeypatch):
    np.save("w.npy", MATRIX)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run("quantize w.npy out --format int4")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert list(pe.load("out")) == ["w"]


@pytest.mark.parametrize(
    "dest", ["results/", "results/.", "folder", "loop", "loop/out", "w.npy/out", "pipe", "x" * 300]
)
def test_odd_destinations_are_refused_by_name(dest):
    np.save("w.npy", MATRIX)
    os.mkdir("folder")
    os.symlink("loop", "loop")
    os.mkfifo("pipe")
    line = refusal(f"quantize w.npy {dest} --format int4")
    assert dest in line
    assert "partial" not in line


def test_a_full_disk_is_reported_by_the_destination():
    np.save("w.npy", MATRIX)
    code = """
        import resource
        from pyembed.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        main("quantize w.npy out --format int4".split())
    """
    done = run_python(code, check=False, PYTHONPATH=IMPORTED_FROM)
    assert done.stderr == "Error: cannot save out: File too large\n"
    assert os.listdir() == ["w.npy"]


HOSTILE = "\x1b]2;x\x07\n\x9b\u202e"


def with_header(tensors):
    header = json.dumps(tensors).encode()
    return len(header).to_bytes(8, "little") + header + bytes(4)


@pytest.mark.parametrize(
    "files",
    [
        {"m/model.safetensors": with_header({"w": {"dtype": HOSTILE}})},
        {
            "m/model.safetensors": with_header(
                {HOSTILE: {"dtype": "F32", "shape": [1], "data_offsets": [1, 5]}}
            )
        },
        {"m/model.safetensors": {f"emb{HOSTILE}": MATRIX * np.nan}},
        {"m/model.safetensors.index.json": {"weight_map": {"emb": HOSTILE}}},
        {f"m/a{HOSTILE}.safetensors": {"w": MATRIX}, "m/b.safetensors": {"w": MATRIX}},
    ],
    ids=["dtype", "name in the header", "name of a table", "shard", "file"],
)
def test_text_from_a_file_is_escaped(files):
    write(files)
    assert r"\x1b]2;x" in refusal("quantize m out --format int4").replace("\\\\", "\\")
    refusal("inspect m/model.safetensors")


def test_choices_are_escaped():
    write({"m": {HOSTILE: MATRIX, "b": MATRIX}})
    assert "\x1b" not in run("quantize m out --format int4", fails=True)


@pytest.mark.parametrize("format", ["int2", "int4", "fp8"])
@pytest.mark.parametrize("method", ["auto", "minmax", "mse"])
def test_the_command_gives_what_the_function_does(format, method):
    values = MATRIX * np.geomspace(1e-5, 1e-4, 300, dtype="f4")[:, None]
    np.save("w.npy", values)
    run(f"quantize w.npy out --format {format}" + f" --method {method}" * (method != "auto"))
    table, expected = pe.load("out")["w"], pe.quantize(values, format, method=method)
    assert_array_equal(table.packed, expected.packed)
    assert (table.method, table.exponent_bias) == (method, expected.exponent_bias)


@pytest.mark.parametrize(
    "content", [b"", b"tea 1 2\n", {"users": MATRIX}], ids=["empty", "text", "tensors"]
)
@pytest.mark.parametrize("dest", ["users", "link"])
def test_only_a_table_file_is_replaced(content, dest):
    np.save("items.npy", MATRIX)
    write({"users": content})
    os.symlink("users", "link")
    assert f"{dest} exists and is no table file" in refusal(
        f"quantize items.npy {dest} --format int8"
    )
    pe.save("users", {"old": MATRIX})
    run(f"quantize items.npy {dest} --format int8")
    assert list(pe.load("users")) == ["items"]


@pytest.mark.parametrize("variable", ["PYEMBED_ISA", "PYEMBED_NUM_THREADS", "PYEMBED_TUNING"])
def test_a_bad_variable_gets_one_line(variable):
    write({"bin/pyembed": b"from pyembed.cli import main\nmain()"})
    for start in ["-m", "pyembed"], ["bin/pyembed"]:
        settings = {variable: "?", "PYTHONPATH": IMPORTED_FROM}
        done = helpers.run(sys.executable, *start, "info", check=False, **settings)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1
        assert line.startswith(f"Error: {variable}='?'")


def test_a_format_for_each_tensor():
    write({"m": dict.fromkeys(["user_emb", "item_emb", "item_tag_emb", "head", "other"], MATRIX)})
    run("quantize m out --format item*=INT4 --format fp16 --format item_emb=int2 --format head=fp8")
    formats = {"item_emb": "int2", "item_tag_emb": "int4", "user_emb": "fp16", "head": "fp8"}
    assert {name: table.format for name, table in pe.load("out").items()} == formats
    for name, table in pe.load("out").items():
        assert_array_equal(table.packed, pe.quantize(MATRIX, formats[name]).packed)
    assert "matches no table" in refusal("quantize m out --format int8 --format usr*=int4")
    assert "'user_emb' in m has no format" in refusal("quantize m out --format item*=int4")
    assert "'int3' is not one of" in run("quantize m out --format head=int3", fails=True)


def neighbors(arguments):
    return [line.split() for line in run(f"neighbors t {arguments}").splitlines()]


POINTS = np.float32([[1, 0], [2, 0], [1, 1], [-1, 0], [1, 0]])


@pytest.mark.parametrize("keys", [["-a", "7", "\x1b", "d"], [-5, 7, 2**40, 0]])
def test_neighbors_by_key(keys):
    pe.save("t", {"w": POINTS, "keys": pe.Vocabulary(keys)})  # the last row has no key
    names = [repr(key) if key == "\x1b" else str(key) for key in keys]
    assert neighbors(keys[0]) == [
        ["key", "cosine"],
        [names[1], "1.0000"],
        [names[2], "0.7071"],
        [names[3], "-1.0000"],
    ]
    assert neighbors("7 -k 1 --metric l2")[1:] == [[names[0], "1.0000"]]
    assert "no vector for the key '8'" in refusal("neighbors t 8")


def test_neighbors_by_row_and_among_several_tables():
    pe.save("t", {"a": POINTS, "b": POINTS[:3]})
    assert neighbors("2 --table b --metric dot")[1:] == [["1", "2.0000"], ["0", "1.0000"]]
    assert "--table must name one of the tables in t: ['a', 'b']" in refusal("neighbors t 1")
    assert "one of its 3 row numbers" in refusal("neighbors t 3 --table b")
    pe.save("t", pe.load("t") | {"keys": pe.Vocabulary(list("xyz"))})
    assert neighbors("x --table b")[1] == ["y", "1.0000"]
    assert "give --vocabulary one of ['keys']" in refusal("neighbors t x --table a")
    assert neighbors("z --table a --vocabulary keys")[1] == ["x", "0.7071"]
