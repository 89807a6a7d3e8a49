"""Adds pooled embeddings to Spark DataFrames."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, types
from pyspark.sql.pandas.functions import arrow_udf

from ._args.arrays import as_choice
from ._files.loading import load_named
from ._files.paths import AnyPath, as_path
from ._files.table_file import open_tables
from ._ops.lookup import MODES, embedding_bag
from ._runtime.threads import set_num_threads
from ._table.table import Table

__all__ = ["with_embedding"]


class _File(NamedTuple):
    path: str
    version: str  # of its contents, so that copies agree
    objects: dict[str, Any]

    def table(self, name: str | None) -> Table:
        tables = {key: each for key, each in self.objects.items() if isinstance(each, Table)}
        if name is None and len(tables) == 1:
            (name,) = tables
        if name is None or name not in tables:
            raise ValueError(
                f"table={name!r} must name one of the tables in {self.path}: {list(tables)}"
            )
        return tables[name]


@functools.lru_cache(maxsize=16)
def _open_once(path: str, inode: int, changed: int) -> _File:
    """The extra arguments tell a replaced file apart: workers outlive jobs."""
    with open_tables(path) as file:
        return _File(path, file.sha256, load_named(file))


def _open(path: str) -> _File:
    status = os.stat(path)
    return _open_once(path, status.st_ino, status.st_ctime_ns)


def _spellings(path: str) -> list[str]:
    """Python's file URIs are percent-encoded, and Hadoop's are not."""
    if uri := re.fullmatch(r"(?i:file|local):(?://(?:localhost)?)?(/.*)", path):
        return [unquote(uri[1]), uri[1]]
    return [path if "://" in path else str(Path(path).absolute())]


def _copies_on_executor(paths: list[str]) -> Iterator[_File]:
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


class _Pooling(NamedTuple):
    paths: list[str]
    version: str | None  # None if the file is yet to come
    table: str | None
    mode: str

    def _file(self) -> _File:
        other = None
        for file in _copies_on_executor(self.paths):
            if self.version in (None, file.version):
                return file
            other = file
        if other:
            raise ValueError(
                f"{other.path} has been replaced since with_embedding was called, or differs "
                "between machines; call it again, or give each version a path of its own"
            )
        raise FileNotFoundError(
            f"this executor has no file {self.paths[0]}; put it there, or send it with "
            "SparkContext.addFile or SparkSession.addArtifact(path, file=True)"
        )

    def __call__(self, ids: Any, weights: Any = None) -> Any:
        if task := TaskContext.get():
            set_num_threads(max(1, int(task.cpus())))
        file = self._file()
        rows = file.table(self.table)
        pooled = embedding_bag(ids, rows, mode=self.mode, per_sample_weights=weights)
        vectors = pa.FixedSizeListArray.from_arrays(pooled.ravel(), pooled.shape[1])
        return vectors.cast(pa.list_(pa.float32()))


def _list_column(df: DataFrame, name: str, argument: str, items: type | tuple[type, ...]) -> Column:
    column = df["`" + name.replace("`", "``") + "`" if name in df.columns else name]
    kind = df.select(column).schema[0].dataType
    if not (isinstance(kind, types.ArrayType) and isinstance(kind.elementType, items)):
        what = "integers" if argument == "column" else "floats or integers"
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
) -> DataFrame:
    """Add a column of pooled vectors, as `array<float>`. Null and empty lists give zeros.

    All rows come from the file as it is at this call: if it is replaced, the job fails.

    Args:
        df: The rows to embed.
        column: The column that holds lists of row numbers.
        path: A table file at this path or `file:` URI on every executor, or sent under its name
            by `SparkContext.addFile` or `SparkSession.addArtifact`.
        table: Which table to use, if the file has several.
        mode: "sum", "mean" or "max".
        weights: A column that holds a weight for each row number.
        output: The name of the new column.
    """
    mode = as_choice(mode, "mode", MODES)
    columns = [_list_column(df, column, "column", types.IntegralType)]
    if weights is not None:
        if mode == "max":
            raise ValueError("weights works with mode 'sum' or 'mean', not 'max'")
        numbers = types.IntegralType, types.FloatType, types.DoubleType
        columns.append(_list_column(df, weights, "weights", numbers))
    paths = _spellings(as_path(path))
    if here := next(map(_open, filter(os.path.exists, paths)), None):
        here.table(table)  # the driver need not have the file, but if it has, fail early
    version = here.version if here else _version_on_an_executor(df, paths)
    pooling = _Pooling(paths, version, table, mode)

    def pyembed_pool(*columns: pa.Array) -> pa.Array:  # Spark reads these annotations
        return pooling(*columns)

    pool = arrow_udf(pyembed_pool, types.ArrayType(types.FloatType()))  # type: ignore[call-overload]
    return df.withColumn(output, pool(*columns))
