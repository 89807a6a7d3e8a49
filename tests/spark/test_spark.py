import itertools
import os
import sys

import numpy as np
import pytest
from helpers import ROOT, W, make_bags, make_table, pool, run, run_python, snippets
from index_reference import embeddings
from pyspark import SparkFiles
from pyspark.errors import PythonException
from pyspark.sql import SparkSession

import pyembed as pe
from pyembed.spark import _in_a_task, _pin, with_embedding, with_top_k

pytestmark = pytest.mark.slow

LOOPBACK = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}


@pytest.fixture(scope="module")
def spark():
    os.environ.update(LOOPBACK)
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    session = builder.config("spark.sql.execution.arrow.maxRecordsPerBatch", 64).getOrCreate()
    yield session
    session.stop()


def vectors(df, column="embedding"):
    return np.array([row[column] for row in df.collect()], np.float32)


@pytest.mark.parametrize(("mode", "weighted"), [("mean", False), ("max", False), ("sum", True)])
def test_matches_a_single_process(spark, rng, tmp_path, mode, weighted):
    table = make_table(rng, "int4", 21)
    pe.save(tmp_path / "t", {"other": W, "item": table})
    ids, offsets = make_bags(rng, 50, rng.integers(0, 5, 500))
    weights = rng.random(len(ids))
    rows = [
        (ids[a:b].tolist() or [None, []][number % 2], weights[a:b].tolist())
        for number, (a, b) in enumerate(itertools.pairwise(offsets))
    ]
    df = spark.createDataFrame(rows, "`my.ids` array<bigint>, w array<double>")
    result = with_embedding(
        df,
        "my.ids",
        tmp_path / "t",
        table="item",
        mode=mode,
        weights="w" if weighted else None,
        output="v",
    )
    assert result.columns == ["my.ids", "w", "v"]
    np.testing.assert_array_equal(
        vectors(result, "v"), pool(ids, table, offsets, mode, weights if weighted else None)
    )


def test_top_k_matches_a_single_process(spark, rng, tmp_path):
    table, bias, path = make_table(rng, "int4", 21), rng.random(50), tmp_path / "t"
    pe.save(path, {"other": W, "item": table})
    queries = rng.standard_normal((200, 21), np.float32)
    offered, seen = (
        [rng.integers(0, 50, n).tolist() for n in rng.integers(0, 12, 200)] for _ in "ab"
    )
    data = [
        (query if number % 7 and not 60 < number < 170 else None, rows or None, exclude)
        for number, (query, rows, exclude) in enumerate(
            zip(queries.tolist(), offered, seen, strict=True)
        )
    ]
    df = spark.createDataFrame(data, "q array<float>, offered array<int>, seen array<bigint>")
    options = {"table": "item", "exclude": "seen"}
    df = with_top_k(df, "q", path, 5, **options)
    df = with_top_k(
        df, "q", path, 5, metric="l2", rows="offered", bias=bias, output="few", **options
    )
    assert df.schema["few"].dataType.simpleString() == "array<struct<row:bigint,score:float>>"
    alone = {
        "top_k": pe.top_k(queries, table, 5, exclude=seen),
        "few": pe.top_k(queries, table, 5, metric="l2", rows=offered, exclude=seen, bias=bias),
    }
    for number, found in enumerate(df.collect()):
        for name, (scores, rows) in alone.items():
            best = [pair for pair in zip(rows[number], scores[number], strict=True) if pair[0] >= 0]
            assert found[name] == (None if found.q is None else best)


def test_top_k_names_what_is_wrong(spark, tmp_path):
    pe.save(path := tmp_path / "t", {"w": W})
    df = spark.createDataFrame(
        [([1.0] * 8, [1.0] * 7, [4])], "q array<double>, short array<float>, ids array<int>"
    )
    for arguments, error, message in [
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"bias": [1]}, ValueError, "bias has shape"),
        ({"exclude": "q"}, TypeError, "exclude='q' must hold lists of integers or"),
        ({"column": "short"}, PythonException, "a query has 7 values, but .* width of 8"),
        ({"exclude": "ids"}, PythonException, "4 is out of range for a table of 4 rows"),
    ]:
        with pytest.raises(error, match=message):
            with_top_k(df, **{"column": "q", "path": path, "k": 2} | arguments).collect()


