"""`pyembed quantize` on Parquet files."""

import os
import sys
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import MATRIX, TEA_AND_RYE, contents, refusal, run, write
from numpy.testing import assert_array_equal

import pyembed as pe
from pyembed._interchange import conversion

QUANTIZE = "quantize data out --format fp32"
VECTORS = pa.FixedSizeListArray.from_arrays(MATRIX.ravel(), 64)
IDS = np.arange(300) * -(2**40)
NAMES = [f"ü{number}" for number in range(300)]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(conversion, "_VALUES_PER_STEP", 64 * 70)


def read(columns, options=""):
    pq.write_table(pa.table(columns), "data", row_group_size=110)
    report = run(f"{QUANTIZE} {options}")
    return pe.load("out"), report


@pytest.mark.parametrize(
    "vectors",
    [
        VECTORS,
        VECTORS.cast(pa.list_(pa.float64())),
        VECTORS.cast(pa.large_list(pa.float32())),
        pa.FixedShapeTensorArray.from_numpy_ndarray(MATRIX),
    ],
    ids=lambda vectors: str(vectors.type)[:20],
)
def test_vectors_alone(vectors):
    loaded, _ = read({"v": vectors, "score": MATRIX[:, 0], "members": [[1]] * 300})
    assert list(loaded) == ["v"]
    assert_array_equal(loaded["v"].dequantize(), MATRIX)


@pytest.mark.parametrize(
    ("columns", "options", "key"),
    [
        ({"word": NAMES}, "", "word"),
        ({"word": pa.array(NAMES).dictionary_encode()}, "", "word"),
        ({"title": NAMES, "product_id": IDS}, "", "product_id"),
        ({"ID": IDS.astype("u8"), "shop_id": IDS}, "", "ID"),
        ({"id": IDS, "title": pa.array(NAMES, pa.large_string())}, "--key title", "title"),
    ],
)
def test_keys(columns, options, key):
    loaded, report = read(columns | {"embedding": VECTORS}, options)
    assert list(loaded) == ["embedding", key]
    assert loaded[key].keys().tolist() == pa.table(columns)[key].to_pylist()
    assert f"vocabulary {key}" in report


@pytest.mark.parametrize("columns", [{"a": IDS, "b": NAMES}, {"label": IDS % 3}, {"text": NAMES}])
def test_doubtful_keys_are_left_out_with_a_warning(columns):
    loaded, report = read(columns | {"v": VECTORS})
    assert [len(each) for each in loaded.values()] == [300]
    assert "Warning: no keys are stored" in report


def test_repeated_keys_keep_their_first_row_in_every_table():
    columns = {"id": np.arange(300) // 2, "text_emb": VECTORS, "image_emb": VECTORS[::-1]}
    loaded, report = read(columns | {"history": [[0.5]] * 300}, "--key id")
    assert list(loaded) == ["text_emb", "image_emb", "id"]
    assert_array_equal(loaded["text_emb"].dequantize(), MATRIX[::2])
    assert_array_equal(loaded["image_emb"].dequantize(), MATRIX[::-2])
    assert "such as 0 in row 1" in report


def test_a_folder_of_parts():
    os.mkdir("data")
    table = pa.table({"id": IDS, "v": VECTORS})
    for number, part in enumerate([table[:100], table[:0], table[100:]]):
        pq.write_table(part, f"data/part-{number}.parquet")
    run(QUANTIZE)
    assert_array_equal(pe.load("out")["v"].dequantize(), MATRIX)
    assert_array_equal(pe.load("out")["id"].keys(), IDS)
    assert "no table file" in refusal("quantize data data/part-1.parquet --format int8")


def write_parts(parts):
    for name, columns in parts.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), f"data/{name}")


@pytest.mark.parametrize(
    "pattern", ["part.{}.parquet", "day={}/part-0.parquet", "a/{}/0000_0", "{}.PARQUET"]
)
def test_parts_at_any_depth_in_the_order_of_their_numbers(pattern):
    write_parts({pattern.format(n): {"v": [[float(n)]]} for n in range(12)})
    write_parts({"z.parquet": {"v": [[12.0]]}, "_temporary/0.parquet": {"v": [[-1.0]]}})
    write({"data/_SUCCESS": b"", "data/.part.crc": b"x"})
    run(QUANTIZE)
    assert pe.load("out")["v"].dequantize().ravel().tolist() == list(range(13))


def test_a_partition_is_a_column():
    write_parts({f"shop={name}/part-0.parquet": {"v": [[1.0]]} for name in ("a%20b", "south")})
    run(f"{QUANTIZE} --key shop")
    assert list(pe.load("out")["shop"]) == ["a b", "south"]


