"""Files that pandas, Polars, DuckDB, Spark and gensim write, and their reading of ours."""

import os
import shutil
import sys
import uuid

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from commands import MATRIX, contents, refusal
from gensim.models import FastText, KeyedVectors
from gensim.models.fasttext import save_facebook_model
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

import pyembed as pe

pytestmark = pytest.mark.slow

VALUES = MATRIX[:40, :20]
WORDS = ["NA", "007", "thé", 'a"b', "a,b", *(f"w{number}" for number in range(35))]
EXPECTED = dict(zip(WORDS, VALUES.tolist(), strict=True))


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(name, expected=EXPECTED, tolerance=0, **options):
    found = contents(pe.read(name, **options))
    assert set(found) == set(expected)
    np.testing.assert_allclose([found[key] for key in expected], [*expected.values()], 0, tolerance)


def test_pandas():
    wide = pd.DataFrame(VALUES, WORDS)
    for options in {}, {"header": False}, {"sep": "\t"}, {"sep": ";", "decimal": ","}:
        wide.to_csv("t.csv", **options)
        check("t.csv")
    wide.to_csv("t.csv.gz")
    check("t.csv.gz")
    wide.add_prefix("d").to_parquet("t.parquet")
    check("t.parquet")
    wide.to_csv("t.csv", index=False)
    check("t.csv", dict(enumerate(VALUES.tolist())))
    for vectors in VALUES.tolist(), list(VALUES):
        frame = pd.DataFrame({"id": WORDS, "text": "a,\nb", "embedding": vectors})
        frame.to_csv("t.csv")
        frame.to_json("t.jsonl", orient="records", lines=True)
        frame.to_parquet("t.parquet")
        for name in "t.csv", "t.jsonl", "t.parquet":
            check(name, tolerance=1e-6)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(100, 180, 2),
        pd.RangeIndex(40, name="sku"),
        pd.Index(np.arange(40) ** 2),
        pd.Index(WORDS, name="sku"),
    ],
)
def test_the_index_of_pandas(index):
    frame = pd.DataFrame({"title": WORDS, "v": list(VALUES)}, index)
    frame.to_parquet("t.parquet")
    os.mkdir("parts")
    frame[:10].to_parquet("parts/0.parquet")
    frame[10:].to_parquet("parts/1.parquet")
    for name in "t.parquet", "parts":
        check(name, dict(zip(index, VALUES.tolist(), strict=True)))


def test_polars():
    frame = pl.DataFrame({"id": WORDS, "embedding": VALUES, "shop": np.arange(40) % 3})
    frame.write_parquet("t.parquet")
    frame.write_parquet("parts", partition_by="shop")
    frame.write_ndjson("t.ndjson")
    pl.DataFrame(VALUES).with_columns(word=pl.Series(WORDS)).write_csv("t.csv")
    for name in "t.parquet", "parts", "t.ndjson", "t.csv":
        check(name)


def test_duckdb():
    database = duckdb.connect()
    frame = pl.DataFrame({"id": WORDS, "embedding": VALUES, "shop": np.arange(40) % 3})
    database.register("items", frame.to_arrow())
    targets = {"t.parquet": "", "t.csv": "", "t.json": "", "t.tsv": "(delimiter '\t')"}
    for name, options in (targets | {"parts": "(format parquet, partition_by shop)"}).items():
        database.sql(f"copy items to '{name}' {options}")
        check(name)
    key = str(uuid.UUID(int=7))
    database.sql(f"copy (select '{key}'::uuid as id, [1.5, 2.5] as v) to 't.parquet'")
    check("t.parquet", {key: [1.5, 2.5]})


@pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")
def test_spark(monkeypatch):
    from pyspark.ml.linalg import Vectors
    from pyspark.sql import SparkSession

    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    settings = {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1"}
    with SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as spark:
        rows = [
            (word, n % 2, Vectors.dense(row) if n % 3 else Vectors.sparse(20, enumerate(row)))
            for n, (word, row) in enumerate(EXPECTED.items())
        ]
        frame = spark.createDataFrame(rows, ["word", "shop", "vector"]).repartition(3)
        frame.write.partitionBy("shop").parquet(os.path.abspath("parquet"))
        frame.write.json(os.path.abspath("json"))
        wide = [(word, *row) for word, row in EXPECTED.items()]
        wide = spark.createDataFrame(wide, ["word", *(f"d{n}" for n in range(20))]).repartition(3)
        wide.write.csv(os.path.abspath("csv"), header=True, escape='"')
    for name in "parquet", "json", "csv":
        check(name)


def test_gensim():
    vectors = KeyedVectors(20)
    vectors.add_vectors(WORDS, VALUES)
    for name, options in (
        ("t.bin", {"binary": True}),
        ("t.vec.gz", {}),
        ("t.txt", {"write_header": False}),
    ):
        vectors.save_word2vec_format(name, **options)
        check(name)
    vectors = KeyedVectors(20)
    vectors.add_vectors(["rye", "vitamin c", "oat"], VALUES[:3])
    vectors.save_word2vec_format("t.bin", binary=True)
    assert "a space" in refusal("quantize t.bin out --format fp32")
    save_facebook_model(FastText([WORDS], vector_size=4, min_count=1, bucket=10), "t.bin")
    assert "fastText" in refusal("quantize t.bin out --format fp32")


def test_they_read_what_we_export():
    for name in "t.parquet", "t.npz", "t.vec", "t.bin":
        pe.export(name, VALUES, WORDS)
    found = [pd.read_parquet("t.parquet"), pl.read_parquet("t.parquet"), np.load("t.npz")]
    found.append(duckdb.sql("from 't.parquet'").fetchnumpy())
    for name in "t.vec", "t.bin":
        vectors = KeyedVectors.load_word2vec_format(name, binary=name == "t.bin")
        found.append({"key": vectors.index_to_key, "embedding": vectors.vectors})
    for each in found:
        assert list(each["key"]) == WORDS
        assert_array_equal(np.stack(list(each["embedding"])), VALUES)
    pe.export("t.safetensors", VALUES)
    assert_array_equal(load_file("t.safetensors")["embedding"], VALUES)
