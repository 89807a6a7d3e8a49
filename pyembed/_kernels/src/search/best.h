/* Keeps each query's best rows. Entries have one total order, so the outcome does not depend on
   the order in which they are offered, or on the thread that offers them. */
#pragma once

#include "search/block.h"

PE_INLINE float key_sign(pe_metric metric) { return metric == PE_L2 ? -1 : 1; }

PE_INLINE float bar_of(const pe_query *query) {
    float bar;
    __atomic_load(&query->bar, &bar, __ATOMIC_RELAXED);
    return bar;
}

/* The slot that holds an excluded row, or else the empty one where it would go. */
PE_INLINE int64_t *slot_for(const pe_best *best, int64_t row) {
    const uint64_t golden = 0x9e3779b97f4a7c15, once = row * golden;
    const uint64_t hash = (once ^ once >> 32) * golden;
    int64_t slot = (unsigned __int128)hash * (uint64_t)best->num_slots >> 64;
    while (best->excluded[slot] != row && best->excluded[slot] >= 0)
        slot = slot + 1 < best->num_slots ? slot + 1 : 0;
    return best->excluded + slot;
}

/* Offers some rows of a block, with their keys. */
void PE_VARIANT(offer_rows)(const pe_search *job, pe_query *query, const row_block *block,
                            const row_floats *keys, row_set offered);

pe_outcome PE_VARIANT(write_best)(const pe_search *job, pe_task task);

PE_INLINE row_set rows_reaching(const row_block *block, const row_floats *keys, float bar,
                                bool strictly) {
    row_set rows = 0;
    for (int v = 0, count = vectors_in(block); v < count; v++)
        rows |= lane_bits(strictly ? keys->vectors[v] > bar : keys->vectors[v] >= bar) << v * LANES;
    return rows & first_rows(block->count);
}

/* Turns the scores into keys. A NaN reaches no bar, so it is never kept. */
PE_INLINE void keep_best(const pe_search *job, pe_query *query, const row_block *block,
                         row_floats *scores) {
    for (int v = 0; v < vectors_in(block) && key_sign(job->metric) < 0; v++)
        scores->vectors[v] = -scores->vectors[v];
    const row_set offered = rows_reaching(block, scores, bar_of(query), false);
    if (offered) PE_VARIANT(offer_rows)(job, query, block, scores, offered);
}
