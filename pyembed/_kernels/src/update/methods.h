/* The optimisers' arithmetic on one row, from one body for every method and format. */
#pragma once

#include "simd/sqrt.h"
#include "update/job.h"
#include "update/rounding.h"

/* Literal in each loop. */
typedef struct {
    pe_method method;
    pe_format format;
    bool stochastic;
} update_kind;

typedef struct {
    uint8_t *values;
    float *state[2];
    const void *gradient; /* to be multiplied by `factor` */
    float factor;
    float rate;
    uint32_t noise;
} row_update;

PE_INLINE int matrices_of(pe_method method) {
    return method == PE_ADAM ? 2 : method == PE_ADAGRAD ? 1 : 0;
}

PE_INLINE vec gradient_at(const row_update *row, columns c) {
    return load_columns(PE_ROW_F32, row->gradient, c) * row->factor;
}

/* Moves a running mean towards `value`, and returns it. */
PE_INLINE vec update_mean(float *means, columns c, vec value, float forget) {
    const vec old = load_columns(PE_ROW_F32, means, c);
    const vec mean = vec_fma(value - old, vec_splat(forget), old);
    store_columns(PE_ROW_F32, means, c, mean);
    return mean;
}

PE_INLINE void update_columns(update_kind kind, const pe_rule *rule, const row_update *row,
                              columns c) {
    vec direction = gradient_at(row, c);
    if (kind.method == PE_ADAGRAD) {
        const vec sum = vec_fma(direction, direction, load_columns(PE_ROW_F32, row->state[0], c));
        store_columns(PE_ROW_F32, row->state[0], c, sum);
        direction /= vec_sqrt(sum) + rule->eps;
    }
    if (kind.method == PE_ADAM) {
        const vec square = update_mean(row->state[1], c, direction * direction, rule->forget[1]);
        direction = update_mean(row->state[0], c, direction, rule->forget[0]) /
                    (vec_sqrt(square) + rule->eps);
    }
    const vec kept = load_columns(kind.format, row->values, c) * rule->keep;
    vec values = vec_fma(direction, vec_splat(-row->rate), kept);
    if (kind.stochastic)
        values = round_stochastically(kind.format, values, noise_of_columns(row->noise, c.first));
    store_columns(kind.format, row->values, c, values);
}

PE_INLINE float sum_of_squares(const row_update *row, int64_t dim) {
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

PE_INLINE void update_row(update_kind kind, const pe_rule *rule, const pe_target *target,
                          int64_t number, const void *gradient, float factor) {
    const int64_t dim = target->rows.dim;
    row_update row = {.values = target->rows.data + number * target->rows.stride,
                      .gradient = gradient,
                      .factor = factor,
                      .rate = rule->rate};
    PE_UNROLL for (int m = 0; m < matrices_of(kind.method); m++) row.state[m] =
        target->state[m] + number * dim;
    if (kind.stochastic) row.noise = noise_of_row(target->noise, number);
    if (kind.method == PE_ROWWISE_ADAGRAD) {
        const float sum = target->state[0][number] += sum_of_squares(&row, dim) * (1.0f / dim);
        row.rate /= __builtin_sqrtf(sum) + rule->eps;
    }
    for (int64_t c = 0; c < in_whole_vectors(dim); c += LANES)
        update_columns(kind, rule, &row, whole_columns(c));
    if (dim & (LANES - 1)) update_columns(kind, rule, &row, last_columns(dim));
}

PE_INLINE void add_scaled_columns(pe_format format, const uint8_t *row, float factor, float *sums,
                                  columns c) {
    const vec values = load_columns(format, row, c);
    vec_store(sums + c.first, vec_fma(values, vec_splat(factor), vec_load(sums + c.first)));
}

/* `sums` has room for whole vectors. */
PE_INLINE void add_scaled_row(pe_format format, const pe_rows *table, int64_t number, float factor,
                              float *sums) {
    const uint8_t *row = table->data + number * table->stride;
    for (int64_t c = 0; c < in_whole_vectors(table->dim); c += LANES)
        add_scaled_columns(format, row, factor, sums, whole_columns(c));
    if (table->dim % LANES) add_scaled_columns(format, row, factor, sums, last_columns(table->dim));
}
