"""Saves tables to safetensors files, and maps or reads them."""

import mmap
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from .._args.arrays import UINT8, Array, as_flag
from .._kernels.arrays import allocate, contiguous
from .._table.table import Table, as_table
from .format import Entry, checksum, read_metadata, write_metadata

AnyPath: TypeAlias = str | os.PathLike[str]


def as_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    return Path(os.fsdecode(path))


class _MappedTable(Table):
    """Pickles as a reference to its file."""

    __slots__ = ("_reference",)
    _reference: tuple[str, str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_again, self._reference

    def __copy__(self) -> Table:
        return self  # it cannot change, and its file may be gone

    def __deepcopy__(self, memo: object) -> Table:
        return self


def _fingerprint(entry: Entry) -> str:
    return checksum([" ".join(map(str, [*entry.format, *entry[1:]])).encode()])


def _map_again(path: str, name: str, fingerprint: str) -> Table:
    # Stored pickles name this function and give these arguments.
    with open_tables(path) as file:
        if name not in file.entries or _fingerprint(file.entries[name]) != fingerprint:
            raise ValueError(f"{path} has been replaced since table {name!r} was loaded from it")
        return file.map(name)


class TableFile:
    """An open file whose header has been checked."""

    def __init__(self, path: Path, handle: BinaryIO) -> None:
        self.path, self._handle = path, handle
        try:
            # By descriptor, so that a save in another process cannot swap the file meanwhile.
            with safe_open(f"/dev/fd/{handle.fileno()}", "numpy") as opened:
                slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
                tensors = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
                self.entries = read_metadata(opened.metadata() or {}, tensors)
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated, damaged or not safetensors: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None
        self._mapping = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        # safetensors has checked that the tensors fill the end of the file, without gaps.
        self._starts, end = {}, len(self._mapping)
        for name in reversed(tensors):
            self._starts[name] = end = end - self.entries[name].nbytes

    def _mapped_bytes(self, name: str) -> Array:
        return np.frombuffer(self._mapping, UINT8, self.entries[name].nbytes, self._starts[name])

    def map(self, name: str) -> Table:
        entry = self.entries[name]
        packed = self._mapped_bytes(name).reshape(entry.rows, entry.stored_row_bytes)
        table = _MappedTable._wrap(packed, entry.format, entry.dim)
        table._reference = os.path.abspath(self.path), name, _fingerprint(entry)
        return table

    def read(self, name: str, rows: range | None = None) -> Table:
        """Copies the table, or these of its rows, into memory."""
        entry = self.entries[name]
        rows = range(entry.rows) if rows is None else rows
        packed = allocate((len(rows), entry.stored_row_bytes), UINT8)
        self._handle.seek(self._starts[name] + rows.start * entry.stored_row_bytes)
        if self._handle.readinto(packed.reshape(-1)) != packed.nbytes:  # type: ignore[attr-defined]
            raise ValueError(f"{self.path} was truncated while table {name!r} was being read")
        return Table._wrap(packed, entry.format, entry.dim)

    def is_intact(self, name: str) -> bool:
        return checksum([self._mapped_bytes(name)]) == self.entries[name].sha256


@contextmanager
def open_tables(path: AnyPath) -> Iterator[TableFile]:
    where = as_path(path)
    with where.open("rb") as handle:
        yield TableFile(where, handle)


def load(path: AnyPath, *, huge_pages: bool = False) -> dict[str, Table]:
    """Open the tables that `save` or `pyembed quantize` wrote.

    The file is mapped: it opens at once, and processes share its pages. `huge_pages=True` reads
    it into private memory instead, where lookups in large tables are faster.
    """
    in_memory = as_flag(huge_pages, "huge_pages")
    with open_tables(path) as file:
        return {name: file.read(name) if in_memory else file.map(name) for name in file.entries}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` in one step."""
    import tempfile  # slow to import

    target = path.resolve()  # a link stays a link
    if target.exists() and not target.is_file():
        raise ValueError(f"path {path} is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    with tempfile.TemporaryDirectory(".partial", ".pyembed-", target.parent) as folder:
        draft, blank = Path(folder, "tables"), Path(folder, "blank")
        blank.touch()
        yield draft
        shutil.copymode(target if target.exists() else blank, draft)
        _sync(draft)
        draft.replace(target)
    _sync(target.parent)


def _check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"the names in tables must be strings, not {name!r}")
    if name == "__metadata__" or any("\ud800" <= character <= "\udfff" for character in name):
        raise ValueError(f"safetensors cannot store the name {name!r} in tables")


def save(path: AnyPath, tables: Mapping[str, Any]) -> None:
    """Write named `Table`s, or float matrices, as one safetensors file.

    The old file stays whole until the new one is complete, and processes that have it mapped go
    on reading it afterwards.
    """
    where = as_path(path)
    if not isinstance(tables, Mapping):
        raise TypeError(
            f"tables must be a mapping from names to tables, not {type(tables).__name__}"
        )
    tensors, entries = {}, {}
    for name, given in tables.items():
        _check_name(name)
        table = as_table(given, f"tables[{name!r}]")
        tensors[name] = packed = contiguous(table.packed, UINT8)
        digest = checksum([packed.reshape(-1)])
        entries[name] = Entry(table._format, *table.shape, packed.shape[1], digest)
    with _replacing(where) as draft:
        try:
            save_file(tensors, draft, write_metadata(entries))
        except SafetensorError as error:
            raise OSError(f"cannot save {where}: {error}") from None
