"""Maps files, once each or for copying on write, as arrays that remember where they came from."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from .._inputs.arrays import Array

# Python's own mmap keeps a descriptor open for each mapping, and a process may have only 256.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
# Without MAP_NORESERVE, Linux counts pages that are never written against its memory.
_PRIVATE = mmap.MAP_PRIVATE | (0x4000 if sys.platform == "linux" else 0)
_WORTH_HUGE_PAGES = 4 << 20

# A mapping keeps its inode from being used again, so a key cannot come to mean another file.
_mapped: "weakref.WeakValueDictionary[tuple[int, int, int], Array]" = weakref.WeakValueDictionary()


class _Memory:
    """The base of an array, and so of all its views."""

    file: tuple[str, tuple[int, int, int]] | None = None  # the path and key of one that it maps

    def __init__(self, interface: dict[str, Any], owner: object = None, label: object = None):
        self.__array_interface__, self.owner, self.label = interface, owner, label


def _mmap(address: int | None, size: int, access: int, flags: int, file: int, start: int) -> int:
    mapped: int = _libc.mmap(address, size, access, flags, file, start)
    if mapped == -1:
        raise OSError(
            code := ctypes.get_errno(), f"{os.strerror(code)} while mapping {size:,} bytes"
        )
    return mapped


def _owning(address: int, size: int, is_read_only: bool) -> _Memory:
    data = address, is_read_only
    memory = _Memory({"version": 3, "typestr": "|u1", "shape": (size,), "data": data})
    # Not at exit, when other threads may still be reading.
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memory


def _key_of(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size


def _memories_under(array: Array) -> Iterator[_Memory]:
    base: object = array
    while isinstance(base, np.ndarray | _Memory):
        if isinstance(base, _Memory):
            yield base
        base = base.owner if isinstance(base, _Memory) else base.base


def map_file(file: BinaryIO) -> Array:
    """All the bytes of a file that is not empty, read-only. They outlive `file`."""
    key = _key_of(file.fileno())
    if (data := _mapped.get(key)) is None:
        try:
            address = _mmap(None, key[2], mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        except OSError as error:
            raise OSError(error.errno, error.strerror, file.name) from None
        _mapped[key] = data = np.asarray(_owning(address, key[2], True))
    next(_memories_under(data)).file = os.path.abspath(file.name), key
    return data


def _map_over(room: Array, rows: Array) -> Array | None:
    """Puts the file's pages under `rows` at the start of `room`, to be copied when written.

    Returns the part of `room` from the rows on, or None if they are in no file that is still there.
    """
    for memory in _memories_under(rows):
        if memory.file and rows.size and rows.flags.c_contiguous:
            path, key = memory.file
            start = rows.ctypes.data - memory.__array_interface__["data"][0]
            skipped = start % mmap.PAGESIZE
            with suppress(FileNotFoundError, PermissionError):
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may be a pipe by now
                try:
                    if _key_of(descriptor) == key:
                        size, flags = skipped + rows.nbytes, _PRIVATE | _MAP_FIXED
                        _mmap(
                            room.ctypes.data, size, _READ_WRITE, flags, descriptor, start - skipped
                        )
                        return room[skipped:]
                finally:
                    os.close(descriptor)
    return None


def private_copy(rows: Array, capacity: int) -> Array:
    """A byte matrix of `capacity` rows that starts with these, and keeps their label.

    Only pages that are written take memory, and rows that a file holds are not written.
    """
    size = capacity * rows.shape[1]
    mapped = size + mmap.PAGESIZE
    address = _mmap(None, mapped, _READ_WRITE, _PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    room = np.asarray(_owning(address, mapped, False))
    if (copy := _map_over(room, rows)) is None:
        if sys.platform == "linux" and rows.nbytes >= _WORTH_HUGE_PAGES:
            _libc.madvise(address, mapped, mmap.MADV_HUGEPAGE)
        (copy := room)[: rows.nbytes].reshape(rows.shape)[...] = rows
    return labelled(copy[:size], label_of(rows)[0]).reshape(capacity, rows.shape[1])


def labelled(data: Array, label: object) -> Array:
    """A view of `data`, from which and from whose views `label_of` gives `label` back."""
    return np.asarray(_Memory(data.__array_interface__, data, label))


def label_of(array: Array) -> tuple[object, Any]:
    """The label and the array that was labelled, or None twice."""
    memory = next(_memories_under(array), None)
    return (memory.label, memory.owner) if memory else (None, None)
