"""Remembers which file bytes came from, so that damaged ones never get a fresh checksum."""

import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .._inputs.arrays import Array
from .._store.mapping import label_of
from .._table.table import Table
from .format import checksum
from .table_file import Origin, reopen_tables


class Trace(NamedTuple):
    origin: Origin
    mapped: Array | None  # the file's own bytes; None for a copy, which its owner is free to change


# An object may copy its arrays, as a vocabulary does to grow, and copies have no label.
made_from: "weakref.WeakKeyDictionary[Any, list[Trace]]" = weakref.WeakKeyDictionary()


def trace_of(value: object) -> Trace | None:
    array = value.packed if isinstance(value, Table) else value
    if not isinstance(array, np.ndarray):
        return None
    origin, whole = label_of(array)
    if not isinstance(origin, Origin):
        return None
    return Trace(origin, None if whole.flags.writeable else whole)


def _is_damaged_in_its_file(origin: Origin) -> bool:
    with suppress(OSError, ValueError), reopen_tables(origin.path) as file:
        entry = file.contents.tensors.get(origin.name)
        return bool(entry and entry.sha256 == origin.sha256 and not file.is_intact(origin.name))
    return False


class DamageCheck:
    """For one save, to `path`."""

    def __init__(self, path: str) -> None:
        self._path, self._sound = path, set[Origin]()

    def check(self, trace: Trace | None, sha256: str | None = None) -> None:
        """`sha256` is the checksum of what is being saved, if that is known."""
        if trace is None or (origin := trace.origin) in self._sound:
            return
        if origin.sha256 == sha256:
            is_damaged = False
        elif trace.mapped is None:
            is_damaged = _is_damaged_in_its_file(origin)
        else:
            is_damaged = checksum([trace.mapped]) != origin.sha256
        if is_damaged:
            raise ValueError(
                f"cannot save {self._path}: {origin.name!r} came from {origin.path}, which is "
                "damaged: it fails its checksum"
            )
        self._sound.add(origin)
