"""Turns [request][feature][candidate] order into the feature-major order of `TableBatch`.

The `batched` functions keep FBGEMM's names and arguments. There an ad is a candidate, and
`batch_offsets` is the running total of candidates per request, from 0. A broadcast input has one
segment for each request and feature, which goes to all that request's candidates. Sizes are
optional, and checked when given.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._args.arrays import INT64, Array, as_flag, as_int, as_integer_vector, as_out
from .._args.errors import check_lengths, check_offsets
from .._kernels import jagged
from .._kernels.runtime import KernelFault
from .jagged import as_item_weights, as_items, closed_offsets, running_total


class _Names(NamedTuple):
    """One function's argument names, for its errors."""

    source: str
    values: str
    target: str
    candidates: str
    total: str = ""


_AD_NAMES = ("cat_ad_offsets", "cat_ad_indices", "reordered_cat_ad_offsets", "num_ads_in_batch")
_INDICES = _Names(*_AD_NAMES, "num_indices_after_broadcast")
_CAT = _Names(*_AD_NAMES, "total_num_indices")
_SEQUENCES = _Names(
    "cat_sequence_embeddings_offsets",
    "cat_sequence_embeddings",
    "reordered_cat_sequence_embeddings_offsets",
    "num_items_in_batch",
)


def _optional_size(value: Any, name: str, unset: int | None = None) -> int | None:
    """FBGEMM has magic values for sizes that are not given."""
    size = None if value is None else as_int(value, name)
    return None if size == unset else size


def _check_segments(segments: int, name: str, requests: Array, shared: bool) -> None:
    each, what = (len(requests) - 1, "requests") if shared else (int(requests[-1]), "candidates")
    if segments % each if each else segments:
        raise ValueError(f"{name} has {segments} segments, not a multiple of the {each} {what}")


def _check_layout(
    segments: int,
    name: str,
    requests: Array,
    shared: bool,
    stated: tuple[str, int | None],
    batch: int | None,
) -> None:
    check_offsets(requests, "batch_offsets", None)
    candidates = int(requests[-1])
    if stated[1] not in (None, candidates):
        raise ValueError(f"{stated[0]}={stated[1]}, but batch_offsets ends with {candidates}")
    if batch is not None and not candidates <= batch < 2**62:
        raise ValueError(f"max_batch_size={batch} does not suit a batch of {candidates}")
    _check_segments(segments, name, requests, shared)


def _check_target(
    names: _Names, source: Array, target: Array, requests: Array, shared: bool, batch: int | None
) -> None:
    check_offsets(target, names.target, None)
    each = len(requests) - 1 if shared else int(requests[-1])
    columns = int(requests[-1]) if batch is None else batch
    found = np.diff(target)
    features = (len(source) - 1) // each if each else len(found) // max(columns, 1)
    if len(found) != features * columns:
        raise ValueError(
            f"{names.target} has {len(target)} entries, "
            f"but {features} features of {columns} candidates need {features * columns + 1}"
        )
    flags = [shared] * features
    due = jagged.reorder([np.diff(source)], None, None, requests, flags, None, batch, None, None)
    for at in np.flatnonzero(due != found)[:1]:
        raise ValueError(
            f"{names.target}[{at}:{at + 2}] makes a segment of {found[at]}, "
            f"but {names.source} gives it {due[at]}"
        )


def _check_pieces(names: _Names, pieces: list[Array], source: Array, firsts: Array) -> None:
    """`firsts` counts the segments of one feature before each request."""
    features = (len(source) - 1) // max(int(firsts[-1]), 1)
    sizes = np.diff(source[firsts.astype(np.int64) * features])
    for number, (piece, size) in enumerate(zip(pieces, sizes, strict=True)):
        if len(piece) != size:
            raise ValueError(
                f"{names.values}[{number}] has {len(piece)} entries, "
                f"but {names.source} gives that request {size}"
            )


def _reorder(
    names: _Names,
    source_offsets: Any,
    pieces: list[Array],
    target_offsets: Any,
    requests: Array,
    num_candidates: Any,
    shared: bool,
    batch: int | None,
    total: int | None,
    out: Any,
) -> Array:
    source = as_integer_vector(source_offsets, names.source)
    target = as_integer_vector(target_offsets, names.target)
    stated = None if num_candidates is None else as_int(num_candidates, names.candidates)
    try:
        return jagged.reorder(
            pieces,
            source,
            target,
            requests,
            shared,
            stated,
            batch,
            total,
            as_out(out, source_offsets, target_offsets),
        )
    except KernelFault as refusal:
        unexplained = refusal
    check_offsets(source, names.source, sum(map(len, pieces)), names.values)
    _check_layout(
        len(source) - 1, names.source, requests, shared, (names.candidates, stated), batch
    )
    _check_target(names, source, target, requests, shared, batch)
    if total not in (None, int(target[-1])):
        raise ValueError(f"{names.total}={total}, but {names.target} ends with {target[-1]}")
    if len(pieces) > 1:
        _check_pieces(names, pieces, source, np.arange(len(requests)) if shared else requests)
    raise unexplained


