"""Jagged data: reordering, offsets, padding and splitting ids by owner."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport INT64_MAX, int64_t, uint8_t
from libc.string cimport memcpy

from . cimport contract as c
from .buffers cimport (
    allocate, close_result, contiguous, describe_ints, describe_reals, holds_objects, open_result,
    shape_of, type_of,
)
from .runtime cimport active_kernels, active_tuning, run

import numpy as np

from .runtime import KernelFault

cdef extern from *:
    ctypedef long long product "__int128"  # of two sizes, which cannot overflow


cdef extern from "runtime/compiler.h" nogil:
    ctypedef struct span:
        int64_t begin, end

    span share_of(int64_t total, c.pe_task task)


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


cdef int refuse(str kind, const c.pe_vector *offsets, int64_t num_items) except -1:
    raise KernelFault(kind, c.bad_offset_in(offsets, num_items).position)


cdef inline int64_t last_of(const c.pe_vector *offsets) noexcept:
    return c.int_at(offsets, offsets.count - 1)


cdef cnp.ndarray plain_offsets(cnp.ndarray offsets, str kind, c.pe_vector *vector):
    """int32 or int64, from 0 to an end that is not negative, or else a fault of this kind."""
    describe_ints(offsets, "offsets", vector)
    if offsets is None:
        return None
    if not vector.count or c.int_at(vector, 0) != 0 or last_of(vector) < 0:
        refuse(kind, vector, INT64_MAX)
    if not c.is_plain(vector, c.PE_I32) and not c.is_plain(vector, c.PE_I64):
        offsets = contiguous(offsets, INT64)
        describe_ints(offsets, "offsets", vector)
    return offsets


cdef int64_t item_bytes(cnp.ndarray items, int leading_axes) except -1:
    if items.ndim < leading_axes or holds_objects(items.descr):
        raise TypeError(f"cannot move items of shape {shape_of(items)} and dtype {items.dtype}")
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


cdef int check_requests(const c.pe_vector *starts, num_candidates, batch, names) except -1:
    cdef int64_t b, candidates = last_of(starts)
    for b in range(1, starts.count):
        if c.int_at(starts, b) < c.int_at(starts, b - 1):
            raise KernelFault("requests", b)
    if num_candidates is not None and num_candidates != candidates:
        raise ValueError(
            f"{names.candidates}={num_candidates}, but batch_offsets ends with {candidates}"
        )
    if batch is not None and not candidates <= batch < 2 ** 62:
        raise ValueError(f"max_batch_size={batch} does not suit a batch of {candidates}")
    return 0


cdef int64_t count_features(
    pe_reorder *job, int64_t segments, int64_t candidates, shared, names
) except -1:
    """Sets num_features, and returns how many of them are broadcast."""
    cdef int64_t num_shared, each = job.num_requests if shared is True else candidates
    cdef product due
    if type(shared) is list:
        job.num_features, num_shared = len(shared), sum(shared)
        due = <product>num_shared * job.num_requests
        if due + <product>(job.num_features - num_shared) * candidates != segments:
            needed = sum([job.num_requests if flag else candidates for flag in shared])
            raise ValueError(
                f"{names.source} has {segments} entries; broadcast and candidates need {needed}"
            )
        return num_shared
    if segments % each if each else segments:
        what = "requests" if shared else "candidates"
        raise ValueError(
            f"{names.source} has {segments} segments, not a multiple of the {each} {what}"
        )
    job.num_features = segments // each if each else (
        (job.target.count - 1) // job.batch if job.batch and job.target.count else 0)
    return job.num_features if shared else 0


cdef count_results(const pe_reorder *job, total, names):
    if not job.target.data:
        return <object>job.num_features * job.batch
    if <product>job.num_features * job.batch != job.target.count - 1:
        raise ValueError(
            f"{names.target} has {job.target.count} entries, but {job.num_features} features of "
            f"{job.batch} candidates need {<object>job.num_features * job.batch + 1}"
        )
    count = last_of(&job.target) if job.target.count > 1 else 0
    if total is not None and total != count:
        raise ValueError(f"{names.total}={total}, but {names.target} ends with {count}")
    return count


cdef int place_requests(
    pe_request *requests, const c.pe_vector *starts, int64_t candidates
) except -1:
    """Makes the private copy. Only offsets that have changed since their check can fail."""
    cdef int64_t b, previous = 0
    for b in range(starts.count):
        requests[b].first_candidate = c.int_at(starts, b)
        if requests[b].first_candidate < previous:
            raise KernelFault("requests", b)
        previous = requests[b].first_candidate
    if requests[0].first_candidate or previous != candidates:
        raise KernelFault("requests", 0)
    return 0


cdef int attach_items(const pe_reorder *job, pe_request *requests, list pieces, names) except -1:
    """Points the requests at one array that they share, or each at its own."""
    cdef cnp.ndarray piece = pieces[0]
    cdef int64_t shared = job.shared_before[job.num_features], first_item = 0, segment, size, b
    cdef bint separate = len(pieces) > 1
    if separate and (len(pieces) != job.num_requests or not job.source.data):
        raise ValueError(f"{names.values} has {len(pieces)} arrays for {job.num_requests} requests")
    for b in range(job.num_requests):
        if separate:
            piece = pieces[b]
            segment = requests[b + 1].first_candidate * (job.num_features - shared)
            size = c.int_at(&job.source, segment + (b + 1) * shared)
            if size < first_item:
                refuse("offset", &job.source, INT64_MAX)
            if size - first_item != piece.shape[0] or item_bytes(piece, 1) != job.item_bytes:
                raise ValueError(
                    f"{names.values}[{b}] has {piece.shape[0]} entries, "
                    f"but {names.source} gives that request {size - first_item}"
                )
        requests[b].items = <uint8_t *>piece.data
        requests[b].first_item, requests[b].num_items = first_item, piece.shape[0]
        first_item += piece.shape[0] if separate else 0
    return 0


cpdef cnp.ndarray reorder(
    list pieces, cnp.ndarray source, cnp.ndarray target, cnp.ndarray batch_offsets,
    shared, num_candidates, batch, total, cnp.ndarray out, names,
):
    """shared is one flag for all features or a list of them. The three sizes may be None.

    Without source and target, the items are lengths: a negative integer is refused. Beside the
    kernel's own kinds of fault, "target" and "requests" are offsets in target and batch_offsets.
    """
    cdef pe_reorder job
    cdef c.pe_vector request_starts
    cdef int64_t num_items = 0, f
    inputs = None if out is None else [source, target, batch_offsets, *pieces]
    pieces = [contiguous(piece, (<cnp.ndarray?>piece).descr) for piece in pieces]
    cdef cnp.ndarray items = pieces[0]
    job.item_bytes, job.tuning = item_bytes(items, 1), active_tuning()
    for piece in pieces:
        num_items += len(piece)
    if (source is None) != (target is None) or batch_offsets is None:
        raise TypeError("reordering takes batch_offsets, and both other offsets or neither")
    source = plain_offsets(source, "offset", &job.source)
    if source is not None and last_of(&job.source) != num_items:
        refuse("offset", &job.source, num_items)
    target = plain_offsets(target, "target", &job.target)
    if job.source.type != job.target.type:
        source = plain_offsets(contiguous(source, INT64), "offset", &job.source)
        target = plain_offsets(contiguous(target, INT64), "target", &job.target)
    batch_offsets = plain_offsets(batch_offsets, "requests", &request_starts)
    cdef int64_t candidates = max(last_of(&request_starts), 0)
    check_requests(&request_starts, num_candidates, batch, names)
    job.num_requests = request_starts.count - 1
    job.batch = candidates if batch is None else max(<int64_t>batch, candidates)
    cdef int64_t segments = num_items if source is None else job.source.count - 1
    cdef int64_t num_shared = count_features(&job, segments, candidates, shared, names)
    out_items = count_results(&job, total, names)
    shape = (out_items,) if items.ndim == 1 else (out_items, *shape_of(items)[1:])
    cdef cnp.ndarray result = open_result(out, shape, items.descr, inputs, False)
    job.out, job.out_items = <uint8_t *>result.data, out_items
    job.refuses_negative = source is None and job.num_requests > 0 and (
        items.ndim == 1 and cnp.PyArray_ISSIGNED(items) and cnp.PyArray_ISNOTSWAPPED(items))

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
        place_requests(requests, &request_starts, candidates)
        attach_items(&job, requests, pieces, names)
        run(active_kernels().reorder, &job, copy_cost(result, job.target.count))
    finally:
        PyMem_Free(requests)
    return close_result(out, result)


cdef struct runs_job:
    const char *items
    char *out
    const int64_t *begins  # in bytes of items
    const int64_t *borders  # in bytes of the result
    int64_t count


cdef c.pe_outcome copy_runs(const void *untyped, c.pe_task task) noexcept nogil:
    cdef runs_job job = (<const runs_job *>untyped)[0]
    cdef span mine = share_of(job.count, task)
    cdef int64_t at
    for at in range(mine.begin, mine.end):
        memcpy(
            job.out + job.borders[at], job.items + job.begins[at],
            job.borders[at + 1] - job.borders[at],
        )
    return c.pe_outcome(c.PE_OK, 0)


def take_features(
    cnp.ndarray items not None, cnp.ndarray offsets not None, cnp.ndarray order not None,
    int64_t num_features, int64_t batch,
):
    """The items of the features in `order`, each of which has `batch` segments in `offsets`."""
    cdef c.pe_vector features, starts
    describe_ints(order, "permute", &features)
    describe_ints(offsets, "offsets", &starts)
    if batch < 0 or <product>num_features * batch != starts.count - 1:
        raise ValueError("offsets must have an entry for each segment, and one more")
    items = contiguous(items, items.descr)
    cdef cnp.ndarray places = allocate((2 * features.count + 1,), INT64)
    cdef int64_t *begins = <int64_t *>places.data
    cdef int64_t *borders = begins + features.count
    cdef int64_t at, feature, begin, end, size = item_bytes(items, 1)
    cdef product total = 0
    borders[0] = 0
    for at in range(features.count):
        feature = c.int_at(&features, at)
        if not 0 <= feature < num_features:
            raise KernelFault("index", at)
        begin, end = c.int_at(&starts, feature * batch), c.int_at(&starts, (feature + 1) * batch)
        if not 0 <= begin <= end <= items.shape[0]:
            raise KernelFault("offset", feature * batch)
        total += end - begin
        begins[at], borders[at + 1] = begin * size, <int64_t>(total * size)
    shape = (<int64_t>min(total, INT64_MAX), *shape_of(items)[1:])
    cdef cnp.ndarray result = open_result(None, shape, items.descr, None, False)
    cdef runs_job job = runs_job(items.data, result.data, begins, borders, features.count)
    run(copy_runs, &job, copy_cost(result, 8 * features.count))
    return result


def pad(
    cnp.ndarray values not None, cnp.ndarray offsets not None, max_length,
    bytes padding not None, cnp.ndarray out,
):
    cdef pe_pad job
    inputs = (values, offsets)
    values = contiguous(values, values.descr)
    offsets = plain_offsets(offsets, "offset", &job.offsets)
    job.item_bytes, job.num_items = item_bytes(values, 1), values.shape[0]
    if last_of(&job.offsets) != job.num_items:
        refuse("offset", &job.offsets, job.num_items)
    if not 0 < len(padding) == cnp.PyArray_ITEMSIZE(values) <= 4096:
        raise ValueError("padding must be one element of values")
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
    padded = contiguous(padded, padded.descr)
    offsets = plain_offsets(offsets, "offset", &job.offsets)
    job.item_bytes, job.max_length = item_bytes(padded, 2), padded.shape[1]
    if job.offsets.count - 1 != padded.shape[0]:
        raise ValueError(
            f"offsets has {job.offsets.count} entries; {padded.shape[0]} rows need one more"
        )
    # Offsets that end past all the padded items fail in the kernel, and need no room for that.
    job.num_items = max(0, min(last_of(&job.offsets), (<object>padded.shape[0]) * job.max_length))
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
    if not job.num_features or not job.offsets.count or (job.offsets.count - 1) % job.num_features:
        raise ValueError(
            f"offsets has shape {shape_of(offsets)}, not {job.num_features} * batch size + 1"
        )
    if weights is not None and not cnp.PyArray_SAMESHAPE(weights, ids):
        raise ValueError(f"per_sample_weights has shape {shape_of(weights)}, not {shape_of(ids)}")
    job.batch, job.num_owners = (job.offsets.count - 1) // job.num_features, num_owners
    cdef cnp.ndarray lengths = allocate((num_owners, job.num_features, job.batch), INT64)
    cdef cnp.ndarray cursors = allocate((2 * <object>num_owners,), INT64)
    cdef cnp.ndarray local_ids = allocate((job.ids.count,), INT64)
    cdef cnp.ndarray local_weights = allocate((job.weights.count,), FLOAT32)
    job.lengths, job.cursors = <int64_t *>lengths.data, <int64_t *>cursors.data
    job.local_ids, job.local_weights = <int64_t *>local_ids.data, <float *>local_weights.data
    run(active_kernels().bucketize, &job, 0)
    kept = cursors[2 * num_owners - 1]
    return lengths, local_ids[:kept], None if weights is None else local_weights[:kept]
