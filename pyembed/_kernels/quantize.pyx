"""Encodes float rows."""

cimport numpy as cnp
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from . cimport contract as c
from .buffers cimport Rows, describe_rows
from .runtime cimport active_kernels, run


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


cdef pe_fit fit_for(str method, c.pe_format format) except *:
    if method == "minmax":
        return PE_AS_PEERS
    is_coarse = c.PE_FORMATS[<int>format].bits == 2
    return PE_LEAST_SQUARES if method == "mse" or is_coarse else PE_RESCUED_RANGE


def encode(cnp.ndarray matrix not None, Rows target not None, str method, bint measures=False):
    """Fills target. The first row that it cannot hold is a KernelFault.

    With `measures`, a finite row that is too large for a float format is only spoilt, and the
    result is the least and the greatest of the rows' largest magnitudes, or None if all are 0.
    """
    cdef pe_quantize job
    cdef pe_peaks peaks = pe_peaks(least=0xffffffffU, greatest=0)
    cdef float[2] ends
    describe_rows(matrix, "matrix", &job.source)
    job.target, job.fit = target.rows, fit_for(method, target.rows.format)
    job.peaks = &peaks if measures else NULL
    if job.source.format == c.PE_ROW_F64:
        raise TypeError("matrix must be narrowed from float64 first")
    if job.source.count != job.target.count or job.source.dim != job.target.dim:
        raise ValueError("matrix and target differ in shape")
    if not job.source.dim or not cnp.PyArray_ISWRITEABLE(target.array):
        raise ValueError("target has no columns or is read-only")
    cdef double row_cost = (job.source.dim + 32) * (8 if job.fit == PE_LEAST_SQUARES else 0.2)
    run(active_kernels().quantize, &job, row_cost * job.source.count)
    memcpy(ends, &peaks, sizeof(ends))
    return (ends[0], ends[1]) if peaks.greatest else None
