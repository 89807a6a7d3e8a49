"""Writes sharded tables as one ordinary file. Rank 0 fetches and writes a piece at a time."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._files.container import Header, Span, open_container
from .._files.format import Contents, Entry, ObjectEntry
from .._files.loading import with_parts
from .._files.paths import AnyPath, as_path
from .._files.replacing import replacing, saving_to
from .._files.saving import check_metadata, write_contents
from .._files.table_file import Catalog, TableFile
from .._inputs.arrays import UINT8, Array
from .._store.collection import Collection
from .._table.table import as_table
from ._collectives import exchange_objects
from ._loading import tensors_by_name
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


def _fetch(lookup: Router, owner: int, feature: int, start: int, count: int, width: int) -> Array:
    order = _announce(lookup, _Order(owner, feature, start, start + count))
    return _deliver(lookup, order, count * width).reshape(count, width)


def _pieces(lookup: Router, feature: int, entry: Entry) -> Iterator[Array]:
    step, width = max(1, BYTES_PER_PIECE // entry.stored_row_bytes), entry.stored_row_bytes
    if (share := lookup._hashed.get(lookup._features[feature].table)) is None:
        for owner in range(lookup._num_ranks):
            count = len(lookup._splits[feature].rows_of(owner))
            for start in range(0, count, step):
                yield _fetch(lookup, owner, feature, start, min(step, count - start), width).ravel()
        return
    assert share.owners is not None
    fetched = [0] * lookup._num_ranks
    for start in range(0, entry.rows, step):
        owners = share.owners[start : start + step]
        piece = np.empty((len(owners), width), UINT8)
        for owner, count in enumerate(np.bincount(owners).tolist()):
            piece[owners == owner] = _fetch(lookup, owner, feature, fetched[owner], count, width)
            fetched[owner] += count
        yield piece.ravel()


def _after_a_write(collection: ObjectEntry) -> ObjectEntry:
    """With the version and history that a write gives, or a follower would miss the training."""
    twin, like = object.__new__(Collection), Collection(1).__getstate__()
    twin.__setstate__(like | {key: collection.state[key] for key in ("version", "history")})
    twin.upsert(0, [0.0])
    past = {key: twin.__getstate__()[key] for key in ("version", "history")}
    return collection._replace(state=collection.state | past)


def _only(contents: Contents, names: Iterable[str]) -> Contents:
    kept = {name: stored for name, stored in contents.names.items() if name in names}
    parts = with_parts(contents, kept.values())
    return Contents(
        kept,
        {name: entry for name, entry in contents.tensors.items() if name in parts},
        {name: entry for name, entry in contents.objects.items() if name in parts},
    )


def save_sharded(
    lookup: Router,
    entries: Mapping[str, Entry],
    remainder: Remainder | None,
    path: AnyPath,
    metadata: Mapping[str, str] | None,
    sharded_only: bool,
) -> None:
    """`entries` has the tables that the features read, and perhaps more, by their names."""
    trained = exchange_objects(
        lambda: (
            [{str(n) for n, share in lookup._hashed.items() if share.has_changed()}]
            * lookup._num_ranks
        ),
        lookup._group,
    )

    def write() -> None:
        where, given = as_path(path), {} if metadata is None else metadata
        check_metadata(given)
        readers = {str(feature.table): number for number, feature in enumerate(lookup._features)}
        if remainder:
            contents = remainder.catalog.contents
        else:
            contents = Contents({name: name for name in entries}, dict(entries), {})
        if remainder and not sharded_only:
            given = {**remainder.catalog.metadata(), **given}
        else:
            contents = _only(contents, readers)
        changed = {contents.names[name] for names in trained for name in names}
        objects = {n: _after_a_write(e) if n in changed else e for n, e in contents.objects.items()}
        names = {at: name for name, at in tensors_by_name(contents).items() if name in readers}

        def pieces_of(stored: str) -> Iterator[Any]:
            if remainder and stored not in names:
                return remainder.pieces_of(stored)
            return _pieces(lookup, readers[names[stored]], entries[names[stored]])

        with replacing(where) as file, saving_to(where):
            write_contents(file, contents._replace(objects=objects), pieces_of, given)

    def lead() -> None:
        try:
            write()
        finally:
            _announce(lookup, _DONE)

    def serve() -> None:
        while (order := _announce(lookup, _DONE)) != _DONE:
            _deliver(lookup, order)

    lookup._everywhere(serve if lookup._rank else lead)
