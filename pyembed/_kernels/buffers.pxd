cimport numpy as cnp

from .contract cimport pe_rows, pe_type, pe_vector


cdef class Rows:
    cdef pe_rows rows
    cdef readonly cnp.ndarray array

cdef pe_type type_of(cnp.dtype dtype, str name) except *
cdef int describe_rows(object table, str name, pe_rows *rows) except -1
cdef int describe_ints(cnp.ndarray array, str name, pe_vector *vector) except -1
cdef int describe_reals(cnp.ndarray array, str name, pe_vector *vector) except -1
cdef bint holds_objects(cnp.dtype dtype) noexcept
cdef tuple shape_of(cnp.ndarray array)
cpdef cnp.ndarray allocate(tuple shape, cnp.dtype dtype)
cpdef cnp.ndarray contiguous(cnp.ndarray array, cnp.dtype dtype)
cpdef int refuse_overlap(cnp.ndarray out, inputs) except -1
cdef cnp.ndarray open_result(cnp.ndarray out, tuple shape, cnp.dtype dtype, inputs, bint any_pitch)
cdef cnp.ndarray close_result(cnp.ndarray out, cnp.ndarray written)
