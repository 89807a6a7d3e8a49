/* Pools a tile of columns over a block of bags, with the sums in registers.

   A kernel is specialised on the format and on the number of chunks in the tile, never on a
   width. A row's last chunk steps back to end where the row ends, so it overlaps its neighbour
   and needs no mask. Only rows shorter than one chunk take a partial load. */
#ifndef PE_TILES_H
#define PE_TILES_H

#include "rows.h"
#include "stage.h"

enum {
    MAX_TILE_COLUMNS = MAX_SUMS * LANES,
    DOUBLE_COLUMNS = MAX_TILE_COLUMNS / 2,
    /* Codes and biases are summed apart and nearly cancel, so they must meet this often. */
    FOLD_ROWS = 16,
    BAGS_AHEAD = 12, /* short bags are bound by their results, so those are prefetched too */
};

typedef struct {
    int chunks;                             /* 0 for a row shorter than one chunk */
    int64_t column, width;                  /* of the result */
    int64_t first_at, last_at, last_column; /* chunk offsets in the row; the last one's column */
    int64_t fetch_at, fetch_last;           /* the first and last byte to prefetch */
} tile;

typedef struct {
    const row_address *rows;
    const void *weights; /* float, or double for a float64 table */
    const int64_t *ends; /* of each bag, counted from rows[0] */
    int64_t num_bags;
    int64_t ahead; /* how far to prefetch from memory; 0 when the tables fit in the cache */
    bool mean, skipped_rows_count;
    uint8_t *sums;
    int64_t sums_stride;
} block;

/* Returns how many rows of the last bag it used. */
typedef int64_t tile_kernel(const pe_rows *table, const tile *t, const block *b);

typedef struct {
    int64_t count, chunks_each, num_larger; /* the first num_larger tiles have one chunk more */
} tiling;

/* Narrower tiles keep the code small where decoding costs far more than another pass does. */
PE_INLINE int most_sums(pe_format format, bool max) {
    return max || format == PE_ROW_FP8 ? 8 : MAX_SUMS;
}

PE_INLINE tiling tiling_of(const pe_rows *table, bool max) {
    if (table->format == PE_ROW_F64) return (tiling){ceil_div(table->dim, DOUBLE_COLUMNS), 0, 0};
    const int shift = __builtin_ctz(parts_of(table->format));
    const int64_t chunks = (ceil_div(table->dim, LANES) + (1 << shift) - 1) >> shift;
    const int64_t most = most_sums(table->format, max) >> shift;
    if (chunks <= most) return (tiling){chunks > 0, chunks, 0};
    const int64_t count = ceil_div(chunks, most);
    return (tiling){count, chunks / count, chunks % count};
}

