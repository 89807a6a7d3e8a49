cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from .contract cimport pe_rows, pe_vector


cdef extern from "graph/job.h" nogil:
    enum:
        PE_DEGREE, PE_LEVELS, PE_LEVEL_BITS, PE_MAX_RECORD_BYTES, PE_MAX_NODES, PE_MAX_BEAM
        PE_MAX_ENTRIES, PE_MAX_SEEDS, PE_OFFERS

    const uint32_t PE_NO_NODE
    const uint64_t PE_NO_OFFER

    ctypedef enum pe_graph_metric:
        PE_BY_DOT, PE_BY_COSINE, PE_BY_L2

    ctypedef struct pe_terms:
        pass

    ctypedef struct pe_frame:
        const float *axis
        const uint32_t *signs
        double factor, centre, usual_bias
        float slack
        int64_t dim
        pe_graph_metric metric

    ctypedef struct pe_graph:
        pe_frame frame
        uint8_t *records
        int64_t count, record_bytes
        uint32_t **edges
        const uint32_t *entries
        const uint32_t *seeds
        int num_entries, num_seeds, top

    ctypedef enum pe_graph_stage:
        PE_ENCODE, PE_LINK, PE_UNLINK, PE_ACCEPT, PE_PROPOSE

    ctypedef struct pe_graph_job:
        pe_graph graph
        pe_graph_stage stage
        int64_t first, count, budget, num_allowed
        const uint32_t *nodes
        int level, beam, k, deepest
        pe_vector vectors, excluded
        const float *biases
        float *drift
        uint64_t *offers
        const uint8_t *allowed
        pe_rows table
        const int64_t *excluded_offsets
        int64_t *proposals
        int64_t *num_proposals

    int64_t most_proposals(const pe_graph_job *job)
    double graph_cost(const pe_graph_job *job)


cdef class Graph:
    cdef pe_graph graph
    cdef readonly object frame
    cdef readonly cnp.ndarray records
    cdef readonly tuple edges
    cdef tuple held, start

    cdef tuple start_job(self, pe_graph_job *job, pe_graph_stage stage)
    cdef tuple start_change(self, pe_graph_job *job, pe_graph_stage stage, int level, nodes)
    cpdef tuple propose(
        self, cnp.ndarray queries, int k, int beam, int64_t budget, cnp.ndarray hidden=*,
        table=*, cnp.ndarray allowed=*, cnp.ndarray excluded=*, cnp.ndarray excluded_offsets=*,
        int deepest=*,
    )