def reorder_batched_ad_lengths(
    cat_ad_lengths: ArrayLike,
    batch_offsets: ArrayLike,
    num_ads_in_batch: int | None = None,
    broadcast_lengths: bool = False,
    max_batch_size: int = 0,
    *,
    out: Array | None = None,
) -> Array:
    """Reorder one length for each segment. `max_batch_size` pads each feature with zeros."""
    if out is None:
        result = jagged.reorder_lengths_at_once(
            cat_ad_lengths, batch_offsets, num_ads_in_batch, broadcast_lengths, max_batch_size
        )
        if result is not None:
            return result
    lengths = as_items(cat_ad_lengths, "cat_ad_lengths")
    if lengths.ndim != 1:
        raise ValueError(f"cat_ad_lengths must have 1 dimension, not shape {lengths.shape}")
    if lengths.dtype.kind == "f" and (lengths != np.abs(lengths).round()).any():
        raise ValueError("cat_ad_lengths holds negative or fractional lengths")
    if lengths.dtype.kind == "i" and lengths.size and lengths[lengths.argmin()] < 0:
        check_lengths(lengths, "cat_ad_lengths")
    requests = as_integer_vector(batch_offsets, "batch_offsets")
    stated = _optional_size(num_ads_in_batch, "num_ads_in_batch")
    shared = as_flag(broadcast_lengths, "broadcast_lengths")
    batch = _optional_size(max_batch_size, "max_batch_size", 0)
    if shared and batch is not None:
        raise ValueError("max_batch_size does not go with broadcast_lengths")
    try:
        return jagged.reorder(
            [lengths], None, None, requests, shared, stated, batch, None, as_out(out, batch_offsets)
        )
    except KernelFault as refusal:
        unexplained = refusal
    _check_layout(
        len(lengths), "cat_ad_lengths", requests, shared, ("num_ads_in_batch", stated), batch
    )
    raise unexplained


def reorder_batched_ad_indices(
    cat_ad_offsets: ArrayLike,
    cat_ad_indices: ArrayLike,
    reordered_cat_ad_offsets: ArrayLike,
    batch_offsets: ArrayLike,
    num_ads_in_batch: int | None = None,
    broadcast_indices: bool = False,
    num_indices_after_broadcast: int | None = -1,
    *,
    out: Array | None = None,
) -> Array:
    """Reorder segments of values, given the running totals of their lengths before and after."""
    if out is None:
        result = jagged.reorder_at_once(
            cat_ad_offsets,
            [cat_ad_indices],
            reordered_cat_ad_offsets,
            batch_offsets,
            num_ads_in_batch,
            broadcast_indices,
            num_indices_after_broadcast,
        )
        if result is not None:
            return result
    return _reorder(
        _INDICES,
        cat_ad_offsets,
        [as_items(cat_ad_indices, "cat_ad_indices")],
        reordered_cat_ad_offsets,
        as_integer_vector(batch_offsets, "batch_offsets"),
        num_ads_in_batch,
        as_flag(broadcast_indices, "broadcast_indices"),
        None,
        _optional_size(num_indices_after_broadcast, "num_indices_after_broadcast", -1),
        as_out(out, batch_offsets),
    )


def _as_pieces(arrays: Any, num_requests: int) -> list[Array]:
    if not isinstance(arrays, Sequence) or isinstance(arrays, str):
        raise TypeError("cat_ad_indices must be a list with one array for each request")
    if len(arrays) != max(num_requests, 0):
        raise ValueError(f"cat_ad_indices has {len(arrays)} arrays for {num_requests} requests")
    pieces = [as_items(each, f"cat_ad_indices[{at}]") for at, each in enumerate(arrays)]
    model = max(pieces, key=len, default=np.empty(0, INT64))
    for at, piece in enumerate(pieces):
        if len(piece) and (piece.dtype, piece.shape[1:]) != (model.dtype, model.shape[1:]):
            raise TypeError(
                f"cat_ad_indices[{at}] is {piece.dtype} with shape {piece.shape}, "
                f"but another is {model.dtype} with shape {model.shape}"
            )
    return [piece if len(piece) else model[:0] for piece in pieces] or [model]


