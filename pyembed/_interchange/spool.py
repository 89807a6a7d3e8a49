"""Where packed rows wait until a table's length is known."""

import functools
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from .._files.format import Entry
from .._files.replacing import saving_to
from .._files.saving import BYTES_PER_STEP, Streamed
from .._inputs.arrays import UINT8, Array
from .._kernels.buffers import allocate
from .._store.mapping import advise_huge_pages, map_file
from .._store.vocabulary import Vocabulary
from .._table.table import Table
from .mapped import release_pages

_HELD_BYTES = 1 << 24
# Takes a table's bytes in pieces. What it returns gives them whole, once all tables are stored.
Store: TypeAlias = Callable[[Iterable[Array]], Callable[[], Array]]


def in_memory(pieces: Iterable[Array]) -> Callable[[], Array]:
    """The pieces wait in mappings, which go back to the system as the whole is filled."""
    held: list[mmap.mmap] = []
    size = 0
    for piece in filter(len, pieces):
        if not held or held[-1].tell() + len(piece) > len(held[-1]):
            held.append(mmap.mmap(-1, max(len(piece), min(size, _HELD_BYTES)), mmap.MAP_PRIVATE))
            advise_huge_pages(np.frombuffer(held[-1], UINT8), True)
        size += held[-1].write(piece.data)
    whole, at = allocate((size,), UINT8), 0
    for each in held:
        whole[at : (at := at + each.tell())] = np.frombuffer(each, UINT8, each.tell())
        each.close()
    return lambda: whole


class Spool:
    """A temporary file, so that a table need not fit in memory. `dest` is for errors."""

    def __init__(self, file: BinaryIO, dest: str) -> None:
        self._file, self._dest = file, dest

    @functools.cached_property
    def _mapped(self) -> Array:
        return map_file(self._file, self._dest) if self._file.tell() else np.empty(0, UINT8)

    def store(self, pieces: Iterable[Array]) -> Callable[[], Array]:
        start = self._file.tell()
        for piece in pieces:
            with saving_to(self._dest):
                self._file.write(piece.data)
                self._file.flush()
        stop = self._file.tell()
        return lambda: self._mapped[start:stop]


def _pieces_of(packed: Array) -> Iterator[Array]:
    step = max(1, BYTES_PER_STEP // packed.shape[1])
    for start in range(0, len(packed), step):
        yield packed[start : start + step].reshape(-1)
        if len(packed) > step:
            release_pages(packed)


def streamed(objects: dict[str, Any]) -> dict[str, Any]:
    """With a spool's tables in a form that does not stay in memory as they are saved."""
    if not all(isinstance(each, Table | Vocabulary) for each in objects.values()):
        return objects  # whose parts must be seen to be those tables
    streams = {
        id(table): Streamed(
            Entry(table._format, *table.shape, table.packed.shape[1], method=table.method),
            _pieces_of(table.packed),
        )
        for table in objects.values()
        if isinstance(table, Table)
    }
    return {name: streams.get(id(each), each) for name, each in objects.items()}
