"""Pooled and sequence lookups, in one table or in many."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint8_t

from . cimport contract as c, ids as i
from .arrays cimport (
    allocate, close_result, contiguous, describe_ints, describe_reals, describe_rows, open_result,
    shape_of, type_of,
)
from .runtime cimport active_kernels, active_tuning, check, run

import os

import numpy as np


cdef extern from "lookup/id_map.h":
    int64_t find_slot(const i.pe_map *map, int64_t id)

cnp.import_array()

cdef cnp.dtype FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)
cdef cnp.dtype INT64 = np.dtype(np.int64)
cdef dict POOLINGS = {"sum": i.PE_SUM, "mean": i.PE_MEAN, "max": i.PE_MAX, "none": i.PE_SUM}
cdef dict POLICIES = {"raise": i.PE_RAISE, "skip": i.PE_SKIP, "row0": i.PE_ROW0}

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


cdef cnp.ndarray pool(
    cnp.ndarray ids, table, cnp.ndarray offsets, bint has_last_offset, pe_pooling pooling,
    cnp.ndarray weights, padding_idx, cnp.ndarray row_weights, bint normalize, cnp.dtype dtype,
    cnp.ndarray out,
):
    cdef pe_feature feature
    cdef pe_lookup job
    cdef pe_segment[2] segments
    cdef int64_t batch
    describe_feature(table, "weight", pooling, &feature)
    start_job(&job, &feature, ids, offsets, weights, "input")
    if ids.ndim == 2:
        if offsets is not None:
            raise ValueError("offsets must be None when input is 2-D: each row is one bag")
        batch, job.bag_size = ids.shape[0], ids.shape[1]
    elif offsets is None:
        raise ValueError("offsets is required when input is 1-D")
    elif has_last_offset and not job.offsets.count:
        raise ValueError("offsets needs at least one entry with include_last_offset=True")
    else:
        batch = job.offsets.count - has_last_offset
    feature.padding, job.normalize = padding_row(padding_idx, feature.rows.count), normalize
    if row_weights is not None:
        if row_weights.ndim != 1 or row_weights.shape[0] != feature.rows.count:
            raise ValueError(
                f"row_weights has shape {shape_of(row_weights)}, but there must be one weight "
                f"for each of the table's {feature.rows.count} rows"
            )
        describe_reals(row_weights, "row_weights", &job.row_weights)
    segment_by_feature(&job, batch, segments)
    return finish_job(
        &job, True, (batch, feature.rows.dim), default_dtype(table) if dtype is None else dtype,
        out, None if out is None else (ids, table, offsets, weights, row_weights),
    )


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


cdef class IdMap:
    """Takes ids to rows: by a dense array, read in place, or by hashing."""

    cdef i.pe_map map
    cdef readonly cnp.ndarray entries

    def __cinit__(self, cnp.ndarray ids, cnp.ndarray rows not None):
        cdef c.pe_vector row_numbers
        describe_ints(rows, "index_remapping", &row_numbers)
        if ids is not None:
            self.fill_slots(ids, &row_numbers)
        else:
            narrow = row_numbers.type == c.PE_I32
            self.entries = np.require(rows, np.int32 if narrow else np.int64, "CA")
            self.map.kind = i.PE_DENSE_I32 if narrow else i.PE_DENSE_I64
            self.map.count = row_numbers.count
        self.map.entries = self.entries.data

    cdef int fill_slots(self, cnp.ndarray ids, const c.pe_vector *rows) except -1:
        cdef c.pe_vector keys
        describe_ints(ids, "index_remapping", &keys)
        if keys.count != rows.count:
            raise ValueError(f"index_remapping has {keys.count} ids but {rows.count} rows")
        self.entries = allocate((1 << (2 * <object>keys.count).bit_length(), 2), INT64)
        self.entries.fill(-1)
        cdef i.pe_slot *slots = <i.pe_slot *>self.entries.data
        self.map = i.pe_map(
            kind=i.PE_HASHED, entries=slots, count=self.entries.shape[0],
            seed=int.from_bytes(os.urandom(8), "little"),
        )
        cdef int64_t position, key, slot
        for position in range(keys.count):
            key = c.int_at(&keys, position)
            if key == -1:
                raise ValueError("index_remapping cannot map the id -1, which means pruned")
            slot = find_slot(&self.map, key)
            if slots[slot].id == key:
                raise ValueError(f"index_remapping lists the id {ids[position]} twice")
            slots[slot] = i.pe_slot(id=key, row=c.int_at(rows, position))
        self.entries.flags.writeable = False
        return 0

    def __reduce__(self):
        if self.map.kind != i.PE_HASHED:
            return IdMap, (None, self.entries)
        return IdMap, tuple(self.entries[self.entries[:, 0] != -1].T)


cdef class Features:
    """All that a table-batched call can settle before it sees an index."""

    cdef pe_feature *features
    cdef int64_t count, width
    cdef i.pe_policy policy
    cdef list arrays, maps
    cdef public int64_t bad_ids

    def __cinit__(self, list tables, list names, list maps, list poolings, str policy):
        self.count, self.policy = len(tables), POLICIES[policy]
        if not self.count:
            raise ValueError("there must be at least one feature")
        self.arrays, self.maps = list(tables), list(maps)
        self.features = <pe_feature *>PyMem_Calloc(self.count, sizeof(pe_feature))
        if not self.features:
            raise MemoryError
        cdef IdMap id_map
        for f in range(self.count):
            describe_feature(tables[f], names[f], POOLINGS[poolings[f]], &self.features[f])
            id_map = maps[f]
            if id_map is not None:
                self.features[f].map = id_map.map
                self.arrays.append(id_map.entries)
            self.features[f].column = self.width
            self.width = <object>self.width + self.features[f].rows.dim  # raises on overflow

    def __dealloc__(self):
        PyMem_Free(self.features)

    def look_up(
        self, cnp.ndarray ids not None, cnp.ndarray offsets not None, cnp.ndarray weights,
        bint pooled, cnp.dtype dtype not None, cnp.ndarray out,
    ):
        cdef pe_lookup job
        cdef int64_t width = result_width(&self.features.rows, dtype)
        if ids.ndim != 1:
            raise ValueError(f"indices must have 1 dimension, not shape {shape_of(ids)}")
        start_job(&job, self.features, ids, offsets, weights, "indices")
        job.num_features, job.input.policy = self.count, self.policy
        cdef int64_t batch = (job.offsets.count - 1) // self.count
        if not job.offsets.count or batch * self.count + 1 != job.offsets.count:
            raise ValueError(
                f"offsets has {job.offsets.count} entries, but {self.count} features need "
                f"{self.count} * batch size + 1; pass lengths as lengths="
            )
        for f in range(0 if pooled else self.count):
            if result_width(&self.features[f].rows, dtype) != width:
                raise ValueError("without pooling, all tables must have the same width")
        shape = (batch, self.width) if pooled else (job.input.ids.count, width)
        inputs = None if out is None else [ids, offsets, weights, *self.arrays]
        segments = <pe_segment *>PyMem_Malloc((self.count + 1) * sizeof(pe_segment))
        if not segments:
            raise MemoryError
        try:
            segment_by_feature(&job, batch, segments)
            result = finish_job(&job, pooled, shape, dtype, out, inputs)
            for f in range(self.count):
                self.bad_ids += segments[f].bad_ids
        finally:
            PyMem_Free(segments)
        return result
