"""Which rank holds what, and how a batch's ids reach the ranks that hold their rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from .._batched.batch import TableBatch
from .._batched.calls import Call, CallReader
from .._batched.faults import explain_call
from .._batched.features import Feature, HasFeatures, Name, column_slices, read_weights
from .._inputs.arrays import FLOAT32, UINT8, Array, as_out
from .._kernels import jagged
from .._kernels.runtime import KernelFault
from .._store.vocabulary import Vocabulary
from .._table.table import Table
from .._training.batch_call import refuse_not_finite
from .._training.ranks import Result
from ._collectives import describe, exchange, raise_from
from ._hashed import HashedShare, read_and_number
from ._placement import Split


class _Header(NamedTuple):
    """Tells a rank how to read the message that follows."""

    failed: int  # then the message is the error
    size: int
    batch: int = 0
    num_ids: int = 0
    weighted: int = 0
    integer_bytes: int = 0


class Request(NamedTuple):
    """One rank's batch, divided among the owners."""

    lengths: Array  # [owner][feature][sample]
    bag_sizes: Array  # [feature][sample]: what a mean divides by
    messages: list[tuple[_Header, list[Array]]]
    result: Array


class Bags(NamedTuple):
    """What one rank's batch has for this rank's rows."""

    batch: int
    ids: Array
    weights: Array | None
    lengths: Array  # [owned feature][sample], flattened


def earliness(count: int) -> Array:
    """Positive floats, each below the one before. They travel in place of the ids' weights."""
    return (0x7F7FFFFF - np.arange(count, dtype=np.uint32)).view(FLOAT32)


class Router(HasFeatures):
    """One rank's share of the tables, and where all the other rows are.

    `splits` and `widths` have an entry for each feature. The mappings are by table.
    """

    def __init__(
        self,
        features: list[Feature],
        splits: list[Split],
        widths: list[int],
        shares: dict[Any, Table],
        hashed: dict[Name, HashedShare],
        vocabularies: dict[Name, Vocabulary],
        on_missing: dict[Name, str | int],
        group: Any,
    ) -> None:
        self._group, self._features, self._splits, self._widths = group, features, splits, widths
        self._hashed, self._vocabularies, self._on_missing = hashed, vocabularies, on_missing
        self._rank, self._num_ranks = dist.get_rank(group), dist.get_world_size(group)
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
        self._nbytes = sum(share.nbytes for share in set(shares.values()))
        self._local = None
        if mine:
            self._local = TableBatch(
                shares,
                feature_table_map=[feature.table for feature in mine],
                pooling=["max" if feature.pooling == "max" else "sum" for feature in mine],
            )

    def _sizes(self) -> dict[Name, int]:
        sizes = {f.table: s.num_rows for f, s in zip(self._features, self._splits, strict=True)}
        return sizes | {name: share.count for name, share in self._hashed.items()}

    @functools.cached_property
    def _reader(self) -> CallReader:
        """That of a TableBatch on tables that have our lengths, and take no memory."""
        zero = np.zeros((1, 1), FLOAT32)
        tables: Any = {name: np.broadcast_to(zero, (n, 1)) for name, n in self._sizes().items()}
        lookup = object.__new__(TableBatch)  # or a vocabulary that outgrew its table is refused
        lookup._configure(
            tables,
            {feature.name: feature.table for feature in self._features},
            [feature.pooling for feature in self._features],
            FLOAT32,
            self._vocabularies,
            "raise",
            "drop",
            None,
        )
        return lookup._reader

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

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

    def _send(self, divide: Callable[[], Request]) -> tuple[Request, list[Bags]]:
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

    def _read(self, indices: Any, offsets: Any, weights: Any, lengths: Any) -> Call:
        def read() -> Call:
            call = self._reader.read(indices, offsets, weights, lengths)
            read_weights(call.weights, self._poolings)
            return call

        if not self._hashed:
            return read()
        return read_and_number(
            read, [self._hashed.get(f.table) for f in self._features], self._group
        )

    def _explain(self, fault: KernelFault, call: Call) -> Exception:
        rows = {name: range(size) for name, size in self._sizes().items()}
        maps, on_missing = dict.fromkeys(rows), dict.fromkeys(rows, "raise")
        return explain_call(fault, call, self._features, rows, maps, on_missing)

    def _with_stand_ins(self, call: Call) -> Array:
        """The ids, after those policies of `on_missing` that do not just pass over an id."""
        ids, policies = call.ids, [self._on_missing[feature.table] for feature in self._features]
        if set(policies) <= {"drop", "prune"} or not len(missing := np.flatnonzero(ids == -1)):
            return ids
        firsts = call.offsets[:: (len(call.offsets) - 1) // len(policies)]
        ids, features = ids.astype(np.int64), np.searchsorted(firsts, missing, "right") - 1
        for number, policy in enumerate(policies):
            if isinstance(policy, int):
                ids[missing[features == number]] = policy
            elif policy == "raise" and number in features:
                fault = KernelFault("missing id", int(missing[features == number][0]))
                raise self._explain(fault, call)
        return ids

    def _bucketize(self, call: Call, ids: Array, weights: Array | None) -> tuple[Any, ...]:
        try:
            return jagged.bucketize(ids, call.offsets, weights, self._splits, self._num_ranks)
        except KernelFault as fault:
            raise self._explain(fault, call) from None

    def _divide(self, call: Call, out: Any, for_gradients: bool = False) -> Request:
        weights = call.weights
        if for_gradients and "max" in self._poolings:
            weights = earliness(call.ids.size)
        counts, rows, factors = self._bucketize(call, call.ids, weights)
        if len(rows) < call.ids.size and (ids := self._with_stand_ins(call)) is not call.ids:
            counts, rows, factors = self._bucketize(call, ids, weights)
        if for_gradients and weights is not None and not np.isfinite(factors).all():
            refuse_not_finite(weights, "per_sample_weights")
        shape = counts.shape[2], sum(self._widths)
        result = np.empty(shape, FLOAT32) if out is None else as_out(out, *call.arrays())
        assert result is not None
        if (result.shape, result.dtype, result.flags.writeable) != (shape, FLOAT32, True):
            raise ValueError(f"out must be a writable float32 array of shape {shape}")
        largest = max(call.ids.size, *(split.block_rows for split in self._splits))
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
        prunes = [[self._on_missing[feature.table] == "prune"] for feature in self._features]
        sizes = np.where(prunes, np.diff(call.offsets).reshape(counts.shape[1:]), counts.sum(0))
        return Request(counts, sizes.astype(np.int64), messages, result)

    def _unpack(self, header: _Header, body: Array) -> Bags:
        num_bags = header.batch * len(self._owned[self._rank])
        end = (num_bags + header.num_ids) * header.integer_bytes
        integers = body[:end].view(f"i{header.integer_bytes}")
        weights = body[end:].view(FLOAT32) if header.weighted else None
        return Bags(header.batch, integers[num_bags:], weights, integers[:num_bags])

    def _divide_means(self, request: Request) -> None:
        for number, feature in enumerate(self._features):
            if feature.pooling == "mean":
                sizes = np.maximum(request.bag_sizes[number, :, None], 1)
                request.result[:, self._columns[number]] /= sizes.astype(FLOAT32)
