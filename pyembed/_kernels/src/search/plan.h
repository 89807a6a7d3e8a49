/* Chooses how to search, lays out the memory for a batch of queries, and runs the stages. */
#pragma once

#include <stdlib.h>

#include "search/job.h"

enum {
    WIDEST_CHUNK = 256,         /* the most columns that any sieve reads in one step */
    WIDEST_PART = 16,           /* the most floats in a vector */
    BATCH_COLUMNS = 256 * 1024, /* as bytes, a batch of queries stays in L2 */
    LEAST_BATCH = 16,
    LEAST_SIEVED_ROWS = 2048, /* fewer do not repay rounding a query */
    SIEVED_ROWS_PER_BEST = 32,
    PANEL_QUERIES = 6,        /* this many repay laying integer rows out */
    FLOAT_PANEL_QUERIES = 24, /* and this many, rounding floats as well */
};

PE_INLINE pe_sieve choose_sieve(const pe_search *job) {
    const bool has_codes = is_scaled(job->table.format);
    if (!job->k || job->candidates.kind == PE_OWN_BAGS) return PE_NO_SIEVE;
    if (job->table.dim < 1 || job->table.dim > PE_MAX_STAGED_WIDTH) return PE_NO_SIEVE;
    if (job->probe && job->probe->forced != PE_ANY_SIEVE)
        return job->probe->forced == PE_ROW_SIEVE && !has_codes ? PE_NO_SIEVE : job->probe->forced;
    const int64_t rows = num_candidates(job);
    if (rows < LEAST_SIEVED_ROWS || rows / SIEVED_ROWS_PER_BEST < job->k) return PE_NO_SIEVE;
    if (job->num_queries >= (has_codes ? PANEL_QUERIES : FLOAT_PANEL_QUERIES)) return PE_DOT_SIEVE;
    return has_codes ? PE_ROW_SIEVE : PE_NO_SIEVE;
}

PE_INLINE int64_t most_candidates(const pe_search *job) {
    const pe_row_bags *bags = &job->candidates;
    if (bags->kind != PE_OWN_BAGS) return num_candidates(job);
    int64_t most = 0;
    for (int64_t q = 0; q < job->num_queries; q++)
        most = max64(most, bag_begin(bags, q + 1) - bag_begin(bags, q));
    return most;
}

PE_INLINE int64_t ids_in_batch(const pe_row_bags *bags, span batch) {
    if (bags->kind != PE_OWN_BAGS) return bags->kind == PE_NO_BAG ? 0 : bags->ids.count;
    return bag_begin(bags, batch.end) - bag_begin(bags, batch.begin);
}

/* Points the batch's queries into one block, which it returns for the caller to free. */
static inline void *allocate_batch(pe_search *job) {
    const int64_t count = job->batch.end - job->batch.begin;
    const int bits = bits_of(job->table.format);
    const int64_t step = job->sieve ? WIDEST_CHUNK : WIDEST_PART * (bits < 8 ? 8 / bits : 1);
    const int64_t width = ceil_div(job->table.dim, step) * step;
    const int64_t num_entries = job->capacity + 2 * job->waiting_room;
    const int64_t num_excluded = ids_in_batch(&job->excluded, job->batch);
    /* The odd line keeps queries of a round width out of the same sets of the cache. */
    const double values_bytes = 4 * width | 64, weights_bytes = job->sieve ? width + 64 : 0;
    const double each =
        sizeof(pe_query) + values_bytes + weights_bytes + (double)num_entries * sizeof(pe_entry);
    const double total = 64 + count * each + 2.0 * num_excluded * sizeof(int64_t);
    uint8_t *block = total < 0x1p48 ? malloc((size_t)total) : NULL;
    if (!block) return NULL;
    job->prepared = (pe_query *)(block + (-(uintptr_t)block & 63));
    uint8_t *values = (uint8_t *)(job->prepared + count);
    int8_t *weights = (int8_t *)values + count * (int64_t)values_bytes;
    pe_entry *entries = (pe_entry *)(weights + count * (int64_t)weights_bytes);
    int64_t *slots = (int64_t *)(entries + count * num_entries);
    for (int64_t i = 0; i < count; i++) {
        pe_query *query = job->prepared + i;
        const int64_t number = job->batch.begin + i;
        query->values = (float *)(values + i * (int64_t)values_bytes);
        query->rounded.weights = weights + i * (int64_t)weights_bytes;
        query->best.entries = entries + i * num_entries;
        query->best.excluded = slots;
        query->best.num_slots = 2 * ids_in_batch(&job->excluded, (span){number, number + 1});
        if (job->excluded.kind == PE_OWN_BAGS) slots += query->best.num_slots;
    }
    return block;
}

