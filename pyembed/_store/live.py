"""LiveTable: a table whose rows are replaced and appended while other threads read it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._inputs.arrays import as_integers
from .._inputs.errors import explain
from .._kernels.runtime import KernelFault
from .._kernels.store import Snapshot, Store
from .._table.encoding import refuse_faint_rows
from .._table.table import Table, row_numbers
from .rows import StoredRows, as_source, encoded_for, open_store
from .unverified import inherit


class ChangingTable(Table):
    """Rows in a store that go by number: all of them, or a slice."""

    __slots__ = ("_store",)
    _store: Store
    _changes = True

    def _rows_in(self, snapshot: Snapshot) -> Snapshot:
        return snapshot

    def _live_rows(self) -> Snapshot:
        return self._rows_in(self._store.pin())

    def _stored_rows(self, snapshot: Snapshot) -> StoredRows:
        rows = self._rows_in(snapshot)
        return StoredRows(self, rows, np.arange(len(rows)))

    @property
    def packed(self) -> NDArray[np.uint8]:
        """A read-only copy of the stored rows."""
        copy = self._stored_rows(self._store.pin()).field(0)
        copy.flags.writeable = False
        return copy

    @property
    def nbytes(self) -> int:
        return len(self) * self._store.widths[0]

    def __len__(self) -> int:
        return len(self._live_rows())


class LiveTable(ChangingTable):
    """A `Table` whose rows can be replaced and appended while other threads read it.

    Its rows go by number. For rows that go by key, and can be removed, use a `Collection`. A
    slice is a view, which shows later updates.

    Args:
        table: A `Table` or a float matrix to start from, which never changes. One that `load`
            mapped is not copied: only the rows that are updated take memory.

    Example:
        >>> live = pe.LiveTable(np.zeros((2, 2), "float32"))
        >>> live.update([0], [[1, 2]])
        >>> live.append([[3, 4]]).tolist()
        [2]
    """

    __slots__ = ("_has_vocabulary",)

    def __init__(self, table: Table | ArrayLike) -> None:
        if hasattr(self, "_store"):
            raise TypeError("this LiveTable has its rows; make another")
        source = as_source(table)
        self._take_encoding_of(source)
        self._store, self._has_vocabulary = open_store(source, []), False
        inherit(self, [source])

    def update(self, rows: ArrayLike, values: Table | ArrayLike) -> None:
        """Replace rows. A row that is named twice gets the later value. An error changes nothing.

        Args:
            rows: Row numbers, or one.
            values: A row for each: floats, which are quantised, or a `Table` of this format.
        """
        given = as_integers(rows, "rows", IndexError)
        if given.ndim > 1:
            raise ValueError(f"rows must have 1 dimension, not shape {given.shape}")
        numbers, encoded = given.reshape(-1), encoded_for(self, self._store, values, "values")
        if len(encoded) != len(numbers):
            raise ValueError(f"values has {len(encoded)} rows, but rows has {len(numbers)} entries")
        before = self._live_rows().num_ids
        try:
            self._store.write_rows(numbers, [encoded])
        except KernelFault as fault:
            raise explain(fault, row_numbers(numbers, "rows", range(before))) from None

    def append(self, values: Table | ArrayLike) -> NDArray[np.int64]:
        """Add rows at the end, given as for `update`, and return their numbers.

        Raises:
            ValueError: A `TableBatch` has tied the table to a `Vocabulary`. The two cannot grow
                in one step, so use a `Collection` for that.
        """
        if self._has_vocabulary:
            raise ValueError(
                "a TableBatch ties this LiveTable to a Vocabulary, and the two cannot grow in one "
                "step; use pyembed.Collection.from_table(table, vocabulary) and its upsert"
            )
        encoded = encoded_for(self, self._store, values, "values")
        refuse_faint_rows(self, values, "values")
        return self._store.write_rows(None, [encoded])

    def __getitem__(self, rows: slice) -> Table:
        """A view of a slice of the rows, which shows later updates to them."""
        return _Slice(self, range(len(self))[self._as_slice(rows)])

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveTable, (self._like(self.packed),)


class _Slice(ChangingTable):
    """It pickles as a plain Table."""

    __slots__ = ("_range",)

    def __init__(self, whole: ChangingTable, rows: range) -> None:
        self._take_encoding_of(whole)
        self._store, self._range = whole._store, rows
        inherit(self, [whole])

    def _rows_in(self, snapshot: Snapshot) -> Snapshot:
        return snapshot.sliced(self._range)

    def __getitem__(self, rows: slice) -> Table:
        return _Slice(self, self._range[self._as_slice(rows)])
