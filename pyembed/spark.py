"""Adds pooled embeddings, or the best rows of a table, to Spark DataFrames."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, types
from pyspark.sql.pandas.functions import arrow_udf

from ._batched.batch import TableBatch
from ._files.paths import AnyPath, as_path
from ._files.picking import Model
from ._files.table_file import open_tables
from ._inputs.arrays import Array, as_choice, as_int, as_reals
from ._ops.lookup import MODES, embedding_bag
from ._ops.search import METRICS, top_k
from ._runtime.threads import set_num_threads

__all__ = ["with_embedding", "with_top_k"]


@functools.lru_cache(maxsize=16)
def _open_once(path: str, inode: int, changed: int) -> Model:
    """The extra arguments tell a replaced file apart: workers outlive jobs."""
    with open_tables(path) as file:
        return Model(file)


def _open(path: str) -> Model:
    status = os.stat(path)
    return _open_once(path, status.st_ino, status.st_ctime_ns)


def _spellings(path: str) -> list[str]:
    """Python's file URIs are percent-encoded, and Hadoop's are not."""
    if uri := re.fullmatch(r"(?i:file|local):(?://(?:localhost)?)?(/.*)", path):
        return [unquote(uri[1]), uri[1]]
    return [path if "://" in path else str(Path(path).absolute())]


def _copies_on_executor(paths: list[str]) -> Iterator[Model]:
    from pyspark import SparkFiles

    # Spark Connect keeps each session's artifacts in a folder of their own.
    folders = os.environ.get("SPARK_JOB_ARTIFACT_UUID", ""), ""
    sent = [SparkFiles.get(os.path.join(f, os.path.basename(p))) for f in folders for p in paths]
    return map(_open, filter(os.path.exists, paths + sent))


def _version_on_an_executor(df: DataFrame, paths: list[str]) -> str | None:
    def pyembed_version(rows: pa.Array) -> pa.Array:  # Spark reads these annotations
        file = next(_copies_on_executor(paths), None)
        return pa.array([file and file.version] * len(rows), pa.string())

    read = arrow_udf(pyembed_version, types.StringType())  # type: ignore[call-overload]
    ((version,),) = df.sparkSession.range(0, 1, 1, 1).select(read("id")).collect()
    return version  # type: ignore[no-any-return]


class _PinnedFile(NamedTuple):
    """One version of a file, wherever an executor finds it."""

    paths: list[str]
    version: str | None  # None if the file is yet to come

    def open(self) -> Model:
        other = None
        for model in _copies_on_executor(self.paths):
            if self.version in (None, model.version):
                return model
            other = model
        if other:
            raise ValueError(
                f"{other.path} has been replaced since this DataFrame was made, or differs "
                "between machines; make it again, or give each version a path of its own"
            )
        raise FileNotFoundError(
            f"this executor has no file {self.paths[0]}; put it there, or send it with "
            "SparkContext.addFile or SparkSession.addArtifact(path, file=True)"
        )


def _pin(df: DataFrame, path: AnyPath, check: Callable[[Model], object]) -> _PinnedFile:
    """The driver need not have the file. If it has, `check` may fail early."""
    paths = _spellings(as_path(path))
    if model := next(map(_open, filter(os.path.exists, paths)), None):
        check(model)
    return _PinnedFile(paths, model.version if model else _version_on_an_executor(df, paths))


def _use_the_tasks_cores() -> None:
    if task := TaskContext.get():
        set_num_threads(max(1, int(task.cpus())))


class _Pooling(NamedTuple):
    table: str | None
    mode: str
    has_keys: bool
    vocabulary: str | None
    on_missing: str | int
    has_strings: bool

    def lookup_in(self, model: Model) -> Callable[[Any, Any], Any]:
        table = model.table(self.table, "table=")
        if not self.has_keys:
            return lambda ids, weights: embedding_bag(
                ids, table, mode=self.mode, per_sample_weights=weights
            )
        if self.has_strings and not model.has_vocabulary:
            raise TypeError(f"column must hold lists of integers: {model.path} has no vocabulary")
        keys = model.vocabulary(self.vocabulary, "vocabulary=", table)
        if len(keys) and isinstance(keys.keys(0), str) != self.has_strings:
            given = "strings" if self.has_strings else "integers"
            raise TypeError(f"column holds {given}, but the vocabulary is {keys!r}")
        batch = TableBatch(
            [table], pooling=self.mode, index_remapping=[keys], on_missing=self.on_missing
        )
        return lambda ids, weights: batch({0: ids}, None, None if weights is None else {0: weights})

    def run(self, file: _PinnedFile, ids: Any, weights: Any = None) -> Any:
        _use_the_tasks_cores()
        pooled = self.lookup_in(file.open())(ids, weights)
        vectors = pa.FixedSizeListArray.from_arrays(pooled.ravel(), pooled.shape[1])
        return vectors.cast(pa.list_(pa.float32()))


class _Search(NamedTuple):
    table: str | None
    k: int
    metric: str
    bias: Array | None
    bag_names: list[str]  # of the columns that follow the queries

    def check(self, model: Model) -> None:
        table = model.table(self.table, "table=")
        top_k(np.empty((0, table.shape[1])), table, self.k, bias=self.bias)

    def run(self, file: _PinnedFile, queries: Any, *bags: Any) -> Any:
        _use_the_tasks_cores()
        table = file.open().table(self.table, "table=")
        is_given = queries.is_valid()
        given = queries.filter(is_given)
        if lengths := set(given.value_lengths().unique().to_pylist()) - {table.shape[1]}:
            raise ValueError(
                f"a query has {min(lengths)} values, but the table's rows have a width of "
                f"{table.shape[1]}"
            )
        vectors = as_reals(given.flatten(), "a query").reshape(len(given), table.shape[1])
        named = {name: bag.filter(is_given) for name, bag in zip(self.bag_names, bags, strict=True)}
        k = min(self.k, max(len(table), 1))
        scores, rows = top_k(vectors, table, k, metric=self.metric, bias=self.bias, **named)
        is_found = rows >= 0
        counts = np.zeros(len(queries) + 1, np.int64)
        counts[1:][is_given.to_numpy(zero_copy_only=False)] = is_found.sum(1)
        best = pa.StructArray.from_arrays([rows[is_found], scores[is_found]], ["row", "score"])
        offsets = pa.array(counts.cumsum(), pa.int32())
        return pa.ListArray.from_arrays(offsets, best, mask=queries.is_null())


_INTEGERS = "integers", (types.IntegralType,)
_IDS = "integers or strings", (types.IntegralType, types.StringType)
_REALS = "floats or integers", (types.IntegralType, types.FloatType, types.DoubleType)


def _list_column(
    df: DataFrame, name: str, argument: str, what: str, items: tuple[type, ...]
) -> Column:
    column = df["`" + name.replace("`", "``") + "`" if name in df.columns else name]
    kind = df.select(column).schema[0].dataType
    if not (isinstance(kind, types.ArrayType) and isinstance(kind.elementType, items)):
        raise TypeError(f"{argument}={name!r} must hold lists of {what}, not {kind.simpleString()}")
    return column


def with_embedding(
    df: DataFrame,
    column: str,
    path: AnyPath,
    *,
    table: str | None = None,
    mode: str = "mean",
    weights: str | None = None,
    output: str = "embedding",
    vocabulary: str | None = None,
    on_missing: str | int = "raise",
) -> DataFrame:
    """Add a column of pooled vectors, as `array<float>`. Null and empty lists give zeros.

    All rows come from the file as it is at this call: if it is replaced, the job fails.

    Args:
        df: The rows to embed.
        column: The column that holds lists of row numbers or, with a vocabulary, of its keys.
        path: A table file at this path or `file:` URI on every executor, or sent under its name
            by `SparkContext.addFile` or `SparkSession.addArtifact`.
        table: Which table to use, if the file has several.
        mode: "sum", "mean" or "max".
        weights: A column that holds a weight for each id.
        output: The name of the new column.
        vocabulary: The file's vocabulary that takes raw ids to rows. Strings always need one, and
            it need not be named if the file leaves no doubt.
        on_missing: For a key that the vocabulary lacks: as for `TableBatch`.
    """
    mode = as_choice(mode, "mode", MODES)
    columns = [_list_column(df, column, "column", *_IDS)]
    if weights is not None:
        if mode == "max":
            raise ValueError("weights works with mode 'sum' or 'mean', not 'max'")
        columns.append(_list_column(df, weights, "weights", *_REALS))
    items = df.select(columns[0]).schema[0].dataType.elementType  # type: ignore[attr-defined]
    has_strings = isinstance(items, types.StringType)
    has_keys = has_strings or vocabulary is not None
    if not has_keys and on_missing != "raise":
        raise ValueError("on_missing applies to keys; name the file's vocabulary with vocabulary=")
    pooling = _Pooling(table, mode, has_keys, vocabulary, on_missing, has_strings)
    file = _pin(df, path, pooling.lookup_in)

    def pyembed_pool(*columns: pa.Array) -> pa.Array:  # Spark reads these annotations
        return pooling.run(file, *columns)

    pool = arrow_udf(pyembed_pool, types.ArrayType(types.FloatType()))  # type: ignore[call-overload]
    return df.withColumn(output, pool(*columns))


def with_top_k(
    df: DataFrame,
    column: str,
    path: AnyPath,
    k: int,
    *,
    table: str | None = None,
    metric: str = "dot",
    rows: str | None = None,
    exclude: str | None = None,
    bias: ArrayLike | None = None,
    output: str = "top_k",
) -> DataFrame:
    """Add each query's `k` best rows, as `array<struct<row: bigint, score: float>>`.

    They are those of `pyembed.top_k`, without its padding. A null query gives null.

    Args:
        df: The rows to search for.
        column: The column that holds the queries, such as one that `with_embedding` added.
        path: A table file, as for `with_embedding`.
        k: How many rows to find.
        table: Which table to search, if the file has several.
        metric: "dot", "cosine" or "l2".
        rows: A column that holds each query's candidates, as row numbers. Null is none.
        exclude: A column that holds the row numbers to leave out.
        bias: A value for each row of the table, added to its score. It travels with the tasks.
        output: The name of the new column.
    """
    queries = _list_column(df, column, "column", *_REALS)
    bags = {
        argument: _list_column(df, name, argument, *_INTEGERS)
        for argument, name in [("rows", rows), ("exclude", exclude)]
        if name is not None
    }
    if (count := as_int(k, "k")) < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    biases = None if bias is None else as_reals(bias, "bias").astype(np.float32)
    search = _Search(table, count, as_choice(metric, "metric", METRICS), biases, list(bags))
    file = _pin(df, path, search.check)

    def pyembed_top_k(*columns: pa.Array) -> pa.Array:  # Spark reads these annotations
        return search.run(file, *columns)

    entry = types.StructType().add("row", types.LongType()).add("score", types.FloatType())
    find = arrow_udf(pyembed_top_k, types.ArrayType(entry))  # type: ignore[call-overload]
    return df.withColumn(output, find(queries, *bags.values()))
