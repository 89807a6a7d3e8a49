"""What the readers of Parquet, CSV and JSON Lines give: named columns, in Arrow batches."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa


class Wanted(NamedTuple):
    floats: Sequence[str]  # columns of values, or of lists of them
    others: Sequence[str]
    values_per_batch: int  # a hint


@dataclass
class Frame:
    """One file."""

    path: Path
    # As far as the start of the file shows. A column of text that spells vectors may pass for
    # lists of floats, and one that spells numbers for numbers.
    types: dict[str, Any]
    # Each batch comes with the bytes of the file that it took. Columns of single values may come
    # already joined, as lists under the name of the first.
    batches: Callable[[Wanted], Iterator[tuple[dict[str, Any], int]]]
    spelt: Collection[str] = ()  # columns that come as text, unless they are wanted as floats
    indexes: Collection[str] = ()  # columns that the file marks as its keys
    row_labels: Collection[str] = ()  # columns that are the keys if no others are
    is_delimited: bool = False  # so that a column for each value is the usual way
    is_empty: bool = False


def columns_of(batch: Any) -> dict[str, Any]:
    """Of a table or a record batch, each as one array."""
    return {
        name: column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


def add_column(frame: Frame, name: str, kind: Any, values: Callable[[int, int], Any]) -> None:
    """One that is kept outside the file. `values` takes a first row and a number of rows."""
    stored = frame.batches

    def batches(wanted: Wanted) -> Iterator[tuple[dict[str, Any], int]]:
        start, others = 0, [other for other in wanted.others if other != name]
        for columns, nbytes in stored(wanted._replace(others=others)):
            count = len(columns[wanted.floats[0]])
            if name in wanted.others:
                columns[name] = values(start, count)
            start += count
            yield columns, nbytes

    if name not in frame.types:
        frame.types[name], frame.batches = kind, batches
