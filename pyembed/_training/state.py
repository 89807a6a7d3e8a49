"""An optimiser's numbers for each row of one table, which may grow or give rows to other keys."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .._batched.features import Name
from .._inputs.arrays import FLOAT32, Array
from .._kernels.store import RowState, Snapshot, Store, pin_all, pin_with_states
from .._store.collection import Collection
from .._store.keys import restored_keys, state_of_keys, values_of
from .._store.live import LiveTable
from .._store.live_keys import find_ids
from .._store.rows import StoredRows
from .._table.table import AnyTable, as_table
from .settings import STATE_NAMES
from .tables import is_live

_LINE = 64
_COPIED_AT_ONCE = 1 << 14  # values


def _zeros(shape: tuple[int, ...]) -> Array:
    """On a cache line, and taking no memory until it is written."""
    count = math.prod(shape)
    storage = np.zeros(count + _LINE // 4, FLOAT32)
    start = -storage.ctypes.data % _LINE // 4
    return storage[start : start + count].reshape(shape)


def _copy_written(source: Array, target: Array) -> None:
    """The target holds zeros, and its pages take no memory while they stay so."""
    step = max(1, _COPIED_AT_ONCE // max(source[:1].size, 1))
    for start in range(0, len(source), step):
        if (part := source[start : start + step]).view(np.uint32).max():
            target[start : start + len(part)] = part


class PickedRows:
    """Rows of a matrix, which `save` can write without holding a copy of them all."""

    def __init__(self, matrix: Array, ids: Array) -> None:
        self.matrix, self.ids = matrix, ids

    def pieces(self, size: int) -> Iterator[Array]:
        step = max(1, size // self.matrix[0].nbytes)
        for start in range(0, len(self.ids), step):
            yield self.matrix[self.ids[start : start + step]].reshape(-1).view(np.uint8)


class TableState:
    """Its methods are for the optimiser's turn. A live table's rows go by id."""

    def __init__(self, name: Name, table: AnyTable | Array, method: str) -> None:
        self._name, self._table, self._keys = name, table, STATE_NAMES[method]
        self._row_shape = () if method == "rowwise_adagrad" else (table.shape[1],)
        self._native = self._fresh(table._live_rows().num_ids if is_live(table) else len(table))

    def _fresh(self, count: int) -> RowState:
        """Doubling keeps a live table's growth to constant time for each row."""
        room = 2 * count + 1 if is_live(self._table) else count
        has_tenants = isinstance(self._table, Collection) and self._keys
        arrays = [_zeros((room, *self._row_shape)) for _ in self._keys]
        return RowState(arrays, np.zeros(room, np.uint32) if has_tenants else None)

    def for_rows(self, rows: Any) -> RowState:
        old = self._native
        if self._keys and isinstance(rows, Snapshot) and len(old.arrays[0]) <= rows.num_ids:
            grown = self._fresh(rows.num_ids)
            for source, target in zip(old.arrays, grown.arrays, strict=True):
                _copy_written(source, target)
            if old.tenancies is not None and grown.tenancies is not None:
                grown.tenancies[: len(old.tenancies)] = old.tenancies
            self._native = grown
        return self._native

    def _snapshot(self, pinned: Mapping[Store, Snapshot] | None = None) -> Snapshot | None:
        """Afterwards each of its ids has its own state. `pinned` must come from `pin_for`."""
        if not is_live(table := self._table):
            return None
        snapshot = (pin_for([self]) if pinned is None else pinned)[table._store]
        self.for_rows(snapshot)
        return snapshot

    def _arrays_in(self, snapshot: Snapshot | None, are_streamed: bool) -> dict[str, Any]:
        named = dict(zip(self._keys, self._native.arrays, strict=True))
        if snapshot is None or not snapshot.has_keys:
            count = len(self._table if snapshot is None else snapshot)
            return {key: each[:count] for key, each in named.items()}
        ids = snapshot.ids()
        return {
            key: PickedRows(each, ids) if are_streamed and each.ndim == 2 else each[ids]
            for key, each in named.items()
        }

    def arrays(self) -> dict[str, Array]:
        return self._arrays_in(self._snapshot(), False)

    def stored(self, pinned: Mapping[Store, Snapshot] | None) -> dict[str, Any]:
        """A Collection's goes with its keys, since a copy of the collection has other ids.

        `pinned` is given by `save`, which takes PickedRows.
        """
        snapshot = self._snapshot(pinned)
        state = self._arrays_in(snapshot, pinned is not None)
        if snapshot is not None and snapshot.has_keys and state:
            state["keys"] = state_of_keys(snapshot.keys_of(snapshot.ids()))
        return state

    def _checked(self, state: Mapping[str, Any], count: int | None) -> list[Array]:
        arrays = [state[key] for key in self._keys]
        for array in arrays:
            shape = (
                len(arrays[0]) if count is None and arrays[0].ndim else count,
                *self._row_shape,
            )
            is_usable = array.flags.carray or is_live(self._table)
            if not (array.shape == shape and array.dtype == FLOAT32 and is_usable):
                raise ValueError(
                    f"the state of table {self._name!r} must be writable, contiguous float32 of "
                    f"shape {shape}, not {array.dtype} of shape {array.shape}"
                )
        return arrays

    def adopt(self, state: Mapping[str, Any]) -> None:
        """Takes what `arrays` or `stored` gave. A plain table uses those arrays from here on."""
        if not is_live(table := self._table):
            self._native = RowState(
                [each.view() for each in self._checked(state, len(table))], None
            )
            return
        keys = values_of(restored_keys(state["keys"])) if "keys" in state else None
        is_keyed = isinstance(table, Collection)
        given = self._checked(state, len(table if keys is None else keys) if is_keyed else None)
        self._native = self._fresh(table._live_rows().num_ids)
        snapshot = self._snapshot()
        assert snapshot is not None
        ids = snapshot.ids() if keys is None else find_ids(snapshot, keys, "keys")
        for source, target in zip(given, self._native.arrays, strict=True):
            count = min(len(source), len(ids))
            if np.array_equal(ids[:count], np.arange(count)):
                _copy_written(source[:count], target)
            else:
                target[ids[ids >= 0]] = source[ids >= 0]


