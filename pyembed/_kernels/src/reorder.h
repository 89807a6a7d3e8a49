/* Moves segments from [request][feature][candidate] order to [feature][request][candidate].

   One request's candidates for one feature are neighbours on both sides, so they move as one
   run. The few offsets that place a run are read once and bound the copy; the ones inside it are
   only compared, so whatever happens to them later cannot matter. */
#ifndef PE_REORDER_H
#define PE_REORDER_H

#include "copy.h"
#include "numbers.h"

/* Offsets are 4 or 8 bytes wide; 0 stands for the offsets 0, 1, 2 and so on. */
PE_INLINE int64_t offset_at(int width, const uint8_t *offsets, int64_t at) {
    if (!width) return at;
    return width == 4 ? LOAD_AS(int32_t, offsets + at * 4) : LOAD_AS(int64_t, offsets + at * 8);
}

typedef struct {
    int source_width, target_width;
    const uint8_t *source, *target;
} offset_pair;

PE_INLINE ivec int32s_at(const uint8_t *offsets, int64_t at) { return (ivec)vec_load(offsets + at * 4); }

/* Whether `count` source segments from i on have no negative length and match the target's from
   j on, given that the first offsets are `shift` apart. */
PE_INLINE bool lengths_match(offset_pair o, int64_t i, int64_t j, int64_t count, int64_t shift) {
    if (!o.source_width) return true;
    if (o.source_width == 4 && o.target_width == 4 && count >= LANES) {
        ivec wrong = {0};
        for (int64_t next = 0; next < count; next += LANES) {
            const int64_t k = min64(next, count - LANES);
            const ivec end = int32s_at(o.source, i + k + 1);
            wrong |= (end < int32s_at(o.source, i + k)) |
                     ((uvec)int32s_at(o.target, j + k + 1) != (uvec)end + (uint32_t)shift);
        }
        return !ivec_least(wrong);
    }
    if (count < LANES) {
        int64_t begin = offset_at(o.source_width, o.source, i);
        for (int64_t k = 1; k <= count; k++) {
            const int64_t end = offset_at(o.source_width, o.source, i + k);
            if (rarely(end < begin)) return false;
            if (rarely((uint64_t)offset_at(o.target_width, o.target, j + k) != (uint64_t)end + shift))
                return false;
            begin = end;
        }
        return true;
    }
    uint64_t wrong = 0;
    for (int64_t k = 1; k <= count; k++) {
        const int64_t end = offset_at(o.source_width, o.source, i + k);
        wrong |= (end < offset_at(o.source_width, o.source, i + k - 1)) |
                 (offset_at(o.target_width, o.target, j + k) ^ ((uint64_t)end + shift));
    }
    return !wrong;
}

/* Whether `count` target segments from j on, which start at `first`, all have this length. */
PE_INLINE bool lengths_are(offset_pair o, int64_t j, int64_t count, int64_t first, int64_t length) {
    if (!o.target_width) return true;
    if (o.target_width == 4 && count >= LANES) {
        const uvec steps = ((uvec)lane_numbers() + 1) * (uint32_t)length;
        ivec wrong = {0};
        for (int64_t next = 0; next < count; next += LANES) {
            const int64_t k = min64(next, count - LANES);
            wrong |= (uvec)int32s_at(o.target, j + k + 1) != steps + (uint32_t)(first + k * length);
        }
        return !ivec_least(wrong);
    }
    uint64_t wrong = 0, expected = first;
    for (int64_t k = 1; k <= count; k++) {
        expected += length;
        wrong |= offset_at(o.target_width, o.target, j + k) ^ expected;
    }
    return !wrong;
}

/* The request that holds a candidate. */
PE_INLINE int64_t request_of(const pe_reorder *job, int64_t candidate) {
    int64_t low = 0, high = job->num_requests;
    while (candidate && high - low > 1) {
        const int64_t middle = low + (high - low) / 2;
        *(job->requests[middle].first_candidate <= candidate ? &low : &high) = middle;
    }
    return low;
}

