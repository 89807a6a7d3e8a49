"""Jagged data: reordering, offsets, padding and splitting ids by owner."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint8_t

from . cimport contract as c
from .arrays cimport (
    allocate, close_result, contiguous, describe_ints, describe_reals, holds_objects, open_result,
    shape_of, type_of,
)
from .runtime cimport active_kernels, active_tuning, check, run

import numpy as np

cdef extern from *:
    ctypedef long long product "__int128"  # of two sizes, which cannot overflow


cdef extern from "jagged/job.h":
    ctypedef struct pe_cumsum:
        c.pe_vector lengths
        void *offsets
        c.pe_type type

    ctypedef struct pe_request:
        const uint8_t *items
        int64_t first_item, num_items, first_candidate

    ctypedef struct pe_reorder:
        const pe_request *requests
        int64_t num_requests, num_features
        const int64_t *shared_before
        int64_t batch
        c.pe_vector source, target
        uint8_t *out
        int64_t out_items, item_bytes
        const c.pe_tuning *tuning
        bint refuses_negative

    ctypedef struct pe_pad:
        c.pe_vector offsets
        uint8_t *jagged
        uint8_t *padded
        int64_t num_items, item_bytes, max_length
        const uint8_t *padding
        int64_t padding_bytes
        const c.pe_tuning *tuning

    ctypedef struct pe_split:
        int64_t num_rows, block_rows, first_owner

    ctypedef struct pe_bucketize:
        const pe_split *splits
        int64_t num_features, batch, num_owners
        c.pe_vector ids, offsets, weights
        int64_t *lengths
        int64_t *cursors
        int64_t *local_ids
        float *local_weights

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64), FLOAT32 = np.dtype(np.float32)


cdef int require(bint consistent) except -1:
    """The callers find the words for what is wrong, as they do when a kernel refuses."""
    return check(c.pe_outcome(c.PE_OK if consistent else c.PE_BAD_OFFSET, 0))


cdef cnp.ndarray plain_offsets(cnp.ndarray offsets, c.pe_vector *vector):
    describe_ints(offsets, "offsets", vector)
    if offsets is None:
        return None
    require(offsets.ndim == 1 and vector.count > 0)
    if not c.is_plain(vector, c.PE_I32) and not c.is_plain(vector, c.PE_I64):
        offsets = contiguous(offsets, INT64)
        describe_ints(offsets, "offsets", vector)
    require(c.int_at(vector, 0) == 0)
    return offsets


cdef int64_t item_bytes(cnp.ndarray items, int leading_axes) except -1:
    require(items.ndim >= leading_axes and not holds_objects(items.descr))
    cdef int64_t size = cnp.PyArray_ITEMSIZE(items)
    for axis in range(leading_axes, items.ndim):
        size *= items.shape[axis]
    return size


cdef double copy_cost(cnp.ndarray result, int64_t segments) noexcept:
    return cnp.PyArray_NBYTES(result) / 24.0 + segments / 2.0


def cumsum(cnp.ndarray lengths not None, cnp.dtype dtype not None, cnp.ndarray out):
    cdef pe_cumsum job
    describe_ints(lengths, "lengths", &job.lengths)
    job.type = type_of(dtype, "dtype")
    if job.type != c.PE_I32 and job.type != c.PE_I64:
        raise TypeError(f"offsets must be int32 or int64, not {dtype}")
    cdef cnp.ndarray result = open_result(out, (job.lengths.count + 1,), dtype, (lengths,), False)
    job.offsets = result.data
    run(active_kernels().cumsum, &job, 0)
    return close_result(out, result)


cdef int place_requests(pe_request *requests, const c.pe_vector *batch_offsets) except -1:
    cdef int64_t b
    for b in range(batch_offsets.count):
        requests[b].first_candidate = c.int_at(batch_offsets, b)
        require(requests[b].first_candidate >= (requests[b - 1].first_candidate if b else 0))
    return require(requests[0].first_candidate == 0)


cdef int attach_items(const pe_reorder *job, pe_request *requests, list pieces) except -1:
    """Points the requests at one array that they share, or each at its own."""
    cdef cnp.ndarray piece = pieces[0]
    cdef int64_t shared = job.shared_before[job.num_features], first_item = 0, segment, b
    cdef bint separate = len(pieces) > 1
    require(not separate or (len(pieces) == job.num_requests and job.source.data))
    for b in range(job.num_requests):
        if separate:
            piece = pieces[b]
            require(item_bytes(piece, 1) == job.item_bytes)
            segment = requests[b].first_candidate * (job.num_features - shared) + b * shared
            require(c.int_at(&job.source, segment) == first_item)
        requests[b].items = <uint8_t *>piece.data
        requests[b].first_item, requests[b].num_items = first_item, piece.shape[0]
        first_item += piece.shape[0] if separate else 0
    if job.source.data:
        require(c.int_at(&job.source, job.source.count - 1) == (
            first_item if separate else piece.shape[0]))
    return 0


cpdef cnp.ndarray reorder(
    list pieces, cnp.ndarray source, cnp.ndarray target, cnp.ndarray batch_offsets,
    shared, num_candidates, batch, total, cnp.ndarray out,
):
    """shared is one flag for all features or a list of them. The last three sizes may be None.

    Without source and target, the items are lengths: a negative integer is refused.
    """
    cdef pe_reorder job
    cdef c.pe_vector request_starts
    inputs = None if out is None else [source, target, batch_offsets, *pieces]
    pieces = [contiguous(piece, (<cnp.ndarray?>piece).descr) for piece in pieces]
    cdef cnp.ndarray items = pieces[0]
    job.item_bytes = item_bytes(items, 1)
    require((source is None) == (target is None) and batch_offsets is not None)
    source, target = plain_offsets(source, &job.source), plain_offsets(target, &job.target)
    if job.source.type != job.target.type:
        source = plain_offsets(contiguous(source, INT64), &job.source)
        target = plain_offsets(contiguous(target, INT64), &job.target)
    batch_offsets = plain_offsets(batch_offsets, &request_starts)
    job.tuning = active_tuning()
    job.num_requests = request_starts.count - 1
    cdef int64_t candidates = c.int_at(&request_starts, job.num_requests)
    require(candidates >= 0 and (num_candidates is None or num_candidates == candidates))
    require(batch is None or candidates <= batch < 2 ** 62)
    job.batch = candidates if batch is None else batch

    cdef int64_t segments = items.shape[0] if source is None else job.source.count - 1
    cdef int64_t each = job.num_requests if shared is True else candidates
    cdef int64_t num_shared, f
    if type(shared) is list:
        job.num_features, num_shared = len(shared), sum(shared)
    else:
        job.num_features = segments // each if each else (
            (job.target.count - 1) // job.batch if job.batch and job.target.count else 0)
        num_shared = job.num_features if shared else 0
    cdef product num_own = job.num_features - num_shared
    require(segments == <product>num_shared * job.num_requests + num_own * candidates)
    if target is None:
        out_items = <object>job.num_features * job.batch
    else:
        require(<product>job.num_features * job.batch == job.target.count - 1)
        job.out_items = c.int_at(&job.target, job.target.count - 1)
        require(job.out_items == 0 or (job.out_items > 0 and job.target.count > 1))
        out_items = job.out_items
    require(total is None or total == out_items)
    shape = (out_items,) if items.ndim == 1 else (out_items, *shape_of(items)[1:])
    cdef cnp.ndarray result = open_result(out, shape, items.descr, inputs, False)
    job.out, job.out_items = <uint8_t *>result.data, out_items

    cdef pe_request *requests = <pe_request *>PyMem_Malloc(
        request_starts.count * sizeof(pe_request) + (job.num_features + 1) * sizeof(int64_t))
    if not requests:
        raise MemoryError
    cdef int64_t *shared_before = <int64_t *>(requests + request_starts.count)
    job.requests, job.shared_before, shared_before[0] = requests, shared_before, 0
    try:
        for f in range(job.num_features):
            shared_before[f + 1] = shared_before[f] + (
                <bint>shared[f] if type(shared) is list else num_shared > 0)
        place_requests(requests, &request_starts)
        require(requests[job.num_requests].first_candidate == candidates)
        require(shared_before[job.num_features] == num_shared)
        attach_items(&job, requests, pieces)
        job.refuses_negative = source is None and job.num_requests > 0 and (
            items.ndim == 1 and cnp.PyArray_ISSIGNED(items) and cnp.PyArray_ISNOTSWAPPED(items))
        run(active_kernels().reorder, &job, copy_cost(result, job.target.count))
    finally:
        PyMem_Free(requests)
    return close_result(out, result)


cdef bint are_alike(list pieces):
    """Whether all are plain arrays of one numeric type and, if there are several, 1-D."""
    for piece in pieces:
        if not (cnp.PyArray_CheckExact(piece) and cnp.PyArray_ISNUMBER(piece)):
            return False
        if (<cnp.ndarray>piece).descr is not (<cnp.ndarray>pieces[0]).descr:
            return False
        if len(pieces) > 1 and (<cnp.ndarray>piece).ndim != 1:
            return False
    return len(pieces) > 0


def reorder_at_once(
    source, list pieces not None, target, batch_offsets, num_candidates, shared, total
):
    """Converting arguments takes as long as a small broadcast, so try them as they are.

    Gives None if they need converting, or if something is wrong and needs explaining.
    """
    if not (
        cnp.PyArray_CheckExact(source) and cnp.PyArray_CheckExact(target)
        and cnp.PyArray_CheckExact(batch_offsets) and are_alike(pieces)
        and (num_candidates is None or type(num_candidates) is int)
        and (total is None or type(total) is int) and (shared is True or shared is False)
    ):
        return None
    try:
        return reorder(
            pieces, source, target, batch_offsets, shared, num_candidates, None,
            None if total == -1 else total, None,
        )
    except (TypeError, ValueError):
        return None


def reorder_lengths_at_once(lengths, batch_offsets, num_candidates, shared, max_batch_size):
    """As reorder_at_once."""
    if not (
        cnp.PyArray_CheckExact(lengths) and cnp.PyArray_CheckExact(batch_offsets)
        and cnp.PyArray_ISINTEGER(lengths) and cnp.PyArray_ISNOTSWAPPED(lengths)
        and (<cnp.ndarray>lengths).ndim == 1 and (shared is True or shared is False)
        and (num_candidates is None or type(num_candidates) is int)
        and type(max_batch_size) is int and not max_batch_size
    ):
        return None
    try:
        return reorder(
            [lengths], None, None, batch_offsets, shared, num_candidates, None, None, None)
    except (TypeError, ValueError):
        return None


def pad(
    cnp.ndarray values not None, cnp.ndarray offsets not None, max_length,
    bytes padding not None, cnp.ndarray out,
):
    cdef pe_pad job
    inputs = (values, offsets)
    values, offsets = contiguous(values, values.descr), plain_offsets(offsets, &job.offsets)
    job.item_bytes, job.num_items = item_bytes(values, 1), values.shape[0]
    require(c.int_at(&job.offsets, job.offsets.count - 1) == job.num_items)
    require(0 < len(padding) == cnp.PyArray_ITEMSIZE(values) <= 4096)
    shape = (job.offsets.count - 1, max_length, *shape_of(values)[1:])
    cdef cnp.ndarray result = open_result(out, shape, values.descr, inputs, False)
    job.jagged, job.padded = <uint8_t *>values.data, <uint8_t *>result.data
    job.padding, job.padding_bytes, job.max_length = padding, len(padding), max_length
    job.tuning = active_tuning()
    run(active_kernels().pad, &job, copy_cost(result, 16 * job.offsets.count))
    return close_result(out, result)


def unpad(cnp.ndarray padded not None, cnp.ndarray offsets not None, cnp.ndarray out):
    cdef pe_pad job
    inputs = (padded, offsets)
    padded, offsets = contiguous(padded, padded.descr), plain_offsets(offsets, &job.offsets)
    job.item_bytes, job.max_length = item_bytes(padded, 2), padded.shape[1]
    job.num_items = c.int_at(&job.offsets, job.offsets.count - 1)
    require(job.offsets.count - 1 == padded.shape[0])
    require(0 <= job.num_items <= <object>padded.shape[0] * job.max_length)
    shape = (job.num_items, *shape_of(padded)[2:])
    cdef cnp.ndarray result = open_result(out, shape, padded.descr, inputs, False)
    job.jagged, job.padded, job.padding = <uint8_t *>result.data, <uint8_t *>padded.data, NULL
    job.padding_bytes, job.tuning = 0, active_tuning()
    run(active_kernels().pad, &job, copy_cost(result, 16 * job.offsets.count))
    return close_result(out, result)


def bucketize(
    cnp.ndarray ids not None, cnp.ndarray offsets not None, cnp.ndarray weights, splits,
    int num_owners,
):
    """Sorts ids by the owner of their rows. splits holds a pe_split for each feature.

    Returns lengths as [owner][feature][sample], the owners' own row numbers and their weights.
    """
    cdef pe_bucketize job
    cdef cnp.ndarray blocks = np.array(splits, np.int64).reshape(-1, 3)
    job.splits, job.num_features = <pe_split *>blocks.data, blocks.shape[0]
    for num_rows, block_rows, first_owner in blocks.tolist():
        if block_rows < 1 or first_owner < 0 or num_rows > block_rows * (num_owners - first_owner):
            raise ValueError("splits leave some rows without an owner")
    describe_ints(ids, "indices", &job.ids)
    describe_ints(offsets, "offsets", &job.offsets)
    describe_reals(weights, "per_sample_weights", &job.weights)
    require(job.num_features and job.offsets.count)
    require((job.offsets.count - 1) % job.num_features == 0)
    require(weights is None or job.weights.count == job.ids.count)
    job.batch, job.num_owners = (job.offsets.count - 1) // job.num_features, num_owners
    cdef cnp.ndarray lengths = np.zeros((num_owners, job.num_features, job.batch), np.int64)
    cdef cnp.ndarray cursors = np.zeros(2 * <object>num_owners, np.int64)
    cdef cnp.ndarray local_ids = allocate((job.ids.count,), INT64)
    cdef cnp.ndarray local_weights = allocate((job.weights.count,), FLOAT32)
    job.lengths, job.cursors = <int64_t *>lengths.data, <int64_t *>cursors.data
    job.local_ids, job.local_weights = <int64_t *>local_ids.data, <float *>local_weights.data
    run(active_kernels().bucketize, &job, 0)
    kept = cursors[2 * num_owners - 1]
    return lengths, local_ids[:kept], None if weights is None else local_weights[:kept]
