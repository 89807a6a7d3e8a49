/* Runs the kernels of a backward pass in turn, once plan.h has laid it out. */
#pragma once

#include "runtime/kernels.h"
#include "update/plan.h"

typedef struct {
    const pe_kernels *kernels;
    pe_outcome (*run)(pe_kernel *kernel, const void *job, double cost);
} pe_runner;

/* On a fault, `failed` is the number of the call that has it. */
static inline pe_outcome route_calls(pe_backward *job, pe_runner on, int64_t *failed) {
    *job->extremes = (pe_extremes){0, 0x3f800000 /* 1 */};
    for (*failed = 0; *failed < job->num_calls; ++*failed) {
        const pe_call *call = job->calls + *failed;
        const pe_ids *input = &call->lookup.input;
        bool reads_rows = call->weights_gradient;
        for (int64_t f = 0; f < call->lookup.num_features; f++)
            reads_rows |= call->features[f].pooling == PE_MAX;
        const double values = (double)call->gradient_rows * call->gradient_columns;
        const double cost = reads_rows ? input->segments[input->num_segments].cost
                                       : 2.0 * input->ids.count + values / 4;
        const pe_outcome outcome = on.run(on.kernels->route, call, cost);
        if (outcome.status) return outcome;
    }
    return PE_DONE;
}

static inline bool is_gradient_finite(const pe_backward *job) {
    return job->extremes->gradient < 0x7f800000;
}

/* Each of num_threads slices of the keys has its own counters, so the sort stays stable. */
static inline pe_outcome sort_together(const pe_backward *job, pe_runner on, pe_target *target) {
    pe_sort pass = {.backward = job, .target = target, .bits = digit_bits_for(target)};
    const int64_t num_digits = 1 << pass.bits;
    const double cost = 4.0 * target->num_keys;
    for (int done = 0; done < target->row_bits; done += pass.bits) {
        pass.shift = job->source_bits + done;
        pass.phase = PE_COUNT_DIGITS;
        pe_outcome outcome = on.run(on.kernels->sort, &pass, cost);
        if (outcome.status) return outcome;
        for (int64_t digit = 0, before = 0; digit < num_digits; digit++) {
            for (int slice = 0; slice < job->num_threads; slice++) {
                int64_t *count = job->digit_counts + slice * num_digits + digit;
                before += *count;
                *count = before - *count;
            }
        }
        pass.phase = PE_MOVE_BY_DIGIT;
        outcome = on.run(on.kernels->sort, &pass, cost);
        if (outcome.status) return outcome;
        swap_keys(target);
    }
    return PE_DONE;
}

/* The first key from `from` on whose row is not below `row`. */
static inline int64_t first_key_of(const pe_backward *job, const pe_target *target, int64_t from,
                                   uint64_t row) {
    for (int64_t stop = target->num_keys; from < stop;) {
        const int64_t middle = from + (stop - from) / 2;
        if (target->keys[middle] >> job->source_bits < row)
            from = middle + 1;
        else
            stop = middle;
    }
    return from;
}

static inline pe_outcome sort_targets(pe_backward *job, pe_runner on) {
    enum { WORTH_SHARING = 8192 /* keys for each thread */ };
    pe_target *const end = job->targets + job->num_targets;
    int64_t all_keys = 0;
    double cost = 0;
    for (pe_target *target = job->targets; target < end; target++) all_keys += target->num_keys;
    for (pe_target *target = job->targets; target < end; target++) {
        target->is_shared_out = job->num_threads > 1 &&
                                target->num_keys >= WORTH_SHARING * (int64_t)job->num_threads &&
                                target->num_keys > all_keys / job->num_threads;
        const pe_outcome outcome = target->is_shared_out ? sort_together(job, on, target) : PE_DONE;
        if (outcome.status) return outcome;
        if (!target->is_shared_out) cost += target->num_keys * sort_cost(target);
    }
    const pe_sort rest = {.backward = job, .phase = PE_SORT_TARGETS};
    const pe_outcome outcome = on.run(on.kernels->sort, &rest, cost);
    if (outcome.status) return outcome;
    for (pe_target *target = job->targets; target < end; target++)
        target->num_keys = first_key_of(job, target, 0, target->rows.count);
    return PE_DONE;
}

