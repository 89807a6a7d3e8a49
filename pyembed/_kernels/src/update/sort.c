/* A radix sort of keys, on no more bits than the row numbers have. It is stable, and sources are
   numbered in the order of the batch, so a row's keys stay in that order. */
#include "simd/isa.h"
#include "update/job.h"

enum { FEW_KEYS = 24, SCRATCH_KEYS = 56 * 1024 };

typedef struct {
    int64_t counts[1 << PE_DIGIT_BITS], places[1 << PE_DIGIT_BITS];
    uint64_t keys[SCRATCH_KEYS];
} sort_scratch;

_Static_assert(sizeof(sort_scratch) <= PE_SCRATCH_BYTES, "scratch is too small");

static void sort_by_insertion(uint64_t *keys, int64_t count) {
    for (int64_t next = 1; next < count; next++) {
        const uint64_t key = keys[next];
        int64_t at = next;
        for (; at && keys[at - 1] > key; at--) keys[at] = keys[at - 1];
        keys[at] = key;
    }
}

PE_INLINE void count_digits(const uint64_t *restrict keys, span range, int shift, int bits,
                            int64_t *restrict counts) {
    const uint64_t mask = (1u << bits) - 1;
    memset(counts, 0, sizeof *counts << bits);
    for (int64_t at = range.begin; at < range.end; at++) counts[keys[at] >> shift & mask]++;
}

/* With `next_counts`, it counts the digit of the next pass on the way. */
PE_INLINE void move_by_digit(const uint64_t *restrict keys, span range, int shift, int bits,
                             int64_t *restrict places, uint64_t *restrict to,
                             int64_t *restrict next_counts) {
    const uint64_t mask = (1u << bits) - 1;
    if (next_counts) memset(next_counts, 0, sizeof *next_counts << bits);
    for (int64_t at = range.begin; at < range.end; at++) {
        const uint64_t key = keys[at], digits = key >> shift;
        to[places[digits & mask]++] = key;
        if (next_counts) next_counts[digits >> bits & mask]++;
    }
}

static void sort_alone(pe_target *target, int source_bits, sort_scratch *scratch) {
    if (target->num_keys <= FEW_KEYS) return sort_by_insertion(target->keys, target->num_keys);
    const int bits = digit_bits_for(target), end = source_bits + target->row_bits;
    const span all = {0, target->num_keys};
    /* The scratch stays in cache from one table to the next. */
    uint64_t *from = target->keys, *to = all.end <= SCRATCH_KEYS ? scratch->keys : target->spare;
    count_digits(from, all, source_bits, bits, scratch->counts);
    for (int shift = source_bits; shift < end; shift += bits) {
        for (int64_t digit = 0, before = 0; digit < 1 << bits; before += scratch->counts[digit++])
            scratch->places[digit] = before;
        if (shift + bits < end)
            move_by_digit(from, all, shift, bits, scratch->places, to, scratch->counts);
        else
            move_by_digit(from, all, shift, bits, scratch->places, to, NULL);
        uint64_t *const sorted = to;
        to = from, from = sorted;
    }
    if (from == scratch->keys) memcpy(target->keys, from, all.end * sizeof *from);
    if (from == target->spare) swap_keys(target);
}

/* A target belongs to the task in whose share of all the keys it starts. */
static void sort_own_targets(const pe_backward *job, pe_task task) {
    pe_target *const end = job->targets + job->num_targets;
    int64_t total = 0, before = 0;
    for (const pe_target *target = job->targets; target < end; target++)
        total += target->is_shared_out ? 0 : target->num_keys;
    const span mine = share_of(total, task);
    for (pe_target *target = job->targets; target < end && before < mine.end; target++) {
        if (target->is_shared_out) continue;
        if (before >= mine.begin) sort_alone(target, job->source_bits, task.scratch);
        before += target->num_keys;
    }
}

pe_outcome PE_VARIANT(sort)(const void *untyped, pe_task task) {
    const pe_sort *job = untyped;
    if (job->phase == PE_SORT_TARGETS) {
        sort_own_targets(job->backward, task);
        return PE_DONE;
    }
    const pe_target *target = job->target;
    const int num_slices = job->backward->num_threads;
    const span slices = share_of(num_slices, task);
    for (int slice = slices.begin; slice < slices.end; slice++) {
        const span range = share_of(target->num_keys, (pe_task){slice, num_slices, NULL});
        int64_t *counts = job->backward->digit_counts + ((int64_t)slice << job->bits);
        if (job->phase == PE_COUNT_DIGITS)
            count_digits(target->keys, range, job->shift, job->bits, counts);
        else
            move_by_digit(target->keys, range, job->shift, job->bits, counts, target->spare, NULL);
    }
    return PE_DONE;
}