def cat_reorder_batched_ad_indices(
    cat_ad_offsets: ArrayLike,
    cat_ad_indices: Sequence[ArrayLike],
    reordered_cat_ad_offsets: ArrayLike,
    batch_offsets: ArrayLike,
    num_ads_in_batch: int | None = None,
    broadcast_indices: bool = False,
    total_num_indices: int | None = -1,
    pinned_memory: bool = False,
    max_batch_size: int = 0,
    *,
    out: Array | None = None,
) -> Array:
    """As `reorder_batched_ad_indices`, from one array for each request.

    `max_batch_size` says that the reordered offsets come from lengths padded to it.
    """
    if as_flag(pinned_memory, "pinned_memory"):
        raise ValueError("pinned_memory needs a GPU runtime; pass a pinned tensor as out= instead")
    requests = as_integer_vector(batch_offsets, "batch_offsets")
    batch = _optional_size(max_batch_size, "max_batch_size", 0)
    one_each = type(cat_ad_indices) is list and len(cat_ad_indices) == len(requests) - 1
    if one_each and batch is None and out is None:
        result = jagged.reorder_at_once(
            cat_ad_offsets,
            list(cat_ad_indices),
            reordered_cat_ad_offsets,
            requests,
            num_ads_in_batch,
            broadcast_indices,
            total_num_indices,
        )
        if result is not None:
            return result
    return _reorder(
        _CAT,
        cat_ad_offsets,
        _as_pieces(cat_ad_indices, len(requests) - 1),
        reordered_cat_ad_offsets,
        requests,
        num_ads_in_batch,
        as_flag(broadcast_indices, "broadcast_indices"),
        batch,
        _optional_size(total_num_indices, "total_num_indices", -1),
        as_out(out, batch_offsets),
    )


def reorder_batched_sequence_embeddings(
    cat_sequence_embeddings_offsets: ArrayLike,
    cat_sequence_embeddings: ArrayLike,
    reordered_cat_sequence_embeddings_offsets: ArrayLike,
    batch_offsets: ArrayLike,
    num_items_in_batch: int | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """Reorder segments of the rows of a matrix."""
    if out is None:
        result = jagged.reorder_at_once(
            cat_sequence_embeddings_offsets,
            [cat_sequence_embeddings],
            reordered_cat_sequence_embeddings_offsets,
            batch_offsets,
            num_items_in_batch,
            False,
            None,
        )
        if result is not None:
            return result
    return _reorder(
        _SEQUENCES,
        cat_sequence_embeddings_offsets,
        [as_items(cat_sequence_embeddings, "cat_sequence_embeddings")],
        reordered_cat_sequence_embeddings_offsets,
        as_integer_vector(batch_offsets, "batch_offsets"),
        num_items_in_batch,
        False,
        None,
        None,
        as_out(out, batch_offsets),
    )


def _as_shared(broadcast: Any, num_lengths: int, requests: Array) -> bool | list[bool]:
    if (
        type(broadcast) is bool
        or not np.iterable(broadcast)
        or isinstance(broadcast, Mapping | Set)
    ):
        shared = as_flag(broadcast, "broadcast")
        _check_segments(num_lengths, "lengths", requests, shared)
        return shared
    flags = [as_flag(flag, "each entry of broadcast") for flag in broadcast]
    due = sum(len(requests) - 1 if flag else int(requests[-1]) for flag in flags)
    if num_lengths != due:
        raise ValueError(f"lengths has {num_lengths} entries; broadcast and candidates need {due}")
    return flags


def reorder_requests(
    lengths: ArrayLike,
    values: ArrayLike,
    candidates: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    broadcast: bool | Sequence[bool] = False,
) -> tuple[Array, Array, Array | None]:
    """Go from requests to the `(indices, offsets, per_sample_weights)` that `TableBatch` takes.

    Args:
        lengths: The size of each segment, in [request][feature][candidate] order.
        values: The segments' ids, joined.
        candidates: How many candidates each request has.
        weights: One for each value.
        broadcast: Whether a feature has one segment for a whole request, such as its user's
            history. One flag for all features, or one for each.
    """
    sizes, items = as_integer_vector(lengths, "lengths"), as_items(values, "values")
    item_weights = as_item_weights(weights, items)
    requests = running_total(as_integer_vector(candidates, "candidates"), "candidates", INT64)
    shared = _as_shared(broadcast, len(sizes), requests)
    source = closed_offsets(sizes, "lengths", len(items), "values")
    moved = jagged.reorder([sizes], None, None, requests, shared, None, None, None, None)
    target = running_total(moved, "lengths", INT64)

    def move(array: Array) -> Array:
        return jagged.reorder([array], source, target, requests, shared, None, None, None, None)

    return move(items), target, None if item_weights is None else move(item_weights)