def test_a_replaced_file_is_read_again(spark, tmp_path):
    df = spark.createDataFrame([([1],)] * 4, "ids array<int>")
    for sign in 1, -1:
        pe.save(tmp_path / "t", {"w": sign * W})
        assert set(vectors(with_embedding(df, "ids", tmp_path / "t")).flat) == {sign * 10}


def test_a_file_replaced_during_a_query_is_an_error(spark, tmp_path):
    path, negated = str(tmp_path / "t"), {"w": -W}
    pe.save(path, {"w": W})

    def replace_at_the_second(number):
        if number:
            pe.save(path, negated)
        return [1]

    ids = spark.sparkContext.parallelize(range(2), 2).map(lambda n: [replace_at_the_second(n)])
    with pytest.raises(PythonException, match=f"{path} has been replaced"):
        with_embedding(spark.createDataFrame(ids, "ids array<int>"), "ids", path).collect()


def test_a_file_overwritten_during_a_batch_is_an_error(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(SparkFiles, "get", lambda name: str(tmp_path / "sent" / name))
    pe.save(path := tmp_path / "t", {"w": W})
    pe.save(tmp_path / "next", {"w": -W})
    file = _pin(spark.range(1), path, lambda model: None)
    with pytest.raises(ValueError, match="has been replaced"), _in_a_task(file):
        path.write_bytes((tmp_path / "next").read_bytes())


def test_a_file_that_only_executors_have_is_pinned_too(spark, tmp_path):
    pe.save(tmp_path / "sent", {"w": W})
    spark.addArtifact(str(tmp_path / "sent"), file=True)
    df = with_embedding(spark.createDataFrame([([1],)], "ids array<int>"), "ids", "s3://b/sent")
    assert vectors(df)[0, 0] == 10
    pe.save(SparkFiles.get("sent"), {"w": -W})
    with pytest.raises(PythonException, match="sent has been replaced"):
        df.select("embedding").collect()


def test_raw_ids_and_strings_go_through_a_vocabulary(spark, tmp_path):
    path, ids = tmp_path / "t", pe.Vocabulary([3, -7, 2**40, 0])
    pe.save(path, {"w": W, "ids": ids, "words": pe.Vocabulary(["a", "é", "", "d"])})
    rows = [([-7, 3], ["é", "new", ""], [2.0, 5.0, 1.0]), (None, [], [])]
    df = spark.createDataFrame(rows, "ids array<bigint>, words array<string>, w array<double>")
    both = with_embedding(df, "ids", path, vocabulary="ids", output="v")
    both = with_embedding(
        both, "words", path, vocabulary="words", weights="w", mode="mean", on_missing="drop"
    )
    assert [(row.v[0], row.embedding[0]) for row in both.collect()] == [(5.5, 60), (0, 0)]
    with pytest.raises(ValueError, match=r"vocabulary must name one of .*\['ids', 'words'\]"):
        with_embedding(df, "words", path)
    with pytest.raises(TypeError, match="a column holds strings, but the keys of Voc"):
        with_embedding(df, "words", path, vocabulary="ids")

    pe.save(path, {"model": pe.TableBatch([W], index_remapping=[pe.Vocabulary(["é"])])})
    with pytest.raises(PythonException, match="'new'"):
        with_embedding(df, "words", path).collect()


def test_integers_are_not_taken_for_row_numbers_beside_integer_keys(spark, tmp_path):
    path = tmp_path / "t"
    df = spark.createDataFrame([([2], [1.0] * 8)], "ids array<int>, q array<float>")
    for model in (
        {"model": pe.TableBatch([W], index_remapping=[{2: 0}])},
        {"model": pe.TableBatch([W], index_remapping=[np.array([1, 2, 0])])},
        {"w": W, "keys": pe.Vocabulary([2, 0, 1])},
    ):
        pe.save(path, model)
        with pytest.raises(ValueError, match="could be a key or a row number"):
            with_embedding(df, "ids", path)
        with pytest.raises(ValueError, match="could be a key or a row number"):
            with_top_k(df, "q", path, 1, exclude="ids")
    for output, vocabulary in ("a", "keys"), ("b", True), ("c", False):
        df = with_embedding(df, "ids", path, vocabulary=vocabulary, output=output)
    (row,) = with_top_k(df, "q", path, 1).collect()
    assert (row.a[0], row.b[0], row.c[0], row.top_k[0].row) == (1, 1, 100, 3)


@pytest.mark.parametrize(
    ("keys", "kind"), [([2, 0, -7, 99], "bigint"), (["é", "", "tea", "new"], "string")]
)
def test_top_k_takes_keys_and_gives_keys(spark, tmp_path, keys, kind):
    pe.save(path := tmp_path / f"{kind}-keys", {"w": W, "keys": pe.Vocabulary(keys[:3])})
    data = [([1.0] * 8, [keys[1], keys[3]]), ([-1.0] * 8, None), (None, [])]
    df = spark.createDataFrame(data, f"q array<float>, seen array<{kind}>")
    spark.addArtifact(str(path), file=True)
    for where in path, f"s3://bucket/{path.name}":
        found = with_top_k(
            df,
            "q",
            where,
            3,
            exclude="seen",
            vocabulary="keys",
            bias=[0, 0, 1, 9],
            where=[True] * 4,
        )
        assert [row.top_k and [each.key for each in row.top_k] for row in found.collect()] == [
            [keys[2], keys[0]],
            keys[:3],
            None,
        ]
    with pytest.raises(PythonException, match="is not in the vocabulary"):
        with_top_k(df, "q", path, 3, rows="seen", vocabulary="keys").collect()


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ([2, 0, -7, 1, 99], "bigint"),
        (np.uint64([2**63 + 5, 0, 3, 1, 99]), "bigint"),
        (["é", "", "tea", "rye", "new"], "string"),
    ],
    ids=["signed", "unsigned", "strings"],
)
def test_a_collection_takes_keys_and_gives_keys(spark, tmp_path, keys, kind):
    columns = {"bias": np.float32([900, 0, 0, 0]), "shelf": np.int16([1, 2, 2, 3])}
    items = pe.Collection.from_table(W, keys[:4], columns=columns)
    pe.save(path := tmp_path / "t", {"model": pe.TableBatch({"item": items})})
    a, b, c, d, new = keys.view("i8").tolist() if isinstance(keys, np.ndarray) else keys
    df = spark.createDataFrame(
        [([b, new], [a, d]), (None, [c])], f"seen array<{kind}>, some array<{kind}>"
    )
    found = with_embedding(df, "seen", path, on_missing="drop")
    found = with_embedding(found, "some", path, output="q")
    found = with_top_k(found, "q", path, 3, exclude="seen", where={"shelf": slice(0, 3)})
    found = with_top_k(found, "embedding", path, 1, rows="some", bias="bias", output="biased")
    assert [
        (row.embedding[0], row.q[0], [each.key for each in row.top_k], tuple(row.biased[0]))
        for row in found.collect()
    ] == [(10, 500.5, [c, a], (d, 80_000)), (0, 100, [c, b, a], (c, 0))]
    scored = with_top_k(found, "embedding", path, 1, bias="bias", output="best").collect()
    assert tuple(scored[1].best[0]) == (a, 900)
    with pytest.raises(PythonException, match="has no row"):
        with_embedding(df, "seen", path).collect()
    with pytest.raises(ValueError, match="leave out vocabulary="):
        with_embedding(df, "seen", path, vocabulary=False)
    with pytest.raises(ValueError, match="'aisle'"):
        with_top_k(found, "q", path, 1, where={"aisle": 1}, output="v")