/* Tiles are visited starting next to the scale and bias, so the first prefetches them for all. */
PE_INLINE tile tile_of(const pe_rows *table, tiling plan, int64_t visit) {
    const pe_format format = table->format;
    const int64_t number = table->params_at ? plan.count - 1 - visit : visit;
    tile t = {0};
    if (format == PE_ROW_F64) {
        t.column = number * DOUBLE_COLUMNS;
        t.width = min64(DOUBLE_COLUMNS, table->dim - t.column);
        t.first_at = t.column * 8;
        return t;
    }
    const int64_t size = chunk_bytes(format), length = code_bytes(format, table->dim);
    const int64_t first = number * plan.chunks_each + min64(number, plan.num_larger);
    const int64_t chunks = plan.chunks_each + (number < plan.num_larger);
    const int64_t end = min64((first + chunks) * size, length);
    t.chunks = length < size ? 0 : chunks;
    t.column = first * chunk_columns(format);
    t.width = min64(chunks * chunk_columns(format), table->dim - t.column);
    t.first_at = table->codes_at + first * size;
    t.last_at = t.chunks ? table->codes_at + end - size : t.first_at;
    if (t.chunks == 1) { /* a lone last chunk steps back into the tile before it */
        const int64_t columns_back = (t.first_at - t.last_at) * 8 / bits_of(format);
        t.column -= columns_back;
        t.width += columns_back;
        t.first_at = t.last_at;
    }
    t.last_column = (t.last_at - t.first_at) * 8 >> __builtin_ctz(bits_of(format));
    t.fetch_at = number == 0 ? 0 : t.first_at;
    t.fetch_last = (number == plan.count - 1 ? table->row_bytes : table->codes_at + end) - 1;
    return t;
}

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
    PE_UNROLL for (int c = 0; c < loads; c++) {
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

PE_INLINE void prefetch_tile(pe_format format, int chunks, const tile *t, reach to,
                             row_address row) {
    const int lines = ceil_div(chunks * chunk_bytes(format) + params_bytes(format), LINE);
    PE_UNROLL for (int line = 0; line < lines; line++) {
        const int64_t at = t->fetch_at + line * LINE;
        prefetch(to, row + (line && line == lines - 1 ? min64(at, t->fetch_last) : at));
    }
    prefetch(to, row + t->fetch_last);
}

/* A short row ends anywhere in its chunk; a longer one can only have spare codes in its last byte.
 */
PE_INLINE void store_sums(pe_format format, int chunks, const tile *t, const vec *sums,
                          uint8_t *out) {
    const int parts = parts_of(format), count = chunks ? chunks * parts : parts;
    PE_UNROLL for (int v = 0; v < count; v++) {
        const bool steps_back = chunks > 1 && v >= count - parts;
        const int64_t column = steps_back ? t->last_column + v % parts * LANES : v * LANES;
        const bool may_be_cut = !chunks || (parts > 1 && v == count - 1);
        const int64_t left = t->width - column;
        if (!may_be_cut || left >= LANES)
            vec_store(out + 4 * column, sums[v]);
        else if (left > 0)
            bytes_store_some(out + 4 * column, (bytes)sums[v], 4 * left);
    }
}

/* A wide row fills the instruction window, so its TLB miss would overlap with no other unless
   many rows are requested together. */
PE_INLINE int burst_rows(pe_format format, int chunks) {
    const int bits = bits_of(format), most_bytes = bits == 32   ? 4 * LINE
                                                   : bits == 16 ? 2 * LINE
                                                                : 96;
    const bool is_wide =
        chunks * chunk_bytes(format) > most_bytes || chunks * parts_of(format) > 16;
    return is_wide ? BURST_ROWS : 1;
}

PE_INLINE int64_t pool_tile(pe_format format, bool max, int exact_chunks, const pe_rows *table_in,
                            const tile *tile_in, const block *b) {
    /* Local copies, which the stores below cannot alias. */
    const pe_rows table = *table_in;
    const tile t = *tile_in;
    const row_address *rows = b->rows, *later = b->rows + b->ahead;
    const float *weights = b->weights;
    const int chunks = exact_chunks ? exact_chunks : 1, parts = parts_of(format);
    const int count = chunks * parts;
    const bool folds = is_scaled(format) && !max;
    const bool far = b->ahead;
    const int burst = burst_rows(format, chunks);
    uint8_t *out = b->sums;
    int64_t i = 0, used = 0;
    for (int64_t bag = 0; bag < b->num_bags; bag++, out += b->sums_stride) {
        const int64_t end = b->ends[bag], length = end - i;
        PE_UNROLL for (int at = 0; at < count * VEC_BYTES; at += LINE)
            prefetch(FAR, (uintptr_t)out + BAGS_AHEAD * b->sums_stride + at);
        vec sums[MAX_SUMS];
        PE_UNROLL for (int v = 0; v < count; v++) sums[v] = vec_splat(max ? -__builtin_inff() : 0);
        quad params_sum = {0};
        used = length;
        for (;;) {
            for (const int64_t stop = folds ? min64(end, i + FOLD_ROWS) : end; i < stop; i++) {

                if (far && !(i & (burst - 1)))
                    for (int k = 0; k < burst; k++)
                        prefetch_tile(format, chunks, &t, FAR, later[i + k]);
                /* Float rows are a step or two from their sums, and can wait for L2. */
                if (is_scaled(format))
                    prefetch_tile(format, chunks, &t, NEAR, rows[i + NEAR_AHEAD]);
                if (rarely(rows[i] < 0))
                    used--;
                else
                    add_row(format, max, exact_chunks, &table, &t, row_at(rows[i]), weights[i],
                            sums, &params_sum);
            }
            if (!folds || i == end) break;
            PE_UNROLL for (int v = 0; v < count; v++) sums[v] +=
                vec_splat(params_sum[1]) * nested_unit(format, v % parts);
            params_sum = (quad){0};
        }
        PE_UNROLL for (int v = 0; v < count; v += parts) {
            if (folds) separate_parts(format, vec_splat(params_sum[1]), sums + v);
            order_columns(format, sums + v);
        }
        if (max && rarely(used == 0)) {
            PE_UNROLL for (int v = 0; v < count; v++) sums[v] = vec_splat(0);
        }
        const int64_t divisor = b->skipped_rows_count ? length : used;
        if (!max && b->mean && divisor > 1) {
            PE_UNROLL for (int v = 0; v < count; v++) sums[v] /= (float)divisor;
        }
        store_sums(format, exact_chunks, &t, sums, out);
    }
    return used;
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
    const int64_t width = t->width;
    int64_t i = 0, used = 0;
    for (int64_t bag = 0; bag < b->num_bags; bag++) {
        double *restrict sums = (double *)(b->sums + bag * b->sums_stride);
        const int64_t length = b->ends[bag] - i;
        for (int64_t c = 0; c < width; c++) sums[c] = 0;
        for (used = 0; i < b->ends[bag]; i++) {
            prefetch_row(FAR, b->rows[i + b->ahead] + t->first_at, width * 8);
            if (b->rows[i] < 0) continue;
            const uint8_t *restrict row = row_at(b->rows[i]) + t->first_at;
            const double weight = weights[i];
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
