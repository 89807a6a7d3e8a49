cimport numpy as cnp

from .._kernels.bag cimport RowMap


cdef class IdMap(RowMap):
    cdef cnp.ndarray buckets
    cdef readonly cnp.ndarray ids

    cdef int hash(self, cnp.ndarray ids, cnp.ndarray rows) except -1
