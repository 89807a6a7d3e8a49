/* The body of every pooling loop, with the accumulators in registers. It is specialised on the
   loop, the format and the number of chunks in the tile, never on a width. */
#pragma once

#include "formats/floats.h"
#include "pooling/loops.h"

enum { BAGS_TO_L2 = 32, BAGS_TO_L1 = 4 }; /* how far ahead results are prefetched */

/* The literals that one copy of the body is compiled for. */
typedef struct {
    pe_loop loop;
    pe_format format;
    int chunks; /* as in the tile */
} specialty;

PE_INLINE int loads_of(specialty s) { return s.chunks ? s.chunks : 1; }
PE_INLINE int accumulators_of(specialty s) { return loads_of(s) * parts_of(s.format); }

/* Copies of what a loop reads for each row, which its stores cannot alias. */
typedef struct {
    pe_rows table;
    tile t;
    const row_address *rows, *soon, *later;
    const float *weights;
    prefetch_schedule schedule;
    cache_level result_level;
    bool prefetches_soon, stores_halves;
} loop_inputs;

PE_INLINE void add_row(specialty s, const loop_inputs *in, int64_t i, vec *sums, quad *params_sum) {
    const pe_format format = s.format;
    const bool max = s.loop == PE_MAX_LOOP;
    const int parts = parts_of(format), size = chunk_bytes(format);
    const uint8_t *row = row_at(in->rows[i]), *first = row + in->t.first_at;
    const float weight = s.loop == PE_UNWEIGHTED_LOOP ? 1 : in->weights[i];
    quad params = {0};
    if (is_scaled(format)) params = load_params(format, row + in->table.params_at);
    if (is_scaled(format) && !max) {
        params *= weight;
        *params_sum += params;
    }
    const vec factor = vec_splat(
        is_scaled(format) ? params[0] : weight * missing_factor(format, fp8_of(&in->table)));
    PE_UNROLL for (int step = 0; step < loads_of(s); step++) {
        const int c = outside_in(step, loads_of(s));
        const uint8_t *from = c && c == s.chunks - 1 ? row + in->t.last_at : first + c * size;
        const chunk raw =
            s.chunks ? whole_chunk(from) : short_chunk(from, code_bytes(format, in->t.width));
        vec *sum = sums + c * parts;
        if (max) {
            vec values[MAX_PARTS];
            decode_parts(format, fp8_of(&in->table), raw, params, values);
            PE_UNROLL for (int p = 0; p < parts; p++) sum[p] = vec_max_nan(values[p], sum[p]);
        } else if (is_scaled(format)) {
            add_nested_parts(format, raw, factor, sum);
        } else {
            *sum = vec_fma(decode_floats(format, fp8_of(&in->table), raw), factor, *sum);
        }
    }
}

/* Touches no line outside the tile, and leaves no gap of more than a line. */
PE_INLINE void prefetch_tile(specialty s, const tile *t, cache_level to, row_address row) {
    const int most_bytes = loads_of(s) * chunk_bytes(s.format) + params_bytes(s.format);
    const int lines = ceil_div(most_bytes, LINE);
    /* Or else the compiler spends a register on each line's offset. */
    const uint64_t first = lines > 2 ? opaque(row + t->fetch_at) : row + t->fetch_at;
    const uint64_t last = lines > 1 ? opaque(row + t->fetch_last) : row + t->fetch_last;
    PE_UNROLL for (int step = 0; step <= lines; step++) {
        const int line = outside_in(step, lines + 1);
        const bool near_end = line && line == lines - 1;
        prefetch(to, line == lines ? last
                     : near_end    ? last - (most_bytes - 1) % LINE
                                   : first + line * LINE);
    }
}

/* A wide row fills the instruction window, so its TLB miss would overlap with no other unless
   many rows are prefetched together. */
PE_INLINE int burst_rows(specialty s) {
    const int bits = bits_of(s.format), most_bytes = bits == 32   ? 4 * LINE
                                                     : bits == 16 ? 2 * LINE
                                                                  : 96;
    const bool is_wide =
        loads_of(s) * chunk_bytes(s.format) > most_bytes || accumulators_of(s) > FEW_ACCUMULATORS;
    return is_wide ? PE_BURST_ROWS : 1;
}

PE_INLINE void prefetch_rows(specialty s, const loop_inputs *in, int64_t i) {
    const bool follows_plan =
        s.loop == PE_GENERAL_LOOP || s.loop == PE_MAX_LOOP || s.loop == PE_SINGLE_ROW_LOOP;
    if (follows_plan && in->schedule != ONE_STEP) {
        const int burst = in->schedule == IN_BURSTS ? burst_rows(s) : 1;
        if (in->schedule == TWICE && decodes_quickly(s.format))
            prefetch_tile(s, &in->t, TO_L1, in->later[i]);
        else if (!(i & (burst - 1)))
            for (int k = 0; k < burst; k++) prefetch_tile(s, &in->t, TO_L2, in->later[i + k]);
    }
    if (is_scaled(s.format) || (follows_plan && in->prefetches_soon))
        prefetch_tile(s, &in->t, TO_L1, in->soon[i]);
}

