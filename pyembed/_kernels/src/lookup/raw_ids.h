/* Turns runs of raw ids into one array of int64 ids for a lookup, through their vocabularies. */
#pragma once

#include "lookup/live_keys.h"

typedef struct {
    pe_keys keys;
    int64_t first;                   /* of the keys that are this run's */
    int64_t position;                /* in the result; the run ends where the next starts */
    const pe_vocabulary *vocabulary; /* without one, the keys are integers and are copied */
    int64_t num_rows;                /* keys with a later row are absent */
    const pe_live_keys *live;        /* in place of a vocabulary; absent keys are then -1 */
    pe_padding_key padding;          /* for those */
    bool goes_to_hash;               /* the lookup has a hashed map for the copies */
} pe_key_run;

typedef struct {
    const pe_key_run *runs; /* num_runs and one that marks the end */
    int64_t num_runs;
    int64_t absent;
    int64_t *ids;
} pe_resolve;

/* Rough nanoseconds for each key, which decide whether threads will pay. */
static inline double key_cost(const pe_key_run *run) {
    if (!run->vocabulary && !run->live) return 0.5;
    const int64_t count = run->live ? run->live->num_ids : run->vocabulary->count;
    return (count > KEYS_IN_CACHE ? 8 : 4) * (run->keys.strings ? 3 : 1);
}

/* As an int64, the largest uint64 is -1, which is pruned and not out of range. Only to a hashed
   map, which never holds it, does that come to the same. */
static inline void copy_ids(const pe_key_run *run, int64_t first, int64_t count, int64_t *ids) {
    read_ints(&run->keys.integers, first, count, ids);
    if (run->keys.integers.type == PE_U64 && !run->goes_to_hash)
        for (int64_t i = 0; i < count; i++) ids[i] = ids[i] == -1 ? INT64_MIN : ids[i];
}

static inline void resolve_run(const pe_key_run *run, int64_t first, int64_t count, int64_t absent,
                               int64_t *ids) {
    if (run->live) {
        find_live_keys(run->live, &run->keys, first, count, &run->padding, ids);
    } else if (run->vocabulary) {
        pe_vocabulary known = *run->vocabulary;
        known.count = min64(known.count, run->num_rows);
        find_keys(&known, &run->keys, first, count, absent, ids);
    } else {
        copy_ids(run, first, count, ids);
    }
}

/* Finds each category of a column once. False if that would not pay, or there is no memory for it.
 */
static inline bool resolve_coded(const pe_key_run *run, int64_t first, int64_t count,
                                 int64_t absent, int64_t *ids) {
    const pe_strings *coded = run->keys.strings;
    if (!coded || !coded->codes || count <= coded->num_entries) return false;
    int64_t *found = malloc(coded->num_entries * sizeof *found);
    if (!found) return false;
    pe_strings entries = *coded;
    entries.codes = NULL, entries.count = coded->num_entries;
    pe_key_run categories = *run;
    categories.keys.strings = &entries, categories.keys.count = entries.count;
    resolve_run(&categories, 0, entries.count, absent, found);
    const int32_t *codes = coded->codes + first;
    for (int64_t i = 0; i < count; i++) ids[i] = found[codes[i]];
    free(found);
    return true;
}

static inline pe_outcome resolve_keys(const void *untyped, pe_task task) {
    const pe_resolve *job = untyped;
    const span mine = share_of(job->runs[job->num_runs].position, task);
    for (const pe_key_run *run = job->runs; run->position < mine.end; run++) {
        const int64_t begin = max64(run->position, mine.begin);
        const int64_t count = min64(run[1].position, mine.end) - begin;
        const int64_t first = run->first + (begin - run->position);
        if (count > 0 && !resolve_coded(run, first, count, job->absent, job->ids + begin))
            resolve_run(run, first, count, job->absent, job->ids + begin);
    }
    return PE_DONE;
}