def test_no_column_is_replaced(spark, tmp_path):
    pe.save(path := tmp_path / "t", {"w": W})
    df = spark.createDataFrame(
        [([1], [1.0], 1)], "ids array<int>, Embedding array<float>, top_k int"
    )
    with pytest.raises(ValueError, match="has a column 'embedding' already"):
        with_embedding(df, "ids", path)
    with pytest.raises(ValueError, match="has a column 'top_k' already"):
        with_top_k(df, "Embedding", path, 1)
    with pytest.raises(ValueError, match="with weights, mode must be given"):
        with_embedding(df, "ids", path, weights="Embedding", output="v")


def test_each_function_runs_once_and_after_a_join(spark, tmp_path, capsys):
    pe.save(path := tmp_path / "t", {"w": W})
    baskets = spark.createDataFrame([(1, [1]), (2, [999])], "user int, ids array<int>")
    joined = baskets.join(spark.createDataFrame([(1,)], "user int"), "user")
    df = with_embedding(joined, "ids", path).where("embedding[0] > 0")
    df = with_top_k(df, "embedding", path, 2).selectExpr("explode(top_k.row) as item")
    df.explain()
    plan = capsys.readouterr().out
    assert (plan.count("pyembed_pool("), plan.count("pyembed_top_k(")) == (1, 1)
    assert [row.item for row in df.collect()] == [3, 2]


