from .contract cimport pe_core, pe_kernel, pe_kernels, pe_status


cdef const pe_kernels *active_kernels() noexcept
cdef pe_core active_core() noexcept
cdef int check(pe_status status) except -1
cdef int run(pe_kernel *kernel, const void *job, double cost) except -1
