"""Reordering requests, and the jagged helpers."""

from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, Job, grid, suite, tensor
from ._peers import fbgemm_ops


def reorder(
    rng: Any, requests: int, features: int, ads: int, length: int, broadcast: bool = False
) -> Job:
    lengths = np.full(requests * features * (1 if broadcast else ads), length, np.int32)
    batch_offsets, total = np.arange(requests + 1, dtype=np.int32) * ads, requests * ads
    source = pe.lengths_to_offsets(lengths)
    target = pe.lengths_to_offsets(
        pe.reorder_batched_ad_lengths(lengths, batch_offsets, total, broadcast)
    )
    count = int(target[-1])

    def peer() -> Call:
        op = fbgemm_ops().reorder_batched_ad_indices.default
        before, after, starts = map(tensor, (source, target, batch_offsets))
        return lambda ids: op(before, ids, after, starts, total, broadcast, count)

    return Job(
        lambda ids: pe.reorder_batched_ad_indices(
            source, ids, target, batch_offsets, total, broadcast, count
        ),
        [rng.integers(0, 1 << 30, source[-1], np.int32)],
        items=count,
        bytes_moved=4 * (int(source[-1]) + count + len(source) + len(target)),
        peer=peer,
        agree=np.array_equal,
    )


def _uneven_requests(rng: Any, requests: int, features: int, ads: int) -> tuple[Any, ...]:
    """Lengths, then the offsets of the requests, the source and the target."""
    lengths = rng.integers(0, 20, requests * features * ads, np.int32)
    starts = np.arange(requests + 1, dtype=np.int32) * ads
    moved = pe.reorder_batched_ad_lengths(lengths, starts)
    return lengths, starts, pe.lengths_to_offsets(lengths), pe.lengths_to_offsets(moved)


def reorder_lengths(rng: Any, requests: int, features: int, ads: int) -> Job:
    lengths, starts, _, _ = _uneven_requests(rng, requests, features, ads)

    def peer() -> Call:
        op, given = fbgemm_ops().reorder_batched_ad_lengths.default, tensor(starts)
        return lambda lengths: op(lengths, given, requests * ads)

    return Job(
        lambda lengths: pe.reorder_batched_ad_lengths(lengths, starts, requests * ads),
        [lengths],
        items=len(lengths),
        bytes_moved=2 * lengths.nbytes,
        peer=peer,
        agree=np.array_equal,
    )


def cat_reorder(rng: Any, requests: int, features: int, ads: int) -> Job:
    """The input is the source offsets, since the ids are a list."""
    _, starts, source, target = _uneven_requests(rng, requests, features, ads)
    count = int(source[-1])
    pieces = np.split(rng.integers(0, 1 << 30, count, np.int32), source[starts[1:-1] * features])

    def peer() -> Call:
        op = fbgemm_ops().cat_reorder_batched_ad_indices.default
        given = list(map(tensor, pieces)), tensor(target), tensor(starts)
        return lambda source: op(source, *given, requests * ads, False, count)

    return Job(
        lambda source: pe.cat_reorder_batched_ad_indices(source, pieces, target, starts),
        [source],
        items=count,
        bytes_moved=8 * (count + len(source)),
        peer=peer,
        agree=np.array_equal,
    )


def reorder_rows(rng: Any, requests: int, features: int, ads: int, dim: int) -> Job:
    _, starts, source, target = _uneven_requests(rng, requests, features, ads)
    rows = rng.random((source[-1], dim), np.float32)

    def peer() -> Call:
        op = fbgemm_ops().reorder_batched_sequence_embeddings.default
        before, after, given = map(tensor, (source, target, starts))
        return lambda rows: op(before, rows, after, given, requests * ads)

    return Job(
        lambda rows: pe.reorder_batched_sequence_embeddings(source, rows, target, starts),
        [rows],
        items=len(rows),
        bytes_moved=2 * rows.nbytes,
        peer=peer,
        agree=np.array_equal,
    )


def reorder_requests(rng: Any, requests: int, features: int, ads: int) -> Job:
    lengths, starts, source, _ = _uneven_requests(rng, requests, features, ads)
    candidates, total = np.diff(starts), requests * ads

    def peer() -> Call:
        ops, sizes, given = fbgemm_ops(), tensor(lengths), tensor(starts)

        def in_four_calls(ids: Any) -> Any:
            before = ops.asynchronous_complete_cumsum(sizes)
            moved = ops.reorder_batched_ad_lengths(sizes, given, total)
            after = ops.asynchronous_complete_cumsum(moved)
            return ops.reorder_batched_ad_indices(before, ids, after, given, total)

        return in_four_calls

    return Job(
        lambda ids: pe.reorder_requests(lengths, ids, candidates)[0],
        [rng.integers(0, 1 << 30, source[-1], np.int32)],
        items=int(source[-1]),
        bytes_moved=8 * (int(source[-1]) + len(source)),
        peer=peer,
        agree=np.array_equal,
    )


