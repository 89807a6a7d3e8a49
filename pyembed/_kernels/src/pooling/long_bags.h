/* Pools a bag of more than BLOCK_ROWS rows, a block at a time. */
#pragma once

#include "pooling/pooler.h"

static void merge_sums(const pooler *p, int64_t width, const tile_sums *more, tile_sums *total) {
    const bool max = p->segment->feature->pooling == PE_MAX;
    if (p->sum_type == PE_F64) {
        for (int64_t c = 0; c < width; c++)
            total->doubles[c] = max ? max_nan(more->doubles[c], total->doubles[c])
                                    : more->doubles[c] + total->doubles[c];
        return;
    }
    for (int64_t c = 0; c < width; c += LANES) {
        const vec latest = vec_load(more->floats + c), so_far = vec_load(total->floats + c);
        vec_store(total->floats + c, max ? vec_max_nan(latest, so_far) : latest + so_far);
    }
}

static void divide_sums(const pooler *p, int64_t width, int64_t divisor, tile_sums *total) {
    for (int64_t c = 0; c < width; c++) {
        if (p->sum_type == PE_F64)
            total->doubles[c] /= divisor;
        else
            total->floats[c] /= (float)divisor;
    }
}

/* At most CARRIED_TILES tiles of the bag whose ids are at `positions`. */
static pe_outcome pool_some_tiles(const pooler *p, int64_t bag, span positions, span visits) {
    const pe_pooling pooling = p->segment->feature->pooling;
    tile_sums *latest = p->scratch->sums, *carried = p->scratch->carried;
    int64_t used = 0;
    for (int64_t begin = positions.begin; begin < positions.end; begin += BLOCK_ROWS) {
        const int64_t count = min64(BLOCK_ROWS, positions.end - begin);
        block b = {.ends = &count, .last_end = &count, .out_type = p->sum_type};
        b.pooling = pooling == PE_MAX ? PE_MAX : PE_SUM;
        const pe_outcome outcome = load_block(p, begin, &b);
        if (outcome.status) return outcome;
        tile_loop *loop = loop_for_block(p, &b);
        int64_t newly_used = 0;
        for (int64_t visit = visits.begin; visit < visits.end; visit++) {
            const tile t = tile_of(p->table, p->tiles, visit);
            tile_sums *total = &carried[visit - visits.begin];
            b.out = (uint8_t *)(used ? latest : total);
            newly_used = loop(p->table, &t, &b);
            if (used && newly_used) merge_sums(p, t.width, latest, total);
        }
        used += newly_used;
    }
    for (int64_t visit = visits.begin; visit < visits.end; visit++) {
        const tile t = tile_of(p->table, p->tiles, visit);
        tile_sums *total = &carried[visit - visits.begin];
        if (pooling == PE_MEAN && used) divide_sums(p, t.width, used, total);
        const destination to = tile_destination(p, bag, &t);
        write_sums(p, p->tile_type, &(results){total, 0, to.first, 0, 1, t.width});
    }
    return PE_DONE;
}

/* Very wide rows take several walks over the same ids. */
PE_NOINLINE pe_outcome pool_long_bag(const pooler *p, int64_t bag, span positions) {
    for (int64_t first = 0;; first += CARRIED_TILES) {
        const span visits = {first, min64(first + CARRIED_TILES, p->tiles.count)};
        const pe_outcome outcome = pool_some_tiles(p, bag, positions, visits);
        if (outcome.status || visits.end == p->tiles.count) return outcome;
        rewind_walk(&p->scratch->walk, p->segment - p->job->input.segments, positions.begin);
    }
}
