"""LiveTable: a table whose rows are replaced and appended while other threads read it."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._inputs.arrays import FLOAT32, INT64, Array, as_array, as_integers, is_float
from .._inputs.errors import explain
from .._kernels.buffers import Rows, contiguous
from .._kernels.live import LiveRows, RowLock, update_rows
from .._kernels.runtime import KernelFault
from .._table.encoding import encode_like
from .._table.formats import FORMAT_OF_DTYPE
from .._table.table import Table, as_table, row_numbers
from .mapping import private_copy
from .turns import changing, unchanging

_LEAST_ROOM = 64  # rows


def _as_source(table: Any) -> Table:
    if isinstance(table, Table):
        return table
    matrix = as_array(table, "table")
    if is_float(matrix.dtype) and matrix.ndim == 2:  # it is copied, so any layout will do
        dtype = matrix.dtype.newbyteorder("=") if matrix.dtype.name in FORMAT_OF_DTYPE else FLOAT32
        if dtype != matrix.dtype or matrix.strides[1] != matrix.itemsize:
            return as_table(contiguous(matrix, dtype), "table")
    return as_table(matrix, "table")


def _with_room(packed: Array, count: int) -> Array:
    """Doubling makes appends take constant time. Calls under way keep the old rows alive."""
    return private_copy(packed, max(2 * count, _LEAST_ROOM))


class LiveTable(Table):
    """A `Table` that can change while it serves. Every call sees each row wholly old or wholly new.

    Args:
        table: A `Table` or a float matrix, which never changes. One that `load` mapped is not
            copied: only the pages that updates touch take memory.
    """

    __slots__ = ("_lock", "_room")
    _lock: RowLock
    _room: Array  # the rows, and space for more
    _rows: LiveRows

    def __init__(self, table: Table | ArrayLike) -> None:
        if hasattr(self, "_lock"):
            raise TypeError("this LiveTable has its rows; make another")
        source = _as_source(table)
        self._format, self._dim, self._anchor = source._format, source._dim, None
        self._method = source._method
        self._lock = RowLock()
        with source._unchanging():
            packed = source.packed
            self._show(_with_room(packed, len(packed)), len(packed))

    def _described(self, packed: Array) -> LiveRows:
        rows: LiveRows = self._format.describe(packed, self._dim, LiveRows)
        rows.locks = (self._lock,)
        return rows

    def _show(self, room: Array, count: int) -> None:
        """In one step, so that neither a fork nor a signal can come between the two."""
        self._room, self._rows = room, self._described(room[:count])

    def _unchanging(self) -> AbstractContextManager[None]:
        return unchanging(self._lock)

    def _encoded(self, values: Any) -> Table:
        """Rows of our format, which no update can change."""
        if isinstance(values, Table):
            ours, theirs = (self._format, self._dim), (values._format, values._dim)
            if ours != theirs:
                raise ValueError(
                    f"values is {values!r}, but a Table's rows are copied, so it needs the width, "
                    f"format and layout of {self!r}; pyembed.quantize converts it"
                )
            is_ours = np.may_share_memory(values.packed, self._room)
            return _snapshot(values) if is_ours or isinstance(values._rows, LiveRows) else values
        return encode_like(self, values)

    def update(self, rows: ArrayLike, values: Table | ArrayLike) -> None:
        """Replace rows. A row that is named twice gets the later value. An error changes nothing.

        Args:
            rows: Row numbers, or one.
            values: A row for each: floats, which are quantised, or a `Table` of this format.
        """
        given = as_integers(rows, "rows", IndexError)
        if given.ndim > 1:
            raise ValueError(f"rows must have 1 dimension, not shape {given.shape}")
        numbers, encoded = given.reshape(-1), self._encoded(values)
        if len(encoded) != len(numbers):
            raise ValueError(f"values has {len(encoded)} rows, but rows has {len(numbers)} entries")
        with changing([self._lock]):
            try:
                update_rows(self._rows, numbers, encoded._live_rows())
            except KernelFault as fault:
                raise explain(fault, row_numbers(numbers, "rows", self._rows)) from None

    def append(self, values: Table | ArrayLike) -> NDArray[np.int64]:
        """Add rows at the end, given as for `update`, and return their numbers."""
        encoded = self._encoded(values)
        row_bytes = self._format.row_bytes(self._dim)
        with changing([self._lock]):
            first, end = len(self), len(self) + len(encoded)
            room = self._room if end <= len(self._room) else _with_room(self._rows.array, end)
            room[first:end, :row_bytes] = encoded.packed[:, :row_bytes]
            room[first:end, row_bytes:] = 0
            self._show(room, end)
        return np.arange(first, end, dtype=INT64)

    @property
    def packed(self) -> NDArray[np.uint8]:
        """A read-only view of the stored rows. Unlike a call, it can show an update half done."""
        view = self._rows.array.view()
        view.flags.writeable = False
        return view

    def __getitem__(self, rows: slice) -> Table:
        """A view of a slice of the rows, which shows later updates to them."""
        return _LiveSlice(self, range(len(self))[self._as_slice(rows)])

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveTable, (_snapshot(self),)


def _snapshot(table: Table) -> Table:
    with table._unchanging():
        return table._like(table.packed.copy())


class _LiveSlice(Table):
    """Follows its table when that moves to more room. It pickles as a plain Table."""

    __slots__ = ("_range", "_whole", "_whole_rows")

    def __init__(self, whole: LiveTable, rows: range) -> None:
        self._format, self._dim, self._anchor = whole._format, whole._dim, None
        self._whole, self._range, self._method = whole, rows, whole._method
        self._whole_rows: LiveRows | None = None
        self._live_rows()

    def _live_rows(self) -> Rows:
        if (current := self._whole._rows) is not self._whole_rows:
            rows = self._range
            part = current.array[rows.start :: rows.step][: len(rows)]
            part.flags.writeable = False
            self._rows, self._whole_rows = self._whole._described(part), current
        return self._rows

    def _unchanging(self) -> AbstractContextManager[None]:
        return self._whole._unchanging()

    def __getitem__(self, rows: slice) -> Table:
        return _LiveSlice(self._whole, self._range[self._as_slice(rows)])

    def __reduce__(self) -> tuple[Any, ...]:
        return _snapshot(self).__reduce__()
