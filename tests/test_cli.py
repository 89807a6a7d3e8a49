import json
import os

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from reference import BF16, FORMATS
from safetensors.numpy import save_file

import pyembed as pe
from pyembed.cli import _quantize, main

SMALL = "bench --num-tables 3 --num-embeddings 50 --batch-size 4 --iters 3"
MATRIX = np.random.default_rng(0).standard_normal((300, 64), "f4")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_quantize, "_VALUES_PER_STEP", 64 * 70)


def run(command, fails=False):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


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
    assert "not checked" in run("inspect t")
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


def write_shards():
    os.mkdir("model")
    save_file({"model.embed_tokens.weight": MATRIX.astype(BF16)}, "model/a.safetensors")
    save_file({"pos_embed.weight": MATRIX, "head.weight": MATRIX}, "model/b.safetensors")
    shards = {"model.embed_tokens.weight": "a", "pos_embed.weight": "b", "head.weight": "b"}
    with open("model/model.safetensors.index.json", "w") as index:
        json.dump({"weight_map": {n: f"{s}.safetensors" for n, s in shards.items()}}, index)


def test_quantize_takes_the_obvious_table_from_shards():
    write_shards()
    report = run("quantize model out --format int2")
    assert "Taking model.embed_tokens.weight;" in report
    assert "--method mse would cut" in report
    (table,) = pe.load("out").values()
    assert_array_equal(table.packed, pe.quantize(MATRIX.astype(BF16), "int2").packed)


@pytest.mark.parametrize(
    "names", ["head.weight pos_embed.weight", "head.weight --tensor pos_embed.weight"]
)
def test_quantize_takes_named_tables(names):
    write_shards()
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
        ("model model/a.safetensors", "part of the source"),
        ("nan.npy ./nan.npy", "part of the source"),
        ("nan.npy out", "row 250 of matrix"),
        ("nan.npy nowhere/out", "no folder"),
        ("missing.npy out", "no file"),
        ("model/model.safetensors.index.json out", "not safetensors"),
    ],
)
def test_quantize_errors_leave_nothing_behind(arguments, message):
    write_shards()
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
