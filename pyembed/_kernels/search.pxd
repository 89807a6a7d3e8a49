cimport numpy as cnp
from libc.stdint cimport int64_t


cdef extern from "search/job.h" nogil:
    ctypedef enum pe_metric:
        PE_DOT, PE_COSINE, PE_L2

# `rows` and `exclude` are None or ids: 1-D for all queries, unless they have closed offsets, which
# must be checked and private; or 2-D, with a row for each query. In a Snapshot, `rows` are slots.
# `allowed` is None, or a private bit for each row or slot, in whole words of 8 bytes.
cdef cnp.ndarray score(
    cnp.ndarray queries, table, pe_metric metric, cnp.ndarray bias, cnp.ndarray rows,
    cnp.ndarray offsets, cnp.ndarray out,
)
cdef tuple top_k(
    cnp.ndarray queries, table, pe_metric metric, cnp.ndarray bias, k, cnp.ndarray rows,
    cnp.ndarray offsets, cnp.ndarray exclude, cnp.ndarray exclude_offsets, cnp.ndarray allowed,
)
# It refuses to hold more than about `most` rows.
cdef tuple within(
    cnp.ndarray queries, table, pe_metric metric, cnp.ndarray bias, cnp.ndarray threshold,
    cnp.ndarray rows, cnp.ndarray offsets, cnp.ndarray exclude, cnp.ndarray exclude_offsets,
    cnp.ndarray allowed, int64_t most,
)
