"""Pooled and sequence lookups, in one table or in many."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from . cimport contract as c, ids as i
from .buffers cimport (
    allocate, close_result, contiguous, describe_ints, describe_reals, describe_rows, open_result,
    shape_of, type_of,
)
from .runtime cimport active_kernels, active_tuning, check, run

import numpy as np

cnp.import_array()

cdef cnp.dtype FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)
cdef cnp.dtype INT64 = np.dtype(np.int64)
cdef dict POOLINGS = {"sum": i.PE_SUM, "mean": i.PE_MEAN, "max": i.PE_MAX, "none": i.PE_SUM}
cdef dict POLICIES = {
    "raise": i.PE_RAISE, "skip": i.PE_SKIP, "drop": i.PE_LEAVE_OUT, "row0": i.PE_ROW0,
}
cdef dict MISSING_POLICIES = {"prune": i.PE_PRUNE, "drop": i.PE_DROP, "raise": i.PE_REFUSE}

LOOPS = tuple([loop_name(<pe_loop>loop).decode()[3:].lower() for loop in range(<int>PE_ANY_LOOP)])
cdef pe_loop_probe probe
cdef bint is_probing = False


def start_probe(forced):
    """For tests: takes the loop of this name, if any, wherever it fits."""
    global is_probing
    probe.forced = PE_ANY_LOOP if forced is None else <pe_loop><int>LOOPS.index(forced)
    probe.ran, is_probing = 0, True


def stop_probe():
    """Returns the loops that have run."""
    global is_probing
    is_probing = False
    return {name for number, name in enumerate(LOOPS) if probe.ran >> number & 1}


cdef int start_job(
    pe_lookup *job, const pe_feature *features, cnp.ndarray ids, cnp.ndarray offsets,
    cnp.ndarray weights, str name,
) except -1:
    job.features, job.num_features, job.bag_size = features, 1, 0
    job.input.policy, job.input.tuning = i.PE_STRICT, active_tuning()
    job.row_weights.data, job.normalize = NULL, False
    job.probe = &probe if is_probing else NULL
    describe_ints(ids, name, &job.input.ids)
    describe_ints(offsets, "offsets", &job.offsets)
    describe_reals(weights, "per_sample_weights", &job.weights)
    if offsets is not None and offsets.ndim != 1:
        raise ValueError(f"offsets must have 1 dimension, not shape {shape_of(offsets)}")
    if weights is not None and not cnp.PyArray_SAMESHAPE(weights, ids):
        raise ValueError(
            f"per_sample_weights has shape {shape_of(weights)}, but {name} has shape "
            f"{shape_of(ids)}: there must be one weight for each index"
        )
    return 0


cdef cnp.ndarray finish_job(
    pe_lookup *job, bint pooled, tuple shape, cnp.dtype dtype, cnp.ndarray out, inputs
):
    """Once the job has its segments."""
    job.out_type = type_of(dtype, "dtype")
    cdef bint is_float64 = job.num_features == 1 and job.features.rows.format == c.PE_ROW_F64
    if job.out_type == c.PE_F64 and not is_float64:
        raise TypeError("dtype and out may be float64 only for a float64 table")
    if job.out_type < c.PE_F64 and (pooled or job.out_type != c.PE_U8):
        raise TypeError(f"the result cannot have dtype {dtype}")
    check(plan_lookup(job, pooled))
    cdef cnp.ndarray result = open_result(out, shape, dtype, inputs, True)
    if job.normalize and job.features.rows.dim > PE_MAX_STAGED_COLUMNS:
        sum_dtype = FLOAT64 if is_float64 else FLOAT32
        if sum_dtype != dtype:  # the kernel has no room to round so wide a row
            out, result = result if out is None else out, allocate(shape, sum_dtype)
            job.out_type = type_of(sum_dtype, "dtype")
    job.out = <uint8_t *>result.data
    job.out_stride = result.strides[0] if result.ndim == 2 else dtype.itemsize * shape[-1]
    cdef const c.pe_kernels *kernels = active_kernels()
    cdef double cost = job.input.segments[job.input.num_segments].cost
    run(kernels.pooling if pooled else kernels.sequence, job, cost)
    return close_result(out, result)


cdef int describe_feature(table, str name, pe_pooling pooling, pe_feature *feature) except -1:
    feature.map.kind, feature.padding, feature.on_missing = i.PE_NO_MAP, -1, i.PE_PRUNE
    feature.pooling, feature.column = pooling, 0
    return describe_rows(table, name, &feature.rows)


cdef int64_t padding_row(padding_idx, int64_t num_rows) except -2:
    if padding_idx is None:
        return -1
    if not -num_rows <= padding_idx < num_rows:
        raise ValueError(f"padding_idx={padding_idx} is out of range for {num_rows} rows")
    cdef int64_t row = padding_idx
    return row + num_rows if row < 0 else row


cdef cnp.dtype default_dtype(table):
    return (<cnp.ndarray>table).descr if cnp.PyArray_Check(table) else FLOAT32


cdef int64_t result_width(const c.pe_rows *rows, cnp.dtype dtype) noexcept:
    return rows.row_bytes if dtype.type_num == cnp.NPY_UINT8 else rows.dim


cdef int describe_row_weights(pe_lookup *job, cnp.ndarray row_weights) except -1:
    if row_weights.ndim != 1 or row_weights.shape[0] != job.features.rows.count:
        raise ValueError(
            f"row_weights has shape {shape_of(row_weights)}, but there must be one weight "
            f"for each of the table's {job.features.rows.count} rows"
        )
    return describe_reals(row_weights, "row_weights", &job.row_weights)


cdef cnp.ndarray pool(
    pe_lookup *job, int64_t batch, table, cnp.dtype dtype, cnp.ndarray out, inputs
):
    """A job of one feature, whose table this is."""
    cdef pe_segment[2] segments
    segment_by_feature(job, batch, segments)
    if dtype is None:
        dtype = default_dtype(table)
    shape = (batch, job.features.rows.dim)
    return finish_job(job, True, shape, dtype, out, inputs)


cpdef cnp.ndarray sequence(cnp.ndarray ids, str name, table, cnp.dtype dtype, cnp.ndarray out):
    """With dtype uint8, the rows come undecoded."""
    cdef pe_feature feature
    cdef pe_lookup job
    cdef pe_segment[2] segments
    describe_feature(table, "weight", i.PE_SUM, &feature)
    if dtype is None:
        dtype = default_dtype(table)
    cdef cnp.ndarray flat = ids
    if ids.ndim != 1 and ids.ndim != 2:
        flat = cnp.PyArray_Ravel(contiguous(ids, ids.descr), cnp.NPY_CORDER)
    start_job(&job, &feature, flat, None, None, name)
    job.bag_size = job.input.ids.count
    segment_by_feature(&job, 1, segments)
    shape = (*shape_of(ids), result_width(&feature.rows, dtype))
    return finish_job(&job, False, shape, dtype, out, (ids, table))


cdef class RowMap:
    """Takes a feature's ids to rows, and keeps alive the arrays that say how."""


