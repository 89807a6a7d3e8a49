cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from .contract cimport pe_outcome, pe_type, pe_vector
from .ids cimport pe_feature, pe_ids, pe_pooling, pe_segment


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


cdef cnp.ndarray pool(
    cnp.ndarray ids, table, cnp.ndarray offsets, bint has_last_offset, pe_pooling pooling,
    cnp.ndarray weights, padding_idx, cnp.ndarray row_weights, bint normalize, cnp.dtype dtype,
    cnp.ndarray out,
)
cpdef cnp.ndarray sequence(cnp.ndarray ids, str name, table, cnp.dtype dtype, cnp.ndarray out)
