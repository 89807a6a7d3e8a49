from .contract cimport pe_kernel, pe_kernels, pe_status


cdef const pe_kernels *active_kernels() noexcept
cdef bint has_deep_l1() noexcept
cdef int check(pe_status status) except -1
cdef int run(pe_kernel *kernel, const void *job, double cost) except -1
