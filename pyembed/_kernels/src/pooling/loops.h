/* The named loops that pool one tile of a block of bags, and the choice among them. */
#pragma once

#include "lookup/job.h"
#include "lookup/prefetch_plan.h"
#include "lookup/walk.h"
#include "pooling/tiling.h"

enum {
    /* Codes and biases are summed apart and nearly cancel, so they must meet this often. */
    FOLD_ROWS = 16,
    /* With more accumulators than this, a loop's own instructions do not count. */
    FEW_ACCUMULATORS = 8,
    SHORT_BAG_ROWS = 4,     /* on average; up to this, the work for each bag outweighs the rows' */
    SHORT_BAG_COLUMNS = 64, /* wider results are worth prefetching */
    NUM_POOLING_LOOPS = PE_PLAIN_STORES,
};

/* Bags whose rows together are at most BLOCK_ROWS. */
typedef struct {
    const row_address *rows;
    const void *weights;            /* float; for a float64 table, double or NULL */
    const int64_t *ends, *last_end; /* of each bag, counted from rows[0] */
    prefetch_plan prefetch;
    cache_level result_level;
    pe_pooling pooling;
    uint8_t *out;
    int64_t out_stride;
    pe_type out_type; /* that of the accumulators, or half_type_of where can_store_halves */
} block;

/* For a block of one bag and no mean, returns how many rows count. */
typedef int64_t tile_loop(const pe_rows *table, const tile *t, const block *b);

extern tile_loop *const PE_VARIANT(float_loops)[PE_NUM_FORMATS][NUM_POOLING_LOOPS];
extern tile_loop *const PE_VARIANT(scaled_loops)[PE_NUM_FORMATS][NUM_POOLING_LOOPS];

PE_INLINE tile_loop *loop_for(pe_format format, pe_loop loop) {
    return (is_scaled(format) ? PE_VARIANT(scaled_loops) : PE_VARIANT(float_loops))[format][loop];
}

/* Whether a loop is compiled for tiles of this many accumulators. As a constant expression, it
   spares the compiler from inlining bodies that it would then drop, which took most of its time. */
/* clang-format off */
#define HAS_LOOP(loop, format, bits, is_scaled, accumulators)                                      \
    ((loop) == PE_GENERAL_LOOP || (loop) == PE_MAX_LOOP                                            \
         ? (accumulators) <= MOST_ACCUMULATORS(format, (loop) == PE_MAX_LOOP)                      \
     : !WANTS_SPECIAL_LOOPS || (format) == PE_ROW_FP8 || (format) == PE_ROW_F64 ||                 \
       (accumulators) > FEW_ACCUMULATORS ? false                                                   \
     : (loop) == PE_SHORT_BAG_LOOP ? (is_scaled) && (accumulators) * LANES <= SHORT_BAG_COLUMNS    \
     : (loop) != PE_UNWEIGHTED_LOOP || (bits) < 8)
/* clang-format on */

PE_INLINE bool has_loop(pe_loop loop, pe_format format, int64_t chunks) {
    return HAS_LOOP(loop, format, bits_of(format), is_scaled(format), chunks * parts_of(format));
}

/* The 16-bit type that a format's loops can store. */
PE_INLINE pe_type half_type_of(pe_format format) {
    return format == PE_ROW_BF16 ? PE_BF16 : PE_F16;
}

/* Whether rounding in the loop is worth its code. */
PE_INLINE bool has_half_stores(pe_format format, bool max) {
    return HAS_HALF_CONVERSION && !max && format != PE_ROW_FP8 && format != PE_ROW_F64;
}

/* No vector may be cut. */
PE_INLINE bool can_store_halves(const pe_rows *table, bool max) {
    return has_half_stores(table->format, max) && table->dim >= chunk_columns(table->format) &&
           !(table->dim & (parts_of(table->format) - 1));
}

PE_INLINE int64_t num_bags_in(const block *b) { return b->last_end - b->ends + 1; }

PE_INLINE bool has_one_row_each(const block *b) {
    if (*b->last_end != num_bags_in(b)) return false;
    int64_t others = 0;
    for (int64_t i = 0; i < num_bags_in(b); i++) others |= b->ends[i] ^ (i + 1);
    return !others;
}

PE_INLINE bool needs_no_fold(const block *b) {
    _Static_assert(!(FOLD_ROWS & (FOLD_ROWS - 1)), "the lengths are combined bit by bit");
    int64_t lengths = b->ends[0];
    for (int64_t i = 1; i < num_bags_in(b); i++) lengths |= b->ends[i] - b->ends[i - 1];
    return lengths < FOLD_ROWS;
}

/* Each test asks whether a loop pays, whether the widest tile has it, and whether it fits.
 */
PE_INLINE pe_loop choose_loop(const pe_lookup *job, pe_format format, tiling tiles,
                              const block *b) {
    if (b->pooling == PE_MAX) return PE_MAX_LOOP;
    const int64_t chunks = tiles.chunks_each + (tiles.num_larger > 0);
    const bool one_step = b->prefetch.schedule == ONE_STEP;
    const bool short_bags_pay = one_step && job->input.residence <= PE_WARM &&
                                b->result_level == TO_L2 &&
                                *b->last_end <= num_bags_in(b) * SHORT_BAG_ROWS;
    if (wants_loop(job, PE_SHORT_BAG_LOOP, short_bags_pay) &&
        has_loop(PE_SHORT_BAG_LOOP, format, chunks) && b->pooling == PE_SUM &&
        b->out_type == PE_F32 && needs_no_fold(b))
        return PE_SHORT_BAG_LOOP;
    if (wants_loop(job, PE_SINGLE_ROW_LOOP, true) && has_loop(PE_SINGLE_ROW_LOOP, format, chunks) &&
        has_one_row_each(b))
        return PE_SINGLE_ROW_LOOP;
    /* These two prefetch scaled rows in one step, and floats not at all. */
    const bool one_prefetch_pays = one_step && (is_scaled(format) || !b->prefetch.soon);
    if (wants_loop(job, PE_UNWEIGHTED_LOOP, one_prefetch_pays) &&
        has_loop(PE_UNWEIGHTED_LOOP, format, chunks) && !job->weights.data &&
        !job->row_weights.data)
        return PE_UNWEIGHTED_LOOP;
    if (wants_loop(job, PE_ONE_PREFETCH_LOOP, one_prefetch_pays) &&
        has_loop(PE_ONE_PREFETCH_LOOP, format, chunks))
        return PE_ONE_PREFETCH_LOOP;
    return PE_GENERAL_LOOP;
}
