"""`export`."""

import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._files.paths import AnyPath, as_path
from .._files.replacing import replacing, saving_to
from .._inputs.arrays import Array
from .._store.collection import Collection
from .._store.rows import StoredRows
from .._store.vocabulary import Vocabulary
from .._table.table import Table, as_table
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


class _Parts(NamedTuple):
    """One version of what is exported. The functions take a range of rows."""

    shape: tuple[int, int]
    table_of: Callable[[slice], Table]
    keys_of: Callable[[slice], Array] | None
    columns: dict[str, Array]


def _parts_of_collection(items: Collection, keys: Any) -> _Parts:
    if keys is not None and keys is not False:
        raise ValueError("keys must be None or False for a Collection, which has its own")
    snapshot = items._live_rows()
    frozen, ids = items._frozen(snapshot), snapshot.ids()
    return _Parts(
        frozen.shape,
        lambda rows: StoredRows(frozen, snapshot, ids[rows]).table(),
        None if keys is False else lambda rows: snapshot.keys_at(ids[rows]),
        {name: frozen.column(name) for name in frozen.columns},
    )


def _parts_of_table(table: Table, keys: Any) -> _Parts:
    table = table[:]  # one version, if it changes
    if keys is None or keys is False:
        return _Parts(table.shape, table.__getitem__, None, {})
    vocabulary = keys if isinstance(keys, Vocabulary) else Vocabulary(keys)
    if len(vocabulary) != len(table):
        raise ValueError(
            f"keys has {len(vocabulary):,} keys, but the table has {len(table):,} rows"
        )
    return _Parts(
        table.shape,
        table.__getitem__,
        lambda rows: vocabulary.keys(np.arange(rows.start, rows.stop)),
        {},
    )


def _in_blocks(parts: _Parts, advance: Callable[[int], object]) -> Rows:
    (count, dim), table_of, keys_of, columns = parts
    step = min(max(1, _VALUES_PER_STEP // dim), _MOST_ROWS)
    steps = [slice(start, min(start + step, count)) for start in range(0, max(1, count), step)]

    def values() -> Iterator[Array]:
        for rows in steps:
            yield table_of(rows).dequantize()
            advance(rows.stop - rows.start)

    return Rows(parts.shape, values, (lambda: map(keys_of, steps)) if keys_of else None, columns)


def write_export(path: str, table: Any, keys: Any, no_keys: str) -> None:
    """`no_keys` is how the user asks to leave the keys out."""
    format = _format_of(path)
    if isinstance(table, Collection):
        parts = _parts_of_collection(table, keys)
    else:
        parts = _parts_of_table(as_table(table, "table"), keys)
    if parts.keys_of and not format.holds_keys:
        raise ValueError(f"{path} cannot hold the keys; write .parquet or .npz, or give {no_keys}")
    if format.needs_keys and not parts.keys_of:
        raise ValueError(f"{path} needs a key for each row; without keys, write .npy")
    for name in parts.columns if format.holds_keys and not format.needs_keys else ():
        if name in (writers.KEY, writers.EMBEDDING):
            raise ValueError(f"{path} cannot hold the column {name!r} beside its own of that name")
    with (
        progress_bar(parts.shape[0], " rows") as progress,
        replacing(path) as file,
        saving_to(path),
    ):
        try:
            format.write(file, _in_blocks(parts, progress.update))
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

    Example:
        >>> pe.export("foods.npz", np.eye(2, dtype="float32"), ["tea", "rye"])
        >>> np.load("foods.npz")["key"].tolist()
        ['tea', 'rye']
    """
    write_export(as_path(path), table, keys, "keys=False")
