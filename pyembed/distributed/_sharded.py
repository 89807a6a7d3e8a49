"""A table batch whose ranks exchange ids and partial results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import ArrayLike

from .._batched.batch import TableBatch
from .._batched.features import (
    Feature,
    Name,
    column_slices,
    read_features,
    read_offsets,
    read_weights,
)
from .._files.format import Entry
from .._files.table_file import AnyPath, TableFile, open_tables
from .._inputs.arrays import FLOAT32, UINT8, Array, as_integer_vector, as_out
from .._inputs.errors import Indices, Offsets, explain, place_in_batch
from .._kernels import jagged
from .._kernels.runtime import KernelFault
from .._table.formats import RowFormat
from .._training.batch_call import refuse_not_finite
from .._training.ranks import Result, Sharded
from ._collectives import check_membership, describe, exchange, raise_from
from ._placement import place_tables
from ._saving import save_sharded
from ._steps import collect_gradients, earliness


class _Header(NamedTuple):
    """Tells a rank how to read the message that follows."""

    failed: int  # then the message is the error
    size: int
    batch: int = 0
    num_ids: int = 0
    weighted: int = 0
    integer_bytes: int = 0


class _Request(NamedTuple):
    """One rank's batch, divided among the owners."""

    lengths: Array  # [owner][feature][sample]
    bag_sizes: Array  # [feature][sample], pruned entries included
    messages: list[tuple[_Header, list[Array]]]
    result: Array


class _Bags(NamedTuple):
    """What one rank's batch has for this rank's rows."""

    batch: int
    ids: Array
    weights: Array | None
    lengths: Array  # [owned feature][sample], flattened


