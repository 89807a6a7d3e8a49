/* What is known about a microarchitecture, as data. Tuning never changes a result. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* No loop looks more rows ahead than this, a burst included. */
enum { PE_MAX_DISTANCE = 96, PE_BURST_ROWS = 32 };

/* Distances are in rows ahead of the one being read. A wide row has more than two cache lines. */
typedef struct {
    /* Tables up to these sizes are taken to be in L2, in L3 if the call reads them through, and
       mostly in L3. */
    int64_t l2_bytes, warm_bytes, l3_bytes;

    /* From memory into L2, and from there into L1. */
    int memory_distance, l2_distance;
    /* From memory straight into L1; 0 to go through L2. */
    int direct_distance, wide_direct_distance;
    /* The same for a table that the call brings into L3; 0 to treat it like any other. */
    int warm_distance, wide_warm_distance;
    /* Pooling floats of this many bits or more takes so few steps that it can wait for L2. */
    int unprefetched_bits;

    bool prefetch_ids;
    bool prefetch_in_bursts; /* wide rows into L2, so that their TLB misses overlap */
    bool prefetch_in_groups; /* the same into L1, for rows that are written out one by one */
    bool prefetch_twice;     /* wide floats, for an L1 that drops requests when it is full */
    bool prefetch_results;   /* into L1, ahead of the stores */
    bool stream_results;     /* past the cache, when they are larger than L3 */
} pe_tuning;

typedef enum {
    PE_GENERIC,
    PE_SKYLAKE, /* Intel before Ice Lake */
    PE_ZEN_3,
    PE_ZEN_4, /* Zen 1 and 2 as well */
    PE_ZEN_5,
    PE_NUM_MICROARCHITECTURES,
} pe_microarchitecture;

typedef struct {
    const char *name;
    pe_tuning tuning;
} pe_tuning_record;

const pe_tuning_record *pe_tuning_for(pe_microarchitecture kind);

/* Whether the kernels stay inside their buffers with these distances. */
bool pe_is_safe_tuning(const pe_tuning *tuning);

static inline bool should_prefetch_result(const pe_tuning *tuning, double result_bytes) {
    return tuning->prefetch_results && result_bytes > tuning->l2_bytes;
}