PE_INLINE void finish_sums(specialty s, float bias, vec *sums) {
    const int parts = parts_of(s.format);
    PE_UNROLL for (int c = 0; c < loads_of(s); c++) {
        if (is_scaled(s.format) && s.loop != PE_MAX_LOOP)
            separate_parts(s.format, vec_splat(bias), sums + c * parts);
        order_columns(s.format, sums + c * parts);
    }
}

/* Short bags would wait for the lines of their results. */
PE_INLINE void prefetch_result(cache_level to, const uint8_t *out, int64_t stride, int bytes) {
    const uint64_t later = (uintptr_t)out + (to == TO_L2 ? BAGS_TO_L2 : BAGS_TO_L1) * stride;
    PE_UNROLL for (int at = 0; at < bytes; at += LINE) prefetch(to, later + at);
}

/* A short row ends anywhere in its chunk. A longer one can have spare codes in its last byte. */
PE_INLINE void store_sums_as(pe_type type, specialty s, const loop_inputs *in, const vec *sums,
                             uint8_t *out, int64_t stride) {
    const int parts = parts_of(s.format), count = accumulators_of(s), size = size_of(type);
    if (s.loop != PE_SHORT_BAG_LOOP) {
        if (WANTS_SPECIAL_LOOPS && s.loop != PE_MAX_LOOP && in->result_level == TO_L1)
            prefetch_result(TO_L1, out, stride, count * LANES * size);
        else
            prefetch_result(TO_L2, out, stride, count * LANES * size);
    }
    PE_UNROLL for (int v = 0; v < count; v++) {
        const bool steps_back = s.chunks > 1 && v >= count - parts;
        const int64_t column = steps_back ? in->t.last_column + v % parts * LANES : v * LANES;
        const bool may_be_cut = type == PE_F32 && (!s.chunks || (parts > 1 && v == count - 1));
        const int64_t left = in->t.width - column;
        if (!may_be_cut || left >= LANES)
            store_floats(type, out + size * column, sums[v]);
        else if (left > 0)
            bytes_store_some(out + size * column, (bytes)sums[v], size * left);
    }
}

PE_INLINE void store_sums(specialty s, const loop_inputs *in, const vec *sums, uint8_t *out,
                          int64_t stride) {
    if (has_half_stores(s.format, s.loop == PE_MAX_LOOP) && s.loop != PE_SHORT_BAG_LOOP &&
        s.chunks && in->stores_halves)
        store_sums_as(half_type_of(s.format), s, in, sums, out, stride);
    else
        store_sums_as(PE_F32, s, in, sums, out, stride);
}

PE_INLINE void fill_sums(specialty s, float value, vec *sums) {
    PE_UNROLL for (int v = 0; v < accumulators_of(s); v++) sums[v] = vec_splat(value);
}

/* The arithmetic of pool_bags, bit for bit, with none of its work for each bag. */
PE_INLINE int64_t pool_single_rows(specialty s, const loop_inputs *in, const block *b) {
    const int64_t num_bags = *b->last_end, stride = b->out_stride;
    uint8_t *out = b->out;
    for (int64_t i = 0; i < num_bags; i++, out += stride) {
        prefetch_rows(s, in, i);
        vec sums[TILE_ACCUMULATORS];
        fill_sums(s, 0, sums);
        quad params_sum = {0};
        if (!unlikely(in->rows[i] < 0)) add_row(s, in, i, sums, &params_sum);
        finish_sums(s, params_sum[1], sums);
        store_sums(s, in, sums, out, stride);
    }
    return in->rows[0] >= 0 || is_pruned(in->rows[0]);
}

/* For a rare branch. Otherwise GCC keeps the loop's counter in memory, which costs a seventh. */
PE_INLINE row_address read_again(const block *b, int64_t i) {
    return ((const volatile row_address *)b->rows)[i];
}

PE_INLINE int64_t pool_bags(specialty s, const loop_inputs *in, const block *b) {
    const int parts = parts_of(s.format), count = accumulators_of(s);
    const bool max = s.loop == PE_MAX_LOOP, short_bags = s.loop == PE_SHORT_BAG_LOOP;
    const bool folds = is_scaled(s.format) && !max && !short_bags;
    const int64_t *ends = b->ends;
    uint8_t *out = b->out;
    int64_t i = 0, used = 0;
    /* The bag's start, moved on by each row that does not count. Volatile saves a register. */
    volatile int64_t start = 0;
    do {
        const int64_t end = *ends;
        vec sums[TILE_ACCUMULATORS];
        fill_sums(s, max ? -__builtin_inff() : 0, sums);
        quad params_sum = {0};
        for (;;) {
            const int64_t stop = folds ? min64(end, i + FOLD_ROWS) : end;
            for (; i < stop; i++) {
                prefetch_rows(s, in, i);
                if (unlikely(in->rows[i] < 0))
                    start += max || !is_pruned(read_again(b, i));
                else
                    add_row(s, in, i, sums, &params_sum);
            }
            if (!unlikely(stop < end)) break;
            PE_UNROLL for (int v = 0; v < count; v++) sums[v] +=
                vec_splat(params_sum[1]) * nested_unit(s.format, v % parts);
            params_sum = (quad){0};
        }
        finish_sums(s, params_sum[1], sums);
        if (max || (!short_bags && b->pooling == PE_MEAN)) {
            used = end - start;
            start = end;
            if (max && unlikely(used == 0)) fill_sums(s, 0, sums);
            if (!max && used > 1) {
                PE_UNROLL for (int v = 0; v < count; v++) sums[v] /= (float)used;
            }
        }
        store_sums(s, in, sums, out, b->out_stride);
        out += b->out_stride;
    } while (ends++ < b->last_end);
    return max ? used : i - start;
}

