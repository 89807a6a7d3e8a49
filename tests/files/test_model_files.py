"""Files with vocabularies, batches, arrays and metadata beside tables."""

import hashlib
import json
import pickle
from contextlib import suppress

import numpy as np
import pytest
from commands import run
from helpers import ROOT, W, run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from reference import BF16
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import pyembed as pe
from pyembed._files import kinds

FIXTURE = ROOT / "tests/data/version-2.safetensors"
METADATA = {"trained": "2026-12-01", "名": "a\nb"}
WORDS = ["", "é", "ice tea", "a word of more than sixteen bytes"]
REQUEST = {
    "tags": [["é", "new", "ice tea", ""]],
    "item": [[2**40, 5, -7]],
    "shop": [[9, 2**50, 1]],
    "again": [["ice tea"]],
    7: [[0, 1, 2, 9]],
}
ANSWER = [55, 1011, 1000, 100, 101]


def make_model():
    table, words, ids = (
        pe.quantize(W, "int4"),
        pe.Vocabulary(WORDS),
        pe.Vocabulary([3, -7, 0, 2**40]),
    )
    lookup = pe.TableBatch(
        {"tag": table, "item": W.astype("f2"), "shop": W.astype("f8"), "plain": table},
        feature_table_map={
            "tags": "tag",
            "item": "item",
            "shop": "shop",
            "again": "tag",
            7: "plain",
        },
        pooling=["mean", "sum", "max", "sum", "sum"],
        dtype="float16",
        index_remapping=[words, ids, {2**50: 3, 9: 0, -4: -1}, np.int32([2, -1, 0])],
        on_bad_index="skip",
        on_missing={"tag": "drop", "item": 0},
        padding_idx={"tag": 0},
    )
    bias = np.float32([0.5, -1, 2])
    return {"model": lookup, "words": words, "bias": bias, "user": table, "alias": table}


def assert_is_the_model(loaded):
    assert list(loaded) == ["model", "words", "bias", "user", "alias"]
    pooled = loaded["model"](REQUEST)
    assert (pooled.dtype, pooled[0, ::8].tolist()) == (np.float16, ANSWER)
    assert (loaded["model"].bad_index_count, loaded["model"].missing_counts["tags"]) == (1, 1)
    assert loaded["words"].rows([*WORDS, "new"], default=-1).tolist() == [0, 1, 2, 3, -1]
    assert loaded["words"].keys().tolist() == WORDS
    assert loaded["bias"].tolist() == [0.5, -1, 2]
    assert loaded["user"] is loaded["alias"]
    assert_array_equal(loaded["user"].dequantize(), W)


@pytest.fixture
def path(tmp_path):
    pe.save(tmp_path / "m", make_model(), metadata=METADATA)
    return tmp_path / "m"


def header_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.mark.parametrize("mmap", [False, True])
def test_a_model_comes_back_whole_from_wherever_it_is_moved(path, mmap):
    assert_is_the_model(make_model())
    moved = path.rename(path.with_name("moved"))
    assert_is_the_model(pe.load(moved, mmap=mmap))
    assert_is_the_model(pickle.loads(pickle.dumps(pe.load(moved, mmap=mmap))))
    assert pe.read_metadata(moved) == METADATA


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("version", "23")
def test_stored_files_still_open(version, mmap):
    """These files were written once and must never be written again."""
    stored = FIXTURE.with_name(f"version-{version}.safetensors")
    assert_is_the_model(pe.load(stored, mmap=mmap))
    assert pe.read_metadata(stored) == METADATA
    assert header_of(stored)["pyembed.version"] == version


def test_the_same_model_gives_the_same_bytes(path):
    used = pe.load(path)
    used["model"](REQUEST)
    pe.save(again := path.with_name("again"), used, metadata=dict(reversed(METADATA.items())))
    assert again.read_bytes() == path.read_bytes()
    code = f"""
        import sys; sys.path += {[str(ROOT / "tests" / each) for each in ("files", "support")]}
        from test_model_files import *
        pe.save({str(again)!r}, make_model(), metadata=METADATA)
    """
    run_python(code)
    assert again.read_bytes() == path.read_bytes()


def test_what_appears_twice_is_stored_once_and_stays_shared(path):
    tables = json.loads(header_of(path)["pyembed.contents"])["tables"]
    assert list(tables) == ["user", "model/tables/item"]
    words, matrix = pe.Vocabulary(["a"]), W.copy()
    lookup = pe.TableBatch([matrix], index_remapping=[words])
    pe.save(path, {"m": lookup, "m/tables/0": W[:1], "matrix": matrix, "words": words, "n": lookup})
    loaded = pe.load(path)
    assert loaded["m"] is loaded["n"]
    loaded["words"].extend(["b"])
    loaded["matrix"].packed.view("f4")[1] = 7
    assert loaded["m"]({0: ["b"]})[0, 0] == 7


