"""`pyembed quantize` takes the right values from a checkpoint, and leaves it whole."""

import bz2
import io
import os
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from commands import MATRIX, refusal, run, write, write_shards
from numpy.testing import assert_allclose, assert_array_equal

import pyembed as pe
from pyembed._interchange import conversion

RNG = np.random.default_rng(1)
INT8 = RNG.integers(-127, 128, MATRIX.shape, "i1")
FP8 = MATRIX.astype(ml_dtypes.float8_e4m3fn)
BY_ROW = RNG.uniform(0.5, 2, (300, 1)).astype("f4")
MAPPING, WEIGHTS = RNG.integers(0, 300, 500), RNG.random(500, "f4")
NEW, OLD = {"wte.weight": MATRIX}, {"wte.weight": -MATRIX}
STATIC = "sentence_transformers.models.StaticEmbedding"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(conversion, "_VALUES_PER_STEP", 64 * 70)


def values_from(source, options=""):
    run(f"quantize {source} out --format fp32 {options}")
    (table,) = pe.load("out").values()
    return table.dequantize()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize("source", ["m", "link", "m/a.safetensors", "m/../m/"])
@pytest.mark.parametrize(
    "dest",
    [
        *("m/b.safetensors", "link/b.safetensors", "soft", "hard", "blob"),
        *("m/vocab.txt", "m/1_Pooling/config.json", "elsewhere/deep", "m/model.safetensors"),
    ],
)
def test_no_file_of_the_source_is_overwritten(source, dest):
    other = {"head.weight": MATRIX}
    write_shards("m", a=NEW, b=other, c={"x": BY_ROW})
    write({"m/vocab.txt": b"a\n", "m/1_Pooling/config.json": {}, "elsewhere/deep": b"x"})
    os.rename("m/c.safetensors", "blob")
    links = {"m/c.safetensors": "../blob", "link": "m", "soft": "m/b.safetensors"}
    for link, target in (links | {"m/more": "../elsewhere", "elsewhere/back": "../m"}).items():
        os.symlink(target, link)
    os.link("m/b.safetensors", "hard")
    cause = "would hide" if dest == "m/model.safetensors" else "exists and is no table file"
    assert f"{dest} {cause}" in refusal(f"quantize {source} {dest} --format int8")


def test_a_missing_shard_or_slice_is_named():
    write({"m/m-00002-of-00002.safetensors": {"head.weight": MATRIX}})
    assert "m-00001-of-00002.safetensors is missing" in refusal("quantize m out --format int8")
    write({f"consolidated.0{number}.pth": NEW for number in (0, 1)})
    assert "only a slice" in refusal("quantize consolidated.00.pth out --format int8")


def test_the_result_may_be_kept_in_the_folder_and_made_again():
    write({"m/weights.safetensors": NEW})
    for fmt in "int8", "int4":
        run(f"quantize m m/tables.safetensors --format {fmt}")
        assert pe.load("m/tables.safetensors")["wte.weight"].format == fmt


@pytest.mark.parametrize(
    "codes", [INT8, FP8, MATRIX.astype(ml_dtypes.float8_e5m2)], ids=["int8", "e4m3", "e5m2"]
)
@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("weight_scale", BY_ROW),
        ("weight_scale", BY_ROW.ravel().astype(ml_dtypes.bfloat16)),
        ("weight_scale", np.float32(0.25)),
        ("weight_scale_inv", np.float16([0.25])),
        ("scales", BY_ROW.ravel()),
        ("scale_weight", np.float32([[3]])),
        ("weight_scale", RNG.random((300, 4), "f4")),
    ],
)
def test_scales_are_applied(codes, name, scale):
    write({"m": {"wte.weight": codes, f"wte.{name}": scale, "wte.input_scale": np.float32(9)}})
    factors = scale.astype("f4").reshape(300 if scale.size > 1 else 1, -1)
    expected = codes.astype("f4") * np.repeat(factors, 64 // factors.shape[1], 1)
    assert_array_equal(values_from("m"), expected)
    assert_array_equal(values_from("m", "--tensor wte.weight"), expected)


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"table": INT8, "table_scale": BY_ROW}, INT8 * BY_ROW),
        ({"weight": INT8, "scale": BY_ROW}, INT8 * BY_ROW),
        ({"wte.weight._data": INT8, "wte.weight._scale": BY_ROW}, INT8 * BY_ROW),
        ({"wte.weight": INT8, "wte.SCB": BY_ROW.ravel()}, INT8 * BY_ROW / 127),
        (
            {"wte.weight": INT8, "wte.weight_scale": BY_ROW, "wte.weight_zero_point": INT8[:, :1]},
            (INT8.astype("f4") - INT8[:, :1]) * BY_ROW,
        ),
        ({"wte.weight": FP8, "head.weight": MATRIX}, FP8.astype("f4")),
        ({"embeddings": MATRIX, "mapping": MAPPING}, MATRIX[MAPPING]),
        ({"embeddings": MATRIX, "weights": WEIGHTS[:300]}, MATRIX * WEIGHTS[:300, None]),
        (
            {"embedding.weight": INT8, "mapping": MAPPING.astype("u2"), "weights": WEIGHTS},
            INT8[MAPPING] * WEIGHTS[:, None],
        ),
        ({"wte.weight": MATRIX, "wte.weight_net.bias": WEIGHTS}, MATRIX),
        ({"encoder.embedding.weight": MATRIX, "encoder.scale": np.float32(8)}, MATRIX),
        ({"embeddings": MATRIX, "logit_scale": np.float32(5)}, MATRIX),
        ({"embeddings.word.weight": MATRIX, "embeddings.position_ids": MAPPING[None]}, MATRIX),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_other_tensors_are_applied(tensors, expected):
    write({"m": tensors})
    assert_allclose(values_from("m"), expected, 1e-6)


