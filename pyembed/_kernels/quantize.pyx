"""Encodes float rows."""

cimport numpy as cnp
from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy

from . cimport contract as c
from .buffers cimport Rows, allocate, describe_rows
from .runtime cimport active_kernels, run

import numpy as np

from .runtime import KernelFault


cdef extern from "quantize/job.h":
    ctypedef enum pe_fit:
        PE_AS_PEERS, PE_RESCUED_RANGE, PE_LEAST_SQUARES

    ctypedef struct pe_peaks:
        uint32_t least, greatest

    ctypedef struct pe_quantize:
        c.pe_rows source, target
        pe_fit fit
        pe_peaks *peaks

cnp.import_array()

cdef cnp.dtype UINT8 = np.dtype(np.uint8)


cdef pe_fit fit_for(str method, c.pe_format format) except *:
    if method == "minmax":
        return PE_AS_PEERS
    is_coarse = c.PE_FORMATS[<int>format].bits == 2
    return PE_LEAST_SQUARES if method == "mse" or is_coarse else PE_RESCUED_RANGE


cdef int run_job(pe_quantize *job, str method) except -1:
    job.fit = fit_for(method, job.target.format)
    cdef double row_cost = (job.source.dim + 32) * (8 if job.fit == PE_LEAST_SQUARES else 0.2)
    run(active_kernels().quantize, job, row_cost * job.source.count)
    return 0


def encode(cnp.ndarray matrix not None, Rows target not None, str method, bint measures=False):
    """Fills target. The first row that it cannot hold is a KernelFault.

    With `measures`, a finite row that is too large for a float format is only spoilt, and the
    result is the least and the greatest of the rows' largest magnitudes, or None if all are 0.
    """
    cdef pe_quantize job
    cdef pe_peaks peaks = pe_peaks(least=0xffffffffU, greatest=0)
    cdef float[2] ends
    describe_rows(matrix, "matrix", &job.source)
    job.target, job.peaks = target.rows, &peaks if measures else NULL
    if job.source.format == c.PE_ROW_F64:
        raise TypeError("matrix must be narrowed from float64 first")
    if job.source.count != job.target.count or job.source.dim != job.target.dim:
        raise ValueError("matrix and target differ in shape")
    if not job.source.dim or not cnp.PyArray_ISWRITEABLE(target.array):
        raise ValueError("target has no columns or is read-only")
    run_job(&job, method)
    memcpy(ends, &peaks, sizeof(ends))
    return (ends[0], ends[1]) if peaks.greatest else None


def encode_if_plain(values, Rows like not None, str method):
    """The packed rows of a contiguous float32 matrix, or of one such row, in the format of `like`.

    None for any other values, and for those that cannot be stored, which need slower treatment.
    """
    if not (cnp.PyArray_CheckExact(values) and cnp.PyArray_TYPE(values) == cnp.NPY_FLOAT32):
        return None
    cdef cnp.ndarray matrix = values
    cdef pe_quantize job
    if not (cnp.PyArray_ISCARRAY_RO(matrix) and 1 <= matrix.ndim <= 2):
        return None
    describe_rows(matrix if matrix.ndim == 2 else matrix.reshape(1, -1), "matrix", &job.source)
    if not 0 < job.source.dim == like.rows.dim:
        return None
    cdef cnp.ndarray packed = allocate((job.source.count, like.rows.row_bytes), UINT8)
    job.target, job.peaks = like.rows, NULL
    job.target.data, job.target.count = <uint8_t *>packed.data, job.source.count
    job.target.stride, job.target.slots = like.rows.row_bytes, NULL
    try:
        run_job(&job, method)
    except KernelFault:
        return None
    return packed
