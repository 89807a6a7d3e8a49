"""Opens a table file, and maps or reads its tables and arrays."""

import os
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

from .._inputs.arrays import UINT8, Array
from .._kernels.buffers import allocate
from .._store.mapping import labelled, map_file
from .._table.table import Table
from .container import Header, dtype_name, dtype_named, open_container, open_regular
from .format import CHECKSUM_KEY, ArrayEntry, Entry, checksum, read_contents, users_metadata
from .paths import AnyPath, as_path

__all__ = ["AnyPath", "Origin", "TableFile", "map_again", "open_tables", "reopen_tables"]

_IDENTIFYING_BYTES = 512


class Origin(NamedTuple):
    """The label on bytes that came from a file, so that `save` can tell if they are damaged."""

    path: str
    name: str
    sha256: str


class _Catalog:
    """A file's header, checked."""

    def __init__(self, path: str, header: Header) -> None:
        self.header = header
        try:
            self.contents = read_contents(header)
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None


# Unpickling opens a file once for each table, and must not read a long header each time.
_catalogs: "weakref.WeakValueDictionary[object, _Catalog]" = weakref.WeakValueDictionary()
_recent_catalogs: deque[_Catalog] = deque(maxlen=4)  # for tables that are dropped one by one


def _identity(file: BinaryIO) -> object:
    """Times are coarse and inodes are used again, but a header starts with its own checksum."""
    status = os.fstat(file.fileno())
    start = os.pread(file.fileno(), _IDENTIFYING_BYTES, 0)
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns, start


class _MappedTable(Table):
    """Pickles as a reference to its file."""

    __slots__ = ("_catalog", "_reference")
    _catalog: _Catalog  # to keep it among _catalogs
    _reference: tuple[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        entry = self._catalog.contents.tensors[self._reference[1]]
        assert isinstance(entry, Entry)
        return map_again, (*self._reference, entry.fingerprint)

    def __copy__(self) -> Table:
        return self  # it cannot change, and its file may be gone

    def __deepcopy__(self, memo: object) -> Table:
        return self


class TableFile:
    """An open file. Its methods take the names that `load` gives, and those of stored parts."""

    def __init__(self, path: str, file: BinaryIO, catalog: _Catalog) -> None:
        self.path, self.contents = path, catalog.contents
        self._file, self._catalog, self._data = file, catalog, map_file(file)
        self._absolute_path = os.path.abspath(path)
        self._entries: dict[str, Entry] | None = None

    @property
    def entries(self) -> dict[str, Entry]:
        """The tables that have names of their own."""
        if self._entries is None:
            tensors = {n: self.contents.tensors.get(at) for n, at in self.contents.names.items()}
            self._entries = {n: entry for n, entry in tensors.items() if isinstance(entry, Entry)}
        return self._entries

    @property
    def sha256(self) -> str:
        """Of the description, which holds every other checksum."""
        return self._catalog.header.metadata[CHECKSUM_KEY]

    def metadata(self) -> dict[str, str]:
        try:
            return users_metadata(self._catalog.header)
        except ValueError as error:
            raise ValueError(f"{self.path} {error}") from None

    def _stored_name(self, name: str) -> str:
        return self.contents.names.get(name, name)

    def _mapped_bytes(self, stored: str) -> Array:
        span = self._catalog.header.spans[stored]
        if span.stop > len(self._data):
            raise ValueError(f"{self.path} was truncated while it was being opened")
        return self._data[span.start : span.stop]

    def _copied_bytes(self, stored: str, skipped: int, count: int) -> Array:
        data = allocate((count,), UINT8)
        self._file.seek(self._catalog.header.spans[stored].start + skipped)
        if self._file.readinto(data) != count:  # type: ignore[attr-defined]
            raise ValueError(f"{self.path} was truncated while {stored!r} was being read")
        return data

    def _tensor(self, stored: str, in_memory: bool) -> Array:
        data, entry = self._mapped_bytes(stored), self.contents.tensors[stored]
        if in_memory:
            data = self._copied_bytes(stored, 0, len(data))
        data = labelled(data, Origin(self._absolute_path, stored, entry.sha256))
        dtype, shape = entry.tensor
        try:
            return data.view(dtype_named(dtype_name(dtype))).reshape(shape)
        except ValueError as error:
            raise ValueError(f"{self.path} is inconsistent: in {stored!r}, {error}") from None

    def _table_entry(self, stored: str) -> Entry:
        entry = self.contents.tensors[stored]
        assert isinstance(entry, Entry)
        return entry

    def map(self, name: str) -> Table:
        entry = self._table_entry(stored := self._stored_name(name))
        table = _MappedTable._wrap(self._tensor(stored, False), entry.format, entry.dim)
        table._catalog, table._reference = self._catalog, (self._absolute_path, stored)
        return table

    def read(self, name: str, rows: range | None = None) -> Table:
        """Copies the table, or these of its rows, into memory."""
        entry = self._table_entry(stored := self._stored_name(name))
        if rows is None:
            packed = self._tensor(stored, True)
        else:
            width = entry.stored_row_bytes
            packed = self._copied_bytes(stored, rows.start * width, len(rows) * width)
            packed = packed.reshape(len(rows), width)
        return Table._wrap(packed, entry.format, entry.dim)

    def table_or_array(self, stored: str, in_memory: bool) -> Table | Array:
        if isinstance(self.contents.tensors[stored], ArrayEntry):
            return self._tensor(stored, in_memory)
        return self.read(stored) if in_memory else self.map(stored)

    def is_intact(self, name: str) -> bool:
        stored = self._stored_name(name)
        return checksum([self._mapped_bytes(stored)]) == self.contents.tensors[stored].sha256


@contextmanager
def open_tables(path: AnyPath) -> Iterator[TableFile]:
    where = as_path(path)
    with open_container(where) as (file, header):
        _catalogs[_identity(file)] = catalog = _Catalog(where, header)
        _recent_catalogs.append(catalog)
        yield TableFile(where, file, catalog)


@contextmanager
def reopen_tables(path: str) -> Iterator[TableFile]:
    """Takes constant time if the file has been opened lately, or if its tables are in use."""
    with open_regular(path) as handle:
        if catalog := _catalogs.get(_identity(handle)):
            yield TableFile(path, handle, catalog)
            return
    with open_tables(path) as file:
        yield file


def map_again(path: str, name: str, fingerprint: str) -> Table:
    """Stored pickles name this function and give these arguments."""
    with reopen_tables(path) as file:
        entry = file.contents.tensors.get(file.contents.names.get(name, name))
        if not isinstance(entry, Entry) or entry.fingerprint != fingerprint:
            raise ValueError(f"{path} has been replaced since table {name!r} was loaded from it")
        return file.map(name)
