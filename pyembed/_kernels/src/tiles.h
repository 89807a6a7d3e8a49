/* Pools a tile of columns over a block of bags, with the sums in registers. A kernel is specialised
   on the format and on the number of chunks in the tile, never on a width. */
#ifndef PE_TILES_H
#define PE_TILES_H

#include "lookahead.h"
#include "results.h"
#include "stage.h"
#include "tiling.h"

enum {
    /* Codes and biases are summed apart and nearly cancel, so they must meet this often. */
    FOLD_ROWS = 16,
    FAR_BAGS_AHEAD = 32,
    NEAR_BAGS_AHEAD = 4,
    BARE_COLUMNS = 64, /* wider results are worth asking for */
    /* With this few sums, a loop's own instructions count, and it is worth having special ones. */
    FEW_SUMS = LANES > 4 ? 8 : 0,
};

typedef struct {
    const row_address *rows;
    const void *weights;            /* float; for a float64 table, double or NULL */
    const int64_t *ends, *last_end; /* of each bag, counted from rows[0] */
    lookahead ahead;
    bool weighted, near_results, one_row_each, mean, skipped_rows_count;
    bool bare;   /* no bag needs a fold, a mean, float16 or a request for its result */
    bool halves; /* store float16; only where can_store_halves */
    uint8_t *sums;
    int64_t sums_stride;
} block;

/* For a block of one bag and no mean, returns how many rows count. */
typedef int64_t tile_kernel(const pe_rows *table, const tile *t, const block *b);

/* Copies of what the loops read for each row, which their stores cannot alias. */
typedef struct {
    pe_rows table;
    tile t;
    const row_address *rows, *soon, *later;
    const float *weights;
    fetching way;
    bool weighted, near, near_results, halves, bare;
} walk;

PE_INLINE void add_row(pe_format format, bool max, int chunks, const pe_rows *table, const tile *t,
                       const uint8_t *row, float weight, vec *sums, quad *params_sum) {
    const int parts = parts_of(format), size = chunk_bytes(format);
    quad params = {0};
    if (is_scaled(format)) params = load_params(format, row + table->params_at);
    if (is_scaled(format) && !max) {
        params *= weight;
        *params_sum += params;
    }
    const vec factor = vec_splat(is_scaled(format) ? params[0] : weight * missing_factor(format));
    const uint8_t *first = row + t->first_at;
    const int loads = chunks ? chunks : 1;
    PE_UNROLL for (int step = 0; step < loads; step++) {
        const int c = outside_in(step, loads);
        const uint8_t *from = c && c == chunks - 1 ? row + t->last_at : first + c * size;
        const chunk raw =
            chunks ? whole_chunk(from) : short_chunk(from, code_bytes(format, t->width));
        vec *sum = sums + c * parts;
        if (max) {
            vec values[MAX_PARTS];
            decode_parts(format, fp8_of(table), raw, params, values);
            PE_UNROLL for (int p = 0; p < parts; p++) sum[p] = vec_max_nan(values[p], sum[p]);
        } else if (is_scaled(format)) {
            add_nested_parts(format, raw, factor, sum);
        } else {
            *sum = vec_fma(decode_floats(format, fp8_of(table), raw), factor, *sum);
        }
    }
}