@pytest.mark.parametrize("source", ["m", "m/a.safetensors"])
def test_a_scale_in_another_shard_is_applied(source):
    write_shards("m", a={"wte.weight": FP8}, b={"wte.weight_scale": BY_ROW})
    assert_array_equal(values_from(source), FP8.astype("f4") * BY_ROW)
    assert "no float matrix" in refusal("quantize m/b.safetensors out --format int8")


def test_a_scale_that_the_index_leaves_out_is_applied():
    write_shards("m", a={"wte.weight": FP8})
    write({"m/a.safetensors": {"wte.weight": FP8, "wte.weight_scale": BY_ROW}})
    assert_array_equal(values_from("m"), FP8.astype("f4") * BY_ROW)


def test_model2vec_uses_int8_as_it_is():
    write({"m/model.safetensors": {"embeddings": INT8}, "m/config.json": {"embedding_dtype": ""}})
    assert_array_equal(values_from("m"), INT8)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            {"wte.weight": INT8.view("u4"), "wte.scales": BY_ROW, "wte.biases": BY_ROW},
            "'wte.biases' and 'wte.scales'",
        ),
        ({"wte.weight_packed": INT8.view("i4"), "wte.weight_scale": BY_ROW}, "'wte.weight_scale'"),
        ({"wte.qweight": INT8.view("i4"), "wte.scales": BY_ROW}, "'wte.scales'"),
        ({"wte.weight": INT8.view("u1"), "wte.weight.absmax": BY_ROW}, "'wte.weight.absmax'"),
        ({"wte.weight": FP8, "wte.weight_scale_inv": BY_ROW[:3]}, "'wte.weight_scale_inv'"),
        ({"wte.weight": FP8, "wte.scale": BY_ROW, "wte.bias": BY_ROW}, "'wte.bias'"),
        ({"wte.weight": FP8, "wte.scale": BY_ROW, "wte.weight_scale_2": BY_ROW}, "scale_2'"),
        ({"wte.weight": MATRIX, "wte.weight_scale": BY_ROW}, "'wte.weight_scale'"),
        ({"wte.weight_orig": MATRIX, "wte.weight_mask": MATRIX}, "'wte.weight_mask'"),
        ({"wte.weight_v": MATRIX, "wte.weight_g": BY_ROW}, "'wte.weight_g'"),
        ({"wte.base_layer.weight": MATRIX, "wte.lora_embedding_A.x": MATRIX}, "embedding_A.x'"),
        ({"wte.t.base_layer.weight": MATRIX, "wte.t.tokens_delta.x": BY_ROW[0]}, "tokens_delta"),
        ({f"wte.parametrizations.weight.original{n}": MATRIX for n in (0, 1)}, "parametrizations'"),
        ({"wte.parametrizations.weight.original": MATRIX}, "'wte.parametrizations'"),
        ({"wte.weight": INT8}, "'wte.weight' holds int8, and no scale"),
        ({"emb": FP8, "scale": BY_ROW}, "'scale' may be its scale"),
        ({"embeddings": MATRIX, "weights": WEIGHTS}, "'weights'"),
        ({"embeddings": MATRIX, "mapping": np.int8([0, -1])}, "token 1 to row -1"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_tensors_that_cannot_be_applied_are_named(tensors, message):
    write({"my.safetensors": tensors | {"head.weight": MATRIX}})
    line = refusal("quantize my.safetensors out --format int8")
    assert message in line
    assert "my.safetensors" in line


def test_an_adapter_of_the_table_is_named_unless_it_is_ignored():
    name = "wte.lora_embedding_A"
    adapter = {f"base_model.model.{name}": MATRIX}
    write({"m/model.safetensors": NEW, "m/adapter_model.safetensors": adapter})
    write({"m/adapter_config.json": {}})
    assert name in refusal("quantize m out --format int8")
    assert_array_equal(values_from("m", f"--ignore adapter:{name}"), MATRIX)


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": NEW},
        {"model.safetensors": NEW, "model.fp16.safetensors": OLD, "pytorch_model.bin": b""},
        {"mine.safetensors": NEW, "config.json": {"transformers_weights": "mine.safetensors"}},
        {"modules.json": [{"path": "0_T", "type": "Transformer"}], "0_T/model.safetensors": NEW},
        {"modules.json": [{"path": ".", "type": STATIC}], "model.safetensors": NEW},
    ],
    ids=" ".join,
)
def test_the_file_that_loaders_take_wins_over_a_stale_index(files):
    write_shards("m", stale=OLD)
    write({f"m/{name}": content for name, content in files.items()})
    assert_array_equal(values_from("m"), MATRIX)


