"""Opens a table file, and reads, maps and checks its tables and arrays."""

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from .._inputs.arrays import UINT8, Array
from .._kernels.buffers import allocate
from .._store.mapping import advise_huge_pages, map_file
from .._table.table import Table
from .container import Header, dtype_name, dtype_named, open_container
from .format import Entry, checksum_key, read_contents, scheme_of, users_metadata
from .paths import AnyPath, as_path

_BYTES_PER_READ = 1 << 18  # so that they are still in the cache when they are hashed


def metadata_in(path: str, header: Header) -> dict[str, str]:
    """It has a checksum of its own, so the rest of the header need not be understood."""
    try:
        return users_metadata(header)
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None


class Catalog:
    """A file's header, checked. Methods take the names under which things are stored."""

    def __init__(self, path: str, header: Header) -> None:
        self.path, self.header = path, header
        try:
            self.contents, self.scheme = read_contents(header), scheme_of(header)
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None

    @functools.cached_property
    def tables(self) -> dict[str, Entry]:
        return {n: entry for n, entry in self.contents.tensors.items() if isinstance(entry, Entry)}

    @property
    def checksum(self) -> str:
        """Of the description, which holds that of every tensor."""
        return self.header.metadata[checksum_key(self.scheme)]

    def metadata(self) -> dict[str, str]:
        return metadata_in(self.path, self.header)

    def size_of(self, stored: str) -> int:
        span = self.header.spans[stored]
        return span.stop - span.start

    def bytes_in(self, mapped: Array, stored: str) -> Array:
        span = self.header.spans[stored]
        if span.stop > len(mapped):
            raise ValueError(f"{self.path} was truncated while it was being opened")
        return mapped[span.start : span.stop]

    def is_intact_in(self, mapped: Array, stored: str) -> bool:
        checksum = self.scheme.of_bytes(self.bytes_in(mapped, stored))
        return checksum == self.contents.tensors[stored].checksum

    def agrees_with(self, stored: str, digests: dict[int, bytes]) -> bool:
        return self.scheme.join(digests) == self.contents.tensors[stored].checksum

    def refuse_damage(self, damaged: Iterable[str]) -> None:
        if names := list(damaged):
            raise ValueError(f"{self.path} is damaged: the checksum is wrong for {names}")

    def view(self, stored: str, data: Array) -> Table | Array:
        """What these bytes are. Those of a table may be only some of its rows."""
        entry = self.contents.tensors[stored]
        try:
            if isinstance(entry, Entry):
                return entry.table_of(data)
            return data.view(dtype_named(dtype_name(entry.dtype))).reshape(entry.shape)
        except ValueError as error:
            raise ValueError(f"{self.path} is inconsistent: in {stored!r}, {error}") from None

    def _fill(self, file: BinaryIO, stored: str, start: int, data: Array) -> Array:
        """With the tensor's bytes from `start` on."""
        rest, offset = data.data, self.header.spans[stored].start + start
        while rest:
            if not (count := os.preadv(file.fileno(), [rest], offset)):
                raise ValueError(f"{self.path} was truncated while {stored!r} was being read")
            rest, offset = rest[count:], offset + count
        return data

    def read(
        self, file: BinaryIO, stored: str, part: range | None = None, huge_pages: bool | None = None
    ) -> tuple[Array, dict[int, bytes]]:
        """A tensor's bytes, or a part of them, and the digest of each block that they touch.

        What is hashed is what is returned, whatever happens to the file meanwhile.
        """
        wanted = range(self.size_of(stored)) if part is None else part
        data = allocate((len(wanted),), UINT8)
        if huge_pages is not None:
            advise_huge_pages(data, huge_pages)

        def pieces_of(block: range) -> Iterator[Array]:
            begin, end = max(block.start, wanted.start), min(block.stop, wanted.stop)
            for first, last in (block.start, begin), (begin, end), (end, block.stop):
                for at in range(first, last, _BYTES_PER_READ):
                    size = min(_BYTES_PER_READ, last - at)
                    room = data[at - wanted.start :] if at in wanted else np.empty(size, UINT8)
                    yield self._fill(file, stored, at, room[:size])

        blocks = self.scheme.blocks(self.size_of(stored), wanted)
        return data, self.scheme.digests(blocks, pieces_of)

    def stream(self, file: BinaryIO, stored: str) -> Iterator[Array]:
        """A tensor's bytes, a piece at a time. It raises after the last if they are damaged."""
        digests = {}
        for block in self.scheme.blocks(self.size_of(stored)):
            hasher = self.scheme.hasher()
            for at in block[::_BYTES_PER_READ]:
                room = np.empty(min(_BYTES_PER_READ, block.stop - at), UINT8)
                hasher.update(piece := self._fill(file, stored, at, room))
                yield piece
            digests[block.start] = hasher.digest()
        self.refuse_damage([] if self.agrees_with(stored, digests) else [stored])


class TableFile(Catalog):
    """A catalogue, and its file, which is open."""

    def __init__(self, path: str, file: BinaryIO, header: Header) -> None:
        super().__init__(path, header)
        self.file = file

    @functools.cached_property
    def mapped(self) -> Array:
        """For checks alone, so nobody writes to it."""
        return map_file(self.file)

    def is_intact(self, name: str) -> bool:
        return self.is_intact_in(self.mapped, self.contents.names.get(name, name))


@contextmanager
def open_tables(path: AnyPath) -> Iterator[TableFile]:
    where = as_path(path)
    with open_container(where) as (file, header):
        yield TableFile(where, file, header)
