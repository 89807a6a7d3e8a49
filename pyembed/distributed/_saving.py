"""Writes sharded tables as one ordinary file. Rank 0 fetches and writes a piece at a time."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._files.format import Entry
from .._files.saving import UNSUMMED, Streamed, save
from .._files.table_file import AnyPath
from .._inputs.arrays import UINT8, Array
from .._table.table import as_table

if TYPE_CHECKING:
    from ._sharded import ShardedTableBatch

BYTES_PER_PIECE = 1 << 23


class _Order(NamedTuple):
    """Asks the owner for rows of its share of a feature's table."""

    owner: int
    feature: int
    start: int
    stop: int


_DONE = _Order(-1, 0, 0, 0)


def _announce(lookup: "ShardedTableBatch", order: _Order) -> _Order:
    """Every rank gets rank 0's order."""
    words = np.array(order, np.int64)
    sizes = [words.nbytes] + [0] * (lookup._num_ranks - 1)
    sent = words if lookup._rank == 0 else words[:0]
    return _Order(*lookup._exchange([[sent]] * len(sizes), sizes)[0].view(np.int64).tolist())


def _deliver(lookup: "ShardedTableBatch", order: _Order, size: int = 0) -> Array:
    """Rank 0 gives the size of the rows, and gets them."""
    messages, sizes = [[np.empty(0, UINT8)]] * lookup._num_ranks, [0] * lookup._num_ranks
    sizes[order.owner] = size
    if lookup._rank == order.owner:
        assert lookup._local is not None
        share = lookup._local._tables[lookup._features[order.feature].table]
        messages[0] = [as_table(share, "a share").packed[order.start : order.stop]]
    return lookup._exchange(messages, sizes)[order.owner]


def _pieces(lookup: "ShardedTableBatch", feature: int, entry: Entry) -> Iterator[Array]:
    step = max(1, BYTES_PER_PIECE // entry.stored_row_bytes)
    for owner in range(lookup._num_ranks):
        count = len(lookup._splits[feature].rows_of(owner))
        for start in range(0, count, step):
            order = _announce(lookup, _Order(owner, feature, start, min(start + step, count)))
            yield _deliver(lookup, order, (order.stop - start) * entry.stored_row_bytes)


def save_sharded(
    lookup: "ShardedTableBatch", path: AnyPath, metadata: Mapping[str, str] | None
) -> None:
    readers = {feature.table: number for number, feature in enumerate(lookup._features)}
    entries = {
        name: entry._replace(sha256=UNSUMMED)
        for name, entry in lookup._entries().items()
        if name in readers
    }

    def write() -> None:
        tables = {n: Streamed(e, _pieces(lookup, readers[n], e)) for n, e in entries.items()}
        try:
            save(path, tables, metadata=metadata)
        finally:
            _announce(lookup, _DONE)

    def serve() -> None:
        while (order := _announce(lookup, _DONE)) != _DONE:
            _deliver(lookup, order)

    lookup._everywhere(serve if lookup._rank else write)