/* Any hot row lies under two probes in a row. Returns the cost of summing the new pieces. */
static inline double find_hot_rows(pe_backward *job, pe_target *target) {
    enum { STEP = PE_PIECE_KEYS / 2 };
    double cost = 0;
    for (int64_t at = 0; at + STEP < target->num_keys;) {
        const uint64_t row = target->keys[at] >> job->source_bits;
        if (target->keys[at + STEP] >> job->source_bits != row) {
            at += STEP;
            continue;
        }
        const int64_t begin = first_key_of(job, target, 0, row);
        at = first_key_of(job, target, at, row + 1);
        for (int64_t first = begin; at - begin > PE_PIECE_KEYS && first < at;
             first += PE_PIECE_KEYS) {
            const int64_t count = min64(PE_PIECE_KEYS, at - first);
            job->pieces[job->num_pieces++] = (pe_piece){target, first, count, job->partial_sums};
            job->partial_sums += sum_bytes(job, target->rows.dim);
            cost += count * sum_cost(target);
        }
    }
    return cost;
}

/* Each piece's keys become one, whose source is their sum. */
static inline void replace_pieces(pe_backward *job) {
    const pe_piece *piece = job->pieces, *const end = piece + job->num_pieces;
    while (piece < end) {
        pe_target *target = piece->target;
        uint64_t *keys = target->keys;
        int64_t kept = piece->first;
        for (; piece < end && piece->target == target; piece++) {
            const uint64_t row = keys[piece->first] >> job->source_bits;
            keys[kept++] = row << job->source_bits | job->num_sources;
            job->sources[job->num_sources++] = (pe_source){piece->sum, 1, 0};
            const bool is_last = piece + 1 == end || piece[1].target != target;
            const int64_t after = piece->first + piece->count;
            const int64_t between = (is_last ? target->num_keys : piece[1].first) - after;
            memmove(keys + kept, keys + after, between * sizeof *keys);
            kept += between;
        }
        target->num_keys = kept;
    }
}

/* Once the calls are routed. Afterwards each target's keys are in order, without those of skipped
   ids, and no row has more than PE_PIECE_KEYS. */
static inline pe_outcome group_by_row(pe_backward *job, pe_runner on) {
    pe_outcome outcome = sort_targets(job, on);
    while (!outcome.status) {
        double cost = 0;
        job->num_pieces = 0;
        for (int64_t t = 0; t < job->num_targets; t++) cost += find_hot_rows(job, job->targets + t);
        if (!job->num_pieces) break;
        outcome = on.run(on.kernels->fold, job, cost);
        replace_pieces(job);
    }
    return outcome;
}

/* For PE_EMIT: leaves in `spare` how many distinct rows come before each key. */
static inline void count_distinct(pe_backward *job) {
    const int bits = job->source_bits;
    for (pe_target *target = job->targets; target < job->targets + job->num_targets; target++) {
        const uint64_t *keys = target->keys;
        uint64_t *ranks = target->spare, previous = UINT64_MAX, seen = 0;
        for (int64_t at = 0, count = target->num_keys; at < count; at++) {
            ranks[at] = seen;
            seen += keys[at] >> bits != previous;
            previous = keys[at] >> bits;
        }
        target->num_distinct = seen;
    }
}

static inline double cost_of_update(const pe_backward *job) {
    double cost = 0;
    for (int64_t t = 0; t < job->num_targets; t++)
        cost += job->targets[t].num_keys * update_cost(job->targets + t);
    return cost;
}

static inline pe_outcome update_rows(const pe_backward *job, pe_runner on) {
    return on.run(on.kernels->update, job, cost_of_update(job));
}

/* Finite gradients can still have a sum, or a square, that is not. The extremes nearly always rule
   that out. A fault is PE_BAD_ROW, and `failed` is the number of the target that has the row. */
static inline pe_outcome check_sums(const pe_backward *job, pe_runner on, int64_t *failed) {
    const double largest =
        (double)LOAD_AS(float, &job->extremes->gradient) * LOAD_AS(float, &job->extremes->factor);
    double num_ids = 0;
    for (int64_t c = 0; c < job->num_calls; c++) num_ids += job->calls[c].lookup.input.ids.count;
    for (*failed = 0; *failed < job->num_targets; ++*failed) {
        pe_backward one = *job;
        one.targets += *failed;
        one.num_targets = 1;
        one.rule.method = PE_CHECK;
        one.limit = gradient_limit(job->rule.method, one.targets->rows.dim);
        if (2 * largest * num_ids < one.limit) continue;
        const pe_outcome outcome = update_rows(&one, on);
        if (outcome.status) return outcome;
    }
    return PE_DONE;
}
