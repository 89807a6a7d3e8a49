/* The proof behind the sieves: a number that the exact key of a query and a row cannot exceed.

   Write a row as x = scale * c + bias + e, with integer codes c whose middle value is h; e is 0
   unless the row is floats that were rounded for the sieve. Write the query as q = step * w + r,
   with integer weights w. Then

       q.x = scale * (step * w.c + h * sum(r)) + bias * sum(q) + scale * r.(c - h) + q.e

   A sieve computes w.c exactly. The last two terms are at most |r| * spread and |q| * |e|, where
   the spread is |scale| * |c - h|. If the codes' squares are not at hand, sum(|r|) * |scale| * h
   bounds the first instead.

   What is left is rounding, here and in the exact score. No term of a dot product exceeds a small
   multiple of |q| * size, where size = (|scale| * largest code + |bias|) * sqrt(dim), which is at
   least |x|. The exact score rounds dim / LANES times in a row and a few times more, and the bound
   a dozen times, so |q| * size * rounding_margin covers both. The margin times size^2 likewise
   covers the error in |x|^2, which the cosine and the distance need.

   Sizes and queries far from 1 could overflow or underflow, so nothing is claimed of them. A
   cosine does not depend on its row's size, so there the row is first brought near 1. */
#pragma once

#include "search/best.h"

#define LEAST_SIZE 0x1p-40f
#define MOST_SIZE 0x1p40f
#define LEAST_PEAK 0x1p-110f /* below it, a row's values lose digits as subnormals */
#define MOST_PEAK 0x1p120f

enum { ROUNDED_FLOAT_CODES = 128 };

PE_INLINE float rounding_margin(int64_t dim) { return (dim / LANES + 64) * 0x1p-23f; }

/* How many values a code can take. */
PE_INLINE int num_codes(pe_format format) {
    return is_scaled(format) ? 1 << bits_of(format) : ROUNDED_FLOAT_CODES;
}

/* Whether a sieve sums the codes and their squares. */
PE_INLINE bool needs_moments(const pe_search *job) {
    return job->sieve != PE_ROW_SIEVE || job->metric != PE_DOT;
}

/* Weights lie in the order of add_products' steps. A step takes one part of `step_bytes` bytes of a
   row, and `run` steps are added up before finish_products. */
typedef struct {
    int step_bytes, run; /* add_byte_dots needs no runs, and has 0 */
} weight_layout;

PE_INLINE weight_layout weight_layout_of(pe_sieve sieve, const pe_rows *table) {
    if (sieve == PE_ROW_SIEVE) return (weight_layout){VEC_BYTES, parts_of(table->format)};
    if (sieve == PE_DOT_SIEVE && has_byte_dots()) return (weight_layout){4, 0};
    /* Longer runs are faster, but need smaller weights, whose error grows with the width. */
    if (parts_of(table->format) > 1) return (weight_layout){4, 32};
    return (weight_layout){4, table->dim <= 512 ? 8 : 4};
}

/* What a sieve has found out about a block's rows. */
typedef struct {
    row_params params;
    ivec code_sums[SCAN_VECTORS], code_squares[SCAN_VECTORS]; /* if it needs moments */
    row_floats squares, errors; /* of float rows over their scale: |x|^2, |e| */
} row_summary;

/* For LANES rows: the factors of the pe_rounded fields that highest_keys pairs them with. */
typedef struct {
    vec scale, bias, spread, error, constant;
} row_terms;

