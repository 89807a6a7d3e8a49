cimport numpy as cnp


cpdef enum Content:
    INTEGERS, KEYS, REALS

cdef enum:
    NULL_FAULT = 1


cdef class Column:
    cdef readonly object values
    cdef readonly cnp.ndarray offsets, faults
    cdef readonly bint has_sets
    cdef list strangers

    cpdef int check(self, str name, Content content, too_large=*, kept=*) except -1
    cpdef Column as_whole(self)
    cpdef Column take(self, cnp.ndarray positions, str name)

cdef Column new_column(values, cnp.ndarray offsets, cnp.ndarray faults, list strangers)
cpdef Column gather_lists(Column items, starts, lengths, str name)
cpdef Column concatenate(list columns)
cpdef str place_of(str name, cnp.ndarray offsets, position)