PE_INLINE int64_t pool_tile(specialty s, const pe_rows *table, const tile *t, const block *b) {
    const loop_inputs in = {
        .table = *table,
        .t = *t,
        .rows = b->rows,
        .soon = b->rows + b->prefetch.soon,
        .later = b->rows + b->prefetch.later,
        .weights = b->weights,
        .schedule = b->prefetch.schedule,
        .result_level = b->result_level,
        .prefetches_soon = b->prefetch.soon,
        .stores_halves = b->out_type != PE_F32,
    };
    return s.loop == PE_SINGLE_ROW_LOOP ? pool_single_rows(s, &in, b) : pool_bags(s, &in, b);
}

PE_INLINE int64_t pool_doubles(bool max, const tile *t, const block *b) {
    const double *weights = b->weights;
    const int64_t distance = b->prefetch.later ? b->prefetch.later : b->prefetch.soon;
    const int64_t width = t->width;
    int64_t i = 0, used = 0;
    for (int64_t bag = 0; bag < num_bags_in(b); bag++) {
        double *restrict sums = (double *)(b->out + bag * b->out_stride);
        for (int64_t c = 0; c < width; c++) sums[c] = 0;
        for (used = 0; i < b->ends[bag]; i++) {
            prefetch_row(TO_L2, b->rows[i + distance] + t->first_at, width * 8);
            if (b->rows[i] < 0) {
                used += !max && is_pruned(b->rows[i]);
                continue;
            }
            const uint8_t *restrict row = row_at(b->rows[i]) + t->first_at;
            const double weight = weights ? weights[i] : 1;
            for (int64_t c = 0; c < width; c++) {
                const double value = LOAD_AS(double, row + c * 8);
                sums[c] = !max ? sums[c] + weight * value : used ? max_nan(value, sums[c]) : value;
            }
            used++;
        }
        if (b->pooling == PE_MEAN && used > 1)
            for (int64_t c = 0; c < width; c++) sums[c] /= used;
    }
    return used;
}

_Static_assert(TILE_ACCUMULATORS <= 20, "add cases");

/* A function for each loop and format, named after both so that a profile shows which ran. */
/* clang-format off */
#define TILE_CASE(chunks, loop, format, bits, params)                                              \
    case chunks:                                                                                   \
        if (bits < 64 &&                                                                           \
            HAS_LOOP(loop, format, bits, params != 0, (chunks) * (bits < 8 ? 8 / bits : 1)))       \
            return pool_tile((specialty){loop, format, chunks}, table, t, b);                      \
        break;
#define THREE_CASES(first, ...)                                                                    \
    TILE_CASE(first, __VA_ARGS__) TILE_CASE(first + 1, __VA_ARGS__)                                \
    TILE_CASE(first + 2, __VA_ARGS__)
#define TILE_CASES(...)                                                                            \
    THREE_CASES(0, __VA_ARGS__) THREE_CASES(3, __VA_ARGS__) THREE_CASES(6, __VA_ARGS__)            \
    THREE_CASES(9, __VA_ARGS__) THREE_CASES(12, __VA_ARGS__) THREE_CASES(15, __VA_ARGS__)          \
    THREE_CASES(18, __VA_ARGS__)
#define DEFINE_LOOP(loop, format, name, bits, params, type)                                        \
    static int64_t loop##_##format(const pe_rows *table, const tile *t, const block *b) {          \
        if (bits == 64 && HAS_LOOP(loop, format, bits, false, 0))                                  \
            return pool_doubles(loop == PE_MAX_LOOP, t, b);                                        \
        switch (t->chunks) { TILE_CASES(loop, format, bits, params) }                              \
        __builtin_trap();                                                                          \
    }
/* clang-format on */
#define LIST_LOOP(loop, format, ...) [format][loop] = loop##_##format,
#define DEFINE_LOOPS(...) PE_EACH_POOLING_LOOP(DEFINE_LOOP, __VA_ARGS__)
#define LIST_LOOPS(...) PE_EACH_POOLING_LOOP(LIST_LOOP, __VA_ARGS__)
