# Mirrors src/lookup/ids.h, which documents each field.
from libc.stdint cimport int64_t, uint64_t

from .contract cimport pe_rows, pe_tuning, pe_vector


cdef extern from "lookup/ids.h" nogil:
    ctypedef enum pe_pooling:
        PE_SUM, PE_MEAN, PE_MAX

    ctypedef enum pe_policy:
        PE_STRICT, PE_RAISE, PE_SKIP, PE_LEAVE_OUT, PE_ROW0

    ctypedef enum pe_on_missing:
        PE_PRUNE, PE_DROP, PE_REFUSE, PE_SUBSTITUTE

    ctypedef enum pe_map_kind:
        PE_NO_MAP, PE_DENSE_I32, PE_DENSE_I64, PE_HASHED

    ctypedef struct pe_bucket:
        pass

    ctypedef struct pe_id_hash:
        pe_bucket *buckets
        uint64_t num_buckets, seed

    ctypedef struct pe_map:
        pe_map_kind kind
        const void *rows
        int64_t count
        pe_id_hash hash

    ctypedef struct pe_feature:
        pe_rows rows
        pe_map map
        int64_t padding
        pe_on_missing on_missing
        int64_t substitute
        pe_pooling pooling
        int64_t column

    ctypedef struct pe_segment:
        const pe_feature *feature
        int64_t first_bag, first_sample, copies, position
        double cost
        int64_t bad_ids, missing_ids

    ctypedef enum pe_residence:
        PE_IN_L2, PE_WARM, PE_IN_L3, PE_IN_MEMORY

    ctypedef struct pe_ids:
        pe_vector ids
        pe_segment *segments
        int64_t num_segments
        pe_policy policy
        pe_residence residence
        const pe_tuning *tuning

    pe_residence residence_of(const pe_tuning *tuning, double table_bytes, double bytes_read)
