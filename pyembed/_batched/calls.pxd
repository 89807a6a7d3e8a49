cimport numpy as cnp


cdef class Call:
    cdef readonly cnp.ndarray ids, offsets, weights, candidates
    cdef readonly bytes broadcast
    cdef list parts
    cdef cnp.ndarray kept
