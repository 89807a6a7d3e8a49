"""Remembers which file bytes came from, so that damaged ones never get a fresh checksum."""

import weakref
from contextlib import suppress
from typing import Any

from .._args.arrays import Array
from .._table.mapping import label_of
from .format import checksum
from .table_file import Origin, open_tables

# An object may copy its arrays, as a vocabulary does to grow, and copies have no label.
made_from: "weakref.WeakKeyDictionary[Any, list[Array]]" = weakref.WeakKeyDictionary()


def _is_damaged_in_its_file(origin: Origin) -> bool:
    with suppress(OSError, ValueError), open_tables(origin.path) as file:
        entry = file.contents.tensors.get(origin.name)
        return bool(entry and entry.sha256 == origin.sha256 and not file.is_intact(origin.name))
    return False


class DamageCheck:
    """For one save, to `path`."""

    def __init__(self, path: str) -> None:
        self._path, self._sound = path, set[Origin]()

    def check(self, array: Array, sha256: str | None = None) -> None:
        """`sha256` is the array's own checksum, if that is known."""
        origin, whole = label_of(array)
        if not isinstance(origin, Origin) or origin in self._sound:
            return
        if origin.sha256 == sha256:
            is_damaged = False
        elif whole.flags.writeable:  # a copy, which its owner is free to change
            is_damaged = _is_damaged_in_its_file(origin)
        else:
            is_damaged = checksum([whole]) != origin.sha256
        if is_damaged:
            raise ValueError(
                f"cannot save {self._path}: {origin.name!r} came from {origin.path}, which is "
                "damaged: it fails its checksum"
            )
        self._sound.add(origin)
