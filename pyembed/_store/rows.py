"""What LiveTable and Collection share: rows on their way into a store, and out of it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._inputs.arrays import FLOAT32, Array, as_array, is_float
from .._kernels.buffers import contiguous
from .._kernels.key_list import KeyList
from .._kernels.quantize import encode_if_plain
from .._kernels.store import Snapshot, Store
from .._runtime.memory import memory_limit
from .._table.encoding import encode_like
from .._table.formats import FORMAT_OF_DTYPE
from .._table.table import AnyTable, Table, as_table
from .mapping import file_behind


def as_source(table: Any) -> Table:
    """It will be copied, so a matrix may have any layout."""
    if isinstance(table, Table):
        return table
    matrix = as_array(table, "table")
    if is_float(matrix.dtype) and matrix.ndim == 2:
        dtype = matrix.dtype.newbyteorder("=") if matrix.dtype.name in FORMAT_OF_DTYPE else FLOAT32
        if dtype != matrix.dtype or matrix.strides[1] != matrix.itemsize:
            return as_table(contiguous(matrix, dtype), "table")
    return as_table(matrix, "table")


def open_store(
    source: Table, columns: list[Array], keys: KeyList | None = None, **options: Any
) -> Store:
    """Rows that `load` mapped are mapped again, and all others are copied."""
    packed = source.packed
    like = source._format.describe(packed[:0], source._dim)
    with file_behind(packed) as file:
        return Store(like, [packed, *columns], keys, memory_limit(), file=file, **options)


def encoded_for(table: AnyTable, store: Store, values: Any, name: str) -> Array:
    """The stored bytes of floats, or of a Table's rows, with any padding that the store's have."""
    packed = encode_if_plain(values, table._format.no_rows(table._dim), table._method)
    if packed is None:
        packed = _as_table_like(table, values, name).packed[
            :, : table._format.row_bytes(table._dim)
        ]
    padding = store.widths[0] - packed.shape[1]
    return np.pad(packed, [(0, 0), (0, padding)]) if padding else packed


def _as_table_like(table: AnyTable, values: Any, name: str) -> Table:
    if not isinstance(values, Table):
        return encode_like(table, values, name)
    if (values._format, values._dim) != (table._format, table._dim):
        raise ValueError(
            f"{name} is {values!r}, but a Table's rows are copied, so it needs the width, "
            f"format and layout of {table!r}; pyembed.quantize converts it"
        )
    return values


class StoredRows:
    """Some rows of one version, which `save` can write without holding a copy of them all."""

    def __init__(self, owner: AnyTable, snapshot: Snapshot, ids: Array) -> None:
        self.owner, self.snapshot, self.ids = owner, snapshot, ids

    def field(self, number: int, part: slice = slice(None)) -> Array:
        slots = self.snapshot.slots_of(self.ids[part], -1)
        return self.snapshot.field(number).take(slots, axis=0)

    def pieces(self, size: int) -> Iterator[Array]:
        step = max(1, size // self.snapshot.store.widths[0])
        for start in range(0, len(self.ids), step):
            yield self.field(0, slice(start, start + step)).reshape(-1)

    def table(self) -> Table:
        return self.owner._like(self.field(0))