@pytest.mark.parametrize("mmap", [False, True])
def test_a_model_loaded_live_can_be_updated_and_saved(path, mmap):
    before, loaded = path.read_bytes(), pe.load(path, live=True, mmap=mmap)
    assert_is_the_model(loaded)
    loaded["user"].update(1, W[0] * 2)
    assert path.read_bytes() == before
    pe.save(path, loaded | {"part": loaded["user"][1:]})
    for lookup in loaded["model"], pe.load(path)["model"]:
        assert lookup(REQUEST | {"tags": [["é"]]})[0, 0] == 2


def test_a_live_table_does_not_hide_damage(path):
    flip(path, "user")
    table = pe.load(path, live=True, verify=False)["user"]
    with pytest.raises(ValueError, match="'user' came from"):
        pe.Collection.from_table(table, range(len(table))).save_changes(path)
    table = pe.LiveTable(table)
    table.append(np.ones((1000, 8)))
    with pytest.raises(ValueError, match="'user' came from"):
        pe.save(path, {"user": table})


def test_a_hashed_remapping_is_mapped_and_its_damage_is_safe(path):
    name = "model/index_remapping/shop/2"
    _, _, buckets, _ = pe.load(path, mmap=True)["model"]._maps["shop"].stored()
    assert not buckets.flags.writeable
    tensors = load_file(path)
    tensors[name] = tensors[name].copy()
    tensors[name][:, 5:] = 2**64 - 1
    save_file(tensors, path, header_of(path))
    lookup = pe.load(path, verify=False)["model"]
    assert lookup(REQUEST)[0, 16] == 0  # the rows that it finds are out of range, and skipped
    assert lookup.bad_index_count > 1


def test_new_files_are_version_3_with_or_without_metadata(path):
    for metadata in None, METADATA:
        pe.save(path, {"a": W}, metadata=metadata)
        assert header_of(path)["pyembed.version"] == "3"
        assert pe.read_metadata(path) == (metadata or {})
    assert header_of(path)["trained"] == "2026-12-01"


@pytest.mark.parametrize("mmap", [False, True])
def test_arrays_keep_their_dtype_and_shape_and_are_aligned(path, mmap):
    dtypes = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ">i4", ">f8"]
    arrays = {str(dtype): np.arange(5).astype(dtype)[::-2] for dtype in [*dtypes, BF16]}
    arrays |= {"cube": np.arange(24).reshape(2, 3, 4).T, "none": np.empty((3, 0), "u1")}
    pe.save(path, arrays | {"odd": pe.quantize(W[:1, :5], "int4")})
    loaded = pe.load(path, mmap=mmap)
    for name, array in arrays.items():
        assert (loaded[name].dtype.name, loaded[name].shape) == (array.dtype.name, array.shape)
        assert loaded[name].flags.aligned
        assert loaded[name].flags.writeable != mmap
        assert_array_equal(loaded[name], array)


@pytest.mark.parametrize("keys", [[], [2**64 - 1, 0], np.arange(3000) << 32, ["only"]], ids=len)
def test_vocabularies_are_mapped_and_can_grow(path, keys):
    pe.save(path, {"v": pe.Vocabulary(keys)})
    before, loaded = path.read_bytes(), pe.load(path, mmap=True)["v"]
    assert loaded.rows(keys).tolist() == list(range(len(keys)))
    assert not any(array.flags.writeable for array in loaded._to_arrays()[0].values())
    new = "new" if "only" in list(keys) else 5
    assert loaded.extend([new]).tolist() == [len(keys)]
    assert path.read_bytes() == before
    pe.save(path, {"v": loaded})
    assert pe.load(path)["v"].keys().tolist() == [*keys, new]


@pytest.mark.parametrize(
    ("objects", "metadata", "error", "message"),
    [
        ({"x": np.array(["a"])}, None, TypeError, r"tables\['x'\] must be"),
        ({"x": {"a": W}}, None, TypeError, "not dict"),
        ({"x": 3}, None, TypeError, "not int"),
        ({"x": W[None]}, None, ValueError, r"float32 of shape \(1, 4, 8\)"),
        ({"x": pe.TableBatch({(1, 2): W})}, None, TypeError, "strings or integers"),
        ({}, {"epoch": 3}, TypeError, "values of metadata must be strings"),
        ({}, {"a": "\udc80"}, ValueError, "cannot store"),
        ({}, {"pyembed.version": "1"}, ValueError, "format's own"),
        ({}, "text", TypeError, "mapping"),
    ],
)
def test_what_cannot_be_stored_leaves_the_file_alone(path, objects, metadata, error, message):
    with pytest.raises(error, match=message):
        pe.save(path, objects, metadata=metadata)
    assert_is_the_model(pe.load(path))


def flip(path, name):
    content = bytearray(path.read_bytes())
    length = int.from_bytes(content[:8], "little")
    content[8 + length + json.loads(content[8 : 8 + length])[name]["data_offsets"][0]] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("part", "owner"),
    [("words/text", "words"), ("bias", "bias"), ("model/index_remapping/shop/0", "model")],
)
def test_damaged_parts_never_get_a_fresh_checksum(path, part, owner, mmap):
    flip(path, part)
    loaded = pe.load(path, mmap=mmap, verify=False)
    loaded["words"].extend(["so that it is copied"])
    with pytest.raises(ValueError, match=f"'{part}' came from"):
        pe.save(path, {"x": loaded[owner]})
    assert f"wrong for ['{part}']" in run(["inspect", str(path), "--verify"], fails=True)


