"""Adds pooled embeddings, or the best rows of a table, to Spark DataFrames."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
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
from ._files.picking import Model, refuse_to_guess
from ._files.table_file import open_tables
from ._inputs.arrays import Array, as_array, as_choice, as_int, as_reals
from ._inputs.nulls import NO_ROW
from ._ops.lookup import MODES, embedding_bag
from ._ops.search import METRICS, top_k
from ._runtime.threads import set_num_threads
from ._store.collection import Collection
from ._store.vocabulary import Vocabulary
from ._table.table import Table

__all__ = ["with_embedding", "with_top_k"]


@functools.lru_cache(maxsize=16)
def _open_once(path: str, verify: bool, inode: int, changed: int) -> Model:
    """The last arguments tell a replaced file apart: workers outlive jobs."""
    with open_tables(path) as file:
        return Model(file, verify)


def _open(path: str, verify: bool = True) -> Model:
    status = os.stat(path)
    return _open_once(path, verify, status.st_ino, status.st_ctime_ns)


def _spellings(path: str) -> list[str]:
    """Python's file URIs are percent-encoded, and Hadoop's are not."""
    if uri := re.fullmatch(r"(?i:file|local):(?://(?:localhost)?)?(/.*)", path):
        return [unquote(uri[1]), uri[1]]
    return [path if "://" in path else str(Path(path).absolute())]


def _copies_on_executor(paths: list[str]) -> list[str]:
    from pyspark import SparkFiles

    # Spark Connect keeps each session's artifacts in a folder of their own.
    folders = os.environ.get("SPARK_JOB_ARTIFACT_UUID", ""), ""
    sent = [SparkFiles.get(os.path.join(f, os.path.basename(p))) for f in folders for p in paths]
    if found := list(filter(os.path.exists, paths + sent)):
        return found
    raise FileNotFoundError(
        f"this executor has no file {paths[0]}; put it there, or send it with "
        "SparkContext.addFile or SparkSession.addArtifact(path, file=True)"
    )


# Raises if the arguments do not suit the file. It may return the type of the keys in the result.
_Check = Callable[[Model], str | None]


def _check_on_an_executor(df: DataFrame, paths: list[str], check: _Check) -> list[Any]:
    def pyembed_check(rows: pa.Array) -> pa.Array:  # Spark reads these annotations
        model = _open(_copies_on_executor(paths)[0], verify=False)
        found = [model.version, check(model)]
        return pa.array([found] * len(rows), pa.list_(pa.string()))

    run = arrow_udf(pyembed_check, types.ArrayType(types.StringType()))  # type: ignore[call-overload]
    ((found,),) = df.sparkSession.range(0, 1, 1, 1).select(run("id")).collect()
    return found  # type: ignore[no-any-return]


class _PinnedFile(NamedTuple):
    """One version of a file, wherever an executor finds it."""

    paths: list[str]
    version: str
    key_type: str | None

    def open(self) -> Model:
        for model in map(_open, _copies_on_executor(self.paths)):
            if model.version == self.version:
                return model
        raise ValueError(
            f"{model.path} has been replaced since this DataFrame was made, or differs "
            "between machines; make it again, or give each version a path of its own"
        )


def _pin(df: DataFrame, path: AnyPath, check: _Check) -> _PinnedFile:
    """The driver need not have the file, and reads none of its rows."""
    paths = _spellings(as_path(path))
    for found in filter(os.path.exists, paths):
        model = _open(found, verify=False)
        return _PinnedFile(paths, model.version, check(model))
    return _PinnedFile(paths, *_check_on_an_executor(df, paths, check))


@contextmanager
def _in_a_task(file: _PinnedFile) -> Iterator[Model]:
    if task := TaskContext.get():
        set_num_threads(max(1, int(task.cpus())))
    yield file.open()
    file.open()  # which raises if the mapped rows were overwritten while they were read


def _key_type(keys: Vocabulary | Collection) -> str:
    if isinstance(keys, Collection):
        return "string" if keys._live_rows().kind == "strings" else "bigint"
    return "string" if len(keys) and isinstance(keys.keys(0), str) else "bigint"


class _Choice(NamedTuple):
    """Which table a call means, and what its columns of ids hold."""

    table: str | None
    vocabulary: str | bool | None
    id_types: set[str]  # of "string" and "bigint"

    def _vocabulary_for(self, model: Model, table: Table) -> Vocabulary | None:
        has_strings = "string" in self.id_types
        if has_strings and (
            self.vocabulary is False or not (self.vocabulary or model.has_vocabulary(table))
        ):
            raise TypeError(f"without a vocabulary in {model.path}, ids must be lists of integers")
        if self.vocabulary is False or (self.vocabulary is None and not has_strings):
            if self.vocabulary is None and self.id_types:
                refuse_to_guess(model.catalog)
            return None
        name = None if self.vocabulary is True else self.vocabulary
        return model.vocabulary(name, "vocabulary=", table)

    def find_in(self, model: Model) -> tuple[Table | Collection, Vocabulary | Collection | None]:
        """The table, and what has its keys."""
        table = model.table(self.table, "table=")
        if isinstance(table, Collection) and self.vocabulary not in (None, True):
            raise ValueError(f"leave out vocabulary=: {table!r} goes by its own keys alone")
        keys = table if isinstance(table, Collection) else self._vocabulary_for(model, table)
        if keys is not None and len(keys) and self.id_types - {_key_type(keys)}:
            given = "integers" if _key_type(keys) == "string" else "strings"
            raise TypeError(f"a column holds {given}, but the keys of {keys!r} do not")
        return table, keys


class _Pooling(NamedTuple):
    choice: _Choice
    mode: str
    on_missing: str | int

    def lookup_in(self, model: Model) -> Callable[[Any, Any], Any]:
        table, keys = self.choice.find_in(model)
        if keys is None:
            if self.on_missing != "raise":
                raise ValueError("on_missing applies to keys; name a vocabulary with vocabulary=")
            return lambda ids, weights: embedding_bag(
                ids, table, mode=self.mode, per_sample_weights=weights
            )
        remapping = keys if isinstance(keys, Vocabulary) else None
        batch = TableBatch(
            [table], pooling=self.mode, index_remapping=remapping, on_missing=self.on_missing
        )
        return lambda ids, weights: batch({0: ids}, None, None if weights is None else {0: weights})

    def check(self, model: Model) -> None:
        self.lookup_in(model)

    def run(self, model: Model, ids: Any, weights: Any = None) -> Any:
        pooled = self.lookup_in(model)(ids, weights)
        vectors = pa.FixedSizeListArray.from_arrays(pooled.ravel(), pooled.shape[1])
        return vectors.cast(pa.list_(pa.float32()))


class _Search(NamedTuple):
    choice: _Choice
    k: int
    metric: str
    by_row: dict[str, Any]  # bias and where: arrays, or what names a Collection's columns
    bag_names: list[str]  # of the columns that follow the queries
    recall: float | None

    def _method(self, model: Model, table: Table | Collection) -> Callable[..., Any]:
        if self.recall is None:
            return lambda queries, k, **rest: top_k(queries, table, k, metric=self.metric, **rest)
        if self.metric not in (indexes := model.indexes(table)):
            raise ValueError(
                f"recall needs an Index of the table by metric={self.metric!r}, but {model.path} "
                f"has {f'them by {list(indexes)}' if indexes else 'none'}"
            )
        return functools.partial(indexes[self.metric].top_k, recall=self.recall)

    def check(self, model: Model) -> str | None:
        table, keys = self.choice.find_in(model)
        self._method(model, table)(np.empty((0, table.shape[1])), self.k, **self.by_row)
        return None if keys is None else _key_type(keys)

    def _best(
        self, model: Model, vectors: Array, bags: dict[str, Any]
    ) -> tuple[Array, Array, Array]:
        """Which places of the result are filled, and their rows or keys, and their scores."""
        (table, keys), by_row = self.choice.find_in(model), self.by_row
        if isinstance(keys, Vocabulary):
            if len(keys) < len(table):  # a row that has no key is no item
                has_key = np.arange(len(table)) < len(keys)
                by_row = by_row | {"where": has_key & by_row.get("where", True)}
            bags = {
                n: keys.rows(bag, NO_ROW if n == "exclude" else None) for n, bag in bags.items()
            }
        k = min(self.k, max(len(table), 1))
        scores, ids = self._method(model, table)(vectors, k, **by_row, **bags)
        is_found = ids != (None if ids.dtype == object else NO_ROW)
        found = keys.keys(ids[is_found]) if isinstance(keys, Vocabulary) else ids[is_found]
        return is_found, found, scores[is_found]

    def run(self, model: Model, key_type: str | None, queries: Any, *bags: Any) -> Any:
        table, _ = self.choice.find_in(model)
        is_given = queries.is_valid()
        given = queries.filter(is_given)
        if lengths := set(given.value_lengths().unique().to_pylist()) - {table.shape[1]}:
            raise ValueError(
                f"a query has {min(lengths)} values, but the table's rows have a width of "
                f"{table.shape[1]}"
            )
        vectors = as_reals(given.flatten(), "a query").reshape(len(given), table.shape[1])
        named = {name: bag.filter(is_given) for name, bag in zip(self.bag_names, bags, strict=True)}
        is_found, found, scores = self._best(model, vectors, named)
        counts = np.zeros(len(queries) + 1, np.int64)
        counts[1:][is_given.to_numpy(zero_copy_only=False)] = is_found.sum(1)
        if key_type == "string":
            ids = pa.array(found, pa.string())
        else:  # Spark has no unsigned integers, and a key is its 64 bits
            ids = found.astype(np.uint64 if found.dtype == object else found.dtype).view(np.int64)
        best = pa.StructArray.from_arrays([ids, scores], ["key" if key_type else "row", "score"])
        offsets = pa.array(counts.cumsum(), pa.int32())
        return pa.ListArray.from_arrays(offsets, best, mask=queries.is_null())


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


def _id_types(df: DataFrame, columns: Iterable[Column]) -> set[str]:
    lists: list[Any] = [df.select(column).schema[0].dataType for column in columns]
    return {"string" if isinstance(k.elementType, types.StringType) else "bigint" for k in lists}


def _refuse_to_replace(df: DataFrame, output: str) -> None:
    if not isinstance(output, str):
        raise TypeError(f"output must be a string, not {type(output).__name__}")
    fold = str if df.sparkSession.conf.get("spark.sql.caseSensitive") == "true" else str.lower
    if fold(output) in map(fold, df.columns):
        raise ValueError(
            f"df has a column {output!r} already; give output= another name, or drop that column"
        )


def _with_column(
    df: DataFrame, output: str, function: Any, items: types.DataType, columns: Iterable[Column]
) -> DataFrame:
    # Spark would else copy the call into later filters, and push those below earlier joins.
    run = arrow_udf(function, types.ArrayType(items)).asNondeterministic()  # type: ignore[call-overload]
    return df.withColumn(output, run(*columns))


def with_embedding(
    df: DataFrame,
    column: str,
    path: AnyPath,
    *,
    table: str | None = None,
    mode: str | None = None,
    weights: str | None = None,
    output: str = "embedding",
    vocabulary: str | bool | None = None,
    on_missing: str | int = "raise",
) -> DataFrame:
    """Add a column of pooled vectors, as `array<float>`. Null and empty lists give zeros.

    All rows come from the file as it is at this call: if it is replaced, the job fails.

    Args:
        df: The rows to embed.
        column: The column that holds lists of row numbers, or of the keys of a `Collection` or of
            a vocabulary.
        path: A table file at this path or `file:` URI on every executor, or sent under its name
            by `SparkContext.addFile` or `SparkSession.addArtifact`.
        table: Which table or `Collection` to use, if the file has several.
        mode: "sum", "mean" or "max". The default is "mean", but weights need a mode.
        weights: A column that holds a weight for each id.
        output: The name of the new column, which `df` must not have.
        vocabulary: The name of the file's vocabulary that takes keys to rows; True if the file
            leaves no doubt which; or False for row numbers. Strings imply True. Integers imply
            False, unless the file has integer keys: then it must be given.
        on_missing: For an unknown key: as for `TableBatch`.

    Raises:
        ValueError: `df` has `output` already, or the file leaves the table or the ids in doubt.
        TypeError: A column holds no lists, or ids of another type than the file's keys.
    """
    _refuse_to_replace(df, output)
    if mode is None and weights is not None:
        raise ValueError("with weights, mode must be given: 'sum' or 'mean'")
    mode = as_choice("mean" if mode is None else mode, "mode", MODES)
    columns = [_list_column(df, column, "column", *_IDS)]
    if weights is not None:
        if mode == "max":
            raise ValueError("weights works with mode 'sum' or 'mean', not 'max'")
        columns.append(_list_column(df, weights, "weights", *_REALS))
    pooling = _Pooling(_Choice(table, vocabulary, _id_types(df, columns[:1])), mode, on_missing)
    file = _pin(df, path, pooling.check)

    def pyembed_pool(*columns: pa.Array) -> pa.Array:  # Spark reads these annotations
        with _in_a_task(file) as model:
            return pooling.run(model, *columns)

    return _with_column(df, output, pyembed_pool, types.FloatType(), columns)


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
    bias: ArrayLike | str | None = None,
    where: Any = None,
    recall: float | None = None,
    output: str = "top_k",
    vocabulary: str | bool | None = None,
) -> DataFrame:
    """Add each query's `k` best rows, as `array<struct<row: bigint, score: float>>`.

    They are those of `pyembed.top_k`, without its filler, so there may be fewer. A null query
    gives null. With a `Collection` or a vocabulary, the first field is `key`, `rows` and `exclude`
    hold keys, and rows that have no key are not searched.

    Args:
        df: The rows to search for.
        column: The column that holds the queries, such as one that `with_embedding` added.
        path: A table file, as for `with_embedding`.
        k: How many rows to find.
        table: Which table to search, if the file has several.
        metric: "dot", "cosine" or "l2".
        rows: A column that holds each query's candidates. Null is none.
        exclude: A column that holds those to leave out. Unknown keys are passed over.
        bias: A value for each row of the table, added to its score. It travels with the tasks.
            For a `Collection`, the name of one of its columns.
        where: As for `pyembed.top_k`, and the same for all queries.
        recall: Search the file's `Index` of the table by `metric`, as `Index.top_k` does. It has
            its own bias, and takes no `rows`. By default the search is exact.
        output: The name of the new column, which `df` must not have.
        vocabulary: As for `with_embedding`.
    """
    _refuse_to_replace(df, output)
    queries = _list_column(df, column, "column", *_REALS)
    bags = {
        argument: _list_column(df, name, argument, *_IDS)
        for argument, name in [("rows", rows), ("exclude", exclude)]
        if name is not None
    }
    if (count := as_int(k, "k")) < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    if recall is not None and (rows is not None or bias is not None):
        raise ValueError("with recall, leave out rows and bias: an Index has a bias of its own")
    by_row: dict[str, Any] = {}
    if bias is not None:
        by_row["bias"] = (
            bias if isinstance(bias, str) else as_reals(bias, "bias").astype(np.float32)
        )
    if where is not None:
        by_row["where"] = (
            dict(where) if isinstance(where, Mapping) else as_array(where, "where").copy()
        )
    choice = _Choice(table, vocabulary, _id_types(df, bags.values()))
    metric = as_choice(metric, "metric", METRICS)
    search = _Search(choice, count, metric, by_row, list(bags), recall)
    file = _pin(df, path, search.check)

    def pyembed_top_k(*columns: pa.Array) -> pa.Array:  # Spark reads these annotations
        with _in_a_task(file) as model:
            return search.run(model, file.key_type, *columns)

    first = types.StringType() if file.key_type == "string" else types.LongType()
    entry = types.StructType().add("key" if file.key_type else "row", first)
    entry.add("score", types.FloatType())
    return _with_column(df, output, pyembed_top_k, entry, [queries, *bags.values()])
