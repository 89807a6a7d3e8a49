"""Encodes float rows."""

cimport numpy as cnp

from . cimport contract as c
from .buffers cimport Rows, describe_rows
from .runtime cimport active_kernels, run


cdef extern from "quantize/job.h":
    ctypedef struct pe_quantize:
        c.pe_rows source, target
        bint least_squares

cnp.import_array()


def encode(cnp.ndarray matrix not None, Rows target not None, bint least_squares):
    """Fills target. The first row that it cannot hold is a KernelFault."""
    cdef pe_quantize job
    describe_rows(matrix, "matrix", &job.source)
    job.target, job.least_squares = target.rows, least_squares
    if job.source.format == c.PE_ROW_F64:
        raise TypeError("matrix must be narrowed from float64 first")
    if job.source.count != job.target.count or job.source.dim != job.target.dim:
        raise ValueError("matrix and target differ in shape")
    if not job.source.dim or not cnp.PyArray_ISWRITEABLE(target.array):
        raise ValueError("target has no columns or is read-only")
    cdef double row_cost = (job.source.dim + 32) * (8 if least_squares else 0.2)
    run(active_kernels().quantize, &job, row_cost * job.source.count)
