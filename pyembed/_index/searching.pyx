"""A search through the graph, which exact search completes. It is compiled to keep calls short."""

cimport numpy as cnp
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY, fabsf
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint64_t

from .._kernels.buffers cimport describe_rows
from .._kernels.contract cimport pe_rows
from .._kernels.graph cimport PE_MAX_BEAM, Graph
from .._kernels.store cimport Snapshot
from .._ops.search cimport Search

import numpy as np

cnp.import_array()

cdef extern from * nogil:
    int count_bits "__builtin_popcountll"(uint64_t word)

# A walk scores about this many nodes, and this many more for each place in its beam.
cdef double NODES_TO_START = 450, NODES_PER_PLACE = 24
cdef int64_t SAMPLED_WORDS = 128
# Rows that are never near the top, such as short ones under dot products, may have no edge that
# leads to them. So a walk is trusted only as far down the ranking as calibration looks, or for this
# share of the rows, and not much further than a filter that passed rows by chance would lead it.
cdef double CALIBRATED_DEPTH = 100, TRUSTED_SHARE = 0.005, DEPTH_OVER_CHANCE = 4


cdef double exact_cost(Graph graph, stored, int64_t num_queries, double share) except -1:
    """How many nodes a walk can score while exact search takes one query over a share of rows."""
    cdef pe_rows rows
    describe_rows(stored, "table", &rows)
    cdef double alone = 1.5 + rows.row_bytes / 40.0  # nanoseconds a row
    cdef double each = min(alone, 0.3 + rows.dim / 100.0 + 4 * alone / max(num_queries, 1))
    cdef int64_t count = (<Snapshot>stored).num_slots if type(stored) is Snapshot else rows.count
    return count * min(2 * share, 1.0) * each / (5 + graph.graph.record_bytes / 14.0)


def widest_beam(Graph graph not None, stored):
    """Beyond this, exact search is the faster even for one query."""
    return int((exact_cost(graph, stored, 1, 1) - NODES_TO_START) / NODES_PER_PLACE)


cdef double allowed_share(cnp.ndarray bits) noexcept:
    """From a sample, if that has enough to go by."""
    cdef const uint64_t *words = <uint64_t *>bits.data
    cdef int64_t num_words = cnp.PyArray_NBYTES(bits) // 8, step = num_words // SAMPLED_WORDS | 1
    cdef int64_t at, count, hits
    while True:
        count = hits = 0
        for at in range((num_words + step - 1) // step):
            count += count_bits(words[at * step])
            hits += words[at * step] != 0
        if step == 1 or hits >= 16:
            return count * step / (64.0 * max(num_words, 1))
        step = 1


cdef tuple best_proposed(Search search, k, tuple proposed):
    cdef cnp.ndarray places = proposed[0]
    if type(search.stored) is Snapshot:
        places = (<Snapshot>search.stored).slots_of(places, INT64_MIN)  # as NO_ROW
    return search.best_of(k, places, proposed[1])


cdef int complete(Search search, k, cnp.ndarray scores, cnp.ndarray found) except -1:
    """Searches exactly for the queries whose results are short. It changes `search`."""
    cdef const float *values = <float *>scores.data
    cdef int64_t at, size = k, count = cnp.PyArray_SIZE(scores) // size
    short = [at for at in range(count) if fabsf(values[at * size + size - 1]) == INFINITY]
    if not short:
        return 0
    search.queries = np.atleast_2d(search.queries)[short]
    if search.skipped_offsets is not None:
        starts = search.skipped_offsets
        bags = [search.skipped[starts[at]:starts[at + 1]] for at in short]
        search.skipped = np.concatenate(bags)
        search.skipped_offsets = np.cumsum([0, *map(len, bags)], dtype=np.int64)
    elif search.skipped is not None and search.skipped.ndim == 2:
        search.skipped = search.skipped[short]
    np.atleast_2d(scores)[short], np.atleast_2d(found)[short] = search.best(k)
    return 0


cdef tuple best_by_graph(Search search, Graph graph, int k, int beam, bint is_by_hand):
    cdef cnp.ndarray queries = search.queries
    if not 1 <= queries.ndim <= 2 or queries.shape[queries.ndim - 1] != graph.graph.frame.dim:
        return search.best(k)  # which words the error
    cdef int64_t count = queries.shape[0] if queries.ndim == 2 else 1
    cdef cnp.ndarray skipped = search.skipped, offsets = search.skipped_offsets
    if skipped is not None and (skipped.ndim == 2 or offsets is not None):
        if (len(skipped) if offsets is None else len(offsets) - 1) != count:
            return search.best(k)
    cdef double share = 1 if search.allowed is None else allowed_share(search.allowed)
    cdef double affordable = exact_cost(graph, search.stored, count, share)
    cdef double trusted = max(CALIBRATED_DEPTH, TRUSTED_SHARE * graph.graph.count)
    cdef double deepest = PE_MAX_BEAM
    if is_by_hand:
        affordable = max(affordable, 16 * (NODES_TO_START + NODES_PER_PLACE * beam))
    elif k > trusted * share:
        return search.best(k)
    else:
        deepest = min(deepest, max(CALIBRATED_DEPTH, DEPTH_OVER_CHANCE * k / share))
    if not NODES_PER_PLACE * beam < (affordable - NODES_TO_START) * share:
        return search.best(k)
    proposed = graph.propose(
        queries, k, beam, <int64_t>(2 * affordable), None, search.stored, search.allowed, skipped,
        offsets, <int>deepest,
    )
    scores, found = best_proposed(search, k, proposed)
    complete(search, k, scores, found)
    return scores, found


def top_k(Search search not None, Graph graph, k, beam, bint is_by_hand, exclude, where):
    """With no graph, or a beam that cannot hold `k`, it searches exactly."""
    search.narrow(None, exclude, where)
    if graph is not None and 1 <= k <= beam <= <int>PE_MAX_BEAM:
        scores, found = best_by_graph(search, graph, k, beam, is_by_hand)
    else:
        scores, found = search.best(k)
    return scores, search.names_of(found)


def trial(Search search not None, Graph graph not None, k, beam, cnp.ndarray hidden):
    """The best scores and ids, as if each query's hidden node were not in the table."""
    if beam:
        return best_proposed(search, k, graph.propose(search.queries, k, beam, INT64_MAX, hidden))
    search.skipped = None if hidden is None else hidden[:, None]
    return search.best(k)


def best_among(Search search not None, k, cnp.ndarray ids not None):
    """The best scores and ids, of these rows alone."""
    return best_proposed(search, k, (ids, None))


cdef dict holders = {}  # of each lock


def under(lock, timeout, work):
    """`work()`, or None if the lock stays busy or this thread has it, as in a signal handler.

    It is compiled, so Ctrl-C cannot leave the lock held.
    """
    thread = PyThread_get_thread_ident()
    if holders.get(lock) == thread or not lock.acquire(True, timeout):
        return None
    try:
        holders[lock] = thread
        return work()
    finally:
        holders.pop(lock, None)
        lock.release()
