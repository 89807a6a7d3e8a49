from .buffers cimport Rows
from .contract cimport pe_kernel


cdef class LiveRows(Rows):
    cdef public tuple locks


# `locks` come from locks_of or locks_of_all, and are None if no table is live.
cdef inline tuple locks_of(table):
    return (<LiveRows>table).locks if type(table) is LiveRows else None


cpdef tuple locks_of_all(tables)
cdef void start_reading(tuple locks) noexcept
cdef void stop_reading(tuple locks) noexcept
cdef int run_reading(tuple locks, pe_kernel *kernel, const void *job, double cost) except -1
cdef int run_writing(tuple locks, pe_kernel *kernel, const void *job, double cost) except -1
