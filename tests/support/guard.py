"""Arrays that lie flush against pages which fault when touched."""

import ctypes
import mmap

import numpy as np

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Guarded:
    """Room for one array at a time, between two guard pages."""

    def __init__(self, size=1 << 18):
        self.whole = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
        self.room = self.whole[mmap.PAGESIZE : -mmap.PAGESIZE]
        for page in self.whole[: mmap.PAGESIZE], self.whole[-mmap.PAGESIZE :]:
            assert _mprotect(page.ctypes.data, mmap.PAGESIZE, 0) == 0

    def place(self, array, at_end):
        start = len(self.room) - array.nbytes if at_end else 0
        copy = self.room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy
