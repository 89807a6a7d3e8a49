/* What stays the same while one segment is pooled, and the way from its loops to the result. */
#pragma once

#include "formats/floats.h"
#include "pooling/loops.h"
#include "pooling/whole_rows.h"

enum {
    BLOCK_BAGS = 1024,
    BUFFERED_BAGS = 32,
    REVISITED_ROWS = 256,  /* in a block whose rows or results must stay in L1 between passes */
    FOLLOWED_BYTES = 2048, /* from this width, a row's next tile is the best thing to prefetch */
    FOLLOWED_ROWS = 64,
    CARRIED_TILES = 32,
};

typedef union {
    float floats[MAX_TILE_COLUMNS];
    double doubles[DOUBLE_COLUMNS];
} tile_sums;

typedef struct {
    tile_sums sums[BUFFERED_BAGS];
    tile_sums carried[CARRIED_TILES];
    union {
        float floats[BLOCK_ROWS];
        double doubles[BLOCK_ROWS];
    } weights;
    int64_t offsets[BLOCK_BAGS], ends[BLOCK_BAGS];
    id_walk walk;
    double staged[PE_MAX_STAGED_COLUMNS + LANES]; /* whole rows, before they are rounded */
} pooling_scratch;

_Static_assert(sizeof(pooling_scratch) <= PE_SCRATCH_BYTES, "scratch is too small");

typedef struct {
    const pe_lookup *job;
    const pe_segment *segment;
    const pe_rows *table;
    pooling_scratch *scratch;
    tiling tiles;
    prefetch_plan prefetch;
    pe_type sum_type;  /* PE_F32, or PE_F64 for such a table */
    pe_type tile_type; /* what tiles become: the result's type, or sum_type if rows are staged */
    bool direct;       /* the loops can store tile_type themselves */
    bool follows_rows;
    int64_t block_rows, block_bags;
} pooler;

PE_INLINE bool stages_rows(const pooler *p) { return p->tile_type != p->job->out_type; }

PE_INLINE pooler pooler_for(const pe_lookup *job, const pe_segment *segment,
                            pooling_scratch *scratch) {
    const pe_rows *table = &segment->feature->rows;
    const pe_format format = table->format;
    const bool max = segment->feature->pooling == PE_MAX;
    pooler p = {.job = job, .segment = segment, .table = table, .scratch = scratch};
    p.tiles = tiling_of(table, max);
    const int64_t count = p.tiles.count;
    const int64_t tile_bytes = count > 1 ? table->row_bytes / count : table->row_bytes;
    const bool may_wait =
        !is_scaled(format) && bits_of(format) >= job->input.tuning->unprefetched_bits;
    p.prefetch = plan_prefetch(&job->input, table, tile_bytes, may_wait);
    p.sum_type = format == PE_ROW_F64 ? PE_F64 : PE_F32;
    p.tile_type = job->normalize ? p.sum_type : job->out_type;
    p.direct = p.tile_type == half_type_of(format) ? can_store_halves(table, max)
                                                   : p.tile_type == PE_F32 && p.sum_type == PE_F32;
    const bool one_pass = p.direct && count == 1;
    p.block_rows = job->input.residence == PE_IN_L2 || one_pass ? BLOCK_ROWS : REVISITED_ROWS;
    /* Only the tiles of AVX2 have been timed. */
    p.follows_rows = LANES == 8 && table->row_bytes >= FOLLOWED_BYTES && format != PE_ROW_F64 &&
                     job->input.residence > PE_WARM;
    if (p.follows_rows) p.block_rows = FOLLOWED_ROWS;
    p.block_bags = p.direct && !job->normalize ? BLOCK_BAGS : BUFFERED_BAGS;
    if (stages_rows(&p))
        p.block_bags = min64(p.block_bags, PE_MAX_STAGED_COLUMNS / max64(table->dim, 1));
    return p;
}

/* Rows of a matrix, from some column on. */
typedef struct {
    uint8_t *first;
    int64_t stride;
} destination;

PE_INLINE destination result_from(const pooler *p, int64_t bag) {
    const pe_segment *segment = p->segment;
    const int64_t sample = segment->first_sample + (bag - segment->first_bag) * segment->copies;
    const int64_t stride = p->job->out_stride, size = size_of(p->job->out_type);
    return (destination){p->job->out + sample * stride + segment->feature->column * size,
                         stride * segment->copies};
}

