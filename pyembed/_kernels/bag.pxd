cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from .contract cimport pe_outcome, pe_type, pe_vector
from .ids cimport pe_feature, pe_ids, pe_map, pe_policy, pe_pooling, pe_segment


cdef extern from "lookup/plan.h" nogil:
    enum:
        PE_MAX_STAGED_COLUMNS

    ctypedef enum pe_loop:
        PE_ANY_LOOP

    ctypedef struct pe_loop_probe:
        pe_loop forced
        unsigned ran

    ctypedef struct pe_lookup:
        pe_ids input
        const pe_feature *features
        int64_t num_features
        pe_vector offsets
        int64_t bag_size
        pe_vector weights, row_weights
        bint normalize
        uint8_t *out
        int64_t out_stride
        pe_type out_type
        pe_loop_probe *probe

    const char *loop_name(pe_loop loop)
    void segment_by_feature(pe_lookup *job, int64_t batch, pe_segment *segments)
    pe_outcome plan_lookup(pe_lookup *job, bint pooled)


cdef class RowMap:
    cdef pe_map map
    cdef readonly cnp.ndarray rows


cdef class Features:
    cdef pe_feature *features
    cdef int64_t count, width
    cdef pe_policy policy
    cdef list arrays, maps
    cdef readonly cnp.ndarray bad_ids, missing_ids

    cdef int start(
        self, pe_lookup *job, cnp.ndarray ids, cnp.ndarray offsets, cnp.ndarray weights
    ) except -1
    cdef Features copy(self)
    cdef void tally(self, const pe_lookup *job) noexcept


cdef int start_job(
    pe_lookup *job, const pe_feature *features, cnp.ndarray ids, cnp.ndarray offsets,
    cnp.ndarray weights, str name,
) except -1
cdef int describe_feature(table, str name, pe_pooling pooling, pe_feature *feature) except -1
cdef int describe_row_weights(pe_lookup *job, cnp.ndarray row_weights) except -1
cdef int64_t padding_row(padding_idx, int64_t num_rows) except -2
cdef int64_t batch_size(int64_t num_offsets, int64_t num_features) except -1
cdef cnp.ndarray pool(
    pe_lookup *job, int64_t batch, table, cnp.dtype dtype, cnp.ndarray out, inputs
)
cpdef cnp.ndarray sequence(cnp.ndarray ids, str name, table, cnp.dtype dtype, cnp.ndarray out)
