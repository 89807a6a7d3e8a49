cimport numpy as cnp

from .._kernels.bag cimport Features


cdef class Call:
    cdef readonly cnp.ndarray ids, offsets, weights, candidates
    cdef readonly bytes broadcast
    cdef readonly Features features
    cdef readonly list parts
    cdef cnp.ndarray kept
