# Mirrors src/update/, which documents each field.
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t

from .bag cimport pe_lookup
from .contract cimport pe_kernel, pe_kernels, pe_outcome, pe_rows, pe_tuning, pe_type
from .ids cimport pe_feature, pe_segment


cdef extern from "update/backward.h" nogil:
    ctypedef struct pe_target:
        pe_rows rows
        float *state[2]
        uint64_t noise
        int64_t *numbers
        uint8_t *sums
        const uint64_t *moves
        uint64_t *keys
        uint64_t *spare
        int64_t num_keys, num_distinct

    ctypedef struct pe_route:
        int64_t target

    ctypedef struct pe_call:
        pe_lookup lookup
        const pe_feature *features
        pe_route *routes
        const uint8_t *gradient
        int64_t gradient_stride, gradient_rows, gradient_columns
        bint copy_gradient
        uint8_t *weights_gradient

    ctypedef enum pe_method:
        PE_SGD, PE_ADAGRAD, PE_ROWWISE_ADAGRAD, PE_ADAM, PE_EMIT

    ctypedef struct pe_rule:
        pe_method method
        float rate, eps, keep, l2, clip
        float forget[2]
        bint stochastic

    ctypedef struct pe_backward:
        pe_call *calls
        pe_target *targets
        int64_t num_calls, num_targets
        pe_type type
        pe_rule rule
        const pe_tuning *tuning
        int num_threads, source_bits

    ctypedef struct pe_runner:
        const pe_kernels *kernels
        pe_outcome (*run)(pe_kernel *kernel, const void *job, double cost) noexcept nogil

    pe_outcome plan_call(
        pe_call *call, int64_t batch, bint pooled, pe_feature *features, pe_segment *segments,
        int64_t *starts,
    )
    double lay_out(pe_backward *job, void *memory)
    bint keys_fit(const pe_backward *job)
    pe_outcome route_calls(pe_backward *job, pe_runner on, int64_t *failed)
    bint is_gradient_finite(const pe_backward *job)
    pe_outcome group_by_row(pe_backward *job, pe_runner on)
    void count_distinct(pe_backward *job)
    pe_outcome check_sums(const pe_backward *job, pe_runner on, int64_t *failed)
    pe_outcome update_rows(const pe_backward *job, pe_runner on)


cdef class PlannedCall:
    cdef pe_call call
    cdef list held
    cdef cnp.ndarray gradient
    cdef readonly tuple shape

    cdef int plan(
        self, const pe_lookup *lookup, int64_t batch, bint pooled, held
    ) except -1
