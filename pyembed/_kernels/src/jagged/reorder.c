/* Moves segments from [request][feature][candidate] order to [feature][request][candidate].

   One request's candidates for one feature are neighbours on both sides, so they move as one
   run. The few offsets that place a run are read once and bound the copy; the ones inside it are
   only compared, so whatever happens to them later cannot matter. */

#include "jagged/job.h"
#include "runtime/numbers.h"
#include "simd/copy.h"

/* Offsets are 4 or 8 bytes wide; 0 stands for the offsets 0, 1, 2 and so on. */
PE_INLINE int64_t offset_at(int width, const uint8_t *offsets, int64_t at) {
    if (!width) return at;
    return width == 4 ? LOAD_AS(int32_t, offsets + at * 4) : LOAD_AS(int64_t, offsets + at * 8);
}

typedef struct {
    int width;
    const uint8_t *source, *target;
} offset_pair;

/* Checks leave a trace in one of these, which is looked at once for many runs. */
typedef uint32_t trace __attribute__((vector_size(16)));

PE_INLINE trace trace_of(uint64_t wrong) { return (trace){wrong != 0}; }

PE_INLINE pe_status status_of(trace wrong) {
    return wrong[0] | wrong[1] | wrong[2] | wrong[3] ? PE_BAD_OFFSET : PE_OK;
}

/* 32-bit arithmetic is enough for int32 offsets, as the run is known to lie inside the result. */
#define MISMATCHES(vector, o, i, j, shift)                                                         \
    ({                                                                                             \
        const vector begins = LOAD_AS(vector, o.source + 4 * (i));                                 \
        const vector ends = LOAD_AS(vector, o.source + 4 * (i) + 4);                               \
        const vector moved_ends = LOAD_AS(vector, o.target + 4 * (j) + 4);                         \
        ((ends - begins) | ends) >> 31 | (moved_ends ^ (ends + (uint32_t)(shift)));                \
    })

/* Nonzero unless `count` source segments from i on have no negative length and match the target's
   from j on, given that the first offsets are `shift` apart. */
PE_INLINE trace mismatches(offset_pair o, int64_t i, int64_t j, int64_t count, uint64_t shift) {
    if (!o.width) return trace_of(0);
    const bool int32 = o.width == 4;
    if (int32 && count >= 2 * LANES) {
        uvec wrong = MISMATCHES(uvec, o, i + count - LANES, j + count - LANES, shift);
        for (int64_t k = 0; k < count - LANES; k += LANES)
            wrong |= MISMATCHES(uvec, o, i + k, j + k, shift);
        return trace_of(ivec_least(wrong != 0));
    }
    if (int32 && count >= 4) {
        trace wrong = MISMATCHES(trace, o, i + count - 4, j + count - 4, shift);
        for (int64_t k = 0; k < count - 4; k += 4)
            wrong |= MISMATCHES(trace, o, i + k, j + k, shift);
        return wrong;
    }
    uint64_t wrong = 0;
    for (int64_t k = 1; k <= count; k++) {
        const int64_t end = offset_at(o.width, o.source, i + k);
        wrong |= (end < offset_at(o.width, o.source, i + k - 1)) |
                 (offset_at(o.width, o.target, j + k) ^ ((uint64_t)end + shift));
    }
    return trace_of(wrong);
}

