"""Decides which rank holds which rows."""

from collections.abc import Mapping
from typing import NamedTuple

from .._files.format import Entry


class Split(NamedTuple):
    """Ranks from `first_owner` on hold `block_rows` rows each."""

    num_rows: int
    block_rows: int
    first_owner: int

    def rows_of(self, rank: int) -> range:
        if rank < self.first_owner:
            return range(0)
        start = (rank - self.first_owner) * self.block_rows
        return range(min(start, self.num_rows), min(start + self.block_rows, self.num_rows))


def place_tables(entries: Mapping[str, Entry], num_ranks: int) -> dict[str, Split]:
    """A table of over half a rank's share is split evenly; the rest go to the emptiest rank.

    Splitting costs traffic, as every owner answers for every sample. Whole tables of this size
    leave no rank with more than one and a half shares.
    """
    share = sum(entry.nbytes for entry in entries.values()) / num_ranks
    loads = [0] * num_ranks
    splits = {}
    for name, entry in sorted(entries.items(), key=lambda item: (-item[1].nbytes, item[0])):
        if entry.nbytes > share / 2:
            splits[name] = Split(entry.rows, -(-entry.rows // num_ranks), 0)
        else:
            splits[name] = Split(entry.rows, max(entry.rows, 1), loads.index(min(loads)))
        for rank in range(num_ranks):
            loads[rank] += len(splits[name].rows_of(rank)) * entry.stored_row_bytes
    return splits
