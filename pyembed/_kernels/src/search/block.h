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
    STREAM_DISTANCE = 4096,   /* bytes */
};

typedef uint64_t row_set;

/* A number for each row of a block. Those past its count mean nothing. */
typedef union {
    vec vectors[SCAN_VECTORS];
    float of[SCAN_ROWS];
} row_floats;

typedef struct {
    const row_address *rows; /* whole groups are readable, and as many more as are prefetched */
    const int64_t *numbers;
    const float *bias; /* readable up to a whole vector; or NULL */
    int count;
    bool is_ascending;
    bool is_stream; /* the rows follow each other closely in memory */
    bool has_room;  /* OVERREAD bytes after each row belong to the table too */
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

/* Past the count, the last row stands in. */
PE_INLINE const uint8_t *row_in(const row_block *block, int i) {
    return row_at(block->rows[i < block->count ? i : block->count - 1]);
}

/* A stream is prefetched a little at every step of a loop, and other rows whole, before it. */
typedef struct {
    uint64_t next, moves; /* `moves` is all ones or none */
} stream_ahead;

/* For a loop that is about to read `count` rows from `first` on. */
PE_INLINE stream_ahead prefetch_rows(const row_block *block, const pe_rows *table, int first,
                                     int count) {
    const row_address *rows = block->rows + first;
    if (block->is_stream) {
        const int64_t length = count * table->stride;
        const uint64_t next = rows[0] + max64(STREAM_DISTANCE, length);
        prefetch(TO_L1, next + length - 1);
        return (stream_ahead){next, ~0ull};
    }
    for (int i = 0; i < count && block->prefetch.soon; i++) {
        if (block->prefetch.later)
            prefetch_row(TO_L2, rows[i + block->prefetch.later], table->row_bytes);
        prefetch_row(TO_L1, rows[i + block->prefetch.soon], table->row_bytes);
    }
    return (stream_ahead){rows[0], 0};
}

PE_INLINE void prefetch_stream(stream_ahead *ahead, int bytes) {
    PE_UNROLL for (int at = 0; at < bytes; at += LINE) prefetch(TO_L1, ahead->next + at);
    ahead->next += bytes & ahead->moves;
}

/* The scale and bias of each integer row. */
typedef struct {
    row_floats scales, biases;
} row_params;

PE_INLINE void read_params(const pe_rows *table, const row_block *block, row_params *params) {
    const int64_t at = table->params_at;
    const int count = vectors_in(block) * LANES;
    if (table->format == PE_ROW_INT8_F32) {
        for (int i = 0; i < count; i++) {
            params->scales.of[i] = LOAD_AS(float, row_in(block, i) + at);
            params->biases.of[i] = LOAD_AS(float, row_in(block, i) + at + 4);
        }
        return;
    }
    uint16_t scales[SCAN_ROWS], biases[SCAN_ROWS];
    for (int i = 0; i < count; i++) {
        scales[i] = LOAD_AS(uint16_t, row_in(block, i) + at);
        biases[i] = LOAD_AS(uint16_t, row_in(block, i) + at + 2);
    }
    for (int v = 0; v < count / LANES; v++) {
        params->scales.vectors[v] = vec_from_f16(whole_chunk(scales + v * LANES));
        params->biases.vectors[v] = vec_from_f16(whole_chunk(biases + v * LANES));
    }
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
