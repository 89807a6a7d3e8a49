# cython: binding=True
"""Turns [request][feature][candidate] order into the feature-major order of `TableBatch`.

The `batched` functions keep FBGEMM's names and arguments. There an ad is a candidate, and
`batch_offsets` is the running total of candidates per request, from 0. A broadcast input has one
segment for each request and feature, which goes to all that request's candidates. Sizes are
optional, and checked when given.
"""

cimport numpy as cnp

from .._inputs.arrays cimport as_flag, as_int, as_integer_vector, view_of_out
from .._kernels cimport jagged

from collections import namedtuple
from collections.abc import Mapping, Sequence, Set

import numpy as np

from .._inputs.arrays import INT64
from .._inputs.errors import Lengths, Offsets, Segments, explain
from .._kernels.runtime import KernelFault
from .jagged import as_item_weights, as_items, closed_offsets, running_total

cnp.import_array()

# One function's argument names, for its errors.
Names = namedtuple("Names", "source values target candidates total", defaults=[""] * 4)

cdef tuple AD_NAMES = (
    "cat_ad_offsets", "cat_ad_indices", "reordered_cat_ad_offsets", "num_ads_in_batch",
)
cdef object INDICES = Names(*AD_NAMES, "num_indices_after_broadcast")
cdef object CAT = Names(*AD_NAMES, "total_num_indices")
cdef object LENGTHS = Names("cat_ad_lengths", candidates="num_ads_in_batch")
cdef object REQUESTS = Names("lengths")
cdef object SEQUENCES = Names(
    "cat_sequence_embeddings_offsets", "cat_sequence_embeddings",
    "reordered_cat_sequence_embeddings_offsets", "num_items_in_batch",
)


cdef optional_size(value, str name, unset):
    """FBGEMM has magic values for sizes that are not given."""
    size = None if value is None else as_int(value, name)
    return None if size == unset else size


cdef bint holds_numbers(values) noexcept:
    return (
        cnp.PyArray_CheckExact(values) and cnp.PyArray_ISNUMBER(values)
        and (<cnp.ndarray>values).ndim > 0
    )


cdef cnp.ndarray items_of(values, str name):
    return values if holds_numbers(values) else as_items(values, name)


cdef cnp.ndarray reorder_segments(
    names, source_offsets, list pieces, target_offsets, batch_offsets, num_candidates,
    bint shared, batch, total, out,
):
    source_name, values_name, target_name, candidates_name, _ = names
    source = as_integer_vector(source_offsets, source_name)
    target = as_integer_vector(target_offsets, target_name)
    requests = as_integer_vector(batch_offsets, "batch_offsets")
    stated = optional_size(num_candidates, candidates_name, None)
    if out is not None:
        out = view_of_out(out, (source_offsets, target_offsets, batch_offsets))
    try:
        return jagged.reorder(
            pieces, source, target, requests, shared, stated, batch, total, out, names)
    except KernelFault as fault:
        rule = f"makes a segment of {{length}}, which is not its length in {source_name}"
        raise explain(
            fault,
            offsets=Offsets(source, source_name, sum(map(len, pieces)), values_name),
            target=Offsets(target, target_name),
            requests=Offsets(requests, "batch_offsets"),
            length=Segments(target, target_name, rule),
        ) from None


def reorder_batched_ad_lengths(
    cat_ad_lengths, batch_offsets, num_ads_in_batch=None, broadcast_lengths=False,
    max_batch_size=0, *, out=None,
):
    """Reorder one length for each segment. `max_batch_size` pads each feature with zeros."""
    lengths = items_of(cat_ad_lengths, "cat_ad_lengths")
    if lengths.ndim != 1:
        raise ValueError(f"cat_ad_lengths must have 1 dimension, not shape {np.shape(lengths)}")
    # The kernel moves these as bytes, and so cannot check them.
    if cnp.PyArray_ISFLOAT(lengths) or not cnp.PyArray_ISNOTSWAPPED(lengths):
        for at in np.flatnonzero(lengths != np.abs(lengths).round())[:1]:
            raise ValueError(f"cat_ad_lengths[{at}] = {lengths[at]} is negative or fractional")
    requests = as_integer_vector(batch_offsets, "batch_offsets")
    stated = optional_size(num_ads_in_batch, "num_ads_in_batch", None)
    cdef bint shared = as_flag(broadcast_lengths, "broadcast_lengths")
    batch = optional_size(max_batch_size, "max_batch_size", 0)
    if shared and batch is not None:
        raise ValueError("max_batch_size does not go with broadcast_lengths")
    if out is not None:
        out = view_of_out(out, (batch_offsets,))
    try:
        return jagged.reorder(
            [lengths], None, None, requests, shared, stated, batch, None, out, LENGTHS)
    except KernelFault as fault:
        raise explain(
            fault,
            requests=Offsets(requests, "batch_offsets"),
            length=Lengths(lengths, "cat_ad_lengths"),
        ) from None


