"""`export`."""

import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._files.paths import AnyPath, as_path
from .._files.replacing import replacing, saving_to
from .._inputs.arrays import Array
from .._store.vocabulary import Vocabulary
from .._table.table import as_table
from . import writers
from .base import progress_bar
from .writers import Rows

_VALUES_PER_STEP = 1 << 20
_MOST_ROWS = 1 << 16  # in a step


class _Format(NamedTuple):
    write: Callable[[BinaryIO, Rows], None]
    holds_keys: bool
    needs_keys: bool = False


FORMATS = {
    ".parquet": _Format(writers.write_parquet, True),
    ".npz": _Format(writers.write_npz, True),
    ".npy": _Format(writers.write_npy, False),
    ".safetensors": _Format(writers.write_safetensors, False),
    ".vec": _Format(writers.write_vec, True, needs_keys=True),
    ".bin": _Format(writers.write_bin, True, needs_keys=True),
}


def _format_of(path: str) -> _Format:
    if not (format := FORMATS.get(os.path.splitext(path)[1].lower())):
        raise ValueError(f"{path} must end in one of {', '.join(FORMATS)}, to say what to write")
    return format


def _rows_of(table: Any, keys: Any, advance: Callable[[int], object]) -> Rows:
    table = as_table(table, "table")[:]  # one version of a table that changes
    count, dim = table.shape
    step = min(max(1, _VALUES_PER_STEP // dim), _MOST_ROWS)
    steps = [range(start, min(start + step, count)) for start in range(0, max(1, count), step)]

    def values() -> Iterator[Array]:
        for rows in steps:
            yield table[rows.start : rows.stop].dequantize()
            advance(len(rows))

    if keys is None or keys is False:
        return Rows(table.shape, values, None, {})
    vocabulary = keys if isinstance(keys, Vocabulary) else Vocabulary(keys)
    if len(vocabulary) != count:
        raise ValueError(f"there are {len(vocabulary):,} keys, but the table has {count:,} rows")

    def blocks_of_keys() -> Iterator[Array]:
        return (vocabulary.keys(np.arange(rows.start, rows.stop)) for rows in steps)

    return Rows(table.shape, values, blocks_of_keys, {})


def write_export(path: str, table: Any, keys: Any, no_keys: str) -> None:
    """`no_keys` is how the user asks to leave the keys out."""
    format = _format_of(path)
    with progress_bar(None, " rows") as progress:
        rows = _rows_of(table, keys, progress.update)
        progress.total = rows.shape[0]
        if rows.labels and not format.holds_keys:
            raise ValueError(
                f"{path} cannot hold the keys; write .parquet or .npz, or give {no_keys}"
            )
        if format.needs_keys and not rows.labels:
            raise ValueError(f"{path} needs a key for each row; without keys, write .npy")
        with replacing(path) as file, saving_to(path):
            try:
                format.write(file, rows)
            except ValueError as error:
                raise ValueError(f"cannot write {path}: {error}") from None


def export(path: AnyPath, table: Any, keys: Any = None) -> None:
    """Write a table's values as plain float32, for other programs.

    The old file stays whole until the new one is complete, as with `save`.

    Args:
        path: Its suffix chooses the format: .parquet or .npz, which hold `key`, `embedding` and
            any columns; .npy or .safetensors, which hold no keys; or word2vec's .vec or .bin.
        table: A `Table`, a `Collection` or a float matrix.
        keys: A `Vocabulary`, or distinct keys, one for each row. A `Collection` has its own, and
            False leaves them out.

    Raises:
        ValueError: The format cannot hold the keys, or one of them.
    """
    write_export(as_path(path), table, keys, "keys=False")
