cimport numpy as cnp

from .._inputs.bags cimport Bags
from .._kernels.search cimport pe_metric


cdef class Search:
    cdef object table, stored
    cdef pe_metric metric
    cdef cnp.ndarray queries, biases, allowed
    cdef Bags candidates, excluded  # as the caller gave them
    cdef cnp.ndarray candidate_places
    cdef cnp.ndarray skipped, skipped_offsets  # the excluded rows' ids

    cdef int narrow(self, rows, exclude, where) except -1
    cdef cnp.ndarray places(self)
    cdef tuple best(self, k)
    cdef tuple best_of(self, k, cnp.ndarray places, cnp.ndarray offsets)
    cdef error_for(self, fault)
    cdef names_of(self, cnp.ndarray ids)
