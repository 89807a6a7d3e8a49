"""A Collection that is split by the hash of its keys.

No key comes or goes once it is split, so a share is a plain table. Row `i` of rank `r` has the
number `r * block_rows + i`, and from there on it is routed as any other table's rows are.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist

from .._batched.calls import Call
from .._files.checksums import XXH3
from .._inputs.arrays import Array
from .._kernels.key_list import KeyList
from .._store.collection import Collection
from .._store.keys import listed, restored_keys, state_of_keys, values_of
from .._store.vocabulary import Vocabulary
from .._table.table import Table
from ._collectives import exchange_objects
from ._placement import Split


def owners_of(keys: KeyList, num_ranks: int) -> Array:
    owners: Array = keys.hashes() % np.uint64(num_ranks)
    return owners.astype(np.min_scalar_type(num_ranks))


def _vocabulary_of(keys: KeyList, positions: Array) -> Vocabulary:
    return Vocabulary(listed(values_of(keys)[positions]).to_array())


def rows_in(vocabulary: Vocabulary, keys: KeyList) -> Array:
    return vocabulary._index.find(values_of(keys), "keys", -1)


class HashedShare:
    """One rank's rows, keys and columns, taken from those of the whole collection but `rows`."""

    def __init__(
        self, rows: Table, keys: KeyList, columns: Mapping[str, Array], owners: Array, group: Any
    ) -> None:
        self._rank, mine = dist.get_rank(group), np.flatnonzero(owners == dist.get_rank(group))
        self.rows, self.count, self._keys = rows, len(keys), _vocabulary_of(keys, mine)
        self._columns = {name: column[mine] for name, column in columns.items()}
        self.owners = None if self._rank else owners  # with which a save restores the rows' order
        self.sample = _vocabulary_of(keys, np.arange(min(len(keys), 1)))  # shows the keys' type
        block_rows = int(np.bincount(owners).max(initial=1))
        self.split = Split(block_rows * dist.get_world_size(group), block_rows, 0)
        self._checksum = self._sum_rows()

    def _sum_rows(self) -> str:
        return XXH3.of_bytes(self.rows.packed.reshape(-1))

    def has_changed(self) -> bool:
        return self._sum_rows() != self._checksum

    def as_collection(self) -> Collection:
        return Collection.from_table(self.rows, self._keys, columns=self._columns)

    def numbers_of(self, keys: KeyList) -> Array:
        rows = rows_in(self._keys, keys)
        return np.where(rows < 0, -1, rows + self._rank * self.split.block_rows)


def read_and_number(read: Callable[[], Call], shares: list[HashedShare | None], group: Any) -> Call:
    """Reads a call, and asks the owners of its keys for their numbers. `shares` is by feature."""
    num_ranks, calls = dist.get_world_size(group), []
    places: list[list[Array]] = [[] for _ in range(num_ranks)]  # in the call, of what each is asked
    hashed = {feature: share for feature, share in enumerate(shares) if share}

    def ask() -> list[list[dict[str, Any]]]:
        calls.append(call := read())
        batch = (len(call.offsets) - 1) // len(shares)
        questions: list[list[dict[str, Any]]] = [[] for _ in places]
        for feature in hashed:
            span = np.arange(*call.offsets[[feature * batch, (feature + 1) * batch]].tolist())
            values = call.parts[feature].indices if call.parts[1:] else call.parts[0].indices[span]
            owners = owners_of(listed(values), num_ranks)
            for owner in range(num_ranks):
                theirs = np.flatnonzero(owners == owner)
                places[owner].append(span[theirs])
                questions[owner].append(state_of_keys(listed(values[theirs])))
        return questions

    def answer(questions: list[dict[str, Any]]) -> list[Array]:
        pairs = zip(hashed.values(), questions, strict=True)
        return [share.numbers_of(restored_keys(keys)) for share, keys in pairs]

    asked = exchange_objects(ask, group)
    answers = exchange_objects(lambda: list(map(answer, asked)), group)
    for positions, numbers in zip(places, answers, strict=True):
        calls[0].ids[np.concatenate(positions)] = np.concatenate(numbers)
    return calls[0]
