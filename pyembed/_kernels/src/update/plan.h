/* Prepares a backward pass: checks each call's offsets, and lays out the workspace. */
#pragma once

#include <math.h>

#include "lookup/plan.h"
#include "update/job.h"

/* Later steps trust the copy, which no other thread can change. It has `num_bags` + 1 entries. */
static inline pe_outcome copy_offsets(pe_call *call, int64_t num_bags, int64_t *starts) {
    pe_lookup *lookup = &call->lookup;
    const int64_t stored = min64(lookup->offsets.count, num_bags + 1);
    starts[num_bags] = lookup->input.ids.count;
    read_ints(&lookup->offsets, 0, stored, starts);
    int64_t wrong = starts[0] | (starts[num_bags] ^ lookup->input.ids.count);
    for (int64_t bag = 0; bag < num_bags; bag++) wrong |= starts[bag + 1] < starts[bag];
    if (wrong) return bad_offset_of(lookup);
    lookup->offsets = (pe_vector){(const uint8_t *)starts, num_bags + 1, 8, 0, 0, PE_I64};
    call->starts = starts;
    return PE_DONE;
}

/* A sequence is planned as bags of one id, each with a row of the gradient to itself. */
static inline void bag_each_id(pe_call *call, pe_feature *features) {
    pe_lookup *lookup = &call->lookup;
    for (int64_t f = 0; f <= lookup->num_features; f++) {
        pe_segment *segment = lookup->input.segments + f;
        segment->first_bag = segment->first_sample = bag_start(lookup, segment->first_bag);
    }
    for (int64_t f = 0; f < lookup->num_features; f++) features[f].column = 0;
    lookup->offsets = (pe_vector){0};
    lookup->bag_size = 1;
    call->starts = NULL;
}

/* Takes a call with its lookup described. The arrays are the call's own: a feature for each of the
   lookup's, a segment more than that, and if it has offsets, a start more than it has bags. */
static inline pe_outcome plan_call(pe_call *call, int64_t batch, bool pooled, pe_feature *features,
                                   pe_segment *segments, int64_t *starts) {
    pe_lookup *lookup = &call->lookup;
    call->features = lookup->features;
    for (int64_t f = 0; f < lookup->num_features; f++) by_number(call->features + f, features + f);
    lookup->features = features;
    segment_by_feature(lookup, batch, segments);
    call->starts = NULL;
    if (lookup->offsets.data) {
        const pe_outcome outcome = copy_offsets(call, batch * lookup->num_features, starts);
        if (outcome.status) return outcome;
    }
    if (!pooled) bag_each_id(call, features);
    const pe_outcome outcome = plan_lookup(lookup, true);
    lookup->input.residence = PE_IN_L2; /* row numbers are nothing to prefetch */
    return outcome;
}

/* Hands out memory from `start` on. With a start of 0, it measures how much that takes. */
typedef struct {
    uintptr_t start;
    double used;
} arena;

static inline void *reserve(arena *room, double count, double size) {
    const uintptr_t at = room->start ? room->start + (uintptr_t)room->used : 0;
    room->used += ceil(count * size / LINE) * LINE;
    return (void *)at;
}

PE_INLINE int bit_length(uint64_t value) { return 64 - __builtin_clzll(value | 1); }

/* A hot row's last piece may be short, and its partial sums may be hot in turn. */
PE_INLINE int64_t most_pieces(const pe_target *target) {
    return target->num_keys > PE_PIECE_KEYS ? 3 * (target->num_keys / PE_PIECE_KEYS) : 0;
}

PE_INLINE int64_t sum_bytes(const pe_backward *job, int64_t dim) {
    return padded_columns(dim) * size_of(job->type);
}

/* A feature's columns of a wide gradient fall in a few sets of each cache, so they are copied
   together if they will be read often. */
PE_INLINE bool wants_copy(const pe_backward *job, const pe_call *call, int64_t dim, int64_t num_ids,
                          int64_t num_bags) {
    const bool is_scattered = call->gradient_stride > 4 * dim && num_ids >= 4 * num_bags;
    return is_scattered || call->copy_gradient || job->rule.clip < INFINITY;
}

