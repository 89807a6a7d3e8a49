/* Helpers for segments of varying length: offsets, padding and splitting ids by owner. */

#include "formats/floats.h"
#include "jagged/job.h"
#include "simd/copy.h"

/* This and the next are false if a length is negative or the total overflows. */
PE_INLINE bool accumulate(pe_type from, pe_type to, const pe_cumsum *job, int64_t *buffer) {
    const pe_vector lengths = job->lengths;
    const uint64_t limit = to == PE_I32 ? INT32_MAX : INT64_MAX;
    uint8_t *out = job->offsets;
    uint64_t total = 0;
    memset(out, 0, size_of(to));
    for (int64_t at = 0; at < lengths.count; at += INT_BATCH) {
        const int64_t count = min64(INT_BATCH, lengths.count - at);
        const bool in_place = from == PE_I32 || is_plain(&lengths, from);
        if (!in_place) read_ints(&lengths, at, count, buffer);
        const uint8_t *next =
            in_place ? lengths.data + at * size_of(from) : (const uint8_t *)buffer;
        /* A negative length sets the top bit, and so does a total on its way to wrapping. */
        uint64_t seen = 0;
        _Pragma("GCC unroll 8") for (int64_t i = 0; i < count; i++) {
            const int64_t length = load_int(from, next + i * size_of(from));
            total += length;
            seen |= from == PE_I64 ? total | length : (uint64_t)length;
            memcpy(out + (at + i + 1) * size_of(to), &total, size_of(to));
        }
        if ((seen | total) > limit) return false;
    }
    return true;
}

/* Each total is the one four places back plus the last four lengths, which takes no shuffle. */
static bool accumulate_int32(const pe_cumsum *job) {
    typedef uint32_t four __attribute__((vector_size(16)));
    const uint8_t *lengths = job->lengths.data;
    const int64_t count = job->lengths.count;
    uint8_t *ends = (uint8_t *)job->offsets + 4;
    memset(job->offsets, 0, 4);
    four signs = LOAD_AS(four, lengths), totals = signs;
    for (int lane = 1; lane < 4; lane++) totals[lane] += totals[lane - 1];
    /* The first total past the limit sets its top bit, as a negative length does. */
    int64_t at = 0;
    for (;;) {
        signs |= totals;
        memcpy(ends + 4 * at, &totals, sizeof totals);
        if ((at += 4) > count - 4) break;
        const uint8_t *next = lengths + 4 * at;
        const four latest = LOAD_AS(four, next);
        signs |= latest;
        totals +=
            latest + LOAD_AS(four, next - 4) + (LOAD_AS(four, next - 8) + LOAD_AS(four, next - 12));
    }
    uint32_t total = totals[3], sign = signs[0] | signs[1] | signs[2] | signs[3];
    for (; at < count; at++) {
        const uint32_t length = LOAD_AS(uint32_t, lengths + 4 * at);
        total += length;
        sign |= length | total;
        memcpy(ends + 4 * at, &total, 4);
    }
    return !(sign >> 31);
}

/* The loops only note that some length failed. */
static pe_outcome bad_length_in(const pe_cumsum *job) {
    uint64_t room = job->type == PE_I32 ? INT32_MAX : INT64_MAX;
    int64_t at = 0;
    for (; at < job->lengths.count - 1; at++) {
        const uint64_t length = int_at(&job->lengths, at);
        if (length > room) break;
        room -= length;
    }
    return (pe_outcome){PE_BAD_LENGTH, at};
}

/* One task: each total needs the one before. */
pe_outcome PE_VARIANT(cumsum)(const void *untyped, pe_task task) {
    const pe_cumsum *job = untyped;
    bool fits;
    if (is_plain(&job->lengths, PE_I32) && job->lengths.count >= 4)
        fits = job->type == PE_I32 ? accumulate_int32(job) : accumulate(PE_I32, PE_I64, job, NULL);
    else
        fits = job->type == PE_I32 ? accumulate(PE_I64, PE_I32, job, task.scratch)
                                   : accumulate(PE_I64, PE_I64, job, task.scratch);
    return fits ? PE_DONE : bad_length_in(job);
}

