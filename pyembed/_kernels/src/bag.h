/* Pooled lookups: walks a task's bags, checks their offsets and feeds them to the tile kernels.

   A bag's result depends on its own rows alone, never on which bags share its block, so neither
   the number of threads nor the rest of the batch changes a bit of it. */
#ifndef PE_BAG_H
#define PE_BAG_H

#include "plan.h"
#include "results.h"
#include "tiles.h"

enum {
    BLOCK_BAGS = 1024,
    BUFFERED_BAGS = 32,
    REVISITED_ROWS = 256, /* in a block whose rows or results must stay in L1 between passes */
    CARRIED_TILES = 32,
    SHORT_BAG = 4, /* rows on average; up to this, the work for each bag outweighs the rows' */
};

typedef union {
    float floats[MAX_TILE_COLUMNS];
    double doubles[DOUBLE_COLUMNS];
} tile_sums;

typedef struct {
    tile_sums sums[BUFFERED_BAGS];
    tile_sums carried[CARRIED_TILES];
    union {
        float floats[PIECE];
        double doubles[PIECE];
    } weights;
    int64_t offsets[BLOCK_BAGS], ends[BLOCK_BAGS];
    stage stage;
} bag_scratch;

_Static_assert(sizeof(bag_scratch) <= PE_SCRATCH_BYTES, "scratch is too small");

/* What stays the same through one feature. */
typedef struct {
    const pe_lookup *job;
    const pe_feature *feature;
    int64_t number;
    bag_scratch *scratch;
    tile_kernel *kernel;
    tiling plan;
    bool doubles, direct; /* direct: the kernel stores straight into the result */
    lookahead ahead;
    int64_t block_rows;
} pooler;

static const float float_ones[PIECE] = {[0 ... PIECE - 1] = 1};

PE_INLINE const void *weights_for(const pooler *p, int64_t begin, int64_t count) {
    const pe_vector *weights = &p->job->weights;
    if (!weights->data) return p->doubles ? NULL : float_ones;
    if (!p->doubles && is_plain(weights, PE_F32) && (uintptr_t)weights->data % 4 == 0)
        return weights->data + begin * 4;
    read_reals(weights, begin, count, p->doubles ? PE_F64 : PE_F32, &p->scratch->weights);
    return &p->scratch->weights;
}

PE_INLINE pe_status prepare_block(const pooler *p, int64_t begin, int64_t count, block *b) {
    b->weights = weights_for(p, begin, count);
    b->weighted = p->job->weights.data;
    b->ahead = p->ahead;
    b->skipped_rows_count = p->job->padding < 0;
    return stage_rows(&p->scratch->stage, begin, count, &b->rows);
}

PE_INLINE uint8_t *result_of(const pooler *p, int64_t sample, const tile *t) {
    const pe_lookup *job = p->job;
    return job->out + sample * job->out_stride +
           (p->feature->column + t->column) * size_of(job->out_type);
}

PE_INLINE void write_sums(const pooler *p, const results *rows) {
    (p->doubles ? write_doubles : write_floats)(p->job->out_type, rows);
}

PE_INLINE bool has_one_row_each(const int64_t *ends, int64_t num_bags) {
    if (ends[num_bags - 1] != num_bags) return false;
    int64_t others = 0;
    for (int64_t i = 0; i < num_bags; i++) others |= ends[i] ^ (i + 1);
    return !others;
}

PE_INLINE bool has_only_short_bags(const int64_t *ends, int64_t num_bags) {
    _Static_assert(!(FOLD_ROWS & (FOLD_ROWS - 1)), "the lengths are combined bit by bit");
    if (ends[num_bags - 1] > num_bags * SHORT_BAG) return false;
    int64_t lengths = ends[0];
    for (int64_t i = 1; i < num_bags; i++) lengths |= ends[i] - ends[i - 1];
    return lengths < FOLD_ROWS;
}

