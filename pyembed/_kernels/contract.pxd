# Mirrors the C headers that every family shares, which document each field.
from libc.stdint cimport int64_t, uint8_t


cdef extern from "runtime/contract.h" nogil:
    ctypedef enum pe_status:
        PE_OK, PE_BAD_INDEX, PE_MISSING_ID, PE_BAD_OFFSET, PE_BAD_LENGTH, PE_BAD_ROW, PE_NO_MEMORY

    ctypedef struct pe_outcome:
        pe_status status
        int64_t position

    ctypedef struct pe_task:
        pass

    ctypedef pe_outcome pe_kernel(const void *job, pe_task task)

    ctypedef enum pe_type:
        PE_I64, PE_I32, PE_I16, PE_I8, PE_U64, PE_U32, PE_U16, PE_U8
        PE_F64, PE_F32, PE_F16, PE_BF16

    ctypedef struct pe_vector:
        const uint8_t *data
        int64_t count, stride, run, run_stride
        pe_type type


cdef extern from "runtime/numbers.h" nogil:
    int64_t int_at(const pe_vector *numbers, int64_t at)
    bint is_plain(const pe_vector *numbers, pe_type type)
    pe_outcome bad_offset_in(const pe_vector *offsets, int64_t num_items)


cdef extern from "runtime/kernels.h" nogil:
    ctypedef struct pe_kernels:
        const char *isa
        pe_kernel *pooling
        pe_kernel *sequence
        pe_kernel *search
        pe_kernel *graph
        pe_kernel *quantize
        pe_kernel *cumsum
        pe_kernel *reorder
        pe_kernel *pad
        pe_kernel *bucketize
        pe_kernel *gather
        pe_kernel *interact
        pe_kernel *interact_backward
        pe_kernel *update


cdef extern from "runtime/tuning.h" nogil:
    ctypedef struct pe_tuning:
        int64_t l2_bytes, warm_bytes, l3_bytes
        int memory_distance, l2_distance, direct_distance, wide_direct_distance
        int warm_distance, wide_warm_distance, unprefetched_bits
        bint prefetch_ids, prefetch_in_bursts, prefetch_in_groups, prefetch_twice
        bint prefetch_results, stream_results


cdef extern from "lookup/slots.h" nogil:
    ctypedef struct pe_slots:
        pass


cdef extern from "formats/row_format.h" nogil:
    ctypedef enum pe_format:
        PE_ROW_F64, PE_ROW_FP8, PE_ROW_E4M3, PE_NUM_FORMATS

    ctypedef struct pe_format_facts:
        const char *name
        uint8_t bits, params_bytes, stored_type

    const pe_format_facts *PE_FORMATS

    ctypedef struct pe_rows:
        uint8_t *data
        int64_t count, stride, dim, row_bytes, codes_at, params_at
        pe_format format
        int exponent_bits, exponent_bias
        const pe_slots *slots
