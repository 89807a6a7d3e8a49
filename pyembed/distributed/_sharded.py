"""A table batch whose ranks exchange ids and partial results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import ArrayLike

from .._batched.features import Feature, Name, for_each_table, read_features, read_on_missing
from .._files.format import Entry
from .._files.paths import AnyPath
from .._files.picking import refuse_to_guess
from .._files.table_file import TableFile, open_tables
from .._inputs.arrays import FLOAT32, UINT8, Array, as_flag
from .._store.collection import Collection
from .._table.formats import RowFormat
from .._table.table import Table, as_table
from .._training.ranks import Sharded
from ._collectives import check_membership, exchange_objects
from ._loading import (
    Digests,
    SplitCollection,
    read_shares,
    read_vocabularies,
    refuse_damage,
    tensors_by_name,
)
from ._placement import place_tables
from ._routing import Bags, Request, Router
from ._saving import Remainder, save_sharded
from ._steps import collect_gradients


class ShardedTableBatch(Router, Sharded):
    """A `TableBatch` of which each rank holds a share. Make one with `load`.

    Every rank must call it the same number of times, from one thread, each with its own batch.
    So it is with the steps of an `Optimizer` over it.
    """

    _stored_as: dict[str, tuple[Any, ...]] | None
    _remainder: Remainder | None

    def __init__(self) -> None:
        raise TypeError("make a ShardedTableBatch with ShardedTableBatch.load")

    def _fill_from(
        self, file: TableFile, features: list[Feature], vocabulary: Any, on_missing: Any, group: Any
    ) -> Digests:
        contents, tensors = file.contents, tensors_by_name(file.contents)
        tables = {feature.table: contents.names[str(feature.table)] for feature in features}
        plain = {name: stored for name, stored in tables.items() if stored in file.tables}
        policies = for_each_table(list(tensors), on_missing, "on_missing")
        named = for_each_table(list(tensors), vocabulary, "vocabulary")
        if plain and vocabulary is None:
            refuse_to_guess(file)
        vocabularies = read_vocabularies(file, {name: named[name] for name in plain})
        entries = {stored: file.tables[stored] for stored in plain.values()}
        splits = place_tables(entries, dist.get_world_size(group))
        shares, digests = read_shares(file, splits, dist.get_rank(group))
        chosen, hashed = {}, {}
        for name, stored in plain.items():
            chosen[name] = read_on_missing(policies[name], name, range(entries[stored].rows))
        for stored in dict.fromkeys(at for at in tables.values() if at not in entries):
            collection = SplitCollection(file, stored, group)
            splits[stored], shares[stored] = collection.share.split, collection.share.rows
            for name in (name for name in tables if tables[name] == stored):
                chosen[name] = collection.read_on_missing(policies[name], name)
                hashed[name], vocabularies[name] = collection.share, collection.share.sample
        described = {name: file.tables[tensor] for name, tensor in tensors.items()}
        Router.__init__(
            self,
            features,
            [splits[tables[feature.table]] for feature in features],
            [described[str(feature.table)].dim for feature in features],
            {name: shares[stored] for name, stored in tables.items() if stored in shares},
            hashed,
            vocabularies,
            chosen,
            group,
        )
        self._stored_as = {name: (tuple(e.format), *e[1:]) for name, e in described.items()}
        sharded = [tensors[str(name)] for name in tables]
        self._remainder = None if self._rank else Remainder(file, sharded)
        return digests

    @classmethod
    def load(
        cls,
        path: AnyPath,
        *,
        pooling: str | Sequence[str] | Mapping[str, str] = "sum",
        feature_table_map: Sequence[Name] | Mapping[str, Name] | None = None,
        vocabulary: str | bool | Mapping[str, str | bool] | None = None,
        on_missing: str | int | Sequence[Any] | Mapping[Any, str | int] = "drop",
        group: Any = None,
    ) -> "ShardedTableBatch":
        """Read and check this rank's share of a table file. Every rank of `group` must call it.

        Args:
            path: The file, or this rank's copy of it. A `Collection` in it is split by the hash
                of its keys, and its ids are keys.
            pooling: As for `TableBatch`, without "none".
            feature_table_map: As for `TableBatch`.
            vocabulary: For all tables or by table, the name of the file's vocabulary that takes
                keys to rows, or False for row numbers. A file with integer keys needs it.
            on_missing: As for `TableBatch`.
            group: A gloo process group; by default, that of all ranks.

        Raises:
            ValueError: On every rank, if one's file is damaged or its file or arguments differ.
        """
        check_membership(group)
        lookup, opened = object.__new__(cls), []

        def read() -> list[tuple[str, Digests]]:
            with open_tables(path) as file:
                opened.append(file)
                file.metadata()  # checks it
                features = read_features(
                    list(tensors_by_name(file.contents)), feature_table_map, pooling
                )
                if features[0].pooling == "none":
                    raise ValueError("pooling must be 'sum', 'mean' or 'max' on sharded tables")
                digests = lookup._fill_from(file, features, vocabulary, on_missing, group)
            settings = repr((file.checksum, features, vocabulary, lookup._on_missing))
            return [(settings, digests)] * dist.get_world_size(group)

        settings, digests = zip(*exchange_objects(read, group), strict=True)
        for rank, theirs in enumerate(settings):
            if theirs != settings[lookup._rank]:
                raise ValueError(f"rank {rank} has another file, or other arguments")
        refuse_damage(opened[0], list(digests))
        return lookup

    @property
    def nbytes(self) -> int:
        """The size of this rank's share of the tables."""
        return self._nbytes

    def shard(self, table: str) -> Table | Collection:
        """This rank's share of a table that a feature reads, as `distributed.top_k` takes it.

        That of a `Collection` is a copy, with its keys and columns, which later steps do not reach.
        """
        if table not in (names := list(dict.fromkeys(each.table for each in self._features))):
            raise ValueError(f"table={table!r} must be one that the features read: {names}")
        if table in self._hashed:
            return self._hashed[table].as_collection()
        if self._local and table in self._local._tables:
            return as_table(self._local._tables[table], "a share")
        return self._entries()[table].table_of(np.empty(0, UINT8))

    def __call__(
        self,
        indices: Any,
        offsets: ArrayLike | None = None,
        per_sample_weights: Any = None,
        *,
        lengths: ArrayLike | None = None,
        out: Array | None = None,
    ) -> Array:
        """As `TableBatch` does. Bad input on any rank raises on all."""
        request, received = self._send(
            lambda: self._divide(self._read(indices, offsets, per_sample_weights, lengths), out)
        )
        answers = [[self._answer(bags)] for bags in received]
        sizes = [4 * len(request.result) * width for width in self._answer_widths]
        return self._combine(request, self._exchange(answers, sizes))

    def save(
        self,
        path: AnyPath,
        *,
        metadata: Mapping[str, str] | None = None,
        sharded_only: bool = False,
    ) -> None:
        """Write all that the loaded file held, with today's rows. Every rank calls it.

        Args:
            path: Where rank 0 writes. It holds only a few megabytes of the others' rows at a time.
            metadata: Strings to add to those of the loaded file, or to replace them.
            sharded_only: Write the tables that the features read, and nothing else of that file.
        """
        only = as_flag(sharded_only, "sharded_only")
        save_sharded(self, self._entries(), self._remainder, path, metadata, only)

    def _entries(self) -> dict[str, Entry]:
        if self._stored_as is None:
            raise ValueError("this pickle does not record its tables' formats; load their file")
        return {n: Entry(RowFormat(*kind), *rest) for n, (kind, *rest) in self._stored_as.items()}

    def _formats(self) -> dict[Name, str]:
        return {name: entry.format.name for name, entry in self._entries().items()}

    def _first_row(self, table: Name) -> int:
        number = [feature.table for feature in self._features].index(table)
        return self._splits[number].rows_of(self._rank).start

    def _collect_gradients(self, clip: float, *arguments: Any) -> list[Sequence[Any]]:
        return [
            (self._local, gradient, bags.ids, None, bags.weights, bags.lengths)
            for gradient, bags in collect_gradients(self, clip, *arguments)
            if self._local is not None
        ]

    def _answer(self, bags: Bags) -> Array:
        if self._local is None:
            return np.empty(0, FLOAT32)
        return self._local(bags.ids, None, bags.weights, lengths=bags.lengths)

    def _combine(self, request: Request, answers: list[Array]) -> Array:
        result = request.result
        for feature, columns in zip(self._features, self._columns, strict=True):
            result[:, columns] = -np.inf if feature.pooling == "max" else 0
        for rank, (owned, answer) in enumerate(zip(self._owned, answers, strict=True)):
            partial = answer.view(FLOAT32).reshape(len(result), self._answer_widths[rank])
            for number, source in zip(owned, self._answer_columns[rank], strict=True):
                total = result[:, self._columns[number]]
                if self._features[number].pooling == "max":
                    has_rows = request.lengths[rank, number, :, None] > 0
                    np.maximum(total, partial[:, source], out=total, where=has_rows)
                else:
                    total += partial[:, source]
        self._divide_means(request)
        for number, feature in enumerate(self._features):
            if feature.pooling == "max":
                result[~request.lengths[:, number].any(0), self._columns[number]] = 0
        return result
