/* The jobs of a backward pass, which takes the gradients of lookups to the rows that they read.

   route    checks everything, and makes a key for each id: its row, then its source
   sort     brings each table's keys into order, so that a row's are together
   fold     replaces the keys of a hot row by a few partial sums
   update   sums each row's sources, then changes the row or writes the sum out

   Only the last writes to a table. The order of every sum depends on the batch alone, so the
   number of threads never changes a bit. plan.h and backward.h run them. */
#pragma once

#include <float.h>

#include "lookup/job.h"

enum {
    PE_PIECE_KEYS = 256,    /* a row with more keys is hot, and is summed in pieces of this many */
    PE_SUM_COLUMNS = 32768, /* a wider row's sum does not fit in a task's scratch */
    PE_DIGIT_BITS = 11,
    PE_WIDEST_LANES = 16,
};

/* What an id adds to its row's gradient. The ids of a bag share one unless they have weights. */
typedef struct {
    const void *gradient;
    float factor;
    /* Under max pooling, the id's place in its bag from 1 on, and otherwise 0. The gradient is
       then followed, at winners_at, by the place that won each column. */
    uint32_t place;
} pe_source;

PE_INLINE int64_t padded_columns(int64_t dim) {
    return ceil_div(dim, PE_WIDEST_LANES) * PE_WIDEST_LANES;
}

PE_INLINE int64_t winners_at(int64_t dim) { return 4 * padded_columns(dim); }

/* A table that takes gradients. */
typedef struct {
    pe_rows rows;
    float *state[2];  /* an optimiser's: a matrix like the table, or a number for each row */
    uint64_t noise;   /* seeds this step's stochastic rounding */
    int64_t *numbers; /* PE_EMIT writes each distinct row's number here, and its sum to `sums` */
    uint8_t *sums;
    /* For a table that changes: for each sorted key, its row's old slot above its new one. */
    const uint64_t *moves;

    /* The rest is the plan's. */
    uint64_t *keys, *spare;
    int64_t num_keys, num_distinct;
    int row_bits;
    bool has_max;
    bool is_shared_out; /* several tasks sort it together */
} pe_target;

/* Where one feature's keys and sources go. */
typedef struct {
    int64_t target; /* -1 for a table that is left alone: its ids are only checked */
    uint64_t *keys;
    int64_t first_source;
    bool source_per_id;
    uint8_t *copies; /* private rows of the gradient, or NULL to read the caller's in place */
    int64_t copy_bytes;
} pe_route;

/* One lookup and the gradient of its result. */
typedef struct {
    pe_lookup lookup;           /* once it is planned, its walk gives row numbers */
    const pe_feature *features; /* as they were before that */
    pe_route *routes;           /* one for each feature */
    const int64_t *starts;      /* a checked copy of the offsets, or NULL for bags of one size */
    const uint8_t *gradient;    /* the values of a row are adjacent */
    int64_t gradient_stride, gradient_rows, gradient_columns;
    bool copy_gradient;        /* it lies in a table that will change */
    uint8_t *weights_gradient; /* if set, routing writes this, one for each id, and nothing else */
    const struct pe_backward *backward;
} pe_call;

typedef enum {
    PE_SGD,
    PE_ADAGRAD,
    PE_ROWWISE_ADAGRAD,
    PE_ADAM,
    PE_EMIT,
    PE_CHECK, /* only finds a row whose gradient is too large */
} pe_method;

/* The most that a value of a row's gradient may be, for its squares to stay finite. */
PE_INLINE float gradient_limit(pe_method method, int64_t dim) {
    if (method == PE_ROWWISE_ADAGRAD) return 0x1p63f / __builtin_sqrtf(max64(dim, 1));
    return method == PE_SGD ? FLT_MAX : 0x1p63f;
}

typedef struct {
    pe_method method;
    float rate; /* for Adam, with the bias corrected */
    float eps;
    float keep;      /* a touched row is first scaled by this */
    float l2;        /* times the row, it is added to the gradient */
    float forget[2]; /* 1 - Adam's betas */
    float clip;      /* the lookups' gradients are clamped to this, unless it is infinite */
    bool stochastic;
} pe_rule;

/* The bits of the largest magnitudes that routing saw. As integers, NaN is the largest. */
typedef struct {
    uint32_t gradient, factor;
} pe_extremes;

/* Keys of one hot row, and where their sum goes. */
typedef struct {
    pe_target *target;
    int64_t first, count;
    uint8_t *sum;
} pe_piece;

typedef struct pe_backward {
    pe_call *calls;
    pe_target *targets;
    int64_t num_calls, num_targets;
    pe_type type; /* of gradients and sums: PE_F32, or PE_F64 with PE_EMIT */
    pe_rule rule;
    const pe_tuning *tuning;
    int num_threads;

    /* The rest is the plan's. */
    pe_source *sources;
    int64_t num_sources;
    int source_bits;
    pe_extremes *extremes;
    pe_piece *pieces;
    int64_t num_pieces;
    uint8_t *partial_sums;
    int64_t *digit_counts;
    float *wide_sums; /* two of wide_columns for each of num_threads, if a table needs them */
    int64_t wide_columns;
    float limit; /* for PE_CHECK */
} pe_backward;

typedef enum { PE_SORT_TARGETS, PE_COUNT_DIGITS, PE_MOVE_BY_DIGIT } pe_sort_phase;

/* Either every target that one task sorts alone, or half a pass over one that is shared out. */
typedef struct {
    const pe_backward *backward;
    pe_sort_phase phase;
    const pe_target *target;
    int shift, bits;
} pe_sort;

/* The bits that each pass of a radix sort takes. Few keys do not repay many counters. */
PE_INLINE int digit_bits_for(const pe_target *target) {
    const int most =
        (int)max64(4, min64(PE_DIGIT_BITS, 62 - __builtin_clzll(target->num_keys | 1)));
    return (int)ceil_div(target->row_bits, ceil_div(target->row_bits, most));
}

PE_INLINE void swap_keys(pe_target *target) {
    uint64_t *const sorted = target->spare;
    target->spare = target->keys;
    target->keys = sorted;
}

/* Rough nanoseconds for each key. */
PE_INLINE double sort_cost(const pe_target *target) { return 1 + target->row_bits / 5.0; }
PE_INLINE double sum_cost(const pe_target *target) { return 2 + target->rows.dim / 16.0; }
PE_INLINE double update_cost(const pe_target *target) { return 8 + target->rows.dim / 4.0; }
