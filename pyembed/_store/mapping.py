"""Maps files, and finds the file behind an array that is mapped."""

import ctypes
import errno
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from .._inputs.arrays import UINT8, Array
from .unverified import bases_of

# Python's own mmap keeps a descriptor open for each mapping, and a process may have only 256.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
# Without MAP_NORESERVE, Linux counts pages that are never written against its memory.
_PRIVATE = mmap.MAP_PRIVATE | (0x4000 if sys.platform == "linux" else 0)
_WORTH_HUGE_PAGES = 4 << 20
_COMPARED_AT_ONCE = 1 << 20


class Source(NamedTuple):
    """A mapped file. The mapping keeps its inode from passing to another."""

    path: str
    identity: tuple[int, int, int]

    def open(self) -> BinaryIO | None:
        """None if the path now leads elsewhere, perhaps to a pipe."""
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            if _identity(descriptor) == self.identity:
                return open(descriptor, "rb")
            os.close(descriptor)
        return None


class Pages:
    """A mapping, which is the base of an array, and so of all its views."""

    def __init__(self, address: int, size: int, source: Source | None) -> None:
        self.address, self.source = address, source
        data = address, source is not None  # a file's are read-only to NumPy
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}
        # Not at exit, when other threads may still be reading.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def _identity(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size


def _mmap(address: int | None, size: int, access: int, flags: int, file: int, start: int) -> int:
    mapped: int = _libc.mmap(address, size, access, flags, file, start)
    if mapped == -1:
        raise OSError(
            code := ctypes.get_errno(), f"{os.strerror(code)} while mapping {size:,} bytes"
        )
    return mapped


def map_file(file: BinaryIO, path: str | None = None, *, survives_writes: bool = False) -> Array:
    """All the bytes of a file that is not empty, as a read-only array. They outlive `file`.

    torch writes to memory whatever NumPy's flag says. Under `survives_writes`, such a write goes
    to a private copy of the page.
    """
    source = Source(os.path.abspath(path or file.name), _identity(file.fileno()))
    size, access = source.identity[2], _READ_WRITE if survives_writes else mmap.PROT_READ
    try:
        return np.asarray(
            Pages(_mmap(None, size, access, _PRIVATE, file.fileno(), 0), size, source)
        )
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise OSError(error.errno, error.strerror, source.path) from None
    file.seek(0)  # this file system maps nothing
    data = np.fromfile(file, UINT8)
    data.flags.writeable = False
    return data


def advise_huge_pages(array: Array, wanted: bool) -> None:
    if sys.platform == "linux" and array.nbytes >= _WORTH_HUGE_PAGES:
        skipped = array.ctypes.data % mmap.PAGESIZE
        advice = mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE
        _libc.madvise(array.ctypes.data - skipped, skipped + array.nbytes, advice)


def pages_of(array: Array) -> Pages | None:
    return next((base for base in bases_of(array) if isinstance(base, Pages)), None)


def _has_no_private_page(data: Array) -> bool:
    """Linux can tell without reading them. False may also mean that the system does not say."""
    first, last = (
        at // mmap.PAGESIZE for at in (data.ctypes.data, data.ctypes.data + len(data) - 1)
    )
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        entries = os.pread(pagemap.fileno(), 8 * (last + 1 - first), 8 * first)
        kinds = np.frombuffer(entries, np.uint64) >> np.uint64(61)  # present, swapped, a file's
        return len(kinds) == last + 1 - first and not ((kinds > 0) & (kinds % 2 == 0)).any()
    return False


def _is_unwritten(data: Array, descriptor: int, offset: int) -> bool:
    return _has_no_private_page(data) or all(
        os.pread(descriptor, len(part), offset + at) == part.tobytes()
        for at in range(0, len(data), _COMPARED_AT_ONCE)
        for part in [data[at : at + _COMPARED_AT_ONCE]]
    )


@contextmanager
def file_behind(array: Array) -> Iterator[tuple[int, int] | None]:
    """Gives a descriptor and the offset at which its file has the array's bytes, or else None.

    The array must be a contiguous, read-only view of a mapped file that is still at its path, and
    nobody may have changed its bytes through torch.
    """
    found, pages = None, pages_of(array)
    with ExitStack() as cleanup:
        if pages and pages.source and array.size and array.flags.c_contiguous:
            offset, data = array.ctypes.data - pages.address, array.reshape(-1).view(UINT8)
            file = pages.source.open()
            if file and _is_unwritten(data, cleanup.enter_context(file).fileno(), offset):
                found = file.fileno(), offset
        yield found
