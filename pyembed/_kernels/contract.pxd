# Mirrors src/kernels.h, which documents each field.
from libc.stdint cimport int64_t, uint8_t, uint64_t


cdef extern from "kernels.h" nogil:
    enum:
        PE_MAX_RANK

    ctypedef enum pe_status:
        PE_OK, PE_BAD_INDEX, PE_BAD_OFFSETS, PE_NO_MEMORY

    ctypedef enum pe_type:
        PE_I64, PE_I32, PE_I16, PE_I8, PE_U64, PE_U32, PE_U16, PE_U8
        PE_F64, PE_F32, PE_F16, PE_BF16

    ctypedef struct pe_vector:
        const uint8_t *data
        int64_t count, stride, run, run_stride
        pe_type type

    ctypedef enum pe_format:
        PE_ROW_F32, PE_ROW_F16, PE_ROW_BF16, PE_ROW_FP8, PE_ROW_E4M3, PE_ROW_F64
        PE_ROW_INT8_F32, PE_ROW_INT8, PE_ROW_INT4, PE_ROW_INT2

    ctypedef struct pe_rows:
        uint8_t *data
        int64_t count, stride, dim, row_bytes, codes_at, params_at
        pe_format format
        int exponent_bits, exponent_bias

    ctypedef enum pe_pooling:
        PE_SUM, PE_MEAN, PE_MAX

    ctypedef enum pe_policy:
        PE_STRICT, PE_RAISE, PE_SKIP, PE_ROW0

    ctypedef enum pe_map_kind:
        PE_NO_MAP, PE_DENSE_I32, PE_DENSE_I64, PE_HASHED

    ctypedef struct pe_slot:
        int64_t id, row

    ctypedef struct pe_map:
        pe_map_kind kind
        const void *entries
        int64_t count
        uint64_t seed

    ctypedef struct pe_feature:
        pe_rows rows
        pe_map map
        pe_pooling pooling
        int64_t column

    ctypedef struct pe_start:
        int64_t position
        double cost

    ctypedef enum pe_core:
        PE_NUM_CORES

    ctypedef struct pe_lookup:
        const pe_feature *features
        const pe_start *starts
        int64_t num_features, batch
        pe_vector ids, offsets, weights
        int64_t bag_size, padding
        pe_policy policy
        pe_core core
        uint8_t *out
        int64_t out_stride
        pe_type out_type
        int64_t *bad_ids

    ctypedef struct pe_quantize:
        pe_rows source, target
        bint least_squares
        int64_t *first_bad_row

    ctypedef struct pe_cumsum:
        pe_vector lengths
        void *offsets
        pe_type type

    ctypedef struct pe_request:
        const uint8_t *items
        int64_t first_item, num_items, first_candidate

    ctypedef struct pe_reorder:
        const pe_request *requests
        int64_t num_requests, num_features
        const int64_t *shared_before
        int64_t batch
        pe_vector source, target
        uint8_t *out
        int64_t out_items, item_bytes
        pe_core core
        bint refuses_negative

    ctypedef struct pe_pad:
        pe_vector offsets
        uint8_t *jagged
        uint8_t *padded
        int64_t num_items, item_bytes, max_length
        const uint8_t *padding
        int64_t padding_bytes
        pe_core core

    ctypedef struct pe_split:
        int64_t num_rows, block_rows, first_owner

    ctypedef struct pe_bucketize:
        const pe_split *splits
        int64_t num_features, batch, num_owners
        pe_vector ids, offsets, weights
        int64_t *lengths
        int64_t *cursors
        int64_t *local_ids
        float *local_weights

    ctypedef struct pe_axis:
        int64_t size, source_stride, index_stride, out_stride

    ctypedef struct pe_gather:
        const uint8_t *source
        const uint8_t *index
        uint8_t *out
        pe_type index_type
        int64_t item_bytes, limit, step
        int rank
        pe_axis axes[1]

    ctypedef struct pe_task:
        pass

    ctypedef pe_status pe_kernel(const void *job, pe_task task)

    ctypedef struct pe_kernels:
        const char *isa
        pe_kernel *pooled
        pe_kernel *sequence
        pe_kernel *quantize
        pe_kernel *cumsum
        pe_kernel *reorder
        pe_kernel *pad
        pe_kernel *bucketize
        pe_kernel *gather


cdef extern from "numbers.h" nogil:
    int64_t int_at(const pe_vector *numbers, int64_t at)
    bint is_plain(const pe_vector *numbers, pe_type type)