static inline void lay_out_route(pe_backward *job, pe_call *call, int64_t f, arena *room) {
    const pe_segment *segment = call->lookup.input.segments + f;
    const int64_t num_ids = segment[1].position - segment->position;
    const int64_t num_bags = segment[1].first_bag - segment->first_bag;
    const int64_t dim = segment->feature->rows.dim;
    pe_route *route = call->routes + f;
    *route = (pe_route){.target = route->target, .first_source = job->num_sources};
    if (route->target < 0) {
        route->keys = reserve(room, num_ids, sizeof(uint64_t));
        return;
    }
    pe_target *target = job->targets + route->target;
    const bool is_max = segment->feature->pooling == PE_MAX, is_wide = job->type == PE_F64;
    route->keys = (uint64_t *)((uintptr_t)target->keys + target->num_keys * sizeof(uint64_t));
    route->source_per_id =
        is_max || is_wide || call->lookup.weights.data || call->lookup.row_weights.data;
    target->num_keys += num_ids;
    target->has_max |= is_max;
    job->num_sources += route->source_per_id ? num_ids : num_bags;
    if (is_wide || is_max || wants_copy(job, call, dim, num_ids, num_bags)) {
        route->copy_bytes = is_wide ? 8 * dim : is_max ? 2 * winners_at(dim) : 4 * dim;
        route->copies = reserve(room, is_wide ? num_ids : num_bags, route->copy_bytes);
    }
}

static inline void lay_out_targets(pe_backward *job, arena *room) {
    for (int64_t t = 0; t < job->num_targets; t++) job->targets[t].num_keys = 0;
    for (const pe_call *call = job->calls; call < job->calls + job->num_calls; call++) {
        const pe_segment *segments = call->lookup.input.segments;
        for (int64_t f = 0; f < call->lookup.num_features; f++)
            if (call->routes[f].target >= 0)
                job->targets[call->routes[f].target].num_keys +=
                    segments[f + 1].position - segments[f].position;
    }
    double partial_bytes = 0;
    job->num_pieces = job->wide_columns = 0;
    for (pe_target *target = job->targets; target < job->targets + job->num_targets; target++) {
        const int64_t dim = target->rows.dim;
        target->keys = reserve(room, target->num_keys, sizeof(uint64_t));
        target->spare = reserve(room, target->num_keys, sizeof(uint64_t));
        target->row_bits = bit_length(target->rows.count); /* a skipped id has that number */
        job->num_pieces += most_pieces(target);
        partial_bytes += (double)most_pieces(target) * sum_bytes(job, dim);
        if (dim > PE_SUM_COLUMNS && target->num_keys && job->rule.method != PE_EMIT)
            job->wide_columns = max64(job->wide_columns, padded_columns(dim));
        target->num_keys = target->has_max = 0; /* the routes count them again */
    }
    job->pieces = reserve(room, job->num_pieces, sizeof(pe_piece));
    job->partial_sums = reserve(room, partial_bytes, 1);
}

/* Once the calls are planned. Returns the bytes needed; `memory` is NULL or that many, aligned. */
static inline double lay_out(pe_backward *job, void *memory) {
    arena room = {(uintptr_t)memory, 0};
    lay_out_targets(job, &room);
    job->num_sources = 0;
    for (pe_call *call = job->calls; call < job->calls + job->num_calls; call++) {
        call->backward = job;
        for (int64_t f = 0; f < call->lookup.num_features; f++) lay_out_route(job, call, f, &room);
    }
    job->source_bits = bit_length(job->num_sources + job->num_pieces);
    job->sources = reserve(&room, job->num_sources + job->num_pieces, sizeof(pe_source));
    job->extremes = reserve(&room, 1, sizeof(pe_extremes));
    job->digit_counts = reserve(&room, job->num_threads, sizeof(int64_t) << PE_DIGIT_BITS);
    job->wide_sums = reserve(&room, 2 * job->num_threads, 4.0 * job->wide_columns);
    return room.used;
}

static inline bool keys_fit(const pe_backward *job) {
    for (int64_t t = 0; t < job->num_targets; t++)
        if (job->targets[t].row_bits + job->source_bits > 64) return false;
    return true;
}