/* Nonzero unless `count` target segments from j on, starting at `first`, all have this length. */
PE_INLINE trace other_lengths(offset_pair o, int64_t j, int64_t count, uint64_t first,
                              uint64_t length) {
    if (!o.width) return trace_of(0);
    if (o.width == 4 && count >= LANES) {
        const uvec steps = ((uvec)lane_numbers() + 1) * (uint32_t)length;
        const uint8_t *ends = o.target + 4 * (j + 1);
        uvec due = steps + (uint32_t)first, wrong = {0};
        for (int64_t k = 0; k < count - LANES; k += LANES, due += (uint32_t)length * LANES)
            wrong |= LOAD_AS(uvec, ends + 4 * k) ^ due;
        due = steps + (uint32_t)(first + (count - LANES) * length);
        wrong |= LOAD_AS(uvec, ends + 4 * (count - LANES)) ^ due;
        return trace_of(ivec_least(wrong != 0));
    }
    if (o.width == 4 && count >= 4) {
        const trace due = (trace){1, 2, 3, 4} * (uint32_t)length + (uint32_t)first;
        trace wrong = {0};
        for (int64_t next = 0; next < count; next += 4) {
            const int64_t k = min64(next, count - 4);
            wrong |= LOAD_AS(trace, o.target + 4 * (j + k + 1)) ^ (due + (uint32_t)(k * length));
        }
        return wrong;
    }
    uint64_t wrong = 0;
    for (int64_t k = 1; k <= count; k++)
        wrong |= offset_at(o.width, o.target, j + k) ^ (first + k * length);
    return trace_of(wrong);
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

/* Where a request's segments for a feature start in the source. */
PE_INLINE int64_t first_segment(const pe_reorder *job, int64_t request, int64_t feature) {
    const int64_t first = job->requests[request].first_candidate;
    const int64_t own = job->requests[request + 1].first_candidate - first;
    const int64_t num_shared = job->shared_before[job->num_features];
    const int64_t shared_before = job->shared_before[feature];
    return first * (job->num_features - num_shared) + request * num_shared + shared_before +
           own * (feature - shared_before);
}

enum { FEW_SEGMENTS = sizeof(trace) / 4 };

/* A run of `count` segments for each feature, from source segment i and target segment j on.
   They are `own` segments apart in the source and a batch apart in the target. */
typedef struct {
    int64_t i, j, num_runs, own, count;
} run_series;

/* In a run of a few int32 offsets the checks outweigh the copy, so this loop has fewer. It stops
   at a run that is long, is near the end of an array or may be wrong. Returns how many it moved. */
PE_NOINLINE int64_t move_short_runs(const pe_reorder *job, const pe_request *request,
                                    const run_series *runs, trace *wrong) {
    const int64_t count = runs->count, own = runs->own, batch = job->batch;
    int64_t readable = runs->num_runs;
    while (readable && (runs->i + (readable - 1) * own + FEW_SEGMENTS >= job->source.count ||
                        runs->j + (readable - 1) * batch + FEW_SEGMENTS >= job->target.count))
        readable--;
    const uint64_t size = job->item_bytes, first_item = request->first_item;
    const int64_t fitting = size && size <= SHORT_RUN ? SHORT_RUN / (uint32_t)size : 0;
    const uint64_t num_items = request->num_items, longest = min64(fitting, num_items);
    const uint64_t to_limit = max64(job->out_items - (int64_t)longest, 0);
    const uint8_t *source = job->source.data + 4 * runs->i, *items = request->items;
    const uint8_t *target = job->target.data + 4 * runs->j;
    uint8_t *out = job->out;
    trace signs = {0}, differences = {0};
    int64_t left = readable;
    for (; left; left--, source += 4 * own, target += 4 * batch) {
        const uint64_t begin = pin(LOAD_AS(int32_t, source)), to = pin(LOAD_AS(int32_t, target));
        const uint64_t length = pin(LOAD_AS(int32_t, source + 4 * count)) - begin;
        const uint64_t from = begin - first_item;
        if (unlikely(length > longest || from > num_items - length || to >= to_limit)) break;
        const trace ends = LOAD_AS(trace, source + 4);
        signs |= ends | (ends - LOAD_AS(trace, source));
        differences |= LOAD_AS(trace, target + 4) ^ (ends + (uint32_t)(to - begin));
        copy_bytes(out + to * size, items + from * size, length * size);
    }
    *wrong = (signs >> 31 | differences) & (trace)((trace){0, 1, 2, 3} < (uint32_t)count);
    return readable - left;
}

/* Some of one request's candidates, for neighbouring features that are all broadcast or all not. */
PE_INLINE pe_status move_runs(const pe_reorder *job, offset_pair o, bool shared, int64_t b,
                              span candidates, span features, uint8_t *pattern) {
    const pe_request request = job->requests[b];
    const int64_t first = request.first_candidate,
                  own = job->requests[b + 1].first_candidate - first;
    const int64_t count = candidates.end - candidates.begin, size = job->item_bytes,
                  batch = job->batch;
    const uint64_t out_items = job->out_items;
    const bool uncached = should_prefetch_result(job->tuning, (double)out_items * size);
    uint8_t *out = job->out;
    int64_t i = first_segment(job, b, features.begin) + (shared ? 0 : candidates.begin - first);
    trace wrong = {0};
    const int64_t stop = features.end * batch + candidates.begin;
    int64_t j = features.begin * batch + candidates.begin;
    if (!shared && o.width == 4 && count <= FEW_SEGMENTS) {
        const run_series runs = {i, j, features.end - features.begin, own, count};
        trace found;
        const int64_t moved = move_short_runs(job, &request, &runs, &found);
        i += moved * own, j += moved * batch, wrong = found;
    }
    for (; j < stop; j += batch) {
        const uint64_t begin = pin(offset_at(o.width, o.source, i));
        const uint64_t length = pin(offset_at(o.width, o.source, i + (shared ? 1 : count))) - begin;
        const uint64_t to = pin(offset_at(o.width, o.target, j)), from = begin - request.first_item;
        uint64_t moved = length;
        if (shared && __builtin_mul_overflow(length, (uint64_t)count, &moved)) return PE_BAD_OFFSET;
        if (unlikely(from > (uint64_t)request.num_items || length > request.num_items - from ||
                     to > out_items || moved > out_items - to))
            return PE_BAD_OFFSET;
        if (shared) {
            wrong |= other_lengths(o, j, count, to, length);
            repeat_bytes(out + to * size, request.items + from * size, length * size, count,
                         pattern);
        } else {
            wrong |= mismatches(o, i, j, count, to - begin);
            const uint8_t *items = request.items + from * size;
            const uint64_t next_to = uncached && j + batch < stop
                                         ? (uint64_t)offset_at(o.width, o.target, j + batch)
                                         : to;
            copy_run(
                uncached, out + to * size, items, length * size,
                (next_copy){(uintptr_t)out + next_to * size, (uintptr_t)items + length * size});
        }
        i += shared ? 1 : own;
    }
    return status_of(wrong);
}

PE_INLINE pe_status move_request(const pe_reorder *job, offset_pair o, int64_t b, span candidates,
                                 span features, uint8_t *pattern) {
    const int64_t *before = job->shared_before;
    const int64_t num_shared = before[features.end] - before[features.begin];
    const bool alike = num_shared == 0 || num_shared == features.end - features.begin;
    pe_status status = PE_OK;
    for (span run = {features.begin, 0}; run.begin < features.end && !status; run.begin = run.end) {
        const bool shared = before[run.begin + 1] > before[run.begin];
        run.end = alike ? features.end : run.begin + 1;
        while (run.end < features.end && before[run.end + 1] - before[run.end] == shared) run.end++;
        status = shared ? move_runs(job, o, true, b, candidates, run, pattern)
                        : move_runs(job, o, false, b, candidates, run, pattern);
    }
    return status;
}

/* The segments that fill a feature up to the batch size are empty; as lengths, they are zero. */
PE_INLINE pe_status pad_features(const pe_reorder *job, offset_pair o, span padding,
                                 span features) {
    const int64_t count = padding.end - padding.begin;
    trace wrong = {0};
    for (int64_t f = features.begin; f < features.end && count > 0; f++) {
        const int64_t j = f * job->batch + padding.begin;
        if (!o.width) memset(job->out + j * job->item_bytes, 0, count * job->item_bytes);
        wrong |= other_lengths(o, j, count, offset_at(o.width, o.target, j), 0);
    }
    return status_of(wrong);
}

PE_INLINE pe_status reorder_share(const pe_reorder *job, int width, pe_task task) {
    const offset_pair o = {width, job->source.data, job->target.data};
    span features = {0, job->num_features}, candidates = {0, job->batch};
    span *divided = features.end >= min64(task.count, candidates.end) ? &features : &candidates;
    *divided = share_of(divided->end, task);
    const int64_t real = min64(candidates.end, job->requests[job->num_requests].first_candidate);
    int64_t at = candidates.begin;
    for (int64_t b = request_of(job, at); at < real; b++) {
        const span mine = {at, min64(real, job->requests[b + 1].first_candidate)};
        if (mine.begin == mine.end) continue;
        const pe_status status = move_request(job, o, b, mine, features, task.scratch);
        if (status) return status;
        at = mine.end;
    }
    return pad_features(job, o, (span){at, candidates.end}, features);
}

PE_INLINE bool has_empty_request(const pe_reorder *job) {
    for (int64_t b = 0; b < job->num_requests; b++)
        if (job->requests[b].first_candidate == job->requests[b + 1].first_candidate) return true;
    return false;
}

/* Of a task's share of the items, which are integers of 1, 2, 4 or 8 bytes. */
PE_INLINE bool has_negative_item(const pe_reorder *job, pe_task task) {
    const int size = job->item_bytes;
    const span mine = share_of(job->requests[0].num_items, task);
    const uint8_t *items = job->requests[0].items + mine.begin * size;
    int64_t left = (mine.end - mine.begin) * size;
    bytes seen = {0};
    for (; left >= VEC_BYTES; left -= VEC_BYTES, items += VEC_BYTES) seen |= (bytes)vec_load(items);
    seen |= (bytes)vec_from_f32(short_chunk(items, left));
    uint64_t word = 0;
    PE_UNROLL for (int lane = 0; lane < LANES / 2; lane++) word |= seen[lane];
    for (int bits = 32; bits >= 8 * size; bits /= 2) word |= word << bits;
    return word >> 63;
}

static pe_status reorder_segments(const pe_reorder *job, pe_task task) {
    if (!job->source.data) return reorder_share(job, 0, task);
    /* A request without candidates has broadcast segments that nothing below would look at. */
    const bool broadcasts = job->shared_before[job->num_features];
    if (broadcasts && has_empty_request(job) && !offsets_rise(&job->source, task))
        return PE_BAD_OFFSET;
    return job->source.type == PE_I32 ? reorder_share(job, 4, task) : reorder_share(job, 8, task);
}

static pe_outcome negative_item_in(const pe_reorder *job) {
    const pe_request *all = job->requests;
    int64_t at = 0;
    while (at < all->num_items - 1 && (int8_t)all->items[(at + 1) * job->item_bytes - 1] >= 0) at++;
    return (pe_outcome){PE_BAD_LENGTH, at};
}

PE_INLINE uint64_t length_at(const pe_vector *offsets, int64_t segment) {
    return (uint64_t)int_at(offsets, segment + 1) - (uint64_t)int_at(offsets, segment);
}

/* The loops only note that some offset failed. If the source's rise, one of the target's segments
   has the wrong length. */
static pe_outcome fault_in(const pe_reorder *job, pe_task task) {
    const pe_request *requests = job->requests;
    if (!offsets_rise(&job->source, (pe_task){0, 1, task.scratch}))
        return bad_offset_in(&job->source, INT64_MAX);
    for (int64_t f = 0, j = 0; f < job->num_features; f++) {
        const bool shared = job->shared_before[f + 1] > job->shared_before[f];
        for (int64_t b = 0; b < job->num_requests; b++) {
            const int64_t own = requests[b + 1].first_candidate - requests[b].first_candidate;
            const int64_t i = first_segment(job, b, f);
            for (int64_t k = 0; k < own; k++, j++)
                if (length_at(&job->target, j) != length_at(&job->source, shared ? i : i + k))
                    return (pe_outcome){PE_BAD_LENGTH, j};
        }
        for (; j < (f + 1) * job->batch; j++)
            if (length_at(&job->target, j)) return (pe_outcome){PE_BAD_LENGTH, j};
    }
    return (pe_outcome){PE_BAD_OFFSET, 0}; /* they changed while they were read */
}

pe_outcome PE_VARIANT(reorder)(const void *untyped, pe_task task) {
    const pe_reorder *job = untyped;
    if (job->refuses_negative && has_negative_item(job, task)) return negative_item_in(job);
    return reorder_segments(job, task) ? fault_in(job, task) : PE_DONE;
}