@pytest.mark.parametrize("name", ["0_StaticEmbedding/model.safetensors", "MODEL.SAFETENSORS"])
def test_other_places_in_a_folder(name):
    write({f"m/{name}": NEW, "m/._model.safetensors": b"a resource fork"})
    assert_array_equal(values_from("m"), MATRIX)


@pytest.mark.parametrize("name", ["plain", "wrong.npy", "wrong.safetensors", "wrong.bin"])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed, None])
def test_the_kind_is_told_from_the_contents(name, save):
    if save:
        with open(name, "wb") as file:
            save(file, np.asfortranarray(MATRIX))
    else:
        write({name: NEW})
    assert_array_equal(values_from(name), MATRIX)


def test_an_npz_archive_is_a_checkpoint():
    np.savez("m.npz", emb=INT8, emb_scale=BY_ROW, labels=np.array([{}]), other=MATRIX)
    assert_array_equal(values_from("m.npz"), INT8 * BY_ROW)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (zipped("glove.txt", "x 1 1\n"), "an archive"),
        (bz2.compress(b"x 1 1\n"), "an archive"),
        (pickle.dumps({"x": 1}), "a pickle"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", "a whole fastText or floret model"),
        (np.int32([100, 5, 5, 5, 5, 1, 2, 2, 2000000]).tobytes(), "a whole fastText"),
        (b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 5\n", "a Git LFS pointer"),
        (b"<!DOCTYPE html>\n<p>404 </p>", "a web page"),
        ("x 1 1\n".encode("utf-16"), "UTF-16"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_file_of_another_kind_is_named_for_what_it_is(content, kind):
    write({"m/model.safetensors": content})
    line = refusal("quantize m out --format int8")
    assert f"m/model.safetensors is {kind}" in line
    assert "damaged" not in line
    assert kind in refusal("inspect m/model.safetensors") or not content


INDEX = "m/model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m", npy(MATRIX).replace(b"(300, 64), }", b"(300, 64,  }")),
        ("m", npy(MATRIX).replace(b"'<f4'", b"[[4]]")),
        ("m", npy(MATRIX).replace(b"(300, 64), }" + b" " * 20, b"(300, 64" + b"0" * 20 + b"), }")),
        ("m", npy(MATRIX)[:-1]),
        ("m", npy(np.array([[{}]]))),
        ("m", zipped("a.npy", npy(MATRIX))[:-30]),
        ("m", zipped("a.npy", npy(MATRIX)[:500])),
        ("m", zipped("a.npy", npy(MATRIX)).replace(MATRIX[9].tobytes(), bytes(256))),
        (INDEX, b"[" * 100_000),
        (INDEX, b'{"weight_map": {"emb": [[]]}}'),
        (INDEX, b'{"weight_map": {"emb": "gone"}}'),
        (INDEX, b'{"weight_map": {"emb": "."}}'),
        (INDEX, b'{"weight_map": 3}'),
        (INDEX, b"\xff"),
        ("m/modules.json", b"[]"),
        ("m/modules.json", b'[{"path": 1}]'),
        ("m/notes.txt", b""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_sources_get_one_line(name, content):
    write({name: content})
    assert refusal("quantize m out --format int8").startswith("Error: m")


def test_sources_that_are_not_files():
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    Path("dangling").symlink_to("nowhere")
    for source in "pipe", "loop", "dangling":
        assert source in refusal(f"quantize {source} out --format int8")
        assert source in refusal(f"inspect {source}")
