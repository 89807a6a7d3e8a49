/* Chooses how a lookup prefetches its rows, by the tables' size, the rows and the processor. */
#ifndef PE_LOOKAHEAD_H
#define PE_LOOKAHEAD_H

#include "prefetch.h"
#include "rows.h"

/* What is asked of the later row. The sooner one is always asked into L1. */
typedef enum {
    ONE_STEP,
    ASK_TWICE,
    THROUGH_L2,
    SPARING_L1, /* through L2 too, with wide rows in bursts */
} fetching;

typedef struct {
    fetching way;
    int64_t soon, later; /* in rows ahead; 0 for no such request */
} lookahead;

/* Wide rows that decode this quickly fill even a deep L1, which then seems to drop requests. */
PE_INLINE bool may_flood(pe_format format) { return LANES * bits_of(format) >= 128; }

/* For a kernel that takes `bytes` of each row. With `may_wait`, it has so few steps that it can do
   without a request for a line in L2. */
PE_INLINE lookahead lookahead_for(const pe_lookup *job, const pe_rows *table, int64_t bytes,
                                  bool may_wait) {
    const int64_t from_l2 = may_wait ? 0 : CACHED_AHEAD;
    if (job->residence == PE_IN_L2) return (lookahead){ONE_STEP, from_l2, 0};
    if (job->core == PE_DEEP_L2 && job->residence == PE_WARM)
        return (lookahead){ONE_STEP, bytes > 2 * LINE ? WARM_AHEAD / 2 : WARM_AHEAD, 0};
    const int64_t later = rows_ahead(FAR, bytes);
    if (job->core == PE_DEEP_L2) return (lookahead){SPARING_L1, from_l2, later};
    if (job->core == PE_OTHER_CORE) return (lookahead){THROUGH_L2, from_l2, later};
    /* The same part of every such row falls in the same few sets of L1. */
    if (bytes < table->row_bytes && table->stride % 1024 == 0)
        return (lookahead){THROUGH_L2, CACHED_AHEAD, later};
    if (job->core == PE_SHALLOW)
        return (lookahead){ONE_STEP, bytes > 2 * LINE ? SHALLOW_AHEAD / 2 : SHALLOW_AHEAD, 0};
    if (job->residence == PE_IN_MEMORY && table->row_bytes > 2 * LINE && may_flood(table->format))
        return (lookahead){ASK_TWICE, later * 3 / 8, later};
    return (lookahead){ONE_STEP, rows_ahead(NEAR, bytes), 0};
}

#endif
