"""Adds pooled embeddings to Spark DataFrames."""

import functools
import os
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, types
from pyspark.sql.pandas.functions import arrow_udf

from ._args.arrays import as_choice
from ._files.table_file import AnyPath, as_path, load
from ._ops.lookup import MODES, embedding_bag
from ._runtime.threads import set_num_threads
from ._table.table import Table

__all__ = ["with_embedding"]


@functools.lru_cache(maxsize=16)
def _load_once(path: str, inode: int, modified: int) -> dict[str, Table]:
    """The extra arguments tell a replaced file apart: workers outlive jobs."""
    return load(path)


def _open_table(path: str, name: str | None) -> Table:
    status = os.stat(path)
    tables = _load_once(path, status.st_ino, status.st_mtime_ns)
    if name is None and len(tables) == 1:
        (name,) = tables
    if name is None or name not in tables:
        raise ValueError(f"table={name!r} must name one of the tables in {path}: {list(tables)}")
    return tables[name]


def _find_on_executor(path: str) -> str:
    from pyspark import SparkFiles

    for candidate in (path, SparkFiles.get(os.path.basename(path))):
        if os.path.exists(candidate):
            return candidate
    raise FileNotFoundError(
        f"this executor has no file {path}; put it there, or send it with SparkContext.addFile"
    )


def _pool_batch(path: str, table: str | None, mode: str, ids: Any, weights: Any = None) -> Any:
    if task := TaskContext.get():
        set_num_threads(max(1, int(task.cpus())))
    rows = _open_table(_find_on_executor(path), table)
    pooled = embedding_bag(ids, rows, mode=mode, per_sample_weights=weights)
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

    Args:
        df: The rows to embed.
        column: The column that holds lists of row numbers.
        path: A table file at this path on every executor, or sent by `SparkContext.addFile`.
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
    where = str(as_path(path).absolute())
    if os.path.exists(where):  # the driver need not have the file, but if it has, fail early
        _open_table(where, table)

    def pyembed_pool(*lists: pa.Array) -> pa.Array:  # Spark reads these annotations
        return _pool_batch(where, table, mode, *lists)

    pool = arrow_udf(pyembed_pool, types.ArrayType(types.FloatType()))  # type: ignore[call-overload]
    return df.withColumn(output, pool(*columns))
