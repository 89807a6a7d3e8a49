/* The first pass of top_k: which rows of a block are worth an exact score. */
#pragma once

#include "search/block.h"

enum { PANEL_STEPS = PE_MAX_STAGED_WIDTH / 4 };

typedef struct {
    /* For each LANES rows, a vector for each step: four codes of every row, a byte each. */
    bytes panel[SCAN_VECTORS * PANEL_STEPS];
    /* Float rows on their way there. */
    vec decoded[PE_MAX_STAGED_WIDTH / LANES];
    bytes rounded[LANES][PE_MAX_STAGED_WIDTH / VEC_BYTES];
} sieve_memory;

/* Sets the survivors of each of the queries. */
void PE_VARIANT(sieve_block)(const pe_search *job, const row_block *block, const pe_query *queries,
                             int count, sieve_memory *memory, row_set *survivors);
