"""An index's graph: its arrays, checked once and kept alive, and the jobs on them."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memmove, memset

from .buffers cimport allocate, describe_ints, describe_reals, describe_rows, shape_of
from .runtime cimport active_kernels, run

import numpy as np

cnp.import_array()

DEGREE, LEVELS, LEVEL_BITS, NO_NODE = PE_DEGREE, PE_LEVELS, PE_LEVEL_BITS, PE_NO_NODE
MAX_RECORD_BYTES, MAX_NODES, MAX_BEAM = PE_MAX_RECORD_BYTES, PE_MAX_NODES, PE_MAX_BEAM
MAX_ENTRIES, MAX_SEEDS, TERMS_BYTES = PE_MAX_ENTRIES, PE_MAX_SEEDS, sizeof(pe_terms)

cdef dict METRICS = {"dot": PE_BY_DOT, "cosine": PE_BY_COSINE, "l2": PE_BY_L2}
cdef cnp.dtype INT64 = np.dtype(np.int64), UINT64 = np.dtype(np.uint64)
cdef int64_t PROPOSALS_AT_ONCE = 1 << 21


cdef void *data_of(cnp.ndarray array, str name, int kind, tuple shape, bint writes) except? NULL:
    if not (
        array is not None and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), kind)
        and cnp.PyArray_ISCARRAY_RO(array) and shape_of(array) == shape
    ):
        raise ValueError(f"the index is damaged: its {name} do not have the right type and shape")
    if writes and not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError(f"the index's {name} are read-only")
    return array.data


cdef class Graph:
    """`src/graph/job.h` describes the arrays. One thread at a time may change them."""

    def __cinit__(self, frame, cnp.ndarray records not None, tuple edges not None):
        cdef pe_graph *graph = &self.graph
        if records.ndim != 2:
            raise ValueError("the index is damaged: its records are not a matrix")
        count, size = shape_of(records)
        half = size - TERMS_BYTES
        if not (
            count <= MAX_NODES and 0 < size <= MAX_RECORD_BYTES and size % 64 == 0
            and 0 <= frame.dim <= 2 * half and len(edges) == LEVELS and frame.metric in METRICS
        ):
            raise ValueError("the index is damaged: its records do not suit its settings")
        # Views of our own, so that reshaping the caller's arrays does not reach them.
        self.records, self.edges = records.view(), tuple([each.view() for each in edges])
        self.frame, self.held = frame, (frame.axis.view(), frame.signs.view())
        graph.count, graph.record_bytes = count, size
        graph.records = <uint8_t *>data_of(records, "records", cnp.NPY_UINT8, (count, size), False)
        for level in range(LEVELS):
            shape = rows_on(level, count), DEGREE
            graph.edges[level] = <uint32_t *>data_of(
                self.edges[level], "edges", cnp.NPY_UINT32, shape, False
            )
        graph.frame = pe_frame(
            axis=<float *>data_of(self.held[0], "axis", cnp.NPY_FLOAT32, (2 * half,), False),
            signs=<uint32_t *>data_of(self.held[1], "signs", cnp.NPY_UINT32, (half,), False),
            factor=frame.factor, centre=frame.centre, usual_bias=frame.usual_bias, dim=frame.dim,
            slack=frame.slack, metric=METRICS[frame.metric],
        )
        self.enter_at(0, np.empty(0, np.uint32))

    def enter_at(self, int top, cnp.ndarray entries not None, seeds=()):
        """Makes walks start from some nodes of one level, and score `seeds` before they end."""
        nodes = np.array(entries, np.uint32).ravel(), np.array(seeds, np.uint32).ravel()
        if not 0 <= top < LEVELS or len(nodes[0]) > MAX_ENTRIES or len(nodes[1]) > MAX_SEEDS:
            raise ValueError("a walk cannot start there")
        self.start = top, *nodes

    cdef tuple start_job(self, pe_graph_job *job, pe_graph_stage stage):
        """Returns what must outlive the job."""
        cdef tuple start = self.start
        cdef cnp.ndarray entries = start[1], seeds = start[2]
        memset(job, 0, sizeof(pe_graph_job))
        job.graph, job.stage, job.budget = self.graph, stage, INT64_MAX
        job.graph.top, job.graph.num_entries = start[0], entries.shape[0]
        job.graph.entries = <uint32_t *>entries.data
        job.graph.seeds, job.graph.num_seeds = <uint32_t *>seeds.data, seeds.shape[0]
        return start

    cdef tuple start_change(self, pe_graph_job *job, pe_graph_stage stage, int level, nodes):
        cdef cnp.ndarray private = np.array(nodes, np.uint32).reshape(-1)
        if not 0 <= level < LEVELS or private.max(initial=0) >= max(self.graph.count, 1):
            raise IndexError("a node or a level is out of range for the graph")
        if not self.is_writable or (len(private) and not self.graph.count):
            raise ValueError("the graph cannot be changed")
        start = self.start_job(job, stage)
        job.level, job.nodes, job.count = level, <uint32_t *>private.data, len(private)
        return start, private

    @property
    def is_writable(self):
        arrays = self.records, *self.edges
        return (
            all([cnp.PyArray_ISWRITEABLE(each) for each in arrays])
            and <uintptr_t>self.graph.records % sizeof(uint64_t) == 0
        )

    def encode(self, nodes, cnp.ndarray rows not None, cnp.ndarray biases, cnp.ndarray drift):
        """Writes the records of distinct nodes, and adds how far each has moved to `drift`."""
        cdef pe_graph_job job
        _held = self.start_change(&job, PE_ENCODE, 0, nodes)
        data_of(rows, "rows", cnp.NPY_FLOAT32, (job.count, job.graph.frame.dim), False)
        describe_reals(rows, "rows", &job.vectors)
        if biases is not None:
            job.biases = <float *>data_of(biases, "biases", cnp.NPY_FLOAT32, (job.count,), False)
        job.drift = <float *>data_of(drift, "drifts", cnp.NPY_FLOAT32, (job.graph.count,), True)
        run_job(&job)

    def link(self, nodes, int level, int beam):
        """Offers of edges between each node and its neighbours, for `accept`."""
        cdef pe_graph_job job
        _held = self.start_change(&job, PE_LINK, level, nodes)
        job.beam = min(max(beam, 1), <int>PE_MAX_BEAM)
        return make_offers(&job)

    def unlink(self, nodes, int level):
        """Clears the edges of distinct nodes. Returns offers that mend the gaps, for `accept`."""
        cdef pe_graph_job job
        _held = self.start_change(&job, PE_UNLINK, level, nodes)
        return make_offers(&job)

    def accept(self, offers, int level):
        cdef pe_graph_job job
        cdef cnp.ndarray ordered = np.sort(np.asarray(offers, UINT64), axis=None)
        _held = self.start_change(&job, PE_ACCEPT, level, ())
        job.offers, job.count = <uint64_t *>ordered.data, len(ordered)
        run_job(&job)

    cpdef tuple propose(
        self, cnp.ndarray queries, int k, int beam, int64_t budget, cnp.ndarray hidden=None,
        table=None, cnp.ndarray allowed=None, cnp.ndarray excluded=None,
        cnp.ndarray excluded_offsets=None, int deepest=PE_MAX_BEAM,
    ):
        """The nodes that may be among each query's best `k`, and their offsets.

        A query gets none if it is not finite, or if its walk gives up. `hidden` has a node for each
        query, which its walk passes over. The filters are as exact search takes them.
        """
        cdef pe_graph_job job
        _held = self.start_job(&job, PE_PROPOSE)
        describe_reals(queries, "queries", &job.vectors)
        describe_ints(excluded, "exclude", &job.excluded)
        cdef int64_t count = queries.shape[0] if queries.ndim == 2 else 1
        if queries.shape[queries.ndim - 1] != job.graph.frame.dim:
            raise ValueError("the queries do not have the graph's width")
        if not 1 <= k <= beam <= PE_MAX_BEAM:
            raise ValueError(f"a beam of {beam} cannot hold the best {k}")
        job.k, job.beam, job.budget, job.deepest = k, beam, budget, deepest
        if allowed is not None:
            describe_rows(table, "table", &job.table)
            job.table.count = table.num_ids if job.table.slots else job.table.count
            job.allowed = <uint8_t *>data_of(allowed, "bits", cnp.NPY_UINT8, (len(allowed),), False)
            job.num_allowed = 8 * len(allowed)
        if excluded is not None and excluded.ndim == 2:
            excluded_offsets = np.arange(len(excluded) + 1) * excluded.shape[1]
        if excluded_offsets is not None:
            job.excluded_offsets = <int64_t *>data_of(
                excluded_offsets, "offsets", cnp.NPY_INT64, (count + 1,), False
            )
        if hidden is not None:
            job.nodes = <uint32_t *>data_of(hidden, "nodes", cnp.NPY_UINT32, (count,), False)
        cdef cnp.ndarray offsets = allocate((count + 1,), INT64)
        cdef int64_t *offset = <int64_t *>offsets.data
        cdef int64_t most = PROPOSALS_AT_ONCE // most_proposals(&job)
        offset[0] = 0
        parts = [propose_some(&job, min(most, count), offset)]
        while job.first + job.count < count:
            PyErr_CheckSignals()
            job.first += job.count
            parts[-1] = parts[-1].copy()
            parts.append(propose_some(&job, min(most, count - job.first), offset + job.first))
        return parts[0] if len(parts) == 1 else np.concatenate(parts), offsets


def rows_on(level, count):
    """How many rows of edges a level has, in a graph with room for `count` nodes."""
    return -(-count >> level * LEVEL_BITS)


cdef int run_job(const pe_graph_job *job) except -1:
    return run(active_kernels().graph, job, graph_cost(job))


cdef make_offers(pe_graph_job *job):
    cdef cnp.ndarray offers = allocate((job.count * PE_OFFERS,), UINT64)
    job.offers = <uint64_t *>offers.data
    run_job(job)
    return offers[offers != np.uint64(PE_NO_OFFER)]


cdef cnp.ndarray propose_some(pe_graph_job *job, int64_t count, int64_t *offset):
    """Takes `count` queries from `job.first` on, and continues the offsets from `offset[0]`."""
    cdef int64_t room = most_proposals(job)
    cdef cnp.ndarray proposals = allocate((count * room,), INT64)
    cdef int64_t *nodes = <int64_t *>proposals.data
    cdef int64_t query
    job.count, job.proposals, job.num_proposals = count, nodes, offset + 1
    run_job(job)
    for query in range(count):
        memmove(nodes + offset[query] - offset[0], nodes + query * room, 8 * offset[query + 1])
        offset[query + 1] += offset[query]
    return proposals[: offset[count] - offset[0]]
