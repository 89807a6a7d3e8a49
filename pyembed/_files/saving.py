"""`save`: takes objects apart into tensors and states, and writes them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._batched.batch import TableBatch
from .._index.index import Index
from .._inputs.arrays import UINT8, Array, as_array
from .._kernels.store import in_turn
from .._store.collection import Collection
from .._store.live import ChangingTable
from .._store.rows import StoredRows
from .._store.unverified import Doubt, doubts_of
from .._table.formats import FORMAT_OF_DTYPE
from .._table.table import Table, as_table
from .._training.optimizer import Optimizer
from .._training.state import PickedRows, pin_for
from .checksums import RunningChecksum
from .container import DTYPE_CODES, encode_header, lay_out
from .format import RESERVED, UNSUMMED, ArrayEntry, Contents, Entry, ObjectEntry, describe
from .kinds import KINDS, Pinned
from .paths import AnyPath, as_path
from .replacing import replacing, saving_to

BYTES_PER_STEP = 1 << 21  # so that they are still in the cache when they are written
_SURROGATE = re.compile("[\ud800-\udfff]")


class Streamed(NamedTuple):
    """A tensor to save, whose bytes come a piece at a time."""

    entry: Entry | ArrayEntry
    pieces: Iterable[Any]
    array: Array | None = None  # that the pieces are from


def _pieces_of(array: Array) -> Iterator[Array]:
    """Copies, so that what is hashed is what is written, even if a thread is training the rows."""
    rows = np.atleast_1d(array)
    step = max(1, BYTES_PER_STEP * len(rows) // max(rows.nbytes, 1))
    for start in range(0, len(rows), step):
        piece = rows[start : start + step].astype(rows.dtype.newbyteorder("="), order="C")
        yield piece.reshape(-1).view(UINT8)


def _as_streamed(value: Any, argument: str, is_part: bool) -> Streamed:
    if isinstance(value, PickedRows):
        like = as_table(value.matrix[:0], argument)
        stored = Entry(
            like._format, len(value.ids), like._dim, 4 * like._dim, UNSUMMED, like.method
        )
        return Streamed(stored, value.pieces(BYTES_PER_STEP))
    if isinstance(value, StoredRows):
        owner, width = value.owner, value.snapshot.store.widths[0]
        stored = Entry(owner._format, len(value.ids), owner._dim, width, UNSUMMED, owner.method)
        return Streamed(stored, value.pieces(BYTES_PER_STEP))
    if not isinstance(value, Table):
        array = as_array(value, argument)
        is_vector_or_integers = array.ndim == 1 or (array.ndim and array.dtype.kind in "iu")
        is_table = array.ndim == 2 and array.dtype.name in FORMAT_OF_DTYPE
        if array.dtype.name in DTYPE_CODES and not is_table and (is_part or is_vector_or_integers):
            entry = ArrayEntry(DTYPE_CODES[array.dtype.name], array.shape)
            return Streamed(entry, _pieces_of(array), array)
        if not is_table:
            raise (ValueError if array.dtype.name in FORMAT_OF_DTYPE else TypeError)(
                f"{argument} must be a Table, a Collection, a TableBatch, a Vocabulary, an "
                "Optimizer, an Index, a float32, float16 or bfloat16 matrix, or an array of "
                "integers or of 1 dimension, not "
                + (f"{array.dtype} of shape {array.shape}" if array.ndim else type(value).__name__)
            )
    table = as_table(value, argument)
    packed = table.packed
    described = Entry(
        table._format, len(packed), table.shape[1], packed.shape[1], UNSUMMED, table.method
    )
    return Streamed(described, _pieces_of(packed), packed)


def _check_text(text: Any, what: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"the {what} must be strings, not {text!r}")
    if _SURROGATE.search(text):
        raise ValueError(f"safetensors cannot store the name {text!r}, one of the {what}")


def _pin_live_tables(named: Iterable[Any]) -> Pinned:
    """All at one moment, so that a step on several is in all of them or in none."""
    stores, states = set[Any](), set[Any]()
    for value in named:
        value = value.items if isinstance(value, Index) else value
        lookup = value.lookup if isinstance(value, Optimizer) else value
        states.update(value._states.values() if isinstance(value, Optimizer) else ())
        tables = lookup.tables.values() if isinstance(lookup, TableBatch) else [value]
        stores |= {each._store for each in tables if isinstance(each, ChangingTable | Collection)}
    return pin_for(states, stores)


class _Parts:
    """Finds all that must be stored, once each, and names it."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._pinned = _pin_live_tables(named.values())
        self.tensors: dict[str, Streamed] = {}
        self.objects: dict[str, ObjectEntry] = {}
        self.doubts: set[Doubt] = set()
        self._taken = set(named)
        self._found: dict[object, str] = {}
        self._alive: list[object] = []  # or an identity could pass to another object
        self._whole: dict[str, Any] = {}  # objects that are yet to be taken apart
        # Whatever has a name of its own is stored under it, even if it is a part of another too.
        self.names = {name: self._add(value, name, False) for name, value in named.items()}
        for name in named:
            self._take_apart(name)

    def _add(self, value: Any, name: str, is_part: bool) -> str:
        self._alive.append(value)
        identity: object = id(value)
        is_object = any(isinstance(value, kind.type) for kind in KINDS)
        if is_object or isinstance(value, Table):
            self.doubts |= doubts_of(value)
        if isinstance(value, ChangingTable):
            value = value._stored_rows(self._pinned[value._store])
        if not is_object and not isinstance(value, Streamed):
            self._alive.append(value := _as_streamed(value, f"tables[{name!r}]", is_part))
            if (array := value.array) is not None and array.size:
                self.doubts |= doubts_of(array)
                # A TableBatch holds its own view of a matrix.
                identity = value.entry, array.ctypes.data, array.strides, array.dtype
        if identity not in self._found:
            self._found[identity] = name = self._unused(name) if is_part else name
            (self._whole if is_object else self.tensors)[name] = value
        return self._found[identity]

    def _unused(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name

    def _take_apart(self, name: str) -> None:
        if (value := self._whole.pop(name, None)) is not None:
            kind = next(kind for kind in KINDS if isinstance(value, kind.type))
            state = kind.state_of(value, self._pinned)
            encoded = {key: self._encode(item, f"{name}/{key}") for key, item in state.items()}
            self.objects[name] = ObjectEntry(kind.name, encoded)

    def _encode(self, value: Any, name: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str):
            _check_text(value, f"names in {name!r}")
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list | tuple):
            return [self._encode(item, f"{name}/{at}") for at, item in enumerate(value)]
        if isinstance(value, dict):
            items = []
            for key, item in value.items():
                if not isinstance(key, str | int | np.integer):
                    raise TypeError(
                        f"the names in {name!r} must be strings or integers, not {key!r}"
                    )
                items.append([self._encode(key, name), self._encode(item, f"{name}/{key}")])
            return {"items": items}
        stored = self._add(value, name, True)
        self._take_apart(stored)
        return {"stored": stored}


