"""Files that torch and gguf write."""

import argparse
import os
import sys
import zipfile

import gguf
import numpy as np
import pytest
import torch
from commands import MATRIX, contents, refusal, run, write
from helpers import run_python
from numpy.testing import assert_array_equal

import pyembed as pe

pytestmark = pytest.mark.slow

WEIGHT = torch.from_numpy(MATRIX)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values_from(source):
    run(f"quantize {source} out --format fp32")
    return {name: table.dequantize() for name, table in pe.load("out").items()}


@pytest.mark.parametrize("name", ["m.pt", "m", "m.safetensors"])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_trainers_checkpoint(name, is_zip):
    state = {
        "emb.weight": torch.nn.Parameter(WEIGHT.bfloat16()),
        "item_emb": WEIGHT.T,
        "wte.weight": WEIGHT.to(torch.float8_e4m3fn if is_zip else torch.int8),
        "wte.weight_scale": torch.tensor(0.5),
    }
    stored = {"epoch": 3, "model": state, "optimizer": {"state": {0: {"exp_avg": WEIGHT}}}}
    stored["loop"] = stored
    torch.save(stored, name, _use_new_zipfile_serialization=is_zip)
    values = values_from(name)
    assert list(values) == ["model.emb.weight", "model.item_emb", "model.wte.weight"]
    assert_array_equal(values["model.emb.weight"], WEIGHT.bfloat16().float())
    assert_array_equal(values["model.item_emb"], MATRIX.T)
    assert_array_equal(values["model.wte.weight"], state["wte.weight"].float() / 2)


@pytest.mark.parametrize(
    ("name", "stored", "keys"),
    [
        ("words", ["tea", "rye"], ["tea", "rye"]),
        ("ids", (7, 5), [7, 5]),
        ("ids", [2**63 + 5, 7], [2**63 + 5, 7]),
        ("tokens", ["\0", "a"], ["\0", "a"]),
        ("index_to_id", {1: 10, 0: 20}, [20, 10]),
        ("vocab", {"rye": 1, "tea": 0}, ["tea", "rye"]),
    ],
)
def test_keys_in_a_list_or_a_dict(name, stored, keys):
    torch.save({"embeddings": WEIGHT[:2], name: stored}, "m.pt")
    assert contents(pe.read("m.pt")) == dict(zip(keys, MATRIX[:2].tolist(), strict=True))


def test_keys_that_are_in_doubt():
    torch.save({"embeddings": WEIGHT[:3], "index_to_id": {0: 2, 1: 0, 2: 1}}, "m.pt")
    assert "from rows or to them" in refusal("quantize m.pt out --format fp32")
    torch.save({"embeddings": WEIGHT[:2], "itos": ["tea", "rye"]}, "m.pt")
    with pytest.warns(UserWarning, match="no keys are stored.*itos"):
        pe.read("m.pt")
    assert list(contents(pe.read("m.pt", key="itos"))) == ["tea", "rye"]


def test_a_bare_tensor_and_a_quantised_one():
    torch.save(WEIGHT, "items.pt")
    assert_array_equal(values_from("items.pt")["items"], MATRIX)
    packed = torch.quantize_per_tensor(WEIGHT, 0.1, 3, torch.qint8)
    torch.save({"emb": packed}, "q.pt")
    assert_array_equal(values_from("q.pt")["emb"], packed.dequantize())


def test_a_folder_of_bin_files_with_tied_tables():
    os.mkdir("m")
    tied = dict.fromkeys(["shared.weight", "encoder.embed_tokens.weight"], WEIGHT)
    torch.save(tied, "m/part.bin")
    torch.save(argparse.Namespace(), "m/training_args.bin")
    write({"m/pytorch_model.bin.index.json": {"weight_map": dict.fromkeys(tied, "part.bin")}})
    assert_array_equal(values_from("m")["shared.weight"], MATRIX)
    first, second = pe.load("out").values()
    assert first is second
    torch.save({"wte.weight": -WEIGHT}, "m/pytorch_model.bin")
    assert_array_equal(values_from("m")["wte.weight"], -MATRIX)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "extra", [MakesAFolder(), torch.nn.Embedding(2, 2)], ids=["call", "module"]
)
def test_code_in_a_checkpoint_is_not_run(extra, is_zip):
    torch.save({"emb": WEIGHT, "extra": extra}, "m.pt", _use_new_zipfile_serialization=is_zip)
    line = refusal("quantize m.pt out --format int8")
    assert "only tensors are safe to load" in line
    assert "weights_only" not in line


@pytest.mark.parametrize(
    "tensor",
    [WEIGHT.to("meta"), WEIGHT.to_sparse(), WEIGHT.cfloat()],
    ids=["meta", "sparse", "complex"],
)
def test_tensors_without_plain_values_are_refused(tensor):
    torch.save({"emb.weight": tensor, "head.weight": WEIGHT}, "m.pt")
    assert "'emb.weight' holds" in refusal("quantize m.pt out --format int8")


def write_gguf(kind, **options):
    stored = gguf.quantize(MATRIX, kind)
    writer = gguf.GGUFWriter("m.gguf", "llama", **options)
    writer.add_tensor("position_embd.weight", MATRIX)
    writer.add_tensor("token_embd.weight", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf.dequantize(stored, kind)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1"])
def test_gguf(kind):
    expected = write_gguf(gguf.GGMLQuantizationType[kind])
    (values,) = values_from("m.gguf").values()
    assert_array_equal(values, expected)
    assert np.abs(values - MATRIX).max() < 0.5


def test_a_split_gguf_model():
    write_gguf(gguf.GGMLQuantizationType.F32, split_max_tensors=1)
    assert_array_equal(values_from("m-00001-of-00002.gguf")["token_embd.weight"], MATRIX)
    os.remove("m-00002-of-00002.gguf")
    assert "00002.gguf is missing" in refusal("quantize m-00001-of-00002.gguf out --format int8")


@pytest.mark.skipif(sys.platform != "linux", reason="limits the memory as Linux does")
def test_a_checkpoint_that_is_larger_than_memory():
    with torch.serialization.skip_data():  # which leaves holes in the file
        torch.save({"huge": torch.empty(2**30), "emb.weight": torch.empty(4, 4)}, "m.pt")
    code = """
        import resource, torch, pyembed
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        print(pyembed.read("m.pt")["emb.weight"].shape)
    """
    assert run_python(code, PYTHONPATH=os.path.dirname(pe.__path__[0])).stdout == "(4, 4)\n"


def test_a_checkpoint_that_was_zipped_again():
    torch.save({"first": WEIGHT[:1] + 1, "emb": WEIGHT[5:, 3:]}, "old.pt")
    with zipfile.ZipFile("old.pt") as old, zipfile.ZipFile("m.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_array_equal(values_from("m.pt")["emb"], MATRIX[5:, 3:])


@pytest.mark.parametrize(("name", "package"), [("m.gguf", "gguf"), ("m.pt", "torch")])
def test_a_truncated_file_and_a_missing_package(name, package, monkeypatch):
    write_gguf(gguf.GGMLQuantizationType.Q8_0)
    torch.save(WEIGHT, "m.pt")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, package, None)
        assert f"pip install {package}" in refusal(f"quantize {name} out --format int8")
    os.truncate(name, os.path.getsize(name) - 100)
    assert name in refusal(f"quantize {name} out --format int8")
