/* The gradients that depend on a table's values: which row won each column of a max, and the
   gradient of a sample's weight. They take a table of any format. */
#pragma once

#include "lookup/walk.h"
#include "update/columns.h"

enum { READ_COLUMNS = 1024, READ_DISTANCE = 16 };

typedef struct {
    float decoded[READ_COLUMNS + MAX_PARTS * LANES];
    float best[READ_COLUMNS];
} read_scratch;

/* A bag's row numbers, negative for skipped ids. Those up to `known` may be prefetched. */
typedef struct {
    const pe_rows *table;
    const int64_t *rows;
    int64_t count, known;
} bag_rows;

PE_INLINE const uint8_t *row_of(const bag_rows *bag, int64_t i) {
    const pe_rows *table = bag->table;
    const uint64_t later = max64(bag->rows[min64(i + READ_DISTANCE, bag->known - 1)], 0);
    prefetch_row(TO_L1, (uintptr_t)stored_row(table, later),
                 row_extent(table->format, table, chunk_bytes(table->format)));
    return bag->rows[i] < 0 ? NULL : stored_row(table, bag->rows[i]);
}

PE_INLINE void decode_as(pe_format format, const pe_rows *table, const uint8_t *row, span range,
                         float *to) {
    const quad params = is_scaled(format) ? load_params(format, row + table->params_at) : (quad){0};
    const int64_t stop = code_bytes(format, range.end);
    for (int64_t at = code_bytes(format, range.begin); at < stop; at += chunk_bytes(format)) {
        const uint8_t *codes = row + table->codes_at + at;
        vec values[MAX_PARTS];
        if (at + chunk_bytes(format) <= stop)
            decode_chunk(format, fp8_of(table), whole_chunk(codes), params, values);
        else
            decode_chunk(format, fp8_of(table), short_chunk(codes, stop - at), params, values);
        PE_UNROLL for (int part = 0; part < parts_of(format); part++, to += LANES)
            vec_store(to, values[part]);
    }
}

#define DECODE_CASE(format, ...)                                                                   \
    case format:                                                                                   \
        if (format != PE_ROW_F64) decode_as(format, table, row, range, to);                        \
        break;

PE_NOINLINE void decode_columns(const pe_rows *table, const uint8_t *row, span range, float *to) {
    switch (table->format) {
        PE_EACH_FORMAT(DECODE_CASE)
    default: break;
    }
}

/* At most READ_COLUMNS of a row as floats, readable up to a whole vector. */
PE_INLINE const uint8_t *floats_of(const pe_rows *table, const uint8_t *row, span range,
                                   read_scratch *scratch) {
    if (table->format == PE_ROW_F32 && range.end % LANES == 0) return row + 4 * range.begin;
    decode_columns(table, row, range, scratch->decoded);
    return (const uint8_t *)scratch->decoded;
}

/* For a float64 table. A place counts from 1, and is 0 if the bag has no row. */
static uint32_t winner_of_column(const bag_rows *bag, int64_t column) {
    uint32_t winner = 0;
    double best = 0;
    for (int64_t i = 0; i < bag->count; i++) {
        if (bag->rows[i] < 0) continue;
        const uint8_t *row = bag->table->data + bag->rows[i] * bag->table->stride;
        const double value = LOAD_AS(double, row + 8 * column);
        if (!winner || (best == best && !(value <= best))) best = value, winner = i + 1;
    }
    return winner;
}

/* The first of the largest values wins, or the first NaN. `winners` has room for whole vectors. */
static void find_winners(const bag_rows *bag, read_scratch *scratch, uint32_t *winners) {
    const pe_rows *table = bag->table;
    if (table->format == PE_ROW_F64) {
        for (int64_t c = 0; c < table->dim; c++) winners[c] = winner_of_column(bag, c);
        return;
    }
    for (int64_t begin = 0; begin < table->dim; begin += READ_COLUMNS, winners += READ_COLUMNS) {
        const span range = {begin, min64(begin + READ_COLUMNS, table->dim)};
        bool is_first = true;
        for (int64_t i = 0; i < bag->count; i++) {
            const uint8_t *row = row_of(bag, i);
            if (!row) continue;
            const uint8_t *floats = floats_of(table, row, range, scratch);
            const uvec place = (uvec){0} + (uint32_t)(i + 1);
            for (int64_t c = 0; c < range.end - begin; c += LANES) {
                vec value = vec_load(floats + 4 * c);
                uvec winner = place;
                if (!is_first) {
                    const vec best = vec_load(scratch->best + c);
                    const ivec keeps = (value <= best) | (best != best);
                    value = vec_select(keeps, best, value);
                    winner = uvec_select(keeps, (uvec)vec_load(winners + c), place);
                }
                vec_store(scratch->best + c, value);
                vec_store(winners + c, (vec)winner);
            }
            is_first = false;
        }
    }
}

/* A row times a row of the gradient, which is of `type`. */
PE_INLINE double dot_with_row(const pe_rows *table, const uint8_t *row, pe_type type,
                              const uint8_t *gradient, read_scratch *scratch) {
    double total = 0;
    if (table->format == PE_ROW_F64) {
        for (int64_t c = 0; c < table->dim; c++)
            total += LOAD_AS(double, row + 8 * c) * load_real(type, gradient + c * size_of(type));
        return total;
    }
    for (int64_t begin = 0; begin < table->dim; begin += READ_COLUMNS) {
        const int64_t width = min64(READ_COLUMNS, table->dim - begin);
        const uint8_t *floats = floats_of(table, row, (span){begin, begin + width}, scratch);
        const uint8_t *part = gradient + 4 * begin;
        vec sum = vec_splat(0);
        for (int64_t c = 0; c < in_whole_vectors(width); c += LANES)
            sum = vec_fma(vec_load(floats + 4 * c), vec_load(part + 4 * c), sum);
        if (width % LANES)
            sum = vec_fma(load_columns(PE_ROW_F32, floats, last_columns(width)),
                          load_columns(PE_ROW_F32, part, last_columns(width)), sum);
        total += vec_total(sum);
    }
    return total;
}
