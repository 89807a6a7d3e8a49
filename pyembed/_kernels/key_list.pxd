cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t

from .contract cimport pe_slots


cdef extern from "lookup/live_keys.h" nogil:
    ctypedef struct pe_live_keys:
        pe_slots slots
        const uint64_t *words
        const uint8_t *text
        int64_t num_ids
        bint has_strings

cdef extern from "store/key_list.h" nogil:
    ctypedef struct pe_key_list:
        int64_t count
        int64_t *words
        uint8_t *text


cdef class KeyList:
    cdef pe_key_list native
    cdef readonly cnp.ndarray words, text
    cdef readonly str kind

cdef KeyList copy_of(const pe_key_list *keys, str kind)
