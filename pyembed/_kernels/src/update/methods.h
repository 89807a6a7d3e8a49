/* The optimisers' arithmetic on one row, from one body for every method and format. */
#pragma once

#include <float.h>

#include "simd/vec.h"
#include "update/job.h"
#include "update/rounding.h"

/* Literal in each loop. */
typedef struct {
    pe_method method;
    pe_format format;
    bool stochastic;
} update_kind;

typedef struct {
    const void *values; /* to be multiplied by `factor` */
    float factor, rate;
} scaled_gradient;

/* Where a row is, and where it goes. The two differ in a table that changes while it is read. */
typedef struct {
    const uint8_t *from;
    uint8_t *to;
} row_move;

typedef struct {
    const uint8_t *old;
    uint8_t *values;
    float *state[2];
    scaled_gradient gradient;
    uvec counters; /* of the noise, for the next columns */
} row_update;

PE_INLINE int matrices_of(pe_method method) {
    return method == PE_ADAM ? 2 : method == PE_ADAGRAD ? 1 : 0;
}

PE_INLINE float largest_of(pe_format format) {
    return format == PE_ROW_F16 ? 65504.0f : format == PE_ROW_BF16 ? 0x1.fep127f : FLT_MAX;
}

/* A NaN stays one. */
PE_INLINE vec saturate(vec values, float limit) {
    return vec_max(vec_splat(-limit), vec_min(vec_splat(limit), values));
}

PE_INLINE vec gradient_at(const scaled_gradient *gradient, columns c) {
    return load_columns(PE_ROW_F32, gradient->values, c) * gradient->factor;
}

/* Moves a running mean towards `value`, and returns it. */
PE_INLINE vec update_mean(float *means, columns c, vec value, float forget) {
    const vec old = load_columns(PE_ROW_F32, means, c);
    const vec mean = vec_fma(value - old, vec_splat(forget), old);
    store_columns(PE_ROW_F32, means, c, mean);
    return mean;
}

/* A row's columns must come in order. */
PE_INLINE void update_columns(update_kind kind, const pe_rule *rule, row_update *row, columns c) {
    vec direction = gradient_at(&row->gradient, c);
    if (kind.method == PE_ADAGRAD) {
        const vec old = load_columns(PE_ROW_F32, row->state[0], c);
        const vec sum = vec_min(vec_splat(FLT_MAX), vec_fma(direction, direction, old));
        store_columns(PE_ROW_F32, row->state[0], c, sum);
        direction /= vec_sqrt(sum) + rule->eps;
    }
    if (kind.method == PE_ADAM) {
        const vec square = update_mean(row->state[1], c, direction * direction, rule->forget[1]);
        direction = update_mean(row->state[0], c, direction, rule->forget[0]) /
                    (vec_sqrt(square) + rule->eps);
    }
    vec kept = load_columns(kind.format, row->old, c) * rule->keep;
    if (!HAS_FMA) kept = saturate(kept, FLT_MAX); /* or two infinities could meet */
    vec values = vec_fma(direction, vec_splat(-row->gradient.rate), kept);
    values = saturate(values, largest_of(kind.format));
    if (kind.stochastic)
        values = round_stochastically(kind.format, values, next_noise(&row->counters));
    store_columns(kind.format, row->values, c, values);
}

PE_INLINE float sum_of_squares(const scaled_gradient *row, int64_t dim) {
    vec even = vec_splat(0), odd = even;
    int64_t c = 0;
    for (; c + 2 * LANES <= dim; c += 2 * LANES) {
        const vec first = gradient_at(row, whole_columns(c));
        const vec second = gradient_at(row, whole_columns(c + LANES));
        even = vec_fma(first, first, even);
        odd = vec_fma(second, second, odd);
    }
    if (dim & LANES) {
        const vec values = gradient_at(row, whole_columns(c));
        even = vec_fma(values, values, even);
    }
    if (dim & (LANES - 1)) {
        const vec values = gradient_at(row, last_columns(dim));
        odd = vec_fma(values, values, odd);
    }
    return vec_total(even + odd);
}

PE_INLINE scaled_gradient with_rate(update_kind kind, const pe_rule *rule, const pe_target *target,
                                    int64_t number, pe_source source) {
    scaled_gradient gradient = {source.gradient, source.factor, rule->rate};
    if (kind.method != PE_ROWWISE_ADAGRAD) return gradient;
    const int64_t dim = target->rows.dim;
    const float grown = target->state[0][number] + sum_of_squares(&gradient, dim) * (1.0f / dim);
    const float sum = target->state[0][number] = grown > FLT_MAX ? FLT_MAX : grown;
    gradient.rate /= __builtin_sqrtf(sum) + rule->eps;
    return gradient;
}

PE_INLINE void update_row(update_kind kind, const pe_rule *rule, const pe_target *target,
                          int64_t number, row_move move, scaled_gradient gradient) {
    const int64_t dim = target->rows.dim;
    row_update row = {.old = move.from, .values = move.to, .gradient = gradient};
    PE_UNROLL for (int m = 0; m < matrices_of(kind.method); m++) row.state[m] =
        target->state[m] + number * dim;
    if (kind.stochastic) row.counters = first_counters(target->noise, number);
    enum { UNROLLED = WANTS_SPECIAL_LOOPS ? 4 : 1 };
    int64_t c = 0;
    for (; UNROLLED > 1 && c + UNROLLED * LANES <= dim; c += UNROLLED * LANES) {
        PE_UNROLL for (int v = 0; v < UNROLLED; v++)
            update_columns(kind, rule, &row, whole_columns(c + v * LANES));
    }
    for (; c < in_whole_vectors(dim); c += LANES)
        update_columns(kind, rule, &row, whole_columns(c));
    if (dim & (LANES - 1)) update_columns(kind, rule, &row, last_columns(dim));
}

PE_INLINE void add_scaled_columns(pe_format format, const uint8_t *row, float factor, float limit,
                                  float *sums, columns c) {
    const vec values = load_columns(format, row, c);
    vec_store(sums + c.first,
              saturate(vec_fma(values, vec_splat(factor), vec_load(sums + c.first)), limit));
}

/* `sums` has room for whole vectors. They stay within `limit`, as the gradients were. */
PE_INLINE void add_scaled_row(pe_format format, const pe_rows *table, int64_t number, float factor,
                              float limit, float *sums) {
    const uint8_t *row = table->data + number * table->stride;
    for (int64_t c = 0; c < in_whole_vectors(table->dim); c += LANES)
        add_scaled_columns(format, row, factor, limit, sums, whole_columns(c));
    if (table->dim % LANES)
        add_scaled_columns(format, row, factor, limit, sums, last_columns(table->dim));
}
