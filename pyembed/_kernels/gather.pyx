"""Reduces gather and index_select, at any rank and stride, to the few axes that differ."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from . cimport contract as c
from .buffers cimport close_result, contiguous, holds_objects, open_result, shape_of, type_of
from .runtime cimport active_kernels, active_tuning, run

import numpy as np


cdef extern from "gather/job.h":
    enum:
        PE_MAX_RANK

    ctypedef struct pe_axis:
        int64_t size, source_stride, index_stride, out_stride

    ctypedef struct pe_gather:
        const uint8_t *source
        const uint8_t *index
        uint8_t *out
        c.pe_type index_type
        int64_t item_bytes, limit, step
        int rank
        const c.pe_tuning *tuning
        pe_axis axes[1]

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64)


cdef bint continues(const pe_axis *outer, const pe_axis *inner) noexcept:
    return (
        outer.source_stride == inner.source_stride * inner.size
        and outer.index_stride == inner.index_stride * inner.size
    )


cdef void lay_out_axes(
    pe_gather *job, cnp.ndarray source, int dim, cnp.ndarray index, bint selecting,
    cnp.ndarray result,
) noexcept:
    cdef pe_axis axis
    cdef pe_axis *axes = job.axes
    cdef int rank = 0, gathered = -1
    for a in range(result.ndim):
        if result.shape[a] == 1:
            continue
        axis.size, axis.out_stride = result.shape[a], result.strides[a]
        axis.source_stride = 0 if a == dim else source.strides[a]
        if selecting:
            axis.index_stride = index.strides[0] if a == dim else 0
        else:
            axis.index_stride = index.strides[a]
        if rank and continues(&axes[rank - 1], &axis):
            rank -= 1
            axis.size *= axes[rank].size
        if a == dim:
            gathered = rank
        axes[rank] = axis
        rank += 1
    if 0 <= gathered < rank - 2:
        axes[gathered], axes[rank - 2] = axes[rank - 2], axes[gathered]
    axis = pe_axis(size=1, source_stride=0, index_stride=0, out_stride=job.item_bytes)
    if rank < 2:
        axes[1] = axes[0] if rank else axis
        axes[0] = axis
    job.rank = max(rank, 2)


def gather(
    cnp.ndarray source not None, int dim, cnp.ndarray index not None, bint selecting,
    cnp.ndarray out,
):
    """When selecting, index is 1-D and serves every position on the other axes."""
    cdef pe_gather job
    job.item_bytes = cnp.PyArray_ITEMSIZE(source)
    if job.item_bytes not in (1, 2, 4, 8, 16) or holds_objects(source.descr):
        raise TypeError(
            f"input has dtype {source.dtype}; items must be 1, 2, 4, 8 or 16 bytes long "
            "and hold no Python objects"
        )
    if not 0 <= dim < source.ndim:
        raise IndexError(f"dim {dim} is out of range")
    cdef bint takes_nothing = not selecting and not cnp.PyArray_SIZE(index)
    if index.ndim != (1 if selecting else source.ndim) and not takes_nothing:
        raise ValueError(
            f"index has shape {shape_of(index)}, but it must have "
            + ("at most 1 dimension" if selecting else f"the rank of input, {source.ndim}")
        )
    shape = shape_of(source if selecting else index)
    if selecting:
        shape = (*shape[:dim], index.shape[0], *shape[dim + 1:])
    for a in range(0 if takes_nothing else source.ndim):
        if a != dim and shape[a] > source.shape[a]:
            raise ValueError(
                f"index has shape {shape}, which exceeds input's {shape_of(source)} on axis {a}"
            )
    cdef cnp.ndarray result = open_result(out, shape, source.descr, (source, index), False)
    if not cnp.PyArray_SIZE(result):
        return result
    job.index_type = type_of(index.descr, "index")
    if job.index_type != c.PE_I32 and job.index_type != c.PE_I64:
        index, job.index_type = contiguous(index, INT64), c.PE_I64
    job.source, job.index = <uint8_t *>source.data, <uint8_t *>index.data
    job.out, job.limit, job.step = <uint8_t *>result.data, source.shape[dim], source.strides[dim]
    lay_out_axes(&job, source, dim, index, selecting, result)
    cdef double item_cost = 0.5 if job.axes[job.rank - 1].index_stride else job.item_bytes / 16.0
    job.tuning = active_tuning()
    run(active_kernels().gather, &job, item_cost * cnp.PyArray_SIZE(result))
    return close_result(out, result)