def reorder_batched_ad_indices(
    cat_ad_offsets, cat_ad_indices, reordered_cat_ad_offsets, batch_offsets,
    num_ads_in_batch=None, broadcast_indices=False, num_indices_after_broadcast=-1, *, out=None,
):
    """Reorder segments of values, given the running totals of their lengths before and after."""
    return reorder_segments(
        INDICES, cat_ad_offsets, [items_of(cat_ad_indices, "cat_ad_indices")],
        reordered_cat_ad_offsets, batch_offsets, num_ads_in_batch,
        as_flag(broadcast_indices, "broadcast_indices"), None,
        optional_size(num_indices_after_broadcast, "num_indices_after_broadcast", -1), out,
    )


cdef list as_pieces(arrays, Py_ssize_t num_requests):
    if type(arrays) is not list and (not isinstance(arrays, Sequence) or isinstance(arrays, str)):
        raise TypeError("cat_ad_indices must be a list with one array for each request")
    if len(arrays) != max(num_requests, 0):
        raise ValueError(f"cat_ad_indices has {len(arrays)} arrays for {num_requests} requests")
    cdef cnp.ndarray piece, model = None
    cdef list pieces = list(arrays)
    for at in range(len(pieces)):
        if not holds_numbers(pieces[at]):
            pieces[at] = as_items(pieces[at], f"cat_ad_indices[{at}]")
        piece = pieces[at]
        if model is None or piece.shape[0] > model.shape[0]:
            model = piece
    for at in range(len(pieces)):
        piece = pieces[at]
        if piece.descr is model.descr and piece.ndim == model.ndim == 1:
            continue
        if not piece.shape[0]:
            pieces[at] = model[:0]
        elif (piece.dtype, np.shape(piece)[1:]) != (model.dtype, np.shape(model)[1:]):
            raise TypeError(
                f"cat_ad_indices[{at}] is {piece.dtype} with shape {np.shape(piece)}, "
                f"but another is {model.dtype} with shape {np.shape(model)}"
            )
    return pieces or [np.empty(0, INT64)]


def cat_reorder_batched_ad_indices(
    cat_ad_offsets, cat_ad_indices, reordered_cat_ad_offsets, batch_offsets,
    num_ads_in_batch=None, broadcast_indices=False, total_num_indices=-1, pinned_memory=False,
    max_batch_size=0, *, out=None,
):
    """As `reorder_batched_ad_indices`, from one array for each request.

    `max_batch_size` says that the reordered offsets come from lengths padded to it.
    """
    if as_flag(pinned_memory, "pinned_memory"):
        raise ValueError("pinned_memory needs a GPU runtime; pass a pinned tensor as out= instead")
    num_requests = as_integer_vector(batch_offsets, "batch_offsets").shape[0] - 1
    return reorder_segments(
        CAT, cat_ad_offsets, as_pieces(cat_ad_indices, num_requests), reordered_cat_ad_offsets,
        batch_offsets, num_ads_in_batch, as_flag(broadcast_indices, "broadcast_indices"),
        optional_size(max_batch_size, "max_batch_size", 0),
        optional_size(total_num_indices, "total_num_indices", -1), out,
    )


def reorder_batched_sequence_embeddings(
    cat_sequence_embeddings_offsets, cat_sequence_embeddings,
    reordered_cat_sequence_embeddings_offsets, batch_offsets, num_items_in_batch=None, *, out=None,
):
    """Reorder segments of the rows of a matrix."""
    return reorder_segments(
        SEQUENCES, cat_sequence_embeddings_offsets,
        [items_of(cat_sequence_embeddings, "cat_sequence_embeddings")],
        reordered_cat_sequence_embeddings_offsets, batch_offsets, num_items_in_batch, False, None,
        None, out,
    )


def as_shared(broadcast):
    """One flag for all features, or a list of them."""
    is_one = type(broadcast) is bool or not np.iterable(broadcast)
    if is_one or isinstance(broadcast, (Mapping, Set)):
        return as_flag(broadcast, "broadcast")
    return [as_flag(flag, "each entry of broadcast") for flag in broadcast]


def reorder_requests(lengths, values, candidates, weights=None, *, broadcast=False):
    """Go from requests to the `(indices, offsets, per_sample_weights)` that `TableBatch` takes.

    Args:
        lengths: The size of each segment, in [request][feature][candidate] order.
        values: The segments' ids, joined.
        candidates: How many candidates each request has.
        weights: One for each value.
        broadcast: Whether a feature has one segment for a whole request, such as its user's
            history. One flag for all features, or one for each.
    """
    sizes, items = as_integer_vector(lengths, "lengths"), items_of(values, "values")
    item_weights = as_item_weights(weights, items)
    requests = running_total(as_integer_vector(candidates, "candidates"), "candidates", INT64)
    shared = as_shared(broadcast)
    source = closed_offsets(sizes, "lengths", len(items), "values")
    try:
        moved = jagged.reorder(
            [sizes], None, None, requests, shared, None, None, None, None, REQUESTS)
        target = running_total(moved, "lengths", INT64)
        results = [
            None if array is None else jagged.reorder(
                [array], source, target, requests, shared, None, None, None, None, REQUESTS)
            for array in (items, item_weights)
        ]
    except KernelFault:  # the offsets are our own, from lengths that have been checked
        raise ValueError("lengths changed while the call was reading it") from None
    return results[0], target, results[1]
