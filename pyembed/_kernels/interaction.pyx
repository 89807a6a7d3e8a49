"""Checks the shapes of an interaction, and runs it forward or backward."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from . cimport contract as c
from .buffers cimport close_result, contiguous, open_result, shape_of, type_of
from .runtime cimport active_kernels, run

import numpy as np


cdef extern from "interaction/job.h":
    ctypedef struct pe_samples:
        uint8_t *data
        int64_t sample_stride, row_stride
        c.pe_type type

    ctypedef struct pe_interaction:
        int64_t num_samples, dim, num_features
        pe_samples dense, pooled, result, dense_gradient, pooled_gradient

cnp.import_array()

cdef cnp.dtype FLOAT32 = np.dtype(np.float32)


cdef cnp.ndarray readable(cnp.ndarray array, str name):
    """The array itself, unless it is float64 or the values in its rows are not adjacent."""
    if type_of(array.descr, name) <= c.PE_F64:
        return contiguous(array, FLOAT32)
    if array.strides[array.ndim - 1] != cnp.PyArray_ITEMSIZE(array):
        return contiguous(array, array.descr)
    return array


cdef pe_samples describe(cnp.ndarray array, int64_t dim) except *:
    cdef c.pe_type kind = type_of(array.descr, "the result")
    if kind <= c.PE_F64:
        raise TypeError(f"the result must be float32, float16 or bfloat16, not {array.dtype}")
    return pe_samples(
        data=<uint8_t *>array.data, sample_stride=array.strides[0], type=kind,
        row_stride=array.strides[1] if array.ndim == 3 else dim * cnp.PyArray_ITEMSIZE(array),
    )


cdef tuple measure(pe_interaction *job, cnp.ndarray dense, cnp.ndarray pooled):
    """Fills in the sizes, and returns the shape of the result."""
    if dense.ndim != 2:
        raise ValueError(f"dense must have shape (batch, width), not {shape_of(dense)}")
    batch, dim = shape_of(dense)
    shape = shape_of(pooled)
    count = shape[1] if pooled.ndim == 3 else shape[1] // dim if pooled.ndim == 2 and dim else 0
    if shape != (batch, count * dim) and shape != (batch, count, dim):
        raise ValueError(
            f"pooled has shape {shape}, but dense has shape {(batch, dim)}, so it must be "
            f"({batch}, features * {dim}) or ({batch}, features, {dim})"
        )
    job.num_samples, job.dim, job.num_features = batch, dim, count + 1
    return batch, dim + count * (count + 1) // 2


cdef double cost_of(const pe_interaction *job) noexcept:
    cdef double features = job.num_features
    return job.num_samples * features * (features + 8) * (job.dim + 16.0) / 100


def forward(
    cnp.ndarray dense not None, cnp.ndarray pooled not None, cnp.dtype dtype not None,
    cnp.ndarray out,
):
    cdef pe_interaction job
    shape = measure(&job, dense, pooled)
    result = open_result(out, shape, dtype, (dense, pooled), True)
    dense, pooled = readable(dense, "dense"), readable(pooled, "pooled")
    job.dense, job.pooled = describe(dense, job.dim), describe(pooled, job.dim)
    job.result = describe(result, job.dim)
    if cnp.PyArray_SIZE(result):
        run(active_kernels().interact, &job, cost_of(&job))
    return close_result(out, result)


def backward(
    cnp.ndarray gradient not None, cnp.ndarray dense not None, cnp.ndarray pooled not None,
    cnp.dtype dense_dtype not None, cnp.dtype pooled_dtype not None,
):
    """The gradients of dense and pooled, in their shapes and in these dtypes."""
    cdef pe_interaction job
    shape = measure(&job, dense, pooled)
    if shape_of(gradient) != shape:
        raise ValueError(
            f"grad_output has shape {shape_of(gradient)}, but the result has shape {shape}"
        )
    of_dense = open_result(None, shape_of(dense), dense_dtype, (), False)
    of_pooled = open_result(None, shape_of(pooled), pooled_dtype, (), False)
    gradient = readable(gradient, "grad_output")
    dense, pooled = readable(dense, "dense"), readable(pooled, "pooled")
    job.dense, job.pooled = describe(dense, job.dim), describe(pooled, job.dim)
    job.result = describe(gradient, job.dim)
    job.dense_gradient = describe(of_dense, job.dim)
    job.pooled_gradient = describe(of_pooled, job.dim)
    if cnp.PyArray_SIZE(of_dense):
        run(active_kernels().interact_backward, &job, 2 * cost_of(&job))
    return of_dense, of_pooled
