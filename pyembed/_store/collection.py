"""Collection: a table that owns its keys and columns, and changes while it serves."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from .._inputs.amounts import as_amount, as_count
from .._inputs.arrays import INT64, Array, DType, as_array, as_int
from .._inputs.column import Content
from .._inputs.lists import flatten
from .._kernels.key_list import NUM_QUANTILES, KeyList
from .._kernels.runtime import KernelFault
from .._kernels.store import MAX_MIN_COUNT, MAX_ROWS, Snapshot
from .._table.encoding import quantize_rows, refuse_faint_rows
from .._table.table import AnyTable, Table
from . import columns as _columns
from . import keys as _keys
from .changes import Changes, history_after, is_news, new_history
from .live_keys import find_ids, ids_of
from .rows import StoredRows, as_source, encoded_for, open_store
from .unverified import inherit
from .vocabulary import read_keys

_MAX_DIM = 1 << 30
_QUICKLY_DRAWN = 1 << 18  # values; drawing a repeated key's again costs less than finding it
_ALWAYS_STORABLE = 0.1  # as a std, in the usual formats


@functools.cache
def _normal_quantiles() -> Array:
    from statistics import NormalDist

    places = (np.arange(NUM_QUANTILES) + 0.5) / NUM_QUANTILES
    return np.array([NormalDist().inv_cdf(place) for place in places], np.float32)


def _as_capacity(capacity: Any, count: int) -> int | None:
    if capacity is not None and not max(count, 1) <= as_int(capacity, "capacity") <= MAX_ROWS:
        raise ValueError(f"capacity must be from {max(count, 1):,} to {MAX_ROWS:,}, not {capacity}")
    return None if capacity is None else int(capacity)


class Collection(AnyTable):
    """A table whose rows go by key, with columns beside them. It can change while it serves.

    Every function that takes a table takes a collection, and its ids are then keys. They are
    64-bit integers or strings, and the first write decides which. `len`, `in` and iteration work
    as they do on a set of the keys.

    Args:
        dim: The number of values in a row.
        format: How rows are stored, as for `quantize`.
        columns: The name and the dtype of each column: a bool, an integer or a float.
        capacity: The most keys that it holds. A new key then evicts the one that has gone
            longest without being admitted, written or trained. So admit the key that a
            `TableBatch` substitutes for missing ones with every batch.
        layout: As for `quantize`. So are `method`, `exponent_bits` and `exponent_bias`.

    Example:
        >>> items = pe.Collection(2, columns={"price": "f4"})
        >>> items.upsert(["tea", "rye"], [[1, 0], [0, 1]], {"price": [3, 5]})
        >>> items.keys(where={"price": slice(4, None)}).tolist()
        ['rye']
    """

    __slots__ = ("_capacity", "_schema", "_store")
    _changes = True
    _files: ClassVar[Callable[[], Any]]  # gives `save` and `load`, which come from a later layer

    def __init__(
        self,
        dim: int,
        format: str = "fp32",
        *,
        columns: Mapping[str, Any] | None = None,
        capacity: int | None = None,
        layout: str = "torch",
        method: str = "auto",
        exponent_bits: int = 4,
        exponent_bias: int = 7,
    ) -> None:
        if hasattr(self, "_store"):
            raise TypeError("this Collection has its rows; make another")
        if not 1 <= as_int(dim, "dim") <= _MAX_DIM:
            raise ValueError(f"dim must be from 1 to {_MAX_DIM:,}, not {dim}")
        like = Table._empty(int(dim), format, layout, method, exponent_bits, exponent_bias)
        empty = {name: np.empty(0, dtype) for name, dtype in _columns.read_schema(columns).items()}
        self._open(
            like, _keys.listed(np.empty(0, INT64)), empty, capacity, history=new_history(False)
        )

    @staticmethod
    def from_table(
        table: Table | ArrayLike,
        keys: Any,
        *,
        columns: Mapping[str, ArrayLike] | None = None,
        capacity: int | None = None,
    ) -> "Collection":
        """A collection that starts with a table's rows, in its format. The table never changes.

        Args:
            table: A `Table` or a float matrix. One that `load` mapped is not copied.
            keys: A `Vocabulary`, or a distinct key for each row.
            columns: Each column's values, whose dtype it takes.
            capacity: As for `Collection`.
        """
        collection, listed = object.__new__(Collection), _keys.keys_in_order(keys)
        _keys.refuse_no_row(listed)
        past = {"version": min(len(listed), 1), "history": new_history(len(listed) > 0)}
        collection._open(as_source(table), listed, columns, capacity, **past)
        return collection

    def _open(self, rows: Table, keys: KeyList, columns: Any, capacity: Any, **past: Any) -> None:
        if len(keys) != len(rows):
            raise ValueError(f"keys has {len(keys)} entries, but the table has {len(rows)} rows")
        given = _columns.as_mapping(columns, "columns")
        arrays = {name: as_array(each, f"columns[{name!r}]") for name, each in given.items()}
        self._take_encoding_of(rows)
        self._schema = _columns.read_schema({name: each.dtype for name, each in arrays.items()})
        self._capacity = _as_capacity(capacity, len(keys))
        fields: list[Any] = self._fields_of(arrays, len(keys))
        try:
            self._store = open_store(rows, fields, keys, capacity=self._capacity or 0, **past)
        except KernelFault as fault:
            first, second = divmod(fault.position, 1 << 32)
            key = f"{keys.to_array().item(first)!r:.80}"
            raise ValueError(f"keys[{second}] repeats keys[{first}], which is {key}") from None
        inherit(self, [rows, *arrays.values()])

    def _fields_of(self, columns: Any, count: int) -> list[Array | None]:
        if columns is None:
            return [None] * len(self._schema)
        given = _columns.as_mapping(columns, "columns")
        for name in given:
            _columns.field_named(self._schema, name, "columns")
        return [
            _columns.stored_bytes(given[name], dtype, name, count) if name in given else None
            for name, dtype in self._schema.items()
        ]

    # Reading

    def _live_rows(self) -> Snapshot:
        return self._store.pin()

    def _frozen(self, snapshot: Snapshot | None = None) -> "Collection":
        """One version, to read in several calls."""
        frozen = object.__new__(Collection)
        frozen._take_encoding_of(self)
        frozen._schema, frozen._capacity = self._schema, self._capacity
        frozen._store = self._live_rows() if snapshot is None else snapshot  # type: ignore[assignment]
        inherit(frozen, [self])
        return frozen

    def _packed(self, keys: Any) -> Table:
        snapshot = self._live_rows()
        return StoredRows(self, snapshot, ids_of(snapshot, read_keys(keys))).table()

    def _has(self, keys: Any) -> Array:
        """For each of the keys, flat, whether it is here."""
        return find_ids(self._live_rows(), read_keys(keys).values, "keys") >= 0

    @property
    def columns(self) -> Mapping[str, DType]:
        """The dtype of each column, by name."""
        return MappingProxyType(self._schema)

    @property
    def capacity(self) -> int | None:
        """The most keys that it holds, or None if it never evicts."""
        return self._capacity

    @property
    def version(self) -> int:
        """It rises with each write. A follower has the version of the last changes it applied."""
        return self._live_rows().version

    @property
    def nbytes(self) -> int:
        """The bytes that the rows and the columns take."""
        snapshot = self._live_rows()
        return len(snapshot) * sum(snapshot.store.widths)

    def keys(self, where: Mapping[str, Any] | None = None) -> Array:
        """Return all keys, or those that pass `where`, as an array of integers or of `str` objects.

        `where` is as for `top_k`. The order is that of `score`, and can change with each write.
        """
        snapshot = self._live_rows()
        return snapshot.keys_at(_columns.ids_passing(snapshot, self._schema, where))

    def column(self, name: str, keys: Any = None) -> Any:
        """Return a column's value for each of `keys`, or for all keys in the order of `keys()`."""
        snapshot = self._live_rows()
        values = _columns.by_slot(snapshot, self._schema, name, "name")
        if keys is None:
            return values[snapshot.slots_of(snapshot.ids(), -1)]
        read = read_keys(keys)
        return read.arrange(values[snapshot.slots_of(ids_of(snapshot, read), -1)])

    def __iter__(self) -> Iterator[Any]:
        keys: list[Any] = self.keys().tolist()
        return iter(keys)

    def __contains__(self, key: object) -> bool:
        snapshot, key = self._live_rows(), _keys.as_scalar(key)
        if not isinstance(key, str if snapshot.kind == "strings" else int | np.integer):
            return False
        column = flatten([key], "key", Content.KEYS)
        return column.faults is None and find_ids(snapshot, column.values, "key").item() >= 0

    def __array__(self, *arguments: Any, **options: Any) -> Array:
        raise TypeError("a Collection's rows go by key; pyembed.embedding(keys, items) gives them")

    def __repr__(self) -> str:
        columns = f", columns={list(self._schema)}" if self._schema else ""
        return f"Collection(shape={self.shape}, format={self.format!r}{columns})"

    # Writing

    def _write(self, kind: str, keys: KeyList | None = None, **options: Any) -> Any:
        try:
            return self._store.write(kind, keys, **options)
        except KernelFault as fault:
            given = options["removed"] if keys is None else keys
            if fault.kind == "kind":
                raise _keys.other_kind(given, self._live_rows()) from None
            key = given.to_array().item(fault.position)
            raise KeyError(
                f"keys[{fault.position}] = {key!r:.80} is not in the collection, "
                "so it needs a vector"
            ) from None

    def upsert(
        self,
        keys: Any,
        vectors: Table | ArrayLike | None = None,
        columns: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Add keys, or change those that are here. Of a repeated key, the later wins.

        Args:
            keys: One key, or a sequence or a column of them.
            vectors: A row for each: floats, which are quantised, or a `Table` of this format.
                With None, only columns change, and an unknown key is a KeyError.
            columns: For some columns, a value for each key or one for all. A column that is not
                given keeps its value, or is zero for a new key.

        Raises:
            ValueError: A row or a column cannot hold a value. An error changes nothing.
        """
        listed = _keys.keys_in_order(keys)
        _keys.refuse_no_row(listed)
        if vectors is None and columns is None:
            raise TypeError("give vectors, columns or both")
        rows = None if vectors is None else encoded_for(self, self._store, vectors, "vectors")
        if rows is not None:
            refuse_faint_rows(self, vectors, "vectors")
        if rows is not None and len(rows) != len(listed):
            raise ValueError(f"vectors has {len(rows)} rows, but keys has {len(listed)} entries")
        fields, most = [rows, *self._fields_of(columns, len(listed))], self._capacity or math.inf
        if len(listed) > most and (count := len(_keys.distinct(_keys.values_of(listed)))) > most:
            raise ValueError(f"keys has {count:,} distinct keys, but the capacity is {most:,}")
        self._write(listed.kind, listed, fields=fields, scope="known" if rows is None else "any")

    def remove(self, keys: Any) -> int:
        """Remove keys, and return how many were here. Unknown keys and None are passed over."""
        listed = _keys.keys_in_any_form(keys)
        kind = "small" if listed.kind in ("signed", "unsigned") else listed.kind
        return int(self._write(kind, removed=listed)[0])

    def admit(self, keys: Any, std: float = 0.01, min_count: int = 1, *, seed: int = 0) -> Array:
        """Give random rows to unseen keys, so that they can be trained. Returns the evicted keys.

        Known keys are marked as used. If the keys exceed the capacity, the later ones stay unseen.

        Args:
            keys: Keys, in any arrangement, such as the ids of a batch.
            std: The standard deviation of a new row's values, which are normally distributed.
            min_count: How often a key must have come, over all calls, before it gets a row. The
                counts take 8 MB, which holds about a million waiting keys. Past that, those that
                have not come for longest start again from zero, as all do after a load.
            seed: A new row depends only on this and on its key.
        """
        listed, scale = _keys.keys_in_any_form(keys), as_amount(std, "std")
        _keys.refuse_no_row(listed)
        if not 1 <= as_int(min_count, "min_count") <= MAX_MIN_COUNT:
            raise ValueError(f"min_count must be from 1 to {MAX_MIN_COUNT:,}, not {min_count}")
        seed, evicted, quantiles = as_count(seed, "seed"), None, _normal_quantiles() * scale
        if scale > _ALWAYS_STORABLE:  # before anything is counted
            extremes = np.resize(quantiles[[0, -1]], self._dim)
            encoded_for(self, self._store, extremes, "the rows that std gives")
        try:
            due, known = self._store.greet(listed, min_count) if len(listed) else (listed.words, 0)
        except KernelFault:
            raise _keys.other_kind(listed, self._live_rows()) from None
        if len(due):
            values, room = _keys.values_of(listed)[due], (self._capacity or MAX_ROWS) - known
            may_repeat = len(due) <= min(room, _QUICKLY_DRAWN // self._dim)
            fresh = _keys.listed(values) if may_repeat else _keys.distinct(values)
            if len(fresh) > room:
                fresh = _keys.listed(_keys.values_of(fresh)[np.arange(room)])
            drawn = fresh.draw_rows(seed, quantiles, self._dim)
            rows = encoded_for(self, self._store, drawn, "the rows that std gives")
            # A tensor has no sign of its own, so the same bits take the collection's.
            has_sign = fresh.text is None and self._live_rows().kind in ("signed", "unsigned")
            fields = [rows, *[None] * len(self._schema)]
            kind = "small" if has_sign else fresh.kind
            evicted = self._write(kind, fresh, fields=fields, scope="new")[1]
        return evicted.to_array() if evicted else self._live_rows().keys_at(np.empty(0, INT64))

    # Other processes

    def save_changes(self, path: Any, since: int = 0) -> int:
        """Write a file of all that was upserted, trained, evicted or removed after a version.

        Returns the version reached, which is the next call's `since`. `since=0` writes everything.

        Raises:
            ValueError: `since` is before the collection was loaded or took a file of everything,
                or before its latest 32,768 removals or a thirty-second of its size in removals,
                whichever is more.
        """
        version, now = as_count(since, "since"), time.time_ns()
        snapshot, removed, horizon = self._store.removed_since(min(version or 2**62, 2**62))
        if version > snapshot.version:
            raise ValueError(f"since={since}, but the collection is at version {snapshot.version}")
        if 0 < version < horizon:
            raise ValueError(
                f"since={since} is too far back: changes are known since version {horizon}; "
                "since=0 writes everything"
            )
        ids = snapshot.written_since(version) if version else snapshot.ids()
        changes = Changes(
            since=version,
            version=snapshot.version,
            history=snapshot.history,
            written_at=now,
            count=len(snapshot),
            removed=_keys.state_of_keys(removed),
            **self._contents(snapshot, ids),
        )
        inherit(changes, [self])
        Collection._files().save(path, {"changes": changes})
        return snapshot.version

    def apply_changes(self, path: Any) -> int:
        """Apply a file that `save_changes` wrote, as one write, and return the version reached.

        A follower starts empty or as a saved copy of the source. It keeps its own format, and
        takes only the columns that it has. A file that it has already had does nothing, nor does
        one that was written, by the source's clock, before the last that it applied.

        Raises:
            ValueError: The file is damaged, is another collection's, or leaves a gap. Or the two
                were changed apart, as when you write to a follower or restart a trainer from an
                older checkpoint. A new file with `since=0` joins them again.
        """
        loaded = Collection._files().load(path)
        if not isinstance(changes := loaded.get("changes"), Changes):
            raise ValueError(f"{path} is no file of changes; pyembed.load opens it")
        if not is_news(changes, self._live_rows(), path):
            return self.version
        keys, removed = map(_keys.restored_keys, (changes.keys, changes.removed))
        fields = self._fields_to_follow(changes, path)
        while is_news(changes, snapshot := self._live_rows(), path):
            follows = not changes.since, history_after(changes), changes.version, snapshot.writes
            del snapshot  # or the slots that this write frees could not be returned
            try:
                self._store.write(keys.kind, keys, fields, "any", removed, follows)
            except KernelFault as fault:
                if fault.kind != "moved on":
                    raise _keys.other_kind(keys, self._live_rows()) from None
        return self.version

    def _fields_to_follow(self, changes: Changes, path: Any) -> list[Array | None]:
        rows = changes.rows
        if rows.shape[1] != self._dim:
            raise ValueError(f"{path} has rows of {rows.shape[1]} values, not of {self._dim}")
        if absent := [name for name in self._schema if name not in changes.columns]:
            raise ValueError(f"{path} lacks the columns {absent}; it has {list(changes.columns)}")
        if changes.count > (self._capacity or math.inf):
            raise ValueError(
                f"{path} would leave {changes.count:,} keys, but the capacity is {self._capacity:,}"
            )
        if rows._format != self._format:
            refuse_faint_rows(self, rows, str(path))
            rows = quantize_rows(rows, self._format, self._method, name=str(path))
        columns = {name: changes.columns[name] for name in self._schema}
        return [encoded_for(self, self._store, rows, "rows"), *self._fields_of(columns, len(rows))]

    # Files and pickles

    def _contents(self, snapshot: Snapshot, ids: Array) -> dict[str, Any]:
        rows = StoredRows(self, snapshot, ids)
        columns = {
            name: rows.field(1 + at).view(dtype)[:, 0]
            for at, (name, dtype) in enumerate(self._schema.items())
        }
        return {
            "keys": _keys.state_of_keys(snapshot.keys_of(ids)),
            "rows": rows,
            "columns": columns,
        }

    def _state(self, snapshot: Snapshot) -> dict[str, Any]:
        """docs/file-format.md specifies it."""
        ids = snapshot.ids()
        return {
            **self._contents(snapshot, ids),
            "capacity": self._capacity,
            "ages": snapshot.ages_of(ids) if self._capacity else None,
            "version": snapshot.version,
            "history": snapshot.history,
        }

    def __getstate__(self) -> dict[str, Any]:
        state = self._state(self._live_rows())
        return state | {"rows": state["rows"].table()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        past = {key: state[key] for key in ("version", "history", "ages")}
        keys = _keys.restored_keys(state["keys"])
        self._open(as_source(state["rows"]), keys, state["columns"], state["capacity"], **past)
