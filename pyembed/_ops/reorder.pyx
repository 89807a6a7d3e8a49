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

from .._inputs.arrays import INT64, tensors_as_arrays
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
    """Put segments' lengths from request order into feature order, with FBGEMM's arguments.

    An ad is a candidate. `batch_offsets` is the running total of each request's candidates,
    from 0, and `max_batch_size` pads each feature with empty segments. In this function and
    FBGEMM's three others, sizes are optional and values may have any numeric dtype.

    Raises:
        ValueError: Offsets fall or overrun, or disagree with each other or with a given size.

    Example:
        >>> pe.reorder_batched_ad_lengths([1, 2, 3, 4], [0, 1, 2]).tolist()
        [1, 3, 2, 4]
    """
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
    """Reorder segments of ids, given their offsets before and after `reorder_batched_ad_lengths`.

    Example:
        >>> before, after = [0, 1, 2, 3, 5], [0, 1, 2, 3, 5]
        >>> pe.reorder_batched_ad_indices(before, [10, 20, 11, 21, 22], after, [0, 1, 2]).tolist()
        [10, 11, 20, 21, 22]
    """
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
    cdef list pieces = list(tensors_as_arrays(arrays))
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
    """Do what `reorder_batched_ad_indices` does, from one array of ids for each request.

    Give `max_batch_size` if the reordered offsets come from lengths that were padded to it.

    Example:
        >>> offsets, ids = [0, 1, 2, 3, 4], [np.array([10, 20]), np.array([11, 21])]
        >>> pe.cat_reorder_batched_ad_indices(offsets, ids, offsets, [0, 1, 2]).tolist()
        [10, 11, 20, 21]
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
    """Do what `reorder_batched_ad_indices` does, to the rows of a matrix.

    Example:
        >>> offsets, rows = [0, 1, 2, 3, 4], np.float32([[10], [20], [11], [21]])
        >>> pe.reorder_batched_sequence_embeddings(offsets, rows, offsets, [0, 1, 2]).tolist()
        [[10.0], [11.0], [20.0], [21.0]]
    """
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
    """Put the ids of a server's requests into the order that a `TableBatch` reads.

    Requests come in [request][feature][candidate] order, and a `TableBatch` reads
    [feature][request][candidate]. `TableBatch.for_requests` does both steps, and is faster.

    Args:
        lengths: The size of each segment, in the order of the requests.
        values: The segments' ids, joined.
        candidates: How many candidates each request has.
        weights: One for each value.
        broadcast: Whether a feature has one segment for a whole request, such as its user's
            history. Give one flag for all features, or one for each.

    Returns:
        The `indices`, `offsets` and `per_sample_weights` for a `TableBatch`.

    Example:
        >>> ids, offsets, _ = pe.reorder_requests(
        ...     [2, 1, 1], [7, 8, 10, 11], candidates=[2], broadcast=[True, False]
        ... )
        >>> ids.tolist(), offsets.tolist()
        ([7, 8, 7, 8, 10, 11], [0, 2, 4, 5, 6])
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