cdef int64_t batch_size(int64_t num_offsets, int64_t num_features) except -1:
    if not num_offsets or (num_offsets - 1) % num_features:
        raise ValueError(
            f"offsets has {num_offsets} entries, but {num_features} features need "
            f"{num_features} * batch size + 1; pass lengths as lengths="
        )
    return (num_offsets - 1) // num_features


cdef int64_t segment_by_request(
    pe_lookup *job, cnp.ndarray candidates, const char *is_shared, pe_segment *segments
) except -1:
    """A broadcast feature has one bag for all of a request's candidates. Returns their total."""
    cdef int64_t request, count, feature, bag = 0, sample = 0, at = 0
    for request in range(candidates.shape[0]):
        count = (<const int64_t *>candidates.data)[request]
        for feature in range(job.num_features if count > 0 else 0):
            segments[at] = pe_segment(
                feature=job.features + feature, first_bag=bag, first_sample=sample,
                copies=count if is_shared[feature] else 1, position=0, cost=0, bad_ids=0,
                missing_ids=0,
            )
            bag, at = bag + (1 if is_shared[feature] else count), at + 1
        sample += count
    if bag + 1 != job.offsets.count:
        raise ValueError(f"offsets has {job.offsets.count} entries for {bag} bags")
    segments[at].first_bag = bag
    job.input.segments, job.input.num_segments = segments, at
    return sample