PE_INLINE void find_terms_as(pe_metric metric, bool has_codes, bool has_moments,
                             const pe_search *job, const row_block *block, const row_summary *rows,
                             row_terms *terms) {
    const int dim = job->table.dim, middle = num_codes(job->table.format) / 2;
    const float margin = rounding_margin(dim), root = __builtin_sqrtf(dim);
    const float *added = block->bias;
    for (int v = 0, count = vectors_in(block); v < count; v++) {
        vec scale = rows->params.scales.vectors[v], bias = rows->params.biases.vectors[v];
        vec largest = vec_fma(vec_abs(scale), vec_splat(2 * middle - 1), vec_abs(bias));
        if (metric == PE_COSINE) {
            const vec peak = vec_min(vec_splat(MOST_PEAK), vec_max(vec_splat(LEAST_PEAK), largest));
            const vec inverse = (vec)(0x7f000000 - ((ivec)peak & 0x7f800000)); /* a power of two */
            scale *= inverse, bias *= inverse;
            /* A NaN where the row is not brought near 1. */
            largest = (vec)((ivec)(largest * inverse) | (peak != largest));
        }
        const vec size = vec_max(vec_splat(LEAST_SIZE), largest * root);
        row_terms t = {scale, bias, vec_abs(scale) * (float)middle, size * margin, {0}};
        ivec is_proved = size < MOST_SIZE;
        vec squares = {0};
        if (has_moments) {
            const ivec sum = rows->code_sums[v] - dim * middle;
            const ivec centred = rows->code_squares[v] - (rows->code_sums[v] + sum) * middle;
            const vec centre = vec_fma(scale, vec_splat(middle), bias);
            t.spread = vec_abs(scale) * vec_sqrt(vec_from_int((uvec)centred));
            squares = t.spread * t.spread +
                      centre * (2 * scale * vec_from_int((uvec)sum) + centre * (float)dim);
        }
        if (!has_codes) {
            squares = rows->squares.vectors[v] * scale * scale;
            t.error += rows->errors.vectors[v] * scale;
        }
        const vec doubt = size * size * margin; /* in the squares */
        if (metric != PE_DOT) {
            const vec factor = metric == PE_L2 ? vec_splat(2) : 1 / vec_sqrt(squares);
            t.scale *= factor, t.bias *= factor, t.spread *= factor, t.error *= factor;
            if (metric == PE_L2) t.constant = 3 * doubt - squares;
            if (metric == PE_COSINE) t.error += doubt * factor * factor;
            if (metric == PE_COSINE) is_proved &= squares > 4 * doubt;
        }
        if (added) {
            const vec key = vec_load(added + v * LANES) * key_sign(metric);
            t.constant += vec_max(key * (1 + 0x1p-19f), key * (1 - 0x1p-19f));
        }
        t.constant = (vec)((ivec)t.constant | ~is_proved); /* a NaN */
        terms[v] = t;
    }
}

PE_NOINLINE void find_terms(const pe_search *job, const row_block *block, const row_summary *rows,
                            row_terms *terms) {
    find_terms_as(job->metric, is_scaled(job->table.format), needs_moments(job), job, block, rows,
                  terms);
}

/* The query's bar, less its own part of every key, rounded down. */
PE_INLINE float sieve_bar(const pe_query *query) {
    const float bar = bar_of(query) - query->rounded.constant;
    return bar - __builtin_fabsf(bar) * 0x1p-21f;
}

/* The most that the keys of LANES rows can be, given w.c, but for the query's own part. */
PE_INLINE vec highest_keys(const row_terms *rows, const pe_rounded *query, ivec products) {
    const vec codes =
        vec_fma(vec_from_int((uvec)products), vec_splat(query->step), vec_splat(query->offset));
    vec most = vec_fma(rows->error, vec_splat(query->length), rows->constant);
    most = vec_fma(rows->spread, vec_splat(query->residue), most);
    most = vec_fma(rows->bias, vec_splat(query->sum), most);
    return vec_fma(rows->scale, codes, most);
}

/* The rows that cannot be ruled out. A NaN anywhere rules nothing out. */
PE_INLINE row_set survivors_of(const row_block *block, const row_terms *terms,
                               const pe_query *query, const ivec *products) {
    const float bar = sieve_bar(query);
    const int count = vectors_in(block);
    row_set beaten = 0;
    PE_UNROLL for (int v = 0; v < SCAN_VECTORS; v++) {
        if (v >= count) break;
        beaten |= lane_bits(highest_keys(&terms[v], &query->rounded, products[v]) < bar)
                  << v * LANES;
    }
    return ~beaten & first_rows(block->count);
}