/* Where a tile goes, for the bags from this one on. */
PE_INLINE destination tile_destination(const pooler *p, int64_t bag, const tile *t) {
    const int size = size_of(p->tile_type);
    destination to = stages_rows(p)
                         ? (destination){(uint8_t *)p->scratch->staged, p->table->dim * size}
                         : result_from(p, bag);
    to.first += t->column * size;
    return to;
}

PE_INLINE void write_sums(const pooler *p, pe_type type, const results *rows) {
    (p->sum_type == PE_F64 ? write_doubles : write_floats)(type, rows);
}

PE_NOINLINE void finish_whole_rows(const pooler *p, int64_t bag, int64_t num_bags) {
    const pe_lookup *job = p->job;
    const destination from = tile_destination(p, bag, &(tile){0}), to = result_from(p, bag);
    const int64_t dim = p->table->dim;
    for (int64_t i = 0; job->normalize && i < num_bags; i++)
        normalize_row(p->sum_type, from.first + i * from.stride, dim);
    if (stages_rows(p))
        write_sums(p, job->out_type,
                   &(results){from.first, from.stride, to.first, to.stride, num_bags, dim});
    for (int64_t i = 0; i < num_bags; i++)
        broadcast_row(to.first + i * to.stride, dim * size_of(job->out_type), job->out_stride,
                      p->segment->copies);
}

/* Once every tile of these bags is written. */
PE_INLINE void finish_rows(const pooler *p, int64_t bag, int64_t num_bags) {
    if (p->job->normalize || p->segment->copies > 1) finish_whole_rows(p, bag, num_bags);
}

static const float float_ones[BLOCK_ROWS] = {[0 ... BLOCK_ROWS - 1] = 1};

/* An id out of range, which the walk will refuse, takes the first row's weight. */
PE_INLINE void apply_row_weights(pe_type as, pe_type type, const pe_lookup *job, const int64_t *ids,
                                 int64_t count, const void *weights, void *to) {
    const pe_vector factors = job->row_weights;
    for (int64_t i = 0; i < count; i++) {
        const int64_t row = (uint64_t)ids[i] < (uint64_t)factors.count ? ids[i] : 0;
        const double factor = load_real(type, factors.data + row * factors.stride);
        if (as == PE_F64)
            ((double *)to)[i] = weights ? ((const double *)weights)[i] * factor : factor;
        else
            ((float *)to)[i] = ((const float *)weights)[i] * (float)factor;
    }
}

PE_NOINLINE const void *times_row_weights(const pooler *p, int64_t begin, int64_t count,
                                          const void *weights) {
    const pe_lookup *job = p->job;
    int64_t *ids = p->scratch->walk.ids; /* the walk keeps nothing there between calls */
    void *to = &p->scratch->weights;
    if (!job->row_weights.count) return weights;
    read_ints(&job->input.ids, begin, count, ids);
    if (p->sum_type == PE_F32 && job->row_weights.type == PE_F32)
        apply_row_weights(PE_F32, PE_F32, job, ids, count, weights, to);
    else
        apply_row_weights(p->sum_type, job->row_weights.type, job, ids, count, weights, to);
    return to;
}

PE_INLINE const void *sample_weights(const pooler *p, int64_t begin, int64_t count) {
    const pe_vector *weights = &p->job->weights;
    if (!weights->data) return p->sum_type == PE_F64 ? NULL : float_ones;
    prefetch_numbers(weights, begin + PE_MAX_DISTANCE, count);
    if (p->sum_type == PE_F32 && is_plain(weights, PE_F32) && (uintptr_t)weights->data % 4 == 0)
        return weights->data + begin * 4;
    read_reals(weights, begin, count, p->sum_type, &p->scratch->weights);
    return &p->scratch->weights;
}

/* Given a block's ends, pooling and out_type, fills in its rows, from the ids at `begin` on. */
PE_INLINE pe_outcome load_block(const pooler *p, int64_t begin, block *b) {
    const int64_t count = *b->last_end;
    b->weights = sample_weights(p, begin, count);
    if (p->job->row_weights.data) b->weights = times_row_weights(p, begin, count, b->weights);
    b->prefetch = p->prefetch;
    b->result_level = p->job->input.tuning->prefetch_results ? TO_L1 : TO_L2;
    return walk_rows(&p->scratch->walk, begin, count, &b->rows);
}

PE_INLINE tile_loop *loop_for_block(const pooler *p, const block *b) {
    const pe_format format = p->table->format;
    return loop_for(format, note_loop(p->job, choose_loop(p->job, format, p->tiles, b)));
}