/* Bags whose rows together fit one piece; their ends are in the scratch. */
PE_INLINE pe_status pool_block(const pooler *p, int64_t sample, int64_t num_bags, int64_t begin) {
    const pe_rows *table = &p->feature->rows;
    const int64_t *ends = p->scratch->ends;
    block b = {.ends = ends, .last_end = ends + num_bags - 1};
    b.one_row_each = has_one_row_each(ends, num_bags);
    b.halves = p->direct && p->job->out_type == PE_F16;
    b.near_results = p->job->core == PE_SHALLOW;
    b.mean = p->feature->pooling == PE_MEAN;
    b.bare = p->job->residence <= PE_WARM && p->ahead.way == ONE_STEP && is_scaled(table->format) &&
             !b.mean && !b.halves && !b.near_results && has_only_short_bags(ends, num_bags);
    const pe_status status = prepare_block(p, begin, *b.last_end, &b);
    if (status) return status;
    for (int64_t visit = 0; visit < p->plan.count; visit++) {
        const tile t = tile_of(table, p->plan, visit);
        uint8_t *out = result_of(p, sample, &t);
        const int64_t stored =
            p->doubles ? 2 * t.width : max64(t.chunks, 1) * chunk_columns(table->format);
        b.sums = p->direct ? out : (uint8_t *)p->scratch->sums;
        b.sums_stride = p->direct ? p->job->out_stride : 4 * stored;
        p->kernel(table, &t, &b);
        if (!p->direct)
            write_sums(
                p, &(results){b.sums, b.sums_stride, out, p->job->out_stride, num_bags, t.width});
    }
    return PE_OK;
}

static void merge_sums(const pooler *p, int64_t width, const tile_sums *piece, tile_sums *total) {
    const bool max = p->feature->pooling == PE_MAX;
    if (p->doubles) {
        for (int64_t c = 0; c < width; c++)
            total->doubles[c] = max ? max_nan(piece->doubles[c], total->doubles[c])
                                    : piece->doubles[c] + total->doubles[c];
        return;
    }
    for (int64_t c = 0; c < width; c += LANES) {
        const vec more = vec_load(piece->floats + c), so_far = vec_load(total->floats + c);
        vec_store(total->floats + c, max ? vec_max_nan(more, so_far) : more + so_far);
    }
}

static void divide_sums(const pooler *p, int64_t width, int64_t divisor, tile_sums *total) {
    for (int64_t c = 0; c < width; c++) {
        if (p->doubles)
            total->doubles[c] /= divisor;
        else
            total->floats[c] /= (float)divisor;
    }
}

/* Pools some tiles of a bag that is longer than one piece, a piece at a time. */
static pe_status pool_pieces(const pooler *p, int64_t sample, span bag, span visits) {
    const pe_rows *table = &p->feature->rows;
    tile_sums *piece = p->scratch->sums, *carried = p->scratch->carried;
    int64_t used = 0;
    for (int64_t begin = bag.begin; begin < bag.end; begin += PIECE) {
        const int64_t count = min64(PIECE, bag.end - begin);
        block b = {.ends = &count, .last_end = &count};
        const pe_status status = prepare_block(p, begin, count, &b);
        if (status) return status;
        int64_t newly_used = 0;
        for (int64_t visit = visits.begin; visit < visits.end; visit++) {
            const tile t = tile_of(table, p->plan, visit);
            tile_sums *total = &carried[visit - visits.begin];
            b.sums = (uint8_t *)(used ? piece : total);
            newly_used = p->kernel(table, &t, &b);
            if (used && newly_used) merge_sums(p, t.width, piece, total);
        }
        used += newly_used;
    }
    const int64_t divisor = p->job->padding < 0 ? bag.end - bag.begin : used;
    for (int64_t visit = visits.begin; visit < visits.end; visit++) {
        const tile t = tile_of(table, p->plan, visit);
        tile_sums *total = &carried[visit - visits.begin];
        if (p->feature->pooling == PE_MEAN && divisor) divide_sums(p, t.width, divisor, total);
        write_sums(p, &(results){total, 0, result_of(p, sample, &t), 0, 1, t.width});
    }
    return PE_OK;
}

/* Very wide rows take several walks over the same ids. */
PE_NOINLINE pe_status pool_long_bag(const pooler *p, int64_t sample, span bag) {
    for (int64_t first = 0;; first += CARRIED_TILES) {
        const span visits = {first, min64(first + CARRIED_TILES, p->plan.count)};
        const pe_status status = pool_pieces(p, sample, bag, visits);
        if (status || visits.end == p->plan.count) return status;
        stage_rewind(&p->scratch->stage, p->number, bag.begin);
    }
}

/* Reads where bags end into the scratch; false unless they rise from `begin` to at most `limit`. */
PE_INLINE bool read_ends(const pe_lookup *job, int64_t bag, int64_t count, int64_t begin,
                         int64_t limit, int64_t *ends) {
    const int64_t stored = count < 4 ? 0 : max64(0, min64(count, job->offsets.count - bag - 1));
    if (stored) read_ints(&job->offsets, bag + 1, stored, ends);
    for (int64_t i = stored; i < count; i++) ends[i] = bag_start(job, bag + 1 + i);
    int64_t falls = ends[0] < begin;
    for (int64_t i = 1; i < count; i++) falls |= ends[i] < ends[i - 1];
    return !falls && ends[count - 1] <= limit;
}