def pin_for(states: Iterable[TableState], others: Iterable[Store] = ()) -> dict[Store, Snapshot]:
    """One moment of the states' tables and of others, for whose ids the states are right."""
    owned = [(each._table._store, each._native) for each in states if is_live(each._table)]
    stores = list({*others, *(store for store, _ in owned)})
    snapshots = pin_with_states(stores, owned) if owned else pin_all([*stores])
    return dict(zip(stores, snapshots, strict=True))


def copy_rows(table: AnyTable | Array) -> dict[str, Any]:
    if not isinstance(table, Collection):
        return {"packed": as_table(table, "table").packed.copy()}
    snapshot = table._live_rows()
    keys = state_of_keys(snapshot.keys_of(ids := snapshot.ids()))
    return {"packed": StoredRows(table, snapshot, ids).field(0), "keys": keys}


def restore_rows(table: AnyTable | Array, copied: Mapping[str, Any]) -> None:
    """Into those rows that the table has. A write that is not needed would count as a use."""
    packed = copied["packed"]
    if isinstance(table, Collection):
        keys = restored_keys(copied["keys"]).to_array()
        is_here = table._has(keys)
        keys, packed = keys[is_here], packed[is_here]
        differs = (table._packed(keys).packed != packed).any(axis=1)
        table.upsert(keys[differs], table._like(packed[differs]))
    elif isinstance(table, LiveTable):
        count = min(len(table), len(packed))
        table.update(np.arange(count), table._like(packed[:count]))
    else:
        as_table(table, "table").packed[...] = packed
