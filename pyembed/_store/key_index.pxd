cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from .._kernels.contract cimport pe_kernel, pe_vector
from .._kernels.ids cimport pe_id_hash
from .._kernels.key_list cimport pe_live_keys
from .._inputs.strings cimport pe_string, pe_strings


cdef extern from "lookup/raw_ids.h" nogil:
    enum:
        STRING_BLOCK, PE_HASH_AHEAD

    ctypedef struct pe_vocabulary:
        pe_id_hash hash
        int64_t count, capacity, text_capacity
        int64_t *words
        uint8_t *text
        bint has_strings

    ctypedef struct pe_keys:
        pe_vector integers
        const pe_strings *strings
        int64_t count

    ctypedef struct pe_padding_key:
        bint is_set
        uint64_t integer
        pe_string string

    ctypedef struct pe_key_run:
        const pe_live_keys *live
        pe_padding_key padding
        pe_keys keys
        int64_t first, position, num_rows
        const pe_vocabulary *vocabulary
        bint goes_to_hash

    ctypedef struct pe_resolve:
        const pe_key_run *runs
        int64_t num_runs, absent
        int64_t *ids

    ctypedef enum pe_keys_status:
        PE_KEYS_DONE, PE_KEYS_NEED_ROOM, PE_KEYS_COLLIDE, PE_KEY_REPEATED

    int64_t buckets_for(int64_t num_ids)
    int64_t room_in(int64_t num_buckets)
    void renumber_entries(const pe_id_hash *table, const int64_t *numbers)
    pe_string stored_string(const pe_vocabulary *vocabulary, int64_t row)
    void find_keys(
        const pe_vocabulary *vocabulary, const pe_keys *keys, int64_t first, int64_t count,
        int64_t absent, int64_t *rows,
    )
    pe_keys_status add_keys(
        pe_vocabulary *vocabulary, const pe_keys *keys, int64_t *position, int64_t *rows
    )
    uint32_t find_entry(const pe_id_hash *table, uint64_t id)
    pe_keys_status move_entries(const pe_id_hash *old, const pe_id_hash *to)
    pe_keys_status hash_stored_keys(const pe_vocabulary *vocabulary, int64_t *twins)
    double key_cost(const pe_key_run *run)
    pe_kernel resolve_keys


cdef class KeyIndex:
    cdef pe_vocabulary native
    cdef cnp.ndarray words, text, buckets
    cdef bint may_share  # this process built the arrays, and no successor has written to them
    cdef bint is_stored  # they were given, and nobody will write to them

    cdef int hold(self, cnp.ndarray words, cnp.ndarray text) except -1
    cdef int hold_buckets(self, cnp.ndarray buckets, uint64_t seed) except -1
    cdef KeyIndex sibling(self)
    cdef int rehash(self, uint64_t seed, bint only_grows=*) except -1
    cdef bint has_no_row(self) noexcept
    cdef tuple extended(self, keys)
    cdef KeyIndex successor(self, keys)
    cdef int agree_on_sign(self, cnp.ndarray keys) except -1
    cdef cnp.ndarray add(self, const pe_keys *keys)
    cdef int make_room(self, int64_t length) except -1

cpdef int64_t first_absent(cnp.ndarray rows) except -2
cdef int describe_keys(keys, str name, pe_key_run *run) except -1
cdef int describe_run(keys, str name, KeyIndex index, pe_key_run *run) except -1
cdef cnp.ndarray resolve(const pe_key_run *runs, int64_t num_runs, int64_t absent)