/* A segment that is longer than the padded row it should come from is a PE_BAD_LENGTH. */
pe_outcome PE_VARIANT(pad)(const void *untyped, pe_task task) {
    const pe_pad job = *(const pe_pad *)untyped;
    const span mine = share_of(job.offsets.count - 1, task);
    const int64_t size = job.item_bytes, row_bytes = job.max_length * size;
    uint8_t *filler = task.scratch;
    int64_t filler_bytes = 0;
    for (; job.padding && filler_bytes < min64(row_bytes, PATTERN_BYTES);
         filler_bytes += job.padding_bytes)
        copy_bytes(filler + filler_bytes, job.padding, job.padding_bytes);
    const bool uncached = should_prefetch_result(job.tuning, (double)job.offsets.count * row_bytes);
    int64_t begin = int_at(&job.offsets, mine.begin);
    const pe_vector *offsets = &((const pe_pad *)untyped)->offsets;
    if (begin < 0) return bad_offset_in(offsets, job.num_items);
    for (int64_t segment = mine.begin; segment < mine.end; segment++) {
        const int64_t end = int_at(&job.offsets, segment + 1);
        if (!job.padding && end > begin && end - begin > job.max_length)
            return (pe_outcome){PE_BAD_LENGTH, segment};
        if (end < begin || end > job.num_items) return bad_offset_in(offsets, job.num_items);
        uint8_t *row = job.padded + segment * row_bytes;
        const int64_t kept = min64(end - begin, job.max_length) * size;
        const uint64_t next_items = (uintptr_t)job.jagged + end * size;
        if (job.padding) {
            copy_run(uncached, row, job.jagged + begin * size, kept,
                     (next_copy){(uintptr_t)row + kept, next_items});
            for (int64_t at = kept; at < row_bytes; at += filler_bytes) {
                const int64_t count = min64(filler_bytes, row_bytes - at);
                copy_run(uncached, row + at, filler, count,
                         (next_copy){(uintptr_t)row + at + count, next_items});
            }
        } else {
            copy_run(uncached, job.jagged + begin * size, row, kept,
                     (next_copy){next_items, (uintptr_t)row + row_bytes});
        }
        begin = end;
    }
    return PE_DONE;
}

/* Counts each owner's ids, or with `moving` puts them in their places. Drops the pruned id, -1. */
PE_INLINE pe_outcome visit_ids(const pe_bucketize *job, bool moving) {
    const int64_t num_bags = job->num_features * job->batch;
    int64_t *next = job->cursors, *limits = job->cursors + job->num_owners, at = 0;
    for (int64_t bag = 0; bag < num_bags; bag++) {
        const pe_split split = job->splits[bag / job->batch];
        const int64_t end = int_at(&job->offsets, bag + 1);
        if (end < at || end > job->ids.count) return bad_offset_in(&job->offsets, job->ids.count);
        for (; at < end; at++) {
            const int64_t id = int_at(&job->ids, at);
            if (id == -1 && job->ids.type != PE_U64) continue;
            if (id < 0 || id >= split.num_rows) return (pe_outcome){PE_BAD_INDEX, at};
            const int64_t part = id / split.block_rows, owner = split.first_owner + part;
            if (!moving) {
                job->lengths[owner * num_bags + bag]++;
                limits[owner]++;
                continue;
            }
            /* Only ids that changed since they were counted can overrun. */
            if (next[owner] == limits[owner]) return (pe_outcome){PE_BAD_INDEX, at};
            if (job->weights.data)
                job->local_weights[next[owner]] =
                    (float)load_real(job->weights.type, address_of(&job->weights, at));
            job->local_ids[next[owner]++] = id - part * split.block_rows;
        }
    }
    return at == job->ids.count && int_at(&job->offsets, 0) == 0
               ? PE_DONE
               : bad_offset_in(&job->offsets, job->ids.count);
}

/* One task. */
pe_outcome PE_VARIANT(bucketize)(const void *untyped, pe_task task) {
    (void)task;
    const pe_bucketize *job = untyped;
    memset(job->lengths, 0, job->num_owners * job->num_features * job->batch * sizeof(int64_t));
    memset(job->cursors, 0, 2 * job->num_owners * sizeof(int64_t));
    const pe_outcome counted = visit_ids(job, false);
    if (counted.status) return counted;
    int64_t *next = job->cursors, *limits = job->cursors + job->num_owners;
    for (int64_t owner = 1; owner < job->num_owners; owner++) {
        next[owner] = limits[owner - 1];
        limits[owner] += next[owner];
    }
    return visit_ids(job, true);
}