PE_INLINE pe_status reorder_feature(const pe_reorder *job, offset_pair o, bool shared, int64_t f,
                                    span candidates, uint8_t *pattern) {
    const int64_t num_shared = job->shared_before[job->num_features];
    const int64_t num_own = job->num_features - num_shared;
    const int64_t shared_before = job->shared_before[f], own_before = f - shared_before;
    const int64_t size = job->item_bytes, out_items = job->out_items, column = f * job->batch;
    const pe_request *requests = job->requests;
    uint8_t *out = job->out;
    int64_t at = candidates.begin;
    int64_t to = pin(offset_at(o.target_width, o.target, column + at));
    if (to < 0 || to > out_items) return PE_BAD_OFFSETS;
    for (int64_t b = request_of(job, at); at < candidates.end; b++) {
        const pe_request *request = &requests[b];
        const int64_t first = request->first_candidate, after = request[1].first_candidate;
        const int64_t count = min64(after, candidates.end) - at;
        const int64_t i = first * num_own + b * num_shared + (after - first) * own_before +
                          shared_before + (shared ? 0 : at - first);
        const int64_t begin = pin(offset_at(o.source_width, o.source, i));
        const int64_t end = pin(offset_at(o.source_width, o.source, i + (shared ? 1 : count)));
        if (rarely(begin < request->first_item || end < begin ||
                     end - request->first_item > request->num_items))
            return PE_BAD_OFFSETS;
        int64_t moved = end - begin;
        if (shared && __builtin_mul_overflow(moved, count, &moved)) return PE_BAD_OFFSETS;
        if (rarely(moved > out_items - to)) return PE_BAD_OFFSETS;
        const uint8_t *from = request->items + (begin - request->first_item) * size;
        if (shared) {
            if (!lengths_are(o, column + at, count, to, end - begin)) return PE_BAD_OFFSETS;
            repeat_bytes(out + to * size, from, (end - begin) * size, count, pattern);
        } else {
            if (!lengths_match(o, i, column + at, count, to - begin)) return PE_BAD_OFFSETS;
            copy_bytes(out + to * size, from, moved * size);
        }
        to += moved;
        at += count;
    }
    return PE_OK;
}

/* The segments that fill a feature up to the batch size are empty; as lengths, they are zero. */
PE_INLINE pe_status pad_feature(const pe_reorder *job, offset_pair o, int64_t f, span padding) {
    const int64_t j = f * job->batch + padding.begin, count = padding.end - padding.begin;
    if (!o.target_width) memset(job->out + j * job->item_bytes, 0, count * job->item_bytes);
    return lengths_are(o, j, count, offset_at(o.target_width, o.target, j), 0) ? PE_OK : PE_BAD_OFFSETS;
}

PE_INLINE pe_status reorder_share(const pe_reorder *job, int source_width, int target_width,
                                  pe_task task) {
    const offset_pair o = {source_width, target_width, job->source.data, job->target.data};
    const int64_t num_candidates = job->requests[job->num_requests].first_candidate;
    const span mine = share_of(job->num_features * job->batch, task);
    pe_status status = PE_OK;
    if (mine.begin == mine.end) return status;
    for (int64_t f = mine.begin / job->batch; f * job->batch < mine.end && !status; f++) {
        const int64_t begin = max64(mine.begin - f * job->batch, 0);
        const int64_t end = min64(mine.end - f * job->batch, job->batch);
        const span real = {begin, min64(end, num_candidates)};
        status = job->shared_before[f + 1] > job->shared_before[f]
                     ? reorder_feature(job, o, true, f, real, task.scratch)
                     : reorder_feature(job, o, false, f, real, task.scratch);
        if (!status && end > num_candidates)
            status = pad_feature(job, o, f, (span){max64(begin, num_candidates), end});
    }
    return status;
}

static pe_status reorder_segments(const void *untyped, pe_task task) {
    const pe_reorder *job = untyped;
    if (!job->source.data) return reorder_share(job, 0, 0, task);
    /* A request without candidates has broadcast segments that nothing below would look at. */
    const bool broadcasts = job->shared_before[job->num_features];
    if (broadcasts && !offsets_rise(&job->source, task)) return PE_BAD_OFFSETS;
    if (job->source.type == PE_I32)
        return job->target.type == PE_I32 ? reorder_share(job, 4, 4, task) : reorder_share(job, 4, 8, task);
    return job->target.type == PE_I32 ? reorder_share(job, 8, 4, task) : reorder_share(job, 8, 8, task);
}

#endif
