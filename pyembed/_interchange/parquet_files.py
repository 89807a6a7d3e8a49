"""Opens Parquet files, with the index that pandas keeps beside their columns."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .base import Request, reading
from .frames import Frame, Wanted, add_column, columns_of

_BUFFER_BYTES = 1 << 20
# In a batch. Decoding takes several times its size, and Arrow is slow to give that back.
_MOST_ROWS, _MOST_VALUES = 1 << 16, 1 << 19


def _open(path: Path) -> Any:
    return pq.ParquetFile(
        path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )


def _width(column: Any) -> int:
    """Roughly, of the first vector."""
    first = getattr(column, "storage", column)[0].as_py()
    if isinstance(first, dict):
        return int(first.get("size") or len(first.get("values") or ()))
    return len(first) if isinstance(first, list | str) else 1


def _batches(path: Path, wanted: Wanted) -> Iterator[tuple[dict[str, Any], int]]:
    names = [*wanted.floats, *wanted.others]
    with reading(path, "Parquet"), _open(path) as file:
        first = next(file.iter_batches(1, columns=wanted.floats))
        rows = min(wanted.values_per_batch, _MOST_VALUES) // max(1, sum(map(_width, first.columns)))
        size, total = path.stat().st_size, file.metadata.num_rows
        for batch in file.iter_batches(min(max(rows, 1), _MOST_ROWS), columns=names):
            yield columns_of(batch), size * len(batch) // total


def _counted(index: range, start: int, count: int) -> Any:
    return pa.array(index.start + index.step * np.arange(start, start + count))


def _frame(path: Path) -> tuple[Frame, str | None, range | None]:
    """With the name and the values of its index, if that is a range."""
    with reading(path, "Parquet"), _open(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        types = dict(zip(schema.names, schema.types, strict=True))
        if len(types) != len(schema):
            raise ValueError("two of its columns have one name")
        frame = Frame(path, types, functools.partial(_batches, path), is_empty=not rows)
        for index in (schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict):
                values = range(index["start"], index["stop"], index["step"])
                if len(values) == rows:  # or the rows have been filtered since
                    return frame, None if index["name"] is None else str(index["name"]), values
            elif index in types and index.startswith("__") and pa.types.is_integer(types[index]):
                frame.row_labels = [index]  # most likely the rows' numbers before a filter
            elif index in types:
                frame.indexes = [*frame.indexes, index]
        return frame, None, None


def open_parquet(paths: Sequence[Path], request: Request) -> list[Frame]:
    opened, seen, is_telling = list(map(_frame, paths)), 0, False
    for _, name, index in opened:
        if index:  # one that only counts the rows, of its part or of all, says nothing
            is_telling |= name is not None or index.step != 1 or index.start not in (0, seen)
            seen += len(index)
    for frame, name, index in opened:
        if index is not None and is_telling and (name or "index") not in frame.types:
            add_column(frame, name or "index", pa.int64(), functools.partial(_counted, index))
            frame.indexes, frame.row_labels = ([name], []) if name else ([], ["index"])
    # Dask numbers the rows of each part from 0, and stores the numbers.
    for frame, *_ in opened:
        if frame.types.pop("__null_dask_index__", None) is not None:
            frame.row_labels = []
    return [frame for frame, *_ in opened]