def test_an_optimizer_does_not_hide_damage_to_its_state(path):
    pe.save(path, {"opt": pe.Optimizer(pe.TableBatch([W.copy()]), "adagrad")})
    (part,) = (name for name in load_file(path) if name.startswith("opt/state"))
    flip(path, part)
    with pytest.raises(ValueError, match=f"'{part}' came from"):
        pe.save(path, pe.load(path, verify=False))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"2026", b"2025"),
        (b"trained", b"traineD"),
        (b"pyembed.metadata_", b"pyembed.metadatA_"),
        (b"pyembed.metadata_", b"pyembeD.metadata_"),
    ],
)
def test_damaged_metadata(path, version, old, new):
    path.write_bytes((FIXTURE if version == 2 else path).read_bytes().replace(old, new))
    for read in pe.read_metadata, pe.load:
        with pytest.raises(ValueError, match="metadata fails its checksum"):
            read(path)


def test_a_file_that_is_cut_short_gives_no_metadata(path):
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        pe.read_metadata(path)


def test_inspect_lists_everything():
    listing = " ".join(run(["inspect", str(FIXTURE), "--verify"]).split())
    for row in [
        *("user 4 8 int4 torch", "model batch", "words vocabulary", "bias (3,) float32 12.0B ok"),
        *("alias user", "trained 2026-12-01", r"名 'a\nb'"),
    ]:
        assert row in listing


def test_a_kind_that_writes_gets_its_parts_in_memory(path):
    class Trainer:
        def __init__(self, state):
            self.state = state

    kind = kinds.Kind("trainer", Trainer, lambda each, _: each.state, Trainer, writes=True)
    kinds.KINDS.append(kind)
    try:
        state = {"lookup": pe.TableBatch([W]), "sums": np.zeros((4, 8)), "rate": 0.1}
        pe.save(path, {"t": Trainer(state), "w": W, "other": W[:1]})
        loaded = pe.load(path, mmap=True)
    finally:
        kinds.KINDS.remove(kind)
    assert loaded["t"].state["rate"] == 0.1
    assert loaded["t"].state["sums"].flags.writeable
    assert [loaded[name].packed.flags.writeable for name in ("w", "other")] == [True, False]
    with pytest.raises(ValueError, match="unknown kind 'trainer'; the file is newer"):
        pe.load(path)


def use(loaded):
    """Damage may give errors or wrong rows, but must not crash or hang."""
    for each in loaded.values():
        with suppress(ValueError, IndexError, TypeError, KeyError):
            if isinstance(each, pe.TableBatch):
                each(REQUEST)
            elif isinstance(each, pe.Vocabulary):
                each.rows([*WORDS, *map(str, range(50))], default=-1)
                each.keys()
                each.extend(["new"])


fuzz = settings(max_examples=200, deadline=None, derandomize=True)
WHOLE = FIXTURE.read_bytes()
DATA_START = 8 + int.from_bytes(WHOLE[:8], "little")


@fuzz
@given(
    at=st.integers(0, DATA_START) | st.integers(DATA_START, len(WHOLE) - 1),
    new=st.binary(min_size=1, max_size=8) | st.sampled_from([b"0", b"9", b"\xff" * 64]),
)
def test_damage_is_an_error_or_is_found_by_verify(tmp_path_factory, at, new):
    damaged = (WHOLE[:at] + new + WHOLE[at + len(new) :])[: len(WHOLE)]
    (path := tmp_path_factory.getbasetemp() / "fuzzed").unlink(missing_ok=True)
    path.write_bytes(damaged)
    try:
        use(pe.load(path, verify=False))
        loaded = pe.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert_is_the_model(loaded)
        assert pe.read_metadata(path) == METADATA


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@fuzz
@given(
    place=st.integers(0, 10**6),
    new=st.sampled_from([None, -1, 2**70, 0.5, "", "model", [], [[]], {}, {"items": 1}])
    | st.sampled_from(["model", "words", "user", "bias", "?"]).map(lambda name: {"stored": name}),
)
def test_a_wrong_description_with_a_right_checksum_is_safe(tmp_path_factory, place, new):
    header = header_of(FIXTURE)
    contents = json.loads(header["pyembed.contents"])
    places = list(places_in(contents))
    parent, key = places[place % len(places)]
    parent[key] = new
    header["pyembed.contents"] = text = json.dumps(contents)
    header["pyembed.sha256"] = hashlib.sha256(text.encode()).hexdigest()
    save_file(load_file(FIXTURE), path := tmp_path_factory.getbasetemp() / "described", header)
    try:
        use(pe.load(path))
    except ValueError as error:
        assert str(path) in str(error)