class ShardedTableBatch(Sharded):
    """A `TableBatch` of which each rank holds a share. Make one with `load`.

    Every rank must call it the same number of times, from one thread, each with its own batch.
    So it is with the steps of an `Optimizer` over it.
    """

    _stored_as: dict[str, tuple[Any, ...]] | None

    def __init__(self, file: TableFile, features: list[Feature], group: Any) -> None:
        self._group, self._features = group, features
        self._rank, self._num_ranks = dist.get_rank(group), dist.get_world_size(group)
        entries: dict[str, Entry] = {str(f.table): file.entries[str(f.table)] for f in features}
        self._stored_as = {n: (tuple(e.format), *e[1:]) for n, e in file.entries.items()}
        placed = place_tables(entries, self._num_ranks)
        self._splits = [placed[str(feature.table)] for feature in features]
        self._widths = [entries[str(feature.table)].dim for feature in features]
        self._columns = column_slices(self._widths)
        self._owned = [
            [number for number, split in enumerate(self._splits) if split.rows_of(rank)]
            for rank in range(self._num_ranks)
        ]
        owned_widths = [[self._widths[number] for number in owned] for owned in self._owned]
        self._answer_widths = list(map(sum, owned_widths))
        self._answer_columns = list(map(column_slices, owned_widths))
        self._poolings = {feature.pooling for feature in features}
        mine = [features[number] for number in self._owned[self._rank]]
        shares = {
            name: file.read(name, rows)
            for name, split in placed.items()
            if (rows := split.rows_of(self._rank))
        }
        self._nbytes = sum(share.nbytes for share in shares.values())
        self._local = None
        if mine:
            self._local = TableBatch(
                shares,
                feature_table_map=[feature.table for feature in mine],
                pooling=["max" if feature.pooling == "max" else "sum" for feature in mine],
            )

    @classmethod
    def load(
        cls,
        path: AnyPath,
        *,
        pooling: str | Sequence[str] | Mapping[str, str] = "sum",
        feature_table_map: Sequence[Name] | Mapping[str, Name] | None = None,
        group: Any = None,
    ) -> "ShardedTableBatch":
        """Read this rank's share of a table file. Every rank of `group` must call it.

        `pooling` and `feature_table_map` are those of `TableBatch`, without "none".
        """
        check_membership(group)
        failure, settings = None, None
        try:
            with open_tables(path) as file:
                features = read_features(list(file.entries), feature_table_map, pooling)
                if features[0].pooling == "none":
                    raise ValueError("pooling must be 'sum', 'mean' or 'max' on sharded tables")
                lookup, settings = cls(file, features, group), repr((file.entries, features))
        except Exception as error:
            failure = error
        reports: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(reports, (failure and describe(failure), settings), group)
        if failure:
            raise failure
        for rank, (description, _) in enumerate(reports):
            if description:
                raise_from(rank, description)
        for rank, (_, theirs) in enumerate(reports):
            if theirs != settings:
                raise ValueError(f"rank {rank} has another file, pooling or feature_table_map")
        return lookup

    @property
    def nbytes(self) -> int:
        """The size of this rank's share of the tables."""
        return self._nbytes

    def __call__(
        self,
        indices: ArrayLike,
        offsets: ArrayLike | None = None,
        per_sample_weights: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
        out: Array | None = None,
    ) -> Array:
        """As `TableBatch` does, in three collectives. Bad input on any rank raises on all."""
        request, received = self._send(
            lambda: self._divide(indices, offsets, per_sample_weights, lengths, out)
        )
        answers = [[self._answer(bags)] for bags in received]
        sizes = [4 * len(request.result) * width for width in self._answer_widths]
        return self._combine(request, self._exchange(answers, sizes))

    def save(self, path: AnyPath, *, metadata: Mapping[str, str] | None = None) -> None:
        """Write the tables that the features read, as `pyembed.save` would. Every rank calls it.

        Rank 0 writes to its `path`, and holds only a few megabytes of the others' rows at a time.
        """
        save_sharded(self, path, metadata)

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

    def _everywhere(self, attempt: Callable[[], Result]) -> Result:
        try:
            result = attempt()
        except Exception as error:
            self._share_failure(describe(error))
            raise
        for rank, description in enumerate(self._share_failure("")):
            if description:
                raise_from(rank, description)
        return result

    def _share_failure(self, description: str) -> list[str]:
        text, ranks = np.frombuffer(description.encode(errors="replace"), UINT8), self._num_ranks
        counts = self._exchange([[np.array([len(text)], np.int64)]] * ranks, [8] * ranks)
        sizes = [int(count.view(np.int64)[0]) for count in counts]
        texts = self._exchange([[text]] * ranks, sizes) if any(sizes) else []
        return [each.tobytes().decode() for each in texts]

    def _send(self, divide: Callable[[], _Request]) -> tuple[_Request, list[_Bags]]:
        """Returns this rank's request, and what each rank asks of this one."""
        failure = None
        try:
            request = divide()
            messages = request.messages
        except Exception as error:
            failure, text = error, np.frombuffer(describe(error).encode(errors="replace"), UINT8)
            messages = [(_Header(True, len(text)), [text])] * self._num_ranks
        size = len(_Header._fields) * 8
        sent = [[np.array(header, np.int64)] for header, _ in messages]
        received = self._exchange(sent, [size] * self._num_ranks)
        headers = [_Header(*np.frombuffer(raw, np.int64).tolist()) for raw in received]
        bodies = self._exchange([parts for _, parts in messages], [h.size for h in headers])
        if failure:
            raise failure
        for rank, header in enumerate(headers):
            if header.failed:
                raise_from(rank, bodies[rank].tobytes().decode())
        return request, [self._unpack(*message) for message in zip(headers, bodies, strict=True)]

    def _exchange(self, messages: list[list[Array]], sizes: list[int]) -> list[Array]:
        return exchange(messages, sizes, self._group)

    def _divide(
        self,
        indices: Any,
        offsets: Any,
        weights: Any,
        lengths: Any,
        out: Any,
        for_gradients: bool = False,
    ) -> _Request:
        ids = as_integer_vector(indices, "indices")
        starts = read_offsets(offsets, lengths, len(self._features), ids.size)
        starts = as_integer_vector(starts, "offsets")
        weights = read_weights(weights, self._poolings)
        if for_gradients and "max" in self._poolings:
            weights = earliness(ids.size)
        try:
            counts, rows, factors = jagged.bucketize(
                ids, starts, weights, self._splits, self._num_ranks
            )
        except KernelFault as fault:
            indices = None if fault.kind == "offset" else self._ids_at(fault.position, ids, starts)
            raise explain(fault, indices, Offsets(starts, "offsets", ids.size, "indices")) from None
        if (
            for_gradients
            and factors is not None
            and weights is not None
            and not np.isfinite(factors).all()
        ):
            refuse_not_finite(weights, "per_sample_weights")
        shape = counts.shape[2], sum(self._widths)
        result = np.empty(shape, FLOAT32) if out is None else as_out(out, ids, starts, weights)
        assert result is not None
        if (result.shape, result.dtype, result.flags.writeable) != (shape, FLOAT32, True):
            raise ValueError(f"out must be a writable float32 array of shape {shape}")
        largest = max(ids.size, *(split.block_rows for split in self._splits))
        integer = np.dtype(np.int32 if largest < 2**31 else np.int64)
        messages, end = [], 0
        for owned, own_counts in zip(self._owned, counts, strict=True):
            begin, end = end, end + int(own_counts.sum())
            parts = [own_counts[owned].astype(integer), rows[begin:end].astype(integer)]
            parts += [] if factors is None else [factors[begin:end]]
            size = sum(part.nbytes for part in parts)
            header = _Header(
                False, size, shape[0], end - begin, factors is not None, integer.itemsize
            )
            messages.append((header, parts))
        return _Request(counts, np.diff(starts).reshape(counts.shape[1:]), messages, result)

    def _ids_at(self, position: int, ids: Array, offsets: Array) -> Indices:
        number, sample = place_in_batch(position, offsets, len(self._features))
        feature, count = self._features[number], self._splits[number].num_rows
        remark = f" (feature {feature.name!r}, sample {sample})"
        return Indices(
            ids, "indices", count, f"table {feature.table!r} of {count} rows", None, remark
        )

    def _unpack(self, header: _Header, body: Array) -> _Bags:
        num_bags = header.batch * len(self._owned[self._rank])
        end = (num_bags + header.num_ids) * header.integer_bytes
        integers = body[:end].view(f"i{header.integer_bytes}")
        weights = body[end:].view(FLOAT32) if header.weighted else None
        return _Bags(header.batch, integers[num_bags:], weights, integers[:num_bags])

    def _answer(self, bags: _Bags) -> Array:
        if self._local is None:
            return np.empty(0, FLOAT32)
        return self._local(bags.ids, None, bags.weights, lengths=bags.lengths)

    def _divide_means(self, request: _Request) -> None:
        for number, feature in enumerate(self._features):
            if feature.pooling == "mean":
                sizes = np.maximum(request.bag_sizes[number, :, None], 1)
                request.result[:, self._columns[number]] /= sizes.astype(FLOAT32)

    def _combine(self, request: _Request, answers: list[Array]) -> Array:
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