/* Rough nanoseconds, which only decide how many threads will pay. */
PE_INLINE double search_cost(const pe_search *job) {
    const double queries = job->batch.end - job->batch.begin;
    const double pair = (1 + job->table.dim / 40.0) / (job->sieve ? 3 : 1);
    const double read = job->table.row_bytes / 24.0 + (job->candidates.kind == PE_NO_BAG ? 0 : 2);
    if (job->candidates.kind != PE_OWN_BAGS) return num_candidates(job) * (read + queries * pair);
    return ids_in_batch(&job->candidates, job->batch) * (read + pair);
}

typedef pe_outcome pe_runner(pe_kernel *kernel, const void *job, double cost);

static inline pe_outcome search_batch(pe_search *job, pe_kernel *kernel, pe_runner *run,
                                      bool only_checks) {
    void *memory = allocate_batch(job);
    if (!memory) return (pe_outcome){PE_NO_MEMORY, 0};
    const double queries = job->batch.end - job->batch.begin;
    const double preparing = queries * (20 + job->table.dim * (job->sieve ? 6 : 0.5));
    const double costs[] = {preparing, search_cost(job), queries * (20 + 4.0 * job->k)};
    const pe_search_stage last = only_checks ? PE_PREPARE_QUERIES
                                 : job->k    ? PE_WRITE_BEST
                                             : PE_SCAN_ROWS;
    pe_outcome outcome;
    for (job->stage = PE_PREPARE_QUERIES;; job->stage++) {
        outcome = run(kernel, job, costs[job->stage]);
        if (outcome.status || job->stage == last) break;
    }
    free(memory);
    return outcome;
}

PE_INLINE int64_t batch_size(const pe_search *job) {
    const int64_t fitting = max64(BATCH_COLUMNS / max64(job->table.dim, 1), LEAST_BATCH);
    const int64_t num_batches = ceil_div(job->num_queries, min64(fitting, PE_MAX_BATCH));
    return num_batches ? ceil_div(job->num_queries, num_batches) : 0;
}

PE_INLINE int64_t capacity_of(const pe_search *job) {
    return job->k ? min64(job->k, min64(most_candidates(job), job->table.count)) : 0;
}

/* The result, and the entries that a batch holds on the way to it. */
static inline double top_k_bytes(const pe_search *job) {
    return (double)job->num_queries * job->k * (sizeof(float) + sizeof(int64_t)) +
           1.5 * batch_size(job) * capacity_of(job) * sizeof(pe_entry);
}

/* With `checks_first`, a bad query is found before any score is written. A PE_BAD_INDEX is
   among the excluded rows if the job stops at PE_PREPARE_QUERIES, and else among the candidates. */
static inline pe_outcome run_search(pe_search *job, pe_kernel *kernel, pe_runner *run,
                                    bool checks_first) {
    const int64_t size = batch_size(job);
    job->sieve = choose_sieve(job);
    job->capacity = capacity_of(job);
    job->waiting_room = job->k ? 1 + job->capacity / 4 : 0;
    for (int only_checks = checks_first && size < job->num_queries; only_checks >= 0;
         only_checks--) {
        for (int64_t first = 0; first < job->num_queries; first += size) {
            job->batch = (span){first, min64(first + size, job->num_queries)};
            const pe_outcome outcome = search_batch(job, kernel, run, only_checks);
            if (outcome.status) return outcome;
        }
    }
    return PE_DONE;
}
