from .contract cimport pe_kernel, pe_kernels, pe_outcome, pe_tuning


cdef const pe_kernels *active_kernels() noexcept nogil
cdef const pe_tuning *active_tuning() noexcept nogil
cdef int check(pe_outcome outcome) except -1
cdef pe_outcome run_without_gil(pe_kernel *kernel, const void *job, double cost) noexcept nogil
cdef int run(pe_kernel *kernel, const void *job, double cost) except -1
