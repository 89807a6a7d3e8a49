/* Scores in float32: the values that `score` returns and `top_k` ranks.

   A pair of query and row has one accumulator, which takes the row's vectors in order and is then
   totalled by fold_four and fold_quads. Every path does just that arithmetic, so all give the
   same bits. */
#pragma once

#include "search/block.h"

enum {
    TILE_QUERIES = REGISTER_ACCUMULATORS >= 16 ? 4 : 3,
    LEAST_STAGED_ROWS = 16,
    NARROW_COLUMNS = 8,   /* up to this, totalling lanes would cost more than the products */
    STAGED_FLOATS = 4096, /* narrow rows are staged until they fill half of L1 */
};

/* What the scores of a block need from its rows alone. */
typedef struct {
    row_params params;  /* for the dot product with integer rows */
    row_floats lengths; /* for the cosine */
} row_facts;

/* Rows decoded once for many queries. Narrow ones are transposed, LANES of them at a time. */
typedef struct {
    row_facts facts;
    int64_t width; /* in vectors */
    vec values[LEAST_STAGED_ROWS * PE_MAX_STAGED_WIDTH / LANES];
} staged_rows;

/* A decoded row is whole chunks, which end in zeros. */
PE_INLINE int64_t decoded_vectors(const pe_rows *table) {
    return ceil_div(table->dim, chunk_columns(table->format)) * parts_of(table->format);
}

PE_INLINE int most_staged_rows(const pe_rows *table) {
    const int64_t fitting = STAGED_FLOATS / max64(decoded_vectors(table) * LANES, 1);
    return fitting >= SCAN_ROWS       ? SCAN_ROWS
           : fitting >= SCAN_ROWS / 2 ? SCAN_ROWS / 2
                                      : LEAST_STAGED_ROWS;
}

void PE_VARIANT(score_block)(const pe_search *job, const row_block *block, const pe_query *query,
                             row_floats *scores);

/* With `as_codes`, integer rows are left without their scale and bias. */
void PE_VARIANT(decode_block)(const pe_rows *table, const row_block *block, bool as_codes,
                              vec *values);

void PE_VARIANT(stage_block)(const pe_search *job, const row_block *block, staged_rows *staged);

/* For up to TILE_QUERIES. */
void PE_VARIANT(score_staged)(const pe_search *job, const row_block *block,
                              const staged_rows *staged, pe_query *const *queries, int count,
                              row_floats *scores);

/* Each row against its own one of `queries`, which are valid up to a whole vector. The block has
   at most most_staged_rows. */
void PE_VARIANT(score_pairs)(const pe_search *job, const row_block *block, staged_rows *staged,
                             pe_query *const *queries, row_floats *scores);
