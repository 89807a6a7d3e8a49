cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t


cdef extern from "lookup/string_list.h" nogil:
    ctypedef struct pe_string:
        const uint8_t *bytes
        int64_t length

    ctypedef struct pe_strings:
        int64_t count, text_bytes, num_entries
        const pe_string *items
        const void *offsets
        bint offsets_are_wide
        const uint8_t *text
        const int32_t *codes

    pe_string string_at(const pe_strings *strings, int64_t at)


cdef class Strings:
    cdef pe_strings native
    cdef cnp.ndarray items
    cdef object owner

    cdef cnp.ndarray listed(self)

cpdef Strings between_offsets(cnp.ndarray text, cnp.ndarray offsets, str name)
cdef Strings from_views(
    const uint8_t *views, int64_t count, cnp.ndarray nulls, const void **buffers,
    const int64_t *sizes, int64_t num_buffers, owner, str name,
)
cdef str decode(pe_string string)
cdef Strings in_text(cnp.ndarray text, cnp.ndarray offsets, int64_t count)