cdef class Features:
    """All that a table-batched call can settle before it sees an index.

    The lists have an entry for each feature. `on_missing` holds policies' names or row numbers.
    """

    def __init__(
        self, list tables, list names, list maps, list poolings, list paddings, list on_missing,
        str policy,
    ):
        if self.features:
            raise TypeError("these Features are in use")
        self.count, self.policy = len(tables), POLICIES[policy]
        if not self.count:
            raise ValueError("there must be at least one feature")
        self.arrays, self.maps = list(tables), list(maps)
        self.bad_ids, self.missing_ids = np.zeros(1, INT64), np.zeros(self.count, INT64)
        self.features = <pe_feature *>PyMem_Calloc(self.count, sizeof(pe_feature))
        if not self.features:
            raise MemoryError
        cdef RowMap id_map
        cdef pe_feature *feature
        for f in range(self.count):
            feature, id_map = &self.features[f], maps[f]
            describe_feature(tables[f], names[f], POOLINGS[poolings[f]], feature)
            if id_map is not None:
                feature.map = id_map.map
                self.arrays.append(id_map.rows)
            feature.padding = padding_row(paddings[f], feature.rows.count)
            feature.on_missing = MISSING_POLICIES.get(on_missing[f], i.PE_SUBSTITUTE)
            if feature.on_missing == i.PE_SUBSTITUTE:
                if not 0 <= on_missing[f] < feature.rows.count:
                    raise ValueError(f"on_missing={on_missing[f]} is no row of {names[f]}")
                feature.substitute = on_missing[f]
            feature.column = self.width
            self.width = <object>self.width + feature.rows.dim  # raises on overflow

    def __dealloc__(self):
        PyMem_Free(self.features)

    cdef Features copy(self):
        """For one call to change. It shares the counts."""
        cdef Features other = Features.__new__(Features)
        other.features = <pe_feature *>PyMem_Malloc(self.count * sizeof(pe_feature))
        if not other.features:
            raise MemoryError
        memcpy(other.features, self.features, self.count * sizeof(pe_feature))
        other.count, other.width, other.policy = self.count, self.width, self.policy
        other.arrays, other.maps = self.arrays[:], self.maps
        other.bad_ids, other.missing_ids = self.bad_ids, self.missing_ids
        return other

    cdef int start(
        self, pe_lookup *job, cnp.ndarray ids, cnp.ndarray offsets, cnp.ndarray weights
    ) except -1:
        """Fills in all of a job but its segments and its result."""
        if not self.features:
            raise TypeError("these Features have no tables")
        if ids.ndim != 1:
            raise ValueError(f"indices must have 1 dimension, not shape {shape_of(ids)}")
        start_job(job, self.features, ids, offsets, weights, "indices")
        job.num_features, job.input.policy = self.count, self.policy
        return 0

    cdef void tally(self, const pe_lookup *job) noexcept:
        """An id of a broadcast bag counts for each candidate, as it would if it were repeated."""
        cdef const pe_segment *segment
        cdef int64_t *missing_ids = <int64_t *>self.missing_ids.data
        for at in range(job.input.num_segments):
            segment = &job.input.segments[at]
            (<int64_t *>self.bad_ids.data)[0] += segment.bad_ids * segment.copies
            missing_ids[segment.feature - job.features] += segment.missing_ids * segment.copies

    def look_up(
        self, cnp.ndarray ids not None, cnp.ndarray offsets not None, cnp.ndarray weights,
        bint pooled, cnp.dtype dtype not None, cnp.ndarray out, cnp.ndarray candidates=None,
        bytes broadcast=None,
    ):
        """With `candidates`, contiguous int64 that are checked, the bags come by request."""
        cdef pe_lookup job
        self.start(&job, ids, offsets, weights)
        cdef int64_t batch, width = result_width(&self.features.rows, dtype)
        for f in range(0 if pooled else self.count):
            if result_width(&self.features[f].rows, dtype) != width:
                raise ValueError("without pooling, all tables must have the same width")
        inputs = None if out is None else [ids, offsets, weights, *self.arrays]
        cdef int64_t most = self.count * (1 if candidates is None else candidates.shape[0])
        segments = <pe_segment *>PyMem_Malloc((most + 1) * sizeof(pe_segment))
        if not segments:
            raise MemoryError
        try:
            if candidates is None:
                batch = batch_size(job.offsets.count, self.count)
                segment_by_feature(&job, batch, segments)
            else:
                batch = segment_by_request(&job, candidates, broadcast, segments)
            shape = (batch, self.width) if pooled else (job.input.ids.count, width)
            result = finish_job(&job, pooled, shape, dtype, out, inputs)
            self.tally(&job)
        finally:
            PyMem_Free(segments)
        return result