def test_parts_may_differ_in_what_does_not_matter():
    parts = [
        {"id": pa.nulls(0), "v": pa.nulls(0)},
        {"id": ["tea"], "v": [[1.5, 2.5]], "note": [None]},
        {"v": pa.array([[10.5, 20.5]], pa.list_(pa.float32(), 2)), "note": ["x"], "more": [1]},
    ]
    write_parts({f"{number}.parquet": part for number, part in enumerate(parts)})
    assert "2.parquet lacks 'id'" in refusal(QUANTIZE)
    write_parts({"2.parquet": parts[2] | {"id": pa.array(["rye"], pa.large_string())}})
    assert contents(pe.read("data")) == TEA_AND_RYE
    write_parts({"3.parquet": {"id": [7], "v": [[1.0, 2.0]]}})
    assert "'id'" in refusal(QUANTIZE)


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/a", "Hudi"),
        ("metadata/1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_with_a_log_is_refused(log, kind):
    write_parts({"day=1/part-0.parquet": {"v": VECTORS}})
    write({f"data/{log}": b"{}"})
    for source in "data", "data/day=1":
        assert kind in refusal(f"quantize {source} out --format int8")


def test_a_page_that_fails_its_checksum():
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({"v": [[2.0, 3.0]]}), "data", write_page_checksum=True, **options)
    two, other = np.float64([2, 77])
    write({"data": Path("data").read_bytes().replace(two.tobytes(), other.tobytes())})
    assert "checksum" in refusal(QUANTIZE)


def test_uuids_are_keys():
    ids = [uuid.UUID(int=number << 100) for number in range(300)]
    stored = pa.array([each.bytes for each in ids], pa.binary(16))
    loaded, _ = read({"id": stored, "text": NAMES, "v": VECTORS})
    assert list(loaded["id"]) == list(map(str, ids))


def test_no_row_is_lost_to_a_guess():
    columns = {"id": [7, 7, 8], "v": [[1.0], [2.0], [3.0]]}
    assert len(read(columns, "--ignore id")[0]["v"]) == 3
    assert "--key 'id' to keep the first row of each key, or --ignore 'id'" in refusal(QUANTIZE)


def test_dense_and_sparse_vectors_of_spark():
    dense = {"type": 1, "size": None, "indices": None, "values": [1.5, 0, 2.5]}
    sparse = {"type": 0, "size": 3, "indices": [2], "values": [7.0]}
    loaded, _ = read({"vector": [sparse, dense, sparse | {"indices": [], "values": []}]})
    assert loaded["vector"].dequantize().tolist() == [[0, 0, 7], [1.5, 0, 2.5], [0, 0, 0]]
    for wrong, cause in ({"indices": [3]}, "outside"), ({"size": 2**30}, "the limit"):
        pq.write_table(pa.table({"vector": [sparse | wrong]}), "data")
        assert cause in refusal(QUANTIZE)


def test_a_column_for_each_value_or_text_for_each_vector():
    keys = {"id": ["tea", "rye"]}
    assert contents(read(keys | {"e10": [2.5, 20.5], "e9": [1.5, 10.5]})[0]) == TEA_AND_RYE
    assert contents(read(keys | {"embedding": ["[1.5,2.5]", "[10.5,20.5]"]})[0]) == TEA_AND_RYE


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"v": [[1.0, 2], [3.0]]}, "", "row 1 of column 'v': it has 1 values, but row 0 has 2"),
        ({"v": [[1.0, 2], None]}, "", "row 1 of column 'v': it holds a null"),
        ({"v": [None, [1.0]]}, "", "row 0 of column 'v': it holds a null"),
        ({"v": [[1.0, 2], [3, None]]}, "", "row 1 of column 'v': it holds a null"),
        ({"v": [[1.0], [2.0]], "id": [1, None]}, "", "row 1 of column 'id': it holds a null"),
        ({"v": [[1.0]], "id": [0.5]}, "--key id", "integers or strings"),
        ({"v": [[1.0]], "id": [0.5]}, "", "give --ignore 'id'"),
        ({"v": [[1.0]], "user_id": [1], "item_id": [2]}, "", "'user_id' and 'item_id'"),
        ({"price": [1.5], "rating": [2.5]}, "", "no column that holds lists of floats"),
        ({"v": [[1, 2]]}, "", "no column that holds lists of floats"),
    ],
)
def test_wrong_files(columns, options, message):
    pq.write_table(pa.table(columns), "data")
    assert message in refusal(f"{QUANTIZE} {options}")


def test_a_choice_a_missing_package_and_a_truncated_file(monkeypatch):
    assert list(read({"a": VECTORS, "b": VECTORS}, "--tensor b")[0]) == ["b"]
    assert "--tensor:\n  a\n  b" in run(QUANTIZE, fails=True)
    os.truncate("data", 1000)
    assert "data cannot be read as Parquet" in refusal(QUANTIZE)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in refusal(QUANTIZE)
