"""Writes sharded tables as one ordinary file. Rank 0 fetches and writes a piece at a time."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._files.container import Header, Span, open_container
from .._files.format import Contents, Entry
from .._files.paths import AnyPath, as_path
from .._files.replacing import replacing, saving_to
from .._files.saving import check_metadata, write_contents
from .._files.table_file import Catalog, TableFile
from .._inputs.arrays import UINT8, Array
from .._table.table import as_table
from ._routing import Router

BYTES_PER_PIECE = 1 << 23


class Remainder:
    """What a file has beside the sharded tables. Rank 0 keeps it, so that a save loses nothing.

    Arrays are in memory. Other tables may be too large for that, so their file stays open.
    """

    def __init__(self, file: TableFile, sharded: Iterable[str]) -> None:
        self._path, self.catalog = os.path.abspath(file.path), Catalog(file.path, file.header)
        self._arrays = {
            name: b"".join(piece.data for piece in file.stream(file.file, name))
            for name in file.contents.tensors
            if name not in file.tables
        }
        self._file: BinaryIO | None = None
        if file.tables.keys() - sharded:
            self._keep_open(file.file)

    def _keep_open(self, file: BinaryIO) -> None:
        self._file = open(os.dup(file.fileno()), "rb")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def _reopen(self) -> BinaryIO:
        """After a pickle. The file may have been saved over, with the same tables elsewhere."""
        with open_container(self._path) as (file, header):
            metadata, spans = self.catalog.header
            moved = {name: header.spans.get(name, span) for name, span in spans.items()}
            self.catalog = Catalog(self._path, Header(metadata, moved))
            self._keep_open(file)
        assert self._file
        return self._file

    def pieces_of(self, stored: str) -> Iterator[Any]:
        if stored in self._arrays:
            yield self._arrays[stored]
            return
        try:
            file = self._file or self._reopen()
            yield from self.catalog.stream(file, stored)
        except (OSError, ValueError) as error:
            self._file = None
            raise ValueError(
                f"the table {stored!r}, which no feature reads, must be copied from {self._path}, "
                f"but {error}; put that file back, or save with sharded_only=True"
            ) from None

    def __getstate__(self) -> tuple[Any, ...]:
        metadata, spans = self.catalog.header
        return self._path, metadata, {n: tuple(span) for n, span in spans.items()}, self._arrays

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._path, metadata, spans, self._arrays = state
        header = Header(metadata, {name: Span(*span) for name, span in spans.items()})
        self.catalog, self._file = Catalog(self._path, header), None


class _Order(NamedTuple):
    """Asks the owner for rows of its share of a feature's table."""

    owner: int
    feature: int
    start: int
    stop: int


_DONE = _Order(-1, 0, 0, 0)


def _announce(lookup: Router, order: _Order) -> _Order:
    """Every rank gets rank 0's order."""
    words = np.array(order, np.int64)
    sizes = [words.nbytes] + [0] * (lookup._num_ranks - 1)
    sent = words if lookup._rank == 0 else words[:0]
    return _Order(*lookup._exchange([[sent]] * len(sizes), sizes)[0].view(np.int64).tolist())


def _deliver(lookup: Router, order: _Order, size: int = 0) -> Array:
    """Rank 0 gives the size of the rows, and gets them."""
    messages, sizes = [[np.empty(0, UINT8)]] * lookup._num_ranks, [0] * lookup._num_ranks
    sizes[order.owner] = size
    if lookup._rank == order.owner:
        assert lookup._local is not None
        share = lookup._local._tables[lookup._features[order.feature].table]
        messages[0] = [as_table(share, "a share").packed[order.start : order.stop]]
    return lookup._exchange(messages, sizes)[order.owner]


def _pieces(lookup: Router, feature: int, entry: Entry) -> Iterator[Array]:
    step = max(1, BYTES_PER_PIECE // entry.stored_row_bytes)
    for owner in range(lookup._num_ranks):
        count = len(lookup._splits[feature].rows_of(owner))
        for start in range(0, count, step):
            order = _announce(lookup, _Order(owner, feature, start, min(start + step, count)))
            yield _deliver(lookup, order, (order.stop - start) * entry.stored_row_bytes)


def save_sharded(
    lookup: Router,
    entries: Mapping[str, Entry],
    remainder: Remainder | None,
    path: AnyPath,
    metadata: Mapping[str, str] | None,
) -> None:
    """`entries` has the tables that the features read, and perhaps more, by their names."""

    def write() -> None:
        where, given = as_path(path), {} if metadata is None else metadata
        check_metadata(given)
        readers = {str(feature.table): number for number, feature in enumerate(lookup._features)}
        if remainder:
            contents, kept = remainder.catalog.contents, remainder.catalog.metadata()
        else:
            names = {name: name for name in entries if name in readers}
            contents, kept = Contents(names, {name: entries[name] for name in names}, {}), {}
        features = {contents.names[name]: number for name, number in readers.items()}

        def pieces_of(stored: str) -> Iterator[Any]:
            if remainder and stored not in features:
                return remainder.pieces_of(stored)
            number = features[stored]
            return _pieces(lookup, number, entries[str(lookup._features[number].table)])

        with replacing(where) as file, saving_to(where):
            write_contents(file, contents, pieces_of, {**kept, **given})

    def lead() -> None:
        try:
            write()
        finally:
            _announce(lookup, _DONE)

    def serve() -> None:
        while (order := _announce(lookup, _DONE)) != _DONE:
            _deliver(lookup, order)

    lookup._everywhere(serve if lookup._rank else lead)
