"""Scores of queries against a table's rows, and the best rows for each query."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport calloc, free

from . cimport contract as c
from .buffers cimport (
    allocate, close_result, describe_ints, describe_reals, describe_rows, open_result, shape_of,
)
from .runtime cimport active_kernels, active_tuning, check, run_without_gil
from .store cimport Snapshot

import numpy as np

from .buffers import ResultTooLarge, refuse_too_large
from .runtime import KernelFault


cdef extern from "search/plan.h" nogil:
    ctypedef enum pe_search_stage:
        PE_PREPARE_QUERIES

    ctypedef enum pe_sieve:
        PE_ANY_SIEVE

    ctypedef struct pe_sieve_probe:
        pe_sieve forced
        int64_t discarded

    ctypedef enum pe_bags_kind:
        PE_NO_BAG, PE_SHARED_BAG, PE_OWN_BAGS

    ctypedef struct pe_row_bags:
        pe_bags_kind kind
        c.pe_vector ids
        const int64_t *offsets
        int64_t size

    ctypedef struct pe_match:
        int64_t row
        float score

    ctypedef struct pe_matches:
        pe_match *of
        int64_t count

    ctypedef struct pe_within:
        const float *thresholds
        pe_matches *matches
        int64_t room_left

    ctypedef struct pe_search:
        pe_within *within
        c.pe_rows table
        int64_t num_ids
        bint bias_by_id
        const uint8_t *allowed
        pe_metric metric
        c.pe_vector queries, bias
        int64_t num_queries, k
        pe_row_bags candidates, excluded
        uint8_t *scores
        int64_t scores_stride
        int64_t *best_rows
        const c.pe_tuning *tuning
        pe_sieve_probe *probe
        pe_search_stage stage

    ctypedef c.pe_outcome pe_runner(c.pe_kernel *kernel, const void *job, double cost)

    int64_t num_candidates(const pe_search *job)
    double top_k_bytes(const pe_search *job)
    c.pe_outcome run_search(pe_search *job, c.pe_kernel *kernel, pe_runner *run, bint checks_first)

cdef extern from * nogil:
    int count_bits "__builtin_popcountll"(uint64_t word)
    int lowest_bit "__builtin_ctzll"(uint64_t word)

cnp.import_array()

cdef double FEW_FOR_ONE_QUERY = 0.3, FEW_FOR_A_BATCH = 0.8  # as shares of the rows
cdef cnp.dtype FLOAT32 = np.dtype(np.float32), INT64 = np.dtype(np.int64)

SIEVES = ("none", "row", "panel", "dot")
cdef pe_sieve_probe probe
cdef bint is_probing = False


def start_probe(forced):
    """For tests: takes the sieve of this name, if any, wherever it fits, and never gives it up."""
    global is_probing
    probe.forced = PE_ANY_SIEVE if forced is None else <pe_sieve><int>SIEVES.index(forced)
    probe.discarded, is_probing = 0, True


def stop_probe():
    """Returns how many pairs of query and row needed no exact score."""
    global is_probing
    is_probing = False
    return probe.discarded


cdef int start_job(
    pe_search *job, cnp.ndarray queries, table, pe_metric metric, cnp.ndarray bias
) except -1:
    describe_rows(table, "table", &job.table)
    describe_reals(queries, "queries", &job.queries)
    if queries.shape[queries.ndim - 1] != job.table.dim:
        raise ValueError(
            f"queries has shape {shape_of(queries)}, but the table's rows have a width of "
            f"{job.table.dim}"
        )
    job.num_ids, job.bias_by_id, job.allowed = job.table.count, False, NULL
    if type(table) is Snapshot:
        job.table.count = (<Snapshot>table).num_slots
        job.bias_by_id = not (<Snapshot>table).has_keys
    cdef int64_t biased = job.num_ids if job.bias_by_id else job.table.count
    if bias is not None and (bias.ndim != 1 or bias.shape[0] != biased):
        raise ValueError(
            f"bias has shape {shape_of(bias)}, but there must be one value for each of the "
            f"table's {biased} rows"
        )
    describe_reals(bias, "bias", &job.bias)
    job.num_queries = queries.shape[0] if queries.ndim == 2 else 1
    job.metric, job.k, job.excluded.kind, job.within = metric, 0, PE_NO_BAG, NULL
    job.tuning, job.probe = active_tuning(), &probe if is_probing else NULL
    return 0


cdef int describe_bags(
    cnp.ndarray ids, cnp.ndarray offsets, str name, int64_t num_queries, pe_row_bags *bags
) except -1:
    describe_ints(ids, name, &bags.ids)
    bags.offsets, bags.size = NULL, 0
    if ids is None or (offsets is None and ids.ndim == 1):
        bags.kind = PE_NO_BAG if ids is None else PE_SHARED_BAG
        return 0
    bags.kind = PE_OWN_BAGS
    cdef int64_t count = ids.shape[0] if offsets is None else offsets.shape[0] - 1
    if count != num_queries:
        raise ValueError(
            f"{name} has {count} bags, but it must have one for each of the {num_queries} "
            "queries, or be 1-D to serve them all"
        )
    if offsets is None:
        bags.size = ids.shape[1]
    else:
        bags.offsets = <int64_t *>offsets.data
    return 0


cdef int finish_job(pe_search *job, bint checks_first) except -1:
    cdef c.pe_outcome outcome
    with nogil:
        outcome = run_search(
            job, active_kernels().search, <pe_runner *>run_without_gil, checks_first
        )
    if outcome.status == c.PE_BAD_INDEX and job.stage == PE_PREPARE_QUERIES:
        raise KernelFault("excluded", outcome.position)
    return check(outcome)


cdef cnp.ndarray score(
    cnp.ndarray queries, table, pe_metric metric, cnp.ndarray bias, cnp.ndarray rows,
    cnp.ndarray offsets, cnp.ndarray out,
):
    cdef pe_search job
    start_job(&job, queries, table, metric, bias)
    describe_bags(rows, offsets, "rows", job.num_queries, &job.candidates)
    cdef bint is_shared = job.candidates.kind != PE_OWN_BAGS
    if queries.ndim == 1 or offsets is not None:
        shape = (num_candidates(&job),)
    else:
        shape = (job.num_queries, num_candidates(&job) if is_shared else job.candidates.size)
    inputs = None if out is None else (queries, table, bias, rows)
    cdef cnp.ndarray result = open_result(out, shape, FLOAT32, inputs, is_shared)
    job.scores = <uint8_t *>result.data
    job.scores_stride = result.strides[0] if is_shared else 0
    finish_job(&job, out is not None)
    return close_result(out, result)


cdef cnp.ndarray listed_if_few(cnp.ndarray allowed, int64_t num_queries):
    """The rows whose bits are set, or None if it is quicker to stream past the others."""
    cdef const uint64_t *words = <uint64_t *>allowed.data
    cdef int64_t at, count = 0, num_words = cnp.PyArray_NBYTES(allowed) // 8
    cdef uint64_t word
    with nogil:
        for at in range(num_words):
            count += count_bits(words[at])
    if count >= (FEW_FOR_ONE_QUERY if num_queries < 4 else FEW_FOR_A_BATCH) * 64 * num_words:
        return None
    cdef cnp.ndarray rows = allocate((count,), INT64)
    cdef int64_t *row = <int64_t *>rows.data
    with nogil:
        for at in range(num_words):
            word = words[at]
            while word:
                row[0] = 64 * at + lowest_bit(word)
                row, word = row + 1, word & (word - 1)
    return rows


cdef cnp.ndarray narrow_job(
    pe_search *job, cnp.ndarray rows, cnp.ndarray offsets, cnp.ndarray exclude,
    cnp.ndarray exclude_offsets, cnp.ndarray allowed,
):
    """Returns the candidates, which must outlive the job."""
    if allowed is not None:
        if cnp.PyArray_NBYTES(allowed) != (job.table.count + 63) // 64 * 8:
            raise ValueError("there must be a bit for each row")
        job.allowed = <uint8_t *>allowed.data
        rows = listed_if_few(allowed, job.num_queries) if rows is None else rows
    describe_bags(rows, offsets, "rows", job.num_queries, &job.candidates)
    describe_bags(exclude, exclude_offsets, "exclude", job.num_queries, &job.excluded)
    return rows


cdef tuple top_k(
    cnp.ndarray queries, table, pe_metric metric, cnp.ndarray bias, k, cnp.ndarray rows,
    cnp.ndarray offsets, cnp.ndarray exclude, cnp.ndarray exclude_offsets, cnp.ndarray allowed,
):
    cdef pe_search job
    start_job(&job, queries, table, metric, bias)
    _held = narrow_job(&job, rows, offsets, exclude, exclude_offsets, allowed)
    if not 1 <= k < 1 << 40:
        raise ValueError(f"k must be at least 1 and below 2**40, not {k}")
    shape = (k,) if queries.ndim == 1 else (job.num_queries, k)
    job.k = k
    refuse_too_large("k is too large: the search and its result", top_k_bytes(&job))
    best_rows, scores = allocate(shape, INT64), allocate(shape, FLOAT32)
    job.best_rows = <int64_t *>best_rows.data
    job.scores, job.scores_stride = <uint8_t *>scores.data, job.k * sizeof(float)
    finish_job(&job, False)
    return scores, best_rows


cdef tuple join_matches(const pe_matches *matches, int64_t num_queries):
    cdef cnp.ndarray offsets = allocate((num_queries + 1,), INT64)
    cdef int64_t *offset = <int64_t *>offsets.data
    cdef int64_t query, at
    offset[0] = 0
    for query in range(num_queries):
        offset[query + 1] = offset[query] + matches[query].count
    cdef cnp.ndarray rows = allocate((offset[num_queries],), INT64)
    cdef cnp.ndarray scores = allocate((offset[num_queries],), FLOAT32)
    with nogil:
        for query in range(num_queries):
            for at in range(matches[query].count):
                (<int64_t *>rows.data)[offset[query] + at] = matches[query].of[at].row
                (<float *>scores.data)[offset[query] + at] = matches[query].of[at].score
    return offsets, rows, scores


cdef tuple within(
    cnp.ndarray queries, table, pe_metric metric, cnp.ndarray bias, cnp.ndarray threshold,
    cnp.ndarray rows, cnp.ndarray offsets, cnp.ndarray exclude, cnp.ndarray exclude_offsets,
    cnp.ndarray allowed, int64_t most,
):
    cdef pe_search job
    cdef pe_within found
    start_job(&job, queries, table, metric, bias)
    _held = narrow_job(&job, rows, offsets, exclude, exclude_offsets, allowed)
    if threshold.ndim and shape_of(threshold) != (job.num_queries,):
        raise ValueError(
            f"threshold has shape {shape_of(threshold)}, but it must be one number, or one for "
            f"each of the {job.num_queries} queries"
        )
    cdef cnp.ndarray thresholds = allocate((job.num_queries,), FLOAT32)
    with np.errstate(over="ignore"):
        thresholds[:] = threshold
    found.thresholds, found.room_left = <float *>thresholds.data, most
    found.matches = <pe_matches *>calloc(job.num_queries + 1, sizeof(pe_matches))
    if not found.matches:
        raise MemoryError
    job.k, job.within = 1, &found
    try:
        finish_job(&job, False)
        return join_matches(found.matches, job.num_queries)
    except MemoryError:
        raise ResultTooLarge(
            "threshold lets through more rows than this machine can hold; "
            "make it stricter, or give fewer queries at a time"
        ) from None
    finally:
        for query in range(job.num_queries):
            free(found.matches[query].of)
        free(found.matches)
