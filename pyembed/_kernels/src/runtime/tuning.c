#include "runtime/tuning.h"

enum { KIB = 1024, MIB = 1024 * KIB };

#define USUAL_CACHES                                                                               \
    .l2_bytes = 512 * KIB, .warm_bytes = 4 * MIB, .l3_bytes = 32 * MIB, .memory_distance = 64,     \
    .l2_distance = 8

static const pe_tuning_record records[PE_NUM_MICROARCHITECTURES] = {
    /* On most processors L2 tracks many more misses than L1 does, so rows go through it. */
    [PE_GENERIC] = {"generic",
                    {USUAL_CACHES, .unprefetched_bits = 32, .prefetch_ids = true,
                     .stream_results = true}},
    /* L2 gains nothing on L1's dozen misses, and one core streams slowly. */
    [PE_SKYLAKE] = {"skylake",
                    {USUAL_CACHES, .direct_distance = 32, .wide_direct_distance = 16,
                     .unprefetched_bits = 32, .prefetch_ids = true, .prefetch_in_groups = true,
                     .prefetch_results = true}},
    /* Bursts gain nothing here, and wide rows do better without the stop at L2. */
    [PE_ZEN_3] = {"zen3",
                  {USUAL_CACHES, .wide_direct_distance = 12, .warm_distance = 16,
                   .wide_warm_distance = 16, .unprefetched_bits = 32, .prefetch_ids = true,
                   .stream_results = true}},
    /* L2 tracks enough misses to take them in bursts. */
    [PE_ZEN_4] = {"zen4",
                  {USUAL_CACHES, .warm_distance = 24, .wide_warm_distance = 12,
                   .unprefetched_bits = 32, .prefetch_ids = true, .prefetch_in_bursts = true,
                   .stream_results = true}},
    /* L1 tracks a hundred misses or more. */
    [PE_ZEN_5] = {"zen5",
                  {USUAL_CACHES, .direct_distance = 96, .wide_direct_distance = 96,
                   .unprefetched_bits = 8, .prefetch_twice = true, .stream_results = true}},
};

const pe_tuning_record *pe_tuning_for(pe_microarchitecture kind) { return &records[kind]; }

bool pe_is_safe_tuning(const pe_tuning *tuning) {
    const int distances[] = {
        tuning->memory_distance,      tuning->l2_distance,   tuning->direct_distance,
        tuning->wide_direct_distance, tuning->warm_distance, tuning->wide_warm_distance,
    };
    for (unsigned i = 0; i < sizeof distances / sizeof *distances; i++)
        if (distances[i] < 0 || distances[i] > PE_MAX_DISTANCE) return false;
    return tuning->memory_distance + PE_BURST_ROWS * tuning->prefetch_in_bursts <= PE_MAX_DISTANCE;
}
