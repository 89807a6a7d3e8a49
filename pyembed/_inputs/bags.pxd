cimport numpy as cnp
from libc.stdint cimport int64_t


cdef class Bags:
    cdef readonly object indices
    cdef readonly cnp.ndarray offsets, weights
    cdef readonly bint has_last_offset
    cdef readonly int64_t count
    cdef readonly str name
    # How the caller laid the indices out, for errors.
    cdef cnp.ndarray lists, kept
    cdef int64_t width
    cdef bint is_python_list

    cpdef Bags flat(self)
    cpdef str describe(self, position)

cpdef Bags read_bags(
    input, offsets=*, lengths=*, mask=*, weights=*, bint include_last_offset=*, str name=*,
    str weights_name=*, bint of_keys=*, bint may_be_flat=*, bint is_by_sample=*,
    bint any_order=*, bint is_summed=*,
)
cdef cnp.ndarray checked(cnp.ndarray offsets, bint has_last, int64_t num_indices, str name)
cdef cnp.ndarray add_up(cnp.ndarray lengths, const int64_t *rows, str name)