def lengths_to_offsets(rng: Any, count: int) -> Job:
    return Job(
        pe.lengths_to_offsets,
        [rng.integers(0, 40, count, np.int32)],
        items=count,
        bytes_moved=8 * count,
        peer=lambda: fbgemm_ops().asynchronous_complete_cumsum.default,
        numpy=lambda: lambda lengths: np.append(0, lengths.cumsum()),
        agree=np.array_equal,
    )


def permute_features(rng: Any, features: int, batch: int) -> Job:
    lengths, order = rng.integers(0, 20, (features, batch), np.int32), rng.permutation(features)

    def peer() -> Call:
        op, given = (
            fbgemm_ops().permute_2D_sparse_data,
            (tensor(order.astype(np.int32)), tensor(lengths)),
        )
        return lambda values: op(*given, values)[1]

    return Job(
        lambda values: pe.permute_features(order, lengths, values)[1],
        [rng.integers(0, 1 << 30, lengths.sum())],
        items=int(lengths.sum()),
        bytes_moved=16 * int(lengths.sum()),
        peer=peer,
        agree=np.array_equal,
    )


def jagged_to_padded(rng: Any, segments: int, dim: int) -> Job:
    offsets = pe.lengths_to_offsets(rng.integers(0, 40, segments))

    def peer() -> Call:
        op, starts = fbgemm_ops().jagged_to_padded_dense, [tensor(offsets)]
        return lambda values: op(values, starts, [32])

    return Job(
        lambda values: pe.jagged_to_padded(values, offsets, 32),
        [rng.random((offsets[-1], dim), np.float32)],
        items=32 * segments,
        bytes_moved=4 * dim * (int(offsets[-1]) + 32 * segments),
        peer=peer,
        agree=np.array_equal,
    )


def padded_to_jagged(rng: Any, segments: int, dim: int) -> Job:
    offsets = pe.lengths_to_offsets(rng.integers(0, 33, segments))
    count = int(offsets[-1])

    def peer() -> Call:
        op, starts = fbgemm_ops().dense_to_jagged, [tensor(offsets)]
        return lambda padded: op(padded, starts, count)[0]

    return Job(
        lambda padded: pe.padded_to_jagged(padded, offsets),
        [rng.random((segments, 32, dim), np.float32)],
        items=count,
        bytes_moved=8 * dim * count,
        peer=peer,
        agree=np.array_equal,
    )


_REQUESTS: dict[str, Any] = {"requests": 8, "features": 20, "ads": [4, 100]}

_BROADCAST, _IDS, _LARGE = "Reordering ids, broadcast", "Reordering ids", "Reordering 13 MB of ids"

CASES = [
    *grid(
        reorder, "short", _BROADCAST, requests=1, features=1, ads=1000, length=20, broadcast=True
    ),
    *grid(
        reorder, "short", _BROADCAST, requests=8, features=20, ads=100, length=10, broadcast=True
    ),
    *grid(reorder, "long", _BROADCAST, requests=64, features=50, ads=4, length=3, broadcast=True),
    *grid(reorder, "short", _IDS, requests=8, features=20, ads=100, length=10),
    *grid(reorder, "long", _IDS, requests=64, features=50, ads=4, length=3),
    *grid(cat_reorder, "long", _IDS, **_REQUESTS),
    *grid(reorder, "long", _LARGE, requests=32, features=50, ads=200, length=10, threads=[1, 2]),
    *grid(reorder_lengths, "long", "Reordering lengths", **_REQUESTS),
    *grid(reorder_rows, "long", "Reordering rows", requests=8, features=20, ads=4, dim=16),
    *grid(
        reorder_rows, "long", "Reordering 10 MB of rows", requests=8, features=20, ads=100, dim=16
    ),
    *grid(reorder_requests, "long", **_REQUESTS),
    *grid(lengths_to_offsets, "long", count=[1000, 100_000]),
    *grid(permute_features, "long", features=26, batch=512),
    *grid(jagged_to_padded, "long", "`jagged_to_padded`, ids", segments=1024, dim=1),
    *grid(jagged_to_padded, "long", "`jagged_to_padded`, rows", segments=1024, dim=64),
    *grid(padded_to_jagged, "long", segments=1024, dim=[1, 64]),
    *grid(permute_features, "long", "`permute_features`, one sample", features=1000, batch=1),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