/* Touches no line outside the tile, and leaves no gap of more than a line. */
PE_INLINE void prefetch_tile(pe_format format, int chunks, const tile *t, reach to,
                             row_address row) {
    const int most_bytes = chunks * chunk_bytes(format) + params_bytes(format);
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
   many rows are requested together. Only a deep L2 is faster for it. */
PE_INLINE int burst_rows(pe_format format, int chunks) {
    const int bits = bits_of(format), most_bytes = bits == 32   ? 4 * LINE
                                                   : bits == 16 ? 2 * LINE
                                                                : 96;
    const bool is_wide = chunks * chunk_bytes(format) > most_bytes || chunks * parts_of(format) > 8;
    return is_wide ? BURST_ROWS : 1;
}

PE_INLINE void prefetch_rows(pe_format format, int chunks, const walk *w, int64_t i) {
    const int burst = w->way == SPARING_L1 ? burst_rows(format, chunks) : 1;
    if (w->way != ONE_STEP) {
        if (w->way == ASK_TWICE && may_flood(format))
            prefetch_tile(format, chunks, &w->t, NEAR, w->later[i]);
        else if (!(i & (burst - 1)))
            for (int k = 0; k < burst; k++)
                prefetch_tile(format, chunks, &w->t, FAR, w->later[i + k]);
    }
    if (is_scaled(format) || w->near) prefetch_tile(format, chunks, &w->t, NEAR, w->soon[i]);
}

PE_INLINE void finish_sums(pe_format format, bool max, int chunks, float bias, vec *sums) {
    const int parts = parts_of(format);
    PE_UNROLL for (int c = 0; c < chunks; c++) {
        if (is_scaled(format) && !max) separate_parts(format, vec_splat(bias), sums + c * parts);
        order_columns(format, sums + c * parts);
    }
}

/* Whether rounding in the kernel is worth its code: it must be quick, and no vector may be cut. */
PE_INLINE bool has_half_stores(pe_format format, bool max) {
    return LANES > 4 && !max && format != PE_ROW_FP8 && format != PE_ROW_F64;
}

PE_INLINE bool can_store_halves(const pe_rows *table, bool max) {
    return has_half_stores(table->format, max) && table->dim >= chunk_columns(table->format) &&
           !(table->dim & (parts_of(table->format) - 1));
}

/* Short bags would wait for the lines of their results. */
PE_INLINE void prefetch_result(reach to, const uint8_t *out, int64_t stride, int bytes) {
    const uint64_t later = (uintptr_t)out + (to == FAR ? FAR_BAGS_AHEAD : NEAR_BAGS_AHEAD) * stride;
    PE_UNROLL for (int at = 0; at < bytes; at += LINE) prefetch(to, later + at);
}

/* A short row ends anywhere in its chunk. A longer one can have spare codes in its last byte. */
PE_INLINE void store_sums_as(pe_type type, pe_format format, int chunks, const walk *w,
                             const vec *sums, uint8_t *out, int64_t stride) {
    const tile *t = &w->t;
    const int parts = parts_of(format), count = chunks ? chunks * parts : parts;
    const int size = size_of(type);
    if (LANES > 4 && w->near_results)
        prefetch_result(NEAR, out, stride, count * LANES * size);
    else if (!w->bare)
        prefetch_result(FAR, out, stride, count * LANES * size);
    PE_UNROLL for (int v = 0; v < count; v++) {
        const bool steps_back = chunks > 1 && v >= count - parts;
        const int64_t column = steps_back ? t->last_column + v % parts * LANES : v * LANES;
        const bool may_be_cut = type == PE_F32 && (!chunks || (parts > 1 && v == count - 1));
        const int64_t left = t->width - column;
        if (!may_be_cut || left >= LANES)
            store_floats(type, out + size * column, sums[v]);
        else if (left > 0)
            bytes_store_some(out + size * column, (bytes)sums[v], size * left);
    }
}

PE_INLINE void store_sums(pe_format format, bool max, int chunks, const walk *w, const vec *sums,
                          uint8_t *out, int64_t stride) {
    if (has_half_stores(format, max) && chunks && w->halves)
        store_sums_as(PE_F16, format, chunks, w, sums, out, stride);
    else
        store_sums_as(PE_F32, format, chunks, w, sums, out, stride);
}

/* The arithmetic of pool_bags, bit for bit, with none of its work for each bag. */
PE_INLINE void pool_single_rows(pe_format format, int exact_chunks, walk w, const block *b) {
    const int chunks = exact_chunks ? exact_chunks : 1, count = chunks * parts_of(format);
    const int64_t num_bags = *b->last_end, stride = b->sums_stride;
    uint8_t *out = b->sums;
    for (int64_t i = 0; i < num_bags; i++, out += stride) {
        prefetch_rows(format, chunks, &w, i);
        vec sums[MAX_SUMS];
        PE_UNROLL for (int v = 0; v < count; v++) sums[v] = vec_splat(0);
        quad params_sum = {0};
        if (!rarely(w.rows[i] < 0))
            add_row(format, false, exact_chunks, &w.table, &w.t, row_at(w.rows[i]), w.weights[i],
                    sums, &params_sum);
        finish_sums(format, false, chunks, params_sum[1], sums);
        store_sums(format, false, exact_chunks, &w, sums, out, stride);
    }
}

PE_INLINE int64_t pool_bags(pe_format format, bool max, int exact_chunks, walk w, const block *b) {
    const int chunks = exact_chunks ? exact_chunks : 1, parts = parts_of(format);
    const int count = chunks * parts;
    const bool folds = is_scaled(format) && !max && !w.bare;
    const int64_t *ends = b->ends;
    uint8_t *out = b->sums;
    int64_t i = 0, used = 0;
    /* The bag's start, moved on by each row that does not count. Volatile saves a register. */
    volatile int64_t start = 0;
    do {
        const int64_t end = *ends;
        vec sums[MAX_SUMS];
        PE_UNROLL for (int v = 0; v < count; v++) sums[v] = vec_splat(max ? -__builtin_inff() : 0);
        quad params_sum = {0};
        for (;;) {
            const int64_t stop = folds ? min64(end, i + FOLD_ROWS) : end;
            for (; i < stop; i++) {
                prefetch_rows(format, chunks, &w, i);
                if (rarely(w.rows[i] < 0))
                    start += max || !b->skipped_rows_count;
                else
                    add_row(format, max, exact_chunks, &w.table, &w.t, row_at(w.rows[i]),
                            w.weighted ? w.weights[i] : 1, sums, &params_sum);
            }
            if (!rarely(stop < end)) break;
            PE_UNROLL for (int v = 0; v < count; v++) sums[v] +=
                vec_splat(params_sum[1]) * nested_unit(format, v % parts);
            params_sum = (quad){0};
        }
        finish_sums(format, max, chunks, params_sum[1], sums);
        if (max || (b->mean && !w.bare)) {
            used = end - start;
            start = end;
            if (max && rarely(used == 0)) {
                PE_UNROLL for (int v = 0; v < count; v++) sums[v] = vec_splat(0);
            }
            if (!max && used > 1) {
                PE_UNROLL for (int v = 0; v < count; v++) sums[v] /= (float)used;
            }
        }
        store_sums(format, max, exact_chunks, &w, sums, out, b->sums_stride);
        out += b->sums_stride;
    } while (ends++ < b->last_end);
    return max ? used : i - start;
}

PE_INLINE int64_t pool_tile(pe_format format, bool max, int chunks, const pe_rows *table,
                            const tile *t, const block *b) {
    const lookahead ahead = b->ahead;
    walk w = {
        .table = *table,
        .t = *t,
        .rows = b->rows,
        .soon = b->rows + ahead.soon,
        .later = b->rows + ahead.later,
        .weights = b->weights,
        .way = ahead.way,
        .weighted = true, /* if only by ones */
        .near = ahead.soon,
        .near_results = !max && b->near_results,
        .halves = b->halves,
    };
    if (max || format == PE_ROW_FP8 || !FEW_SUMS || chunks * parts_of(format) > FEW_SUMS)
        return pool_bags(format, max, chunks, w, b);
    if (is_scaled(format) && chunks * chunk_columns(format) <= BARE_COLUMNS && b->bare) {
        w.bare = true, w.way = ONE_STEP, w.near_results = w.halves = false;
        return pool_bags(format, false, chunks, w, b);
    }
    if (b->one_row_each) {
        pool_single_rows(format, chunks, w, b);
        return 0;
    }
    if (w.way != ONE_STEP || (w.near && !is_scaled(format)))
        return pool_bags(format, false, chunks, w, b);
    w.way = ONE_STEP, w.near = false; /* as literals, they leave no test in the loop */
    /* Other formats gain too little to repay another loop. */
    if (parts_of(format) == 1 || b->weighted) return pool_bags(format, false, chunks, w, b);
    w.weighted = false;
    return pool_bags(format, false, chunks, w, b);
}

PE_INLINE int64_t pool_any_tile(pe_format format, bool max, const pe_rows *table, const tile *t,
                                const block *b) {
#define CASE(chunks)                                                                               \
    case chunks:                                                                                   \
        if (chunks * parts_of(format) > most_sums(format, max)) __builtin_unreachable();           \
        return pool_tile(format, max, chunks, table, t, b);
#define FOUR_CASES(n) CASE((n + 1)) CASE((n + 2)) CASE((n + 3)) CASE((n + 4))
    _Static_assert(MAX_SUMS <= 20, "add cases");
    switch (t->chunks) { FOUR_CASES(0) FOUR_CASES(4) FOUR_CASES(8) FOUR_CASES(12) FOUR_CASES(16) }
#undef FOUR_CASES
#undef CASE
    return pool_tile(format, max, 0, table, t, b);
}

PE_INLINE double max_nan(double a, double b) { return a > b || a != a ? a : b; }

PE_INLINE int64_t pool_doubles(bool max, const tile *t, const block *b) {
    const double *weights = b->weights;
    const int64_t ahead = b->ahead.later ? b->ahead.later : b->ahead.soon;
    const int64_t width = t->width;
    int64_t i = 0, used = 0;
    for (int64_t bag = 0; bag <= b->last_end - b->ends; bag++) {
        double *restrict sums = (double *)(b->sums + bag * b->sums_stride);
        const int64_t length = b->ends[bag] - i;
        for (int64_t c = 0; c < width; c++) sums[c] = 0;
        for (used = 0; i < b->ends[bag]; i++) {
            prefetch_row(FAR, b->rows[i + ahead] + t->first_at, width * 8);
            if (b->rows[i] < 0) continue;
            const uint8_t *restrict row = row_at(b->rows[i]) + t->first_at;
            const double weight = weights ? weights[i] : 1;
            for (int64_t c = 0; c < width; c++) {
                const double value = LOAD_AS(double, row + c * 8);
                sums[c] = !max ? sums[c] + weight * value : used ? max_nan(value, sums[c]) : value;
            }
            used++;
        }
        const int64_t divisor = b->skipped_rows_count ? length : used;
        if (b->mean && divisor > 1)
            for (int64_t c = 0; c < width; c++) sums[c] /= divisor;
    }
    return used;
}

PE_INLINE int64_t pool_format(pe_format format, bool max, const pe_rows *table, const tile *t,
                              const block *b) {
    return format == PE_ROW_F64 ? pool_doubles(max, t, b) : pool_any_tile(format, max, table, t, b);
}

#define DEFINE_KERNELS(format)                                                                     \
    static int64_t sum_##format(const pe_rows *table, const tile *t, const block *b) {             \
        return pool_format(format, false, table, t, b);                                            \
    }                                                                                              \
    static int64_t max_##format(const pe_rows *table, const tile *t, const block *b) {             \
        return pool_format(format, true, table, t, b);                                             \
    }
#define LIST_KERNELS(format) [format] = {sum_##format, max_##format},

EACH_FORMAT(DEFINE_KERNELS)
static tile_kernel *const tile_kernels[PE_NUM_FORMATS][2] = {EACH_FORMAT(LIST_KERNELS)};

#endif