def write_contents(
    file: BinaryIO,
    contents: Contents,
    pieces_of: Callable[[str], Iterable[Any]],
    metadata: Mapping[str, str],
) -> None:
    """Fills the empty `file`, reading each byte once. `pieces_of` takes a tensor's stored name."""
    entries = {name: entry._replace(checksum=UNSUMMED) for name, entry in contents.tensors.items()}
    contents = contents._replace(tensors=entries)
    spans = lay_out({name: entry.tensor for name, entry in entries.items()})
    file.seek(len(encode_header(describe(contents, metadata), spans)))
    for name in spans:
        checksum = RunningChecksum()
        for piece in pieces_of(name):
            checksum.update(piece)
            file.write(piece)
        entries[name] = entries[name]._replace(checksum=checksum.finish())
    file.seek(0)
    file.write(encode_header(describe(contents, metadata), spans))


def write(file: BinaryIO, path: str, named: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Fills the empty `file`. `path` is for errors."""

    def between_steps() -> None:
        parts = _Parts(named)
        if damage := sorted(filter(None, (doubt() for doubt in parts.doubts))):
            raise ValueError(f"cannot save {path}: {damage[0]}")
        entries = {name: streamed.entry for name, streamed in parts.tensors.items()}
        contents = Contents(parts.names, entries, parts.objects)
        write_contents(file, contents, lambda name: parts.tensors[name].pieces, metadata)

    optimizers = (each for each in named.values() if isinstance(each, Optimizer))
    with saving_to(path):
        in_turn([each._turns for each in optimizers], between_steps, True)


def check_names(names: Iterable[Any]) -> None:
    for name in names:
        _check_text(name, "names in tables")
        if name == "__metadata__":
            raise ValueError(f"safetensors cannot store the name {name!r} in tables")


def check_metadata(metadata: Any) -> None:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping of strings, not {type(metadata).__name__}")
    for key, text in metadata.items():
        _check_text(key, "keys of metadata")
        _check_text(text, "values of metadata")
        if key.startswith(RESERVED):
            raise ValueError(f"metadata has the key {key!r}, but {RESERVED}* are the format's own")


def save(
    path: AnyPath, tables: Mapping[str, Any], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write named objects to one safetensors file. An old file stays whole until that is done.

    Args:
        path: Where to write. Its folder must be readable and writable.
        tables: A mapping from names to tables of any kind, float matrices, arrays of integers or
            of one dimension, and `Vocabulary`, `TableBatch`, `Optimizer` and `Index` objects.
            What appears twice is stored once, and loads as one object. The names in a
            `TableBatch` must be strings or integers, and its counts are not stored.
        metadata: Strings for `read_metadata` to give back. No key may start with "pyembed.".

    Raises:
        ValueError: Among other causes, `load(verify=False)` took something from a damaged file.

    Example:
        >>> table, words = pe.quantize(np.eye(2), "int8"), pe.Vocabulary(["cat", "dog"])
        >>> pe.save("model.safetensors", {"table": table, "words": words})
    """
    where = as_path(path)
    if not isinstance(tables, Mapping):
        raise TypeError(
            f"tables must be a mapping such as {{'name': table}}, not {type(tables).__name__}"
        )
    named, metadata = dict(tables), {} if metadata is None else metadata
    check_names(named)
    check_metadata(metadata)
    with replacing(where) as file:
        write(file, where, named, metadata)