def test_a_damaged_file_fails_the_job(spark, tmp_path):
    pe.save(path := tmp_path / "t", {"w": W})
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    df = with_embedding(spark.createDataFrame([([1],)], "ids array<int>"), "ids", path)
    with pytest.raises(PythonException, match="is damaged"):
        df.collect()


def test_file_uris(spark, tmp_path):
    path = tmp_path / "my tables"
    pe.save(path, {"w": W})
    df = spark.createDataFrame([([1],)], "ids array<int>")
    uris = [path.as_uri(), f"file:{path}", f"file://localhost{path}"]
    for number, uri in enumerate(uris):
        df = with_embedding(df, "ids", uri, output=f"v{number}")
    assert df.collect()[0][1:] == ([10] * 8,) * 3


def test_an_artifact_sent_through_spark_connect(tmp_path):
    code = """
        import os, numpy as np, pyembed as pe
        from pyembed.spark import with_embedding
        from pyspark.sql import SparkSession

        builder = SparkSession.builder.remote("local[1]").config("spark.ui.enabled", "false")
        spark = builder.config("spark.connect.grpc.binding.address", "127.0.0.1").getOrCreate()
        pe.save("t", {"w": np.float32([[1], [10]])})
        spark.addArtifact("t", file=True)
        os.remove("t")
        df = with_embedding(spark.createDataFrame([([0, 1],)], "ids array<int>"), "ids", "t")
        print(df.collect()[0].embedding)
    """
    assert run_python(code, cwd=tmp_path, timeout=600, **LOOPBACK).stdout == "[5.5]\n"


def test_the_docs_snippet_with_a_file_sent_by_spark(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pe.save("tables.safetensors", {"item": W})
    names = {"spark": spark}
    (code,) = (text for text in snippets("docs/scaling-out.md") if "import with_embedding" in text)
    exec(code, names)
    sent = with_embedding(names["df"], "items", "elsewhere/tables.safetensors")
    assert vectors(names["embedded"])[:, 0].tolist() == vectors(sent)[:, 0].tolist() == [5.5, 0]


def test_errors(spark, tmp_path):
    pe.save(tmp_path / "t", {"a": W, "b": W})
    df = spark.createDataFrame([([1, 4], "x")], "ids array<int>, text string")
    with pytest.raises(PythonException, match="= 4 is out of range for a table of 4 rows"):
        with_embedding(df, "ids", tmp_path / "t", table="a").collect()
    with pytest.raises(PythonException, match="addFile"):
        with_embedding(df, "ids", tmp_path / "missing")
    with pytest.raises(ValueError, match=r"\['a', 'b'\]"):
        with_embedding(df, "ids", tmp_path / "t")
    with pytest.raises(TypeError, match="lists of integers"):
        with_embedding(df, "text", tmp_path / "t")


def test_the_example(purchases):
    done = run(sys.executable, ROOT / "examples/spark_households.py", purchases, **LOOPBACK)
    assert "20 households" in done.stdout


def test_top_k_through_the_files_index(spark, rng, tmp_path):
    rows, queries = embeddings(rng, 3000), embeddings(rng, 20)
    index, keys = pe.Index(rows, "l2", rng.random(3000)), [f"k{at}" for at in range(2000)]
    pe.save(tmp_path / "t", {"index": index, "keys": pe.Vocabulary(keys)})
    df = spark.createDataFrame([(each,) for each in queries.tolist()], "q array<float>")
    result = with_top_k(df, "q", tmp_path / "t", 3, metric="l2", recall=1, vocabulary=True)
    best = pe.top_k(queries, rows[:2000], 3, metric="l2", bias=index.bias[:2000])[1]
    assert [[each.key for each in row.top_k] for row in result.collect()] == [
        [keys[at] for at in each] for each in best
    ]
    for options, message in [
        ({}, r"by metric='dot', but .* has them by \['l2'\]"),
        ({"metric": "l2", "bias": np.ones(3000)}, "leave out rows and bias"),
        ({"metric": "l2", "recall": 2}, "recall must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            with_top_k(df, "q", tmp_path / "t", 3, **{"recall": 0.9} | options)