/* How many of `count` bags make the next block; 0 if the first is longer than one piece. */
PE_INLINE int64_t bags_that_fit(const pooler *p, const int64_t *ends, int64_t count,
                                int64_t begin) {
    const int64_t most = p->direct ? count : min64(count, BUFFERED_BAGS);
    if (ends[most - 1] - begin <= p->block_rows) return most;
    int64_t last = 0;
    for (int64_t left = most; left > 1; left -= left / 2)
        last += ends[last + left / 2] - begin <= p->block_rows ? left / 2 : 0;
    return ends[last] - begin <= PIECE ? last + 1 : 0;
}

/* `position` is where the first sample's ids start, and moves to where the last one's end. */
PE_INLINE pe_status pool_feature(const pooler *p, span samples, int64_t *position) {
    const pe_lookup *job = p->job;
    bag_scratch *scratch = p->scratch;
    const int64_t feature_end = job->starts[p->number + 1].position;
    const int64_t limit = min64(feature_end, scratch->stage.end);
    int64_t begin = *position;
    for (int64_t sample = samples.begin; sample < samples.end; sample += BLOCK_BAGS) {
        const int64_t count = min64(BLOCK_BAGS, samples.end - sample);
        const int64_t *ends = scratch->offsets;
        if (!read_ends(job, p->number * job->batch + sample, count, begin, limit, scratch->offsets))
            return PE_BAD_OFFSETS;
        for (int64_t done = 0; done < count;) {
            const int64_t fit = bags_that_fit(p, ends + done, count - done, begin);
            for (int64_t i = 0; i < fit; i++) scratch->ends[i] = ends[done + i] - begin;
            const pe_status status =
                fit ? pool_block(p, sample + done, fit, begin)
                    : pool_long_bag(p, sample + done, (span){begin, ends[done]});
            if (status) return status;
            done += max64(fit, 1);
            begin = ends[done - 1];
        }
    }
    *position = begin;
    return samples.end < job->batch || begin == feature_end ? PE_OK : PE_BAD_OFFSETS;
}

PE_INLINE pooler pooler_for(const pe_lookup *job, int64_t number, bag_scratch *scratch) {
    const pe_feature *feature = &job->features[number];
    const pe_rows *table = &feature->rows;
    const tiling plan = tiling_of(table, feature->pooling == PE_MAX);
    const bool direct = job->out_type == PE_F16
                            ? can_store_halves(table, feature->pooling == PE_MAX)
                            : job->out_type == PE_F32 && table->format != PE_ROW_F64;
    const int64_t tile_bytes = plan.count > 1 ? table->row_bytes / plan.count : table->row_bytes;
    const bool may_wait =
        job->core == PE_DEEP_L1 ? !is_scaled(table->format) : bits_of(table->format) >= 32;
    return (pooler){
        .job = job,
        .feature = feature,
        .number = number,
        .scratch = scratch,
        .kernel = tile_kernels[table->format][feature->pooling == PE_MAX],
        .plan = plan,
        .doubles = table->format == PE_ROW_F64,
        .direct = direct,
        .ahead = lookahead_for(job, table, tile_bytes, may_wait),
        .block_rows =
            job->residence == PE_IN_L2 || (direct && plan.count == 1) ? PIECE : REVISITED_ROWS,
    };
}

static pe_status pooled_lookup(const void *untyped, pe_task task) {
    const pe_lookup *job = untyped;
    const int64_t first = first_bag_of(job, task.index, task.count);
    const int64_t last = first_bag_of(job, task.index + 1, task.count);
    if (first >= last) return PE_OK;
    int64_t number = first ? first / job->batch : 0, position = bag_start(job, first);
    bag_scratch *scratch = task.scratch;
    stage *s = &scratch->stage;
    stage_start(s, job, number, (span){position, bag_start(job, last)});
    if (position < job->starts[number].position || s->end < position || s->end > job->ids.count)
        return PE_BAD_OFFSETS;
    for (; number * job->batch < last; number++) {
        const int64_t base = number * job->batch;
        const span samples = {max64(first - base, 0), min64(last - base, job->batch)};
        const pooler p = pooler_for(job, number, scratch);
        const pe_status status = pool_feature(&p, samples, &position);
        if (status) return status;
    }
    stage_report(s);
    return PE_OK;
}

#endif
