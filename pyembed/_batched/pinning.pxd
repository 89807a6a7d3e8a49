from .._kernels.bag cimport Features


cdef class Pinner:
    cdef Features features
    cdef list stores, changing

    cdef Features pin(self, dict pinned)
