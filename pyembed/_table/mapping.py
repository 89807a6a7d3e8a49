"""Maps files, once each, and views their bytes as arrays that remember where they came from."""

import ctypes
import mmap
import os
import weakref
from typing import Any, BinaryIO

import numpy as np

from .._args.arrays import Array

# Python's own mmap keeps a descriptor open for each mapping, and a process may have only 256.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t

# A mapping keeps its inode from being used again, so a key cannot come to mean another file.
_mapped: "weakref.WeakValueDictionary[tuple[int, int, int], Array]" = weakref.WeakValueDictionary()


class _Memory:
    """The base of an array, and so of all its views."""

    def __init__(self, interface: dict[str, Any], owner: object = None, label: object = None):
        self.__array_interface__, self.owner, self.label = interface, owner, label


def map_file(file: BinaryIO) -> Array:
    """All the bytes of a file that is not empty, read-only. They outlive `file`."""
    status = os.fstat(file.fileno())
    size = status.st_size
    key = status.st_dev, status.st_ino, size
    if (data := _mapped.get(key)) is None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            code = ctypes.get_errno()
            raise OSError(code, f"{os.strerror(code)} while mapping the file", file.name)
        memory = _Memory(
            {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
        )
        # Not at exit, when other threads may still be reading.
        weakref.finalize(memory, _libc.munmap, address, size).atexit = False
        _mapped[key] = data = np.asarray(memory)
    return data


def labelled(data: Array, label: object) -> Array:
    """A view of `data`, from which and from whose views `label_of` gives `label` back."""
    return np.asarray(_Memory(data.__array_interface__, data, label))


def label_of(array: Array) -> tuple[object, Any]:
    """The label and the array that was labelled, or None twice."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return (base.label, base.owner) if isinstance(base, _Memory) else (None, None)
