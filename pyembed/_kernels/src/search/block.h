/* The few rows that search's loops take at a time, and how they prefetch those that follow. */
#pragma once

#include "lookup/prefetch_plan.h"
#include "lookup/walk.h"
#include "search/job.h"
#include "simd/dot.h"

enum {
    SCAN_ROWS = 64, /* so that a set of them is one word */
    GROUP_ROWS = 4, /* read side by side */
    SCAN_VECTORS = SCAN_ROWS / LANES,
    SCAN_GROUPS = SCAN_ROWS / GROUP_ROWS,
    OVERREAD = 2 * VEC_BYTES, /* the longest chunk */
};

typedef uint64_t row_set;

/* A number for each row of a block. Those past its count mean nothing. */
typedef union {
    vec vectors[SCAN_VECTORS];
    float of[SCAN_ROWS];
} row_floats;

typedef struct {
    const row_address *rows; /* valid up to a whole vector, then as many as are prefetched */
    const int64_t *numbers;
    const float *bias; /* readable up to a whole vector; or NULL */
    int64_t lowest;    /* no number is below it */
    int count;
    bool is_streamed; /* the rows are not in the order of their positions */
    bool has_room;    /* OVERREAD bytes after each row belong to the table too */
    prefetch_plan prefetch;
} row_block;

PE_INLINE row_set first_rows(int count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }
PE_INLINE int vectors_in(const row_block *block) { return (block->count + LANES - 1) / LANES; }

PE_INLINE row_block part_of(const row_block *block, int first, int count) {
    row_block part = *block;
    part.rows += first, part.numbers += first, part.count = min64(count, block->count - first);
    if (part.bias) part.bias += first;
    return part;
}

PE_NOINLINE void prefetch_as_planned(const row_block *block, int64_t extent, int first, int count) {
    keep_prefetches();
    const prefetch_plan plan = block->prefetch;
    for (int i = first; i < first + count; i++) {
        if (plan.later) prefetch_row(TO_L2, block->rows[i + plan.later], extent);
        prefetch_row(TO_L1, block->rows[i + plan.soon], extent);
    }
}

/* For a loop that is about to read `count` rows from `first` on. */
PE_INLINE void prefetch_after(const row_block *block, int64_t extent, int first, int count) {
    if (block->prefetch.soon) prefetch_as_planned(block, extent, first, count);
}

/* The scale and bias of each integer row. */
typedef struct {
    row_floats scales, biases;
} row_params;

/* Copies each row's pair of `size` bytes to where unzip_lanes will put it in the row's lane. */
PE_INLINE void gather_pairs(int size, const row_address *rows, int64_t at, uint8_t *pairs) {
    PE_UNROLL for (int r = 0; r < LANES; r++) {
        const int place = r / 2 % 2 * LANES / 2 + r / 4 * 2 + r % 2;
        memcpy(pairs + place * size, row_at(rows[r]) + at, size);
    }
}

PE_NOINLINE void read_params(const pe_rows *table, const row_block *block, row_params *params) {
    const row_address *rows = block->rows;
    const int64_t at = table->params_at;
    const int count = vectors_in(block);
    vec pairs[SCAN_VECTORS][2];
    if (table->format == PE_ROW_INT8_F32) {
        for (int v = 0; v < count; v++) gather_pairs(8, rows + v * LANES, at, (uint8_t *)pairs[v]);
    } else {
        uint8_t halves[SCAN_VECTORS][VEC_BYTES];
        for (int v = 0; v < count; v++) gather_pairs(4, rows + v * LANES, at, halves[v]);
        for (int v = 0; v < count; v++) {
            pairs[v][0] = vec_from_f16(whole_chunk(halves[v]));
            pairs[v][1] = vec_from_f16(whole_chunk(halves[v] + VEC_BYTES / 2));
        }
    }
    for (int v = 0; v < count; v++)
        unzip_lanes(pairs[v][0], pairs[v][1], &params->scales.vectors[v],
                    &params->biases.vectors[v]);
}

/* Clears what fold_quads would read past a block's last group. */
PE_INLINE void pad_groups(const row_block *block, vec *groups) {
    for (int g = ceil_div(block->count, GROUP_ROWS); g % QUADS; g++) groups[g] = (vec){0};
}

/* The column of its chunk that each lane of a decoded part holds. */
PE_INLINE ivec columns_of_part(int parts, int part) {
    static const uint8_t places[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)uvec_from_u8(whole_chunk(places), parts) * parts + part;
}
