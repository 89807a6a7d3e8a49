"""Reads one rank's share of a table file, and checks the file together with the other ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.distributed as dist

from .._batched.features import MISSING_POLICIES, Name
from .._files.format import Contents, Entry
from .._files.loading import decode, load_stored, parts_of
from .._files.table_file import Catalog, TableFile
from .._inputs.arrays import UINT8, Array
from .._kernels.buffers import allocate
from .._kernels.key_list import KeyList
from .._store.keys import restored_keys
from .._store.vocabulary import Vocabulary
from .._table.table import Table
from ._hashed import HashedShare, owners_of, rows_in
from ._placement import Split

Digests = dict[str, dict[int, bytes]]  # by stored name, of each block that a rank has read


def tensors_by_name(contents: Contents) -> dict[str, str]:
    """For each table or collection that has a name, the tensor of its rows."""
    rows = {
        stored: entry.state["rows"]["stored"]
        for stored, entry in contents.objects.items()
        if entry.kind == "collection"
    }
    tensors = {name: rows.get(stored, stored) for name, stored in contents.names.items()}
    return {n: at for n, at in tensors.items() if isinstance(contents.tensors.get(at), Entry)}


def read_shares(
    file: TableFile, splits: Mapping[str, Split], rank: int
) -> tuple[dict[str, Table], Digests]:
    """Of tables by their stored names."""
    shares, digests = {}, {}
    for stored, split in splits.items():
        if rows := split.rows_of(rank):
            entry = file.tables[stored]
            part = range(rows.start * entry.stored_row_bytes, rows.stop * entry.stored_row_bytes)
            data, digests[stored] = file.read(file.file, stored, part)
            shares[stored] = entry.table_of(data)
    return shares, digests


def _read_chosen_rows(file: TableFile, stored: str, is_chosen: Array) -> Table:
    """They lie all over the table, so it is read and checked whole, a piece at a time."""
    entry, left, seen, filled = file.tables[stored], np.empty(0, UINT8), 0, 0
    packed = allocate((int(is_chosen.sum()), width := entry.stored_row_bytes), UINT8)
    for piece in file.stream(file.file, stored):
        count = len(left := np.concatenate([left, piece])) // width
        rows = left[: count * width].reshape(count, width)[is_chosen[seen : seen + count]]
        packed[filled : filled + len(rows)] = rows
        left, seen, filled = left[count * width :], seen + count, filled + len(rows)
    return entry.table_of(packed)


class SplitCollection:
    """Reads this rank's share of a collection, and has all its keys until the load ends."""

    def __init__(self, file: TableFile, stored: str, group: Any) -> None:
        state = file.contents.objects[stored].state
        parts = [state["keys"], state["columns"]]
        keys, columns = decode(parts, load_stored(file, parts_of(parts), mmap=False))
        self._keys: KeyList = restored_keys(keys)
        self._owners = owners = owners_of(self._keys, dist.get_world_size(group))
        rows = _read_chosen_rows(file, state["rows"]["stored"], owners == dist.get_rank(group))
        self.share = HashedShare(rows, self._keys, columns, owners, group)

    def read_on_missing(self, policy: Any, name: Name) -> str | int:
        """A key that stands in for unknown ones becomes its row's number."""
        if policy is None or policy in MISSING_POLICIES:
            return policy or "drop"
        key = Vocabulary([policy])
        is_same_type = isinstance(policy, str) == (self._keys.kind == "strings")
        for at in np.flatnonzero(rows_in(key, self._keys) >= 0) if is_same_type else ():
            row = np.count_nonzero(self._owners[:at] == self._owners[at])
            return int(self._owners[at]) * self.share.split.block_rows + int(row)
        raise ValueError(
            f"on_missing={policy!r} is none of {MISSING_POLICIES}, nor a key of table {name!r}"
        )


def refuse_damage(catalog: Catalog, by_rank: list[Digests]) -> None:
    """Ranks may have copies of their own, so those that share a block must agree on it."""

    def is_intact(stored: str) -> bool:
        blocks = {block for digests in by_rank for block in digests.get(stored, {}).items()}
        return len(blocks) == len(dict(blocks)) and catalog.agrees_with(stored, dict(blocks))

    catalog.refuse_damage(name for name in sorted(set().union(*by_rank)) if not is_intact(name))


def read_vocabularies(file: TableFile, named: Mapping[Name, Any]) -> dict[Name, Vocabulary]:
    """`named` has, by table, the name of a vocabulary, False or None."""
    stored = {t: file.contents.names.get(n, n) for t, n in named.items() if n not in (None, False)}
    choices = [name for name, entry in file.contents.objects.items() if entry.kind == "vocabulary"]
    for name in stored.values():
        if name not in choices:
            raise ValueError(
                f"vocabulary={name!r} must name one of the vocabularies in {file.path}: {choices}"
            )
    loaded = load_stored(file, stored.values(), mmap=False)
    return {table: loaded[name] for table, name in stored.items()}
