"""Maps a source's bytes, and keeps those that have been read from piling up in memory."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np

from .._inputs.arrays import Array
from .._store.mapping import _libc, map_file, pages_of


def release_pages(array: Any) -> None:
    """If it lies in a file that is mapped for reading. A page that is still in use comes back."""
    if not isinstance(array, np.ndarray) or array.flags.writeable:
        return
    if (pages := pages_of(array)) and pages.source:
        _libc.madvise(pages.address, pages.source.identity[2], mmap.MADV_DONTNEED)
    while isinstance(array, np.ndarray):  # NumPy's own mappings
        array = array.base
    if isinstance(array, mmap.mmap):
        array.madvise(mmap.MADV_DONTNEED)


def map_path(path: Path) -> Array:
    with path.open("rb") as file:
        return map_file(file)
