"""Pooled and sequence lookups, in one table or in many."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from . cimport contract as c
from .arrays cimport (
    allocate, close_result, contiguous, describe_ints, describe_reals, describe_rows, open_result,
    shape_of, type_of,
)
from .runtime cimport active_core, active_kernels, check, run

import os

import numpy as np


cdef extern from "plan.h":
    c.pe_status plan_lookup(c.pe_lookup *job, bint pooled, c.pe_start *starts)

cdef extern from "id_map.h":
    int64_t find_slot(const c.pe_map *map, int64_t id)

cnp.import_array()

cdef cnp.dtype FLOAT32 = np.dtype(np.float32), INT64 = np.dtype(np.int64)
cdef dict POOLINGS = {"sum": c.PE_SUM, "mean": c.PE_MEAN, "max": c.PE_MAX, "none": c.PE_SUM}
cdef dict POLICIES = {"raise": c.PE_RAISE, "skip": c.PE_SKIP, "row0": c.PE_ROW0}


cdef int start_job(
    c.pe_lookup *job, const c.pe_feature *features, cnp.ndarray ids, cnp.ndarray offsets,
    cnp.ndarray weights, str name,
) except -1:
    memset(job, 0, sizeof(c.pe_lookup))
    job.features, job.num_features, job.padding = features, 1, -1
    job.core = active_core()
    describe_ints(ids, name, &job.ids)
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
    c.pe_lookup *job, c.pe_start *starts, bint pooled, tuple shape, cnp.dtype dtype,
    cnp.ndarray out, inputs,
):
    job.out_type = type_of(dtype, "dtype")
    cdef bint is_float64 = job.num_features == 1 and job.features.rows.format == c.PE_ROW_F64
    if job.out_type == c.PE_F64 and not is_float64:
        raise TypeError("dtype and out may be float64 only for a float64 table")
    if job.out_type < c.PE_F64 and (pooled or job.out_type != c.PE_U8):
        raise TypeError(f"the result cannot have dtype {dtype}")
    check(plan_lookup(job, pooled, starts))
    job.starts = starts
    cdef cnp.ndarray result = open_result(out, shape, dtype, inputs, True)
    job.out = <uint8_t *>result.data
    job.out_stride = result.strides[0] if result.ndim == 2 else dtype.itemsize * shape[-1]
    cdef const c.pe_kernels *kernels = active_kernels()
    run(kernels.pooled if pooled else kernels.sequence, job, starts[job.num_features].cost)
    return close_result(out, result)


cdef cnp.dtype default_dtype(table):
    return (<cnp.ndarray>table).descr if cnp.PyArray_Check(table) else FLOAT32


cdef int64_t result_width(const c.pe_rows *rows, cnp.dtype dtype) noexcept:
    return rows.row_bytes if dtype.type_num == cnp.NPY_UINT8 else rows.dim


cpdef cnp.ndarray pool(
    cnp.ndarray ids, table, cnp.ndarray offsets, bint has_last_offset, str mode,
    cnp.ndarray weights, padding_idx, cnp.dtype dtype, cnp.ndarray out,
):
    if ids is None or table is None:
        raise TypeError("input and weight must be arrays")
    cdef c.pe_feature feature
    cdef c.pe_lookup job
    cdef c.pe_start[2] starts
    memset(&feature, 0, sizeof(feature))
    describe_rows(table, "weight", &feature.rows)
    feature.pooling = POOLINGS[mode]
    start_job(&job, &feature, ids, offsets, weights, "input")
    if ids.ndim == 2:
        if offsets is not None:
            raise ValueError("offsets must be None when input is 2-D: each row is one bag")
        job.batch, job.bag_size = ids.shape[0], ids.shape[1]
    elif offsets is None:
        raise ValueError("offsets is required when input is 1-D")
    elif has_last_offset and not job.offsets.count:
        raise ValueError("offsets needs at least one entry with include_last_offset=True")
    else:
        job.batch = job.offsets.count - has_last_offset
    if padding_idx is not None:
        if not -feature.rows.count <= padding_idx < feature.rows.count:
            raise ValueError(
                f"padding_idx={padding_idx} is out of range for {feature.rows.count} rows"
            )
        job.padding = padding_idx + feature.rows.count if padding_idx < 0 else padding_idx
    return finish_job(
        &job, starts, True, (job.batch, feature.rows.dim),
        default_dtype(table) if dtype is None else dtype, out, (ids, table, offsets, weights),
    )


def pool_at_once(ids, table, offsets, has_last_offset, mode, weights):
    """Converting arguments takes as long as a small lookup, so try them as they are.

    Gives None if they need converting, or if something is wrong and needs explaining.
    """
    if not (
        cnp.PyArray_CheckExact(ids) and (offsets is None or cnp.PyArray_CheckExact(offsets))
        and (has_last_offset is True or has_last_offset is False) and type(mode) is str
        and (mode == "sum" or mode == "mean" or (mode == "max" and weights is None))
        and (weights is None or cnp.PyArray_CheckExact(weights))
    ):
        return None
    try:
        return pool(ids, table, offsets, has_last_offset, mode, weights, None, None, None)
    except (TypeError, ValueError):
        return None


def sequence(cnp.ndarray ids not None, str name, table not None, cnp.dtype dtype, cnp.ndarray out):
    """With dtype uint8, the rows come undecoded."""
    cdef c.pe_feature feature
    cdef c.pe_lookup job
    cdef c.pe_start[2] starts
    memset(&feature, 0, sizeof(feature))
    describe_rows(table, "weight", &feature.rows)
    if dtype is None:
        dtype = default_dtype(table)
    cdef cnp.ndarray flat = ids
    if ids.ndim != 1 and ids.ndim != 2:
        flat = cnp.PyArray_Ravel(contiguous(ids, ids.descr), cnp.NPY_CORDER)
    start_job(&job, &feature, flat, None, None, name)
    job.batch, job.bag_size = 1, job.ids.count
    shape = (*shape_of(ids), result_width(&feature.rows, dtype))
    return finish_job(&job, starts, False, shape, dtype, out, (ids, table))


cdef class IdMap:
    """Takes ids to rows: by a dense array, read in place, or by hashing."""

    cdef c.pe_map map
    cdef readonly cnp.ndarray entries

    def __cinit__(self, cnp.ndarray ids, cnp.ndarray rows not None):
        cdef c.pe_vector row_numbers
        describe_ints(rows, "index_remapping", &row_numbers)
        if ids is not None:
            self.fill_slots(ids, &row_numbers)
        else:
            narrow = row_numbers.type == c.PE_I32
            self.entries = np.require(rows, np.int32 if narrow else np.int64, "CA")
            self.map.kind = c.PE_DENSE_I32 if narrow else c.PE_DENSE_I64
            self.map.count = row_numbers.count
        self.map.entries = self.entries.data

    cdef int fill_slots(self, cnp.ndarray ids, const c.pe_vector *rows) except -1:
        cdef c.pe_vector keys
        describe_ints(ids, "index_remapping", &keys)
        if keys.count != rows.count:
            raise ValueError(f"index_remapping has {keys.count} ids but {rows.count} rows")
        self.entries = allocate((1 << (2 * <object>keys.count).bit_length(), 2), INT64)
        self.entries.fill(-1)
        cdef c.pe_slot *slots = <c.pe_slot *>self.entries.data
        self.map = c.pe_map(
            kind=c.PE_HASHED, entries=slots, count=self.entries.shape[0],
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
            slots[slot] = c.pe_slot(id=key, row=c.int_at(rows, position))
        self.entries.flags.writeable = False
        return 0

    def __reduce__(self):
        if self.map.kind != c.PE_HASHED:
            return IdMap, (None, self.entries)
        return IdMap, tuple(self.entries[self.entries[:, 0] != -1].T)


cdef class Features:
    """All that a table-batched call can settle before it sees an index."""

    cdef c.pe_feature *features
    cdef int64_t count, width
    cdef c.pe_policy policy
    cdef list arrays, maps
    cdef public int64_t bad_ids

    def __cinit__(self, list tables, list names, list maps, list poolings, str policy):
        self.count, self.policy = len(tables), POLICIES[policy]
        if not self.count:
            raise ValueError("there must be at least one feature")
        self.arrays, self.maps = list(tables), list(maps)
        self.features = <c.pe_feature *>PyMem_Calloc(self.count, sizeof(c.pe_feature))
        if not self.features:
            raise MemoryError
        cdef IdMap id_map
        for f in range(self.count):
            describe_rows(tables[f], names[f], &self.features[f].rows)
            id_map = maps[f]
            if id_map is not None:
                self.features[f].map = id_map.map
                self.arrays.append(id_map.entries)
            self.features[f].pooling = POOLINGS[poolings[f]]
            self.features[f].column = self.width
            self.width = <object>self.width + self.features[f].rows.dim  # raises on overflow

    def __dealloc__(self):
        PyMem_Free(self.features)

    def look_up(
        self, cnp.ndarray ids not None, cnp.ndarray offsets not None, cnp.ndarray weights,
        bint pooled, cnp.dtype dtype not None, cnp.ndarray out,
    ):
        cdef c.pe_lookup job
        cdef int64_t bad_ids = 0, width = result_width(&self.features.rows, dtype)
        if ids.ndim != 1:
            raise ValueError(f"indices must have 1 dimension, not shape {shape_of(ids)}")
        start_job(&job, self.features, ids, offsets, weights, "indices")
        job.num_features, job.policy, job.bad_ids = self.count, self.policy, &bad_ids
        job.batch = (job.offsets.count - 1) // self.count
        if not job.offsets.count or job.batch * self.count + 1 != job.offsets.count:
            raise ValueError(
                f"offsets has {job.offsets.count} entries, but {self.count} features need "
                f"{self.count} * batch size + 1; pass lengths as lengths="
            )
        for f in range(0 if pooled else self.count):
            if result_width(&self.features[f].rows, dtype) != width:
                raise ValueError("without pooling, all tables must have the same width")
        shape = (job.batch, self.width) if pooled else (job.ids.count, width)
        inputs = None if out is None else [ids, offsets, weights, *self.arrays]
        cdef c.pe_start *starts = <c.pe_start *>PyMem_Malloc((self.count + 1) * sizeof(c.pe_start))
        if not starts:
            raise MemoryError
        try:
            result = finish_job(&job, starts, pooled, shape, dtype, out, inputs)
        finally:
            PyMem_Free(starts)
        self.bad_ids += bad_ids
        return result
