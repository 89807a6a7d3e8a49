/* Pooled lookups: checks a task's offsets, cuts its bags into blocks and runs the loops on them.

   A bag's result depends on its own rows alone, never on which bags share its block, so neither
   the number of threads nor the rest of the batch changes a bit of it. */
#include "lookup/plan.h"
#include "pooling/long_bags.h"
#include "pooling/pooler.h"

/* While a loop reads one tile of its rows, it fetches the next tile of the same rows, or else the
   first of the next block. The hardware then sees each row as a stream. A distance of 0 is none. */
PE_INLINE void prefetch_next_pass(const pooler *p, int64_t visit, tile *t, block *b) {
    const bool is_last = visit + 1 == p->tiles.count;
    const tile next = tile_of(p->table, p->tiles, is_last ? 0 : visit + 1);
    t->fetch_at = next.fetch_at, t->fetch_last = next.fetch_last;
    b->prefetch = (prefetch_plan){ONE_STEP, is_last ? min64(*b->last_end, PE_MAX_DISTANCE) : 1, 0};
}

/* The bags' ends are in the scratch, and their ids start at `begin`. */
PE_INLINE pe_outcome pool_block(const pooler *p, int64_t bag, int64_t num_bags, int64_t begin) {
    const int64_t *ends = p->scratch->ends;
    block b = {.ends = ends, .last_end = ends + num_bags - 1};
    b.pooling = p->segment->feature->pooling;
    b.out_type = p->direct ? p->tile_type : p->sum_type;
    const pe_outcome outcome = load_block(p, begin, &b);
    if (outcome.status) return outcome;
    tile_loop *loop = loop_for_block(p, &b);
    for (int64_t visit = 0; visit < p->tiles.count; visit++) {
        tile t = tile_of(p->table, p->tiles, visit);
        if (p->follows_rows) prefetch_next_pass(p, visit, &t, &b);
        const destination to = tile_destination(p, bag, &t);
        const int64_t buffered_bytes =
            p->sum_type == PE_F64 ? 8 * t.width
                                  : 4 * max64(t.chunks, 1) * chunk_columns(p->table->format);
        b.out = p->direct ? to.first : (uint8_t *)p->scratch->sums;
        b.out_stride = p->direct ? to.stride : buffered_bytes;
        loop(p->table, &t, &b);
        if (!p->direct)
            write_sums(p, p->tile_type,
                       &(results){b.out, b.out_stride, to.first, to.stride, num_bags, t.width});
    }
    return PE_DONE;
}

/* Reads where bags end; false unless they rise from `begin` to at most `limit`. */
PE_INLINE bool read_ends(const pe_lookup *job, int64_t bag, int64_t count, int64_t begin,
                         int64_t limit, int64_t *ends) {
    const int64_t stored = count < 4 ? 0 : max64(0, min64(count, job->offsets.count - bag - 1));
    if (stored) read_ints(&job->offsets, bag + 1, stored, ends);
    for (int64_t i = stored; i < count; i++) ends[i] = bag_start(job, bag + 1 + i);
    int64_t falls = ends[0] < begin;
    for (int64_t i = 1; i < count; i++) falls |= ends[i] < ends[i - 1];
    return !falls && ends[count - 1] <= limit;
}

/* How many of `count` bags make the next block; 0 if the first is too long for one. */
PE_INLINE int64_t bags_that_fit(const pooler *p, const int64_t *ends, int64_t count,
                                int64_t begin) {
    const int64_t most = min64(count, p->block_bags);
    if (ends[most - 1] - begin <= p->block_rows) return most;
    int64_t last = 0;
    for (int64_t left = most; left > 1; left -= left / 2)
        last += ends[last + left / 2] - begin <= p->block_rows ? left / 2 : 0;
    return ends[last] - begin <= BLOCK_ROWS ? last + 1 : 0;
}

/* `position` is where the first bag's ids start, and moves to where the last one's end. */
PE_INLINE pe_outcome pool_segment(const pooler *p, span bags, int64_t *position) {
    pooling_scratch *scratch = p->scratch;
    const pe_segment *next = p->segment + 1;
    const int64_t limit = min64(next->position, scratch->walk.end);
    int64_t begin = *position;
    for (int64_t first = bags.begin; first < bags.end; first += BLOCK_BAGS) {
        const int64_t count = min64(BLOCK_BAGS, bags.end - first), *ends = scratch->offsets;
        if (!read_ends(p->job, first, count, begin, limit, scratch->offsets))
            return bad_offset_of(p->job);
        for (int64_t done = 0; done < count;) {
            const int64_t fit = bags_that_fit(p, ends + done, count - done, begin);
            for (int64_t i = 0; i < fit; i++) scratch->ends[i] = ends[done + i] - begin;
            const pe_outcome outcome =
                fit ? pool_block(p, first + done, fit, begin)
                    : pool_long_bag(p, first + done, (span){begin, ends[done]});
            if (outcome.status) return outcome;
            finish_rows(p, first + done, max64(fit, 1));
            done += max64(fit, 1);
            begin = ends[done - 1];
        }
    }
    *position = begin;
    return bags.end < next->first_bag || begin == next->position ? PE_DONE : bad_offset_of(p->job);
}

pe_outcome PE_VARIANT(pooling)(const void *untyped, pe_task task) {
    const pe_lookup *job = untyped;
    const bag_place first = first_bag_of(job, task.index, task.count);
    const int64_t stop = first_bag_of(job, task.index + 1, task.count).bag;
    if (first.bag >= stop) return PE_DONE;
    const pe_segment *segment = job->input.segments + first.segment;
    const span positions = {bag_start(job, first.bag), bag_start(job, stop)};
    if (positions.begin < segment->position || positions.end < positions.begin ||
        positions.end > job->input.ids.count)
        return bad_offset_of(job);
    pooling_scratch *scratch = task.scratch;
    start_walk(&scratch->walk, &job->input, first.segment, positions);
    for (int64_t position = positions.begin; segment->first_bag < stop; segment++) {
        const span bags = {max64(first.bag, segment->first_bag), min64(stop, segment[1].first_bag)};
        const pooler p = pooler_for(job, segment, scratch);
        const pe_outcome outcome = pool_segment(&p, bags, &position);
        if (outcome.status) return outcome;
    }
    return PE_DONE;
}
