"""`pyembed quantize` on Parquet files."""

import os
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import MATRIX, refusal, run
from numpy.testing import assert_array_equal

import pyembed as pe
from pyembed.cli import _spool

QUANTIZE = "quantize data out --format fp32"
VECTORS = pa.FixedSizeListArray.from_arrays(MATRIX.ravel(), 64)
IDS = np.arange(300) * -(2**40)
NAMES = [f"ü{number}" for number in range(300)]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_spool, "_VALUES_PER_STEP", 64 * 70)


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
    loaded, _ = read({"v": vectors, "score": MATRIX[:, 0]})
    assert list(loaded) == ["v"]
    assert_array_equal(loaded["v"].dequantize(), MATRIX)


@pytest.mark.parametrize(
    ("columns", "options", "key"),
    [
        ({"title": NAMES}, "", "title"),
        ({"title": pa.array(NAMES).dictionary_encode()}, "", "title"),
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


@pytest.mark.parametrize(
    "columns", [{"a": IDS, "b": NAMES}, {"label": IDS % 3}, {"text": [None, *NAMES[1:]]}]
)
def test_doubtful_keys_are_left_out_with_a_warning(columns):
    loaded, report = read(columns | {"v": VECTORS})
    assert [len(each) for each in loaded.values()] == [300]
    assert "Warning: no keys are stored" in report


def test_repeated_keys_keep_their_first_row_in_every_table():
    columns = {"id": np.arange(300) // 2, "text_emb": VECTORS, "image_emb": VECTORS[::-1]}
    loaded, report = read(columns | {"history": [[0.5]] * 300})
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
    assert "part of the source" in refusal("quantize data data/part-1.parquet --format int8")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"v": [[1.0, 2], [3.0]]}, "", "row 1 of column 'v': it has 1 values, but row 0 has 2"),
        ({"v": [[1.0, 2], None]}, "", "row 1 of column 'v': it holds a null"),
        ({"v": [None, [1.0]]}, "", "row 0 of column 'v': it holds a null"),
        ({"v": [[1.0, 2], [3, None]]}, "", "row 1 of column 'v': it holds a null"),
        ({"v": [[1.0], [2.0]], "id": [1, None]}, "", "row 1 of column 'id': it holds a null"),
        ({"v": [[1.0]], "id": [0.5]}, "--key id", "integers or strings"),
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
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in refusal(QUANTIZE)
