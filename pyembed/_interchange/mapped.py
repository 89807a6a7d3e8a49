"""Maps a source's bytes, and keeps those that have been read from piling up in memory."""

import mmap
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .._inputs.arrays import Array


def map_bytes(file: BinaryIO | Path, start: int = 0, count: int | None = None) -> Array:
    if count == 0:
        return np.empty(0, np.uint8)
    return np.memmap(file, np.uint8, "r", start, count).view(np.ndarray)


def release_pages(array: Any) -> None:
    """If it lies in a read-only mapping. A page that is still in use simply comes back."""
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    if isinstance(array, mmap.mmap):
        array.madvise(mmap.MADV_DONTNEED)
