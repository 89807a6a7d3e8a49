/* Chooses how a loop prefetches its rows, by the tables' size, the rows and the tuning record. */
#pragma once

#include "formats/decode.h"
#include "lookup/ids.h"
#include "simd/prefetch.h"

/* What happens to the later row. The sooner one always goes to L1. */
typedef enum {
    ONE_STEP,   /* there is none */
    TWICE,      /* to L1 as well */
    THROUGH_L2, /* to L2 */
    IN_BURSTS,  /* to L2, many wide rows at a time */
    IN_GROUPS,  /* for sequences: the sooner rows are taken several at a time */
} prefetch_schedule;

typedef struct {
    prefetch_schedule schedule;
    int64_t soon, later; /* distances in rows; 0 for no such prefetch */
} prefetch_plan;

/* Wide rows that decode this quickly keep L1's miss queue full. */
PE_INLINE bool decodes_quickly(pe_format format) { return LANES * bits_of(format) >= 128; }

/* For a loop that takes `bytes` of each row. With `may_wait`, it has so few steps that it need not
   prefetch a line that is in L2. */
PE_INLINE prefetch_plan plan_prefetch(const pe_ids *input, const pe_rows *table, int64_t bytes,
                                      bool may_wait) {
    const pe_tuning *tuning = input->tuning;
    const int64_t from_l2 = may_wait ? 0 : tuning->l2_distance;
    if (input->residence == PE_IN_L2) return (prefetch_plan){ONE_STEP, from_l2, 0};
    const bool is_wide = bytes > 2 * LINE;
    const int warm = is_wide ? tuning->wide_warm_distance : tuning->warm_distance;
    if (warm && input->residence == PE_WARM) return (prefetch_plan){ONE_STEP, warm, 0};
    const int direct = is_wide ? tuning->wide_direct_distance : tuning->direct_distance;
    const int64_t later = distance_for(tuning->memory_distance, bytes);
    if (!direct)
        return (prefetch_plan){tuning->prefetch_in_bursts ? IN_BURSTS : THROUGH_L2, from_l2, later};
    /* The same part of every such row falls in the same few sets of L1. */
    if (bytes < table->row_bytes && table->stride % 1024 == 0)
        return (prefetch_plan){THROUGH_L2, tuning->l2_distance, later};
    if (tuning->prefetch_twice && input->residence == PE_IN_MEMORY && table->row_bytes > 2 * LINE &&
        decodes_quickly(table->format))
        return (prefetch_plan){TWICE, later * 3 / 8, later};
    return (prefetch_plan){ONE_STEP, distance_for(direct, bytes), 0};
}
