/* Multiplies codes by rounded queries, a byte for each, and applies bounds.h to the products. */

#include "search/sieve.h"

#include "search/bounds.h"
#include "search/exact.h"

/* Reading codes */

typedef struct {
    int bits;
    int64_t whole_vectors;
    int tail_bytes; /* of a last vector that the row does not fill */
    bool has_room;
    bytes in_tail;
} code_reader;

PE_INLINE code_reader reader_of(int bits, int64_t dim, bool has_room) {
    const int left = (uint64_t)(dim * bits) % (8 * VEC_BYTES);
    const ivec lane_left = left - 32 * lane_numbers();
    const uvec partial = (uvec){0} + ((1u << left % 32) - 1);
    return (code_reader){bits, (uint64_t)(dim * bits) / (8 * VEC_BYTES), (left + 7) / 8, has_room,
                         (bytes)((uvec)(lane_left >= 32) | ((uvec)(lane_left > 0) & partial))};
}

PE_INLINE bytes read_codes(const code_reader *reader, const uint8_t *codes, int64_t number,
                           bool is_tail) {
    const chunk raw = {codes + number * VEC_BYTES, !is_tail || reader->has_room,
                       reader->tail_bytes};
    return is_tail ? (bytes)vec_from_f32(raw) & reader->in_tail : (bytes)vec_from_f32(raw);
}

PE_INLINE bytes each_byte(uint8_t value) { return (bytes)((uvec){0} + value * 0x01010101u); }

PE_INLINE bytes part_of_codes(int bits, bytes packed, int part) {
    return bits == 8 ? packed : (bytes)((uvec)packed >> part * bits) & each_byte((1 << bits) - 1);
}

/* Adds the codes of a vector to each lane's sum, and their squares to another. */
PE_INLINE void add_moments(int bits, bytes packed, ivec *sum, ivec *squares) {
    bytes codes = {0};
    product_sums products = {0};
    const int parts = 8 / bits;
    PE_UNROLL for (int p = 0; p < parts; p++) {
        const bytes part = part_of_codes(bits, packed, p);
        codes = (bytes)((uvec)codes + (uvec)part);
        products = add_products(products, part, bits == 8 ? part_of_codes(4, part, 0) : part);
    }
    *sum += finish_products(add_products((product_sums){0}, codes, each_byte(1)));
    *squares += finish_products(products);
    if (bits == 8) /* two squares of bytes would not fit in 16 bits */
        *squares +=
            finish_products(add_products((product_sums){0}, packed, part_of_codes(4, packed, 1)))
            << 4;
}

/* The row sieve */

enum { SHORT_ROW_VECTORS = 4 };

typedef struct {
    const uint8_t *codes[GROUP_ROWS];
    ivec products[GROUP_ROWS], sums[GROUP_ROWS], squares[GROUP_ROWS];
} code_group;

PE_INLINE void add_vector(bool with_moments, const code_reader *reader, const bytes *weights,
                          int64_t number, bool is_tail, code_group *group) {
    const int parts = 8 / reader->bits;
    PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) {
        const bytes packed = read_codes(reader, group->codes[r], number, is_tail);
        product_sums products = {0};
        PE_UNROLL for (int p = 0; p < parts; p++) products = add_products(
            products, part_of_codes(reader->bits, packed, p), weights[number * parts + p]);
        group->products[r] += finish_products(products);
        if (with_moments) add_moments(reader->bits, packed, &group->sums[r], &group->squares[r]);
    }
}

PE_INLINE vec fold_ints(const ivec *four) {
    return fold_four(AS_INTS, (vec[]){(vec)four[0], (vec)four[1], (vec)four[2], (vec)four[3]});
}

PE_INLINE void total_groups(const row_block *block, vec *groups, ivec *totals) {
    pad_groups(block, groups);
    for (int v = 0, count = vectors_in(block); v < count; v++)
        totals[v] = (ivec)fold_quads(AS_INTS, groups + v * QUADS);
}

PE_INLINE void multiply_rows(int bits, bool with_moments, const pe_rows *table,
                             const row_block *block, const bytes *weights, ivec *totals,
                             row_summary *summary) {
    const code_reader reader = reader_of(bits, table->dim, block->has_room);
    const int64_t extent = row_extent(table->format, table, VEC_BYTES);
    vec products[SCAN_GROUPS], sums[SCAN_GROUPS], squares[SCAN_GROUPS];
    for (int first = 0, g = 0; first < block->count; first += GROUP_ROWS, g++) {
        prefetch_after(block, extent, first, GROUP_ROWS);
        code_group group;
        PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) {
            group.codes[r] = row_at(block->rows[first + r]) + table->codes_at;
            group.products[r] = group.sums[r] = group.squares[r] = (ivec){0};
        }
        for (int64_t number = 0; number < reader.whole_vectors; number++) {
            add_vector(with_moments, &reader, weights, number, false, &group);
        }
        if (reader.tail_bytes) {
            add_vector(with_moments, &reader, weights, reader.whole_vectors, true, &group);
        }
        products[g] = fold_ints(group.products);
        if (with_moments) sums[g] = fold_ints(group.sums), squares[g] = fold_ints(group.squares);
    }
    total_groups(block, products, totals);
    if (!with_moments) return;
    total_groups(block, sums, summary->code_sums);
    total_groups(block, squares, summary->code_squares);
}

/* For rows that the hardware prefetches, and that have room to be read as `count` whole vectors.
   The weights past a row's end are 0. */
PE_INLINE void multiply_short_rows(int bits, int count, const pe_rows *table,
                                   const row_block *block, const bytes *weights, ivec *totals) {
    const code_reader reader = {.bits = bits};
    const row_address *rows = block->rows;
    const int64_t codes_at = table->codes_at;
    bytes held[SHORT_ROW_VECTORS * MAX_PARTS];
    memcpy(held, weights, count * 8 / bits * sizeof *held);
    for (int v = 0, num_vectors = vectors_in(block); v < num_vectors; v++) {
        vec products[QUADS];
        PE_UNROLL for (int g = 0; g < QUADS; g++, rows += GROUP_ROWS) {
            code_group group;
            PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) group.codes[r] =
                row_at(rows[r]) + codes_at,
                                                           group.products[r] = (ivec){0};
            PE_UNROLL for (int number = 0; number < count; number++)
                add_vector(false, &reader, held, number, false, &group);
            products[g] = fold_ints(group.products);
        }
        totals[v] = (ivec)fold_quads(AS_INTS, products);
    }
}

/* In a row of a few vectors, a loop over them would cost as much as their products. */
PE_INLINE void multiply_by_width(int bits, bool with_moments, const pe_rows *table,
                                 const row_block *block, const bytes *weights, ivec *totals,
                                 row_summary *summary) {
    const bool is_plain =
        WANTS_SPECIAL_LOOPS && !with_moments && block->has_room && block->is_streamed;
    switch (is_plain ? ceil_div(table->dim * bits, 8 * VEC_BYTES) : 0) {
    case 1: multiply_short_rows(bits, 1, table, block, weights, totals); break;
    case 2: multiply_short_rows(bits, 2, table, block, weights, totals); break;
    case 3: multiply_short_rows(bits, 3, table, block, weights, totals); break;
    case 4: multiply_short_rows(bits, SHORT_ROW_VECTORS, table, block, weights, totals); break;
    default: multiply_rows(bits, with_moments, table, block, weights, totals, summary);
    }
}

PE_INLINE void multiply_any_rows(bool with_moments, const pe_rows *table, const row_block *block,
                                 const bytes *weights, ivec *totals, row_summary *summary) {
    switch (bits_of(table->format)) {
    case 8: multiply_by_width(8, with_moments, table, block, weights, totals, summary); break;
    case 4: multiply_by_width(4, with_moments, table, block, weights, totals, summary); break;
    default: multiply_by_width(2, with_moments, table, block, weights, totals, summary);
    }
}

/* The moments go to `summary`, if there is one. */
PE_NOINLINE void multiply_block(const pe_rows *table, const row_block *block,
                                const pe_rounded *query, ivec *totals, row_summary *summary) {
    if (summary)
        multiply_any_rows(true, table, block, (const bytes *)query->weights, totals, summary);
    else
        multiply_any_rows(false, table, block, (const bytes *)query->weights, totals, NULL);
}

static void sieve_rows(const pe_search *job, const row_block *block, const pe_query *queries,
                       int count, row_set *survivors) {
    row_summary summary;
    row_terms terms[SCAN_VECTORS];
    ivec products[SCAN_VECTORS];
    multiply_block(&job->table, block, &queries->rounded, products,
                   needs_moments(job) ? &summary : NULL);
    read_params(&job->table, block, &summary.params);
    if (needs_moments(job))
        find_terms(job, block, &summary, terms);
    else
        find_terms_as(PE_DOT, true, false, job, block, &summary, terms);
    for (int q = 0; q < count; q++) {
        if (q) multiply_block(&job->table, block, &queries[q].rounded, products, NULL);
        survivors[q] = survivors_of(block, terms, &queries[q], products);
    }
}

/* The panel sieve. With a row in each lane, no product has to be totalled across lanes. */

enum { PANEL_QUERIES = 4, PANEL_VECTORS = REGISTER_ACCUMULATORS >= 16 ? 4 : 2 };

PE_INLINE int panel_steps(const pe_rows *table) {
    const int parts = parts_of(table->format);
    return ceil_div(table->dim, 4 * parts) * parts;
}

/* Lays out LANES rows. */
PE_INLINE void lay_out(int bits, int64_t dim, bool has_room, const uint8_t *const *codes,
                       bytes *panel, ivec *code_sum, ivec *code_squares) {
    const code_reader reader = reader_of(bits, dim, has_room);
    const int parts = 8 / bits, num_words = ceil_div(dim, 4 * parts);
    ivec sum = {0}, squares = {0};
    for (int number = 0; number * LANES < num_words; number++) {
        vec words[LANES];
        if (number < reader.whole_vectors) {
            PE_UNROLL for (int r = 0; r < LANES; r++) words[r] =
                (vec)read_codes(&reader, codes[r], number, false);
        } else {
            for (int r = 0; r < LANES; r++)
                words[r] = (vec)read_codes(&reader, codes[r], number, true);
        }
        transpose(words);
        for (int w = 0; w < min64(LANES, num_words - number * LANES); w++) {
            PE_UNROLL for (int p = 0; p < parts; p++) *panel++ =
                part_of_codes(bits, (bytes)words[w], p);
            add_moments(bits, (bytes)words[w], &sum, &squares);
        }
    }
    *code_sum = sum, *code_squares = squares;
}

/* Rounds a block's row of floats to codes around the middle one. */
static void round_row(const pe_rows *table, const row_block *block, int i, vec *values,
                      bytes *codes, row_summary *summary) {
    const row_block row = part_of(block, i, 1);
    const int width = ceil_div(table->dim, LANES), middle = ROUNDED_FLOAT_CODES / 2;
    PE_VARIANT(decode_block)(table, &row, false, values);
    for (int v = width; v % 4; v++) values[v] = (vec){0};
    /* As integers, NaN is the largest magnitude, and so reaches the scale. */
    ivec largest = (ivec)vec_splat(LEAST_PEAK);
    vec squares[4] = {{0}}, errors[4] = {{0}};
    for (int v = 0; v < width; v += 4) {
        PE_UNROLL for (int j = 0; j < 4; j++) largest =
            ivec_max(largest, (ivec)vec_abs(values[v + j]));
    }
    const int32_t largest_bits = -ivec_least(-largest);
    const float scale = LOAD_AS(float, &largest_bits) * (1 / (middle - 1.125f));
    const vec inverse = vec_splat(1 / scale);
    for (int v = 0; v < width; v += 4) {
        vec nearest[4];
        PE_UNROLL for (int j = 0; j < 4; j++) {
            const vec steps = values[v + j] * inverse, place = steps + (float)middle;
            squares[j] = vec_fma(steps, steps, squares[j]);
            nearest[j] = (place + ROUNDER) - ROUNDER;
            errors[j] = vec_fma(place - nearest[j], place - nearest[j], errors[j]);
        }
        *codes++ = round_to_u8(nearest);
    }
    const float error = vec_total((errors[0] + errors[1]) + (errors[2] + errors[3]));
    summary->params.scales.of[i] = scale;
    summary->params.biases.of[i] = -middle * scale;
    summary->squares.of[i] = vec_total((squares[0] + squares[1]) + (squares[2] + squares[3]));
    summary->errors.of[i] = __builtin_sqrtf(error);
}

PE_NOINLINE void fill_panel(const pe_rows *table, const row_block *block, sieve_memory *memory,
                            row_summary *summary) {
    const bool has_codes = is_scaled(table->format), has_room = block->has_room || !has_codes;
    const int bits = has_codes ? bits_of(table->format) : 8, steps = panel_steps(table);
    if (!has_codes && block->count < SCAN_ROWS) memset(summary, 0, sizeof *summary);
    for (int v = 0; v < vectors_in(block); v++) {
        const int first = v * LANES, count = min64(LANES, block->count - first);
        const uint8_t *codes[LANES];
        if (has_codes)
            prefetch_after(block, row_extent(table->format, table, VEC_BYTES), first, count);
        for (int r = 0; r < count && !has_codes; r++)
            round_row(table, block, first + r, memory->decoded, memory->rounded[r], summary);
        for (int r = 0; r < LANES; r++)
            codes[r] = has_codes ? row_at(block->rows[first + r]) + table->codes_at
                                 : (const uint8_t *)memory->rounded[r < count ? r : 0];
        bytes *panel = memory->panel + v * steps;
        ivec *sum = &summary->code_sums[v], *squares = &summary->code_squares[v];
        if (bits == 8) lay_out(8, table->dim, has_room, codes, panel, sum, squares);
        if (bits == 4) lay_out(4, table->dim, has_room, codes, panel, sum, squares);
        if (bits == 2) lay_out(2, table->dim, has_room, codes, panel, sum, squares);
    }
    if (has_codes) read_params(table, block, &summary->params);
}

/* Multiplies PANEL_VECTORS of rows by PANEL_QUERIES, and adds a run of steps to their totals. */
PE_INLINE void multiply_tile(bool by_dots, const bytes *const *rows, const int8_t *const *weights,
                             span steps, bool is_first, ivec (*totals)[SCAN_VECTORS], int first) {
    product_sums sums[PANEL_QUERIES][PANEL_VECTORS];
    ivec dots[PANEL_QUERIES][PANEL_VECTORS];
    PE_UNROLL for (int q = 0; q < PANEL_QUERIES; q++) {
        PE_UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            sums[q][v] = (product_sums){0};
            dots[q][v] = (ivec){0};
        }
    }
    if (steps.begin >= steps.end) __builtin_unreachable();
    for (int64_t step = steps.begin; step < steps.end; step++) {
        PE_UNROLL for (int q = 0; q < PANEL_QUERIES; q++) {
            const bytes four = (bytes)((uvec){0} + LOAD_AS(uint32_t, weights[q] + 4 * step));
            PE_UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                if (by_dots)
                    dots[q][v] = add_byte_dots(dots[q][v], rows[v][step], four);
                else
                    sums[q][v] = add_products(sums[q][v], rows[v][step], four);
            }
        }
    }
    PE_UNROLL for (int q = 0; q < PANEL_QUERIES; q++) {
        PE_UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            ivec *total = &totals[q][first + v];
            *total = (by_dots ? dots[q][v] : finish_products(sums[q][v])) +
                     (is_first ? (ivec){0} : *total);
        }
    }
}

/* The last vector of rows stands in for those that a tile lacks. */
PE_NOINLINE void multiply_panel(const bytes *panel, int num_vectors, int steps, int run,
                                const int8_t *const *weights, ivec (*totals)[SCAN_VECTORS]) {
    for (int first = 0; first < num_vectors; first += PANEL_VECTORS) {
        const bytes *rows[PANEL_VECTORS];
        PE_UNROLL for (int v = 0; v < PANEL_VECTORS; v++) rows[v] =
            panel + min64(first + v, num_vectors - 1) * steps;
        if (MAY_HAVE_BYTE_DOTS && !run) {
            multiply_tile(true, rows, weights, (span){0, steps}, true, totals, first);
            continue;
        }
        multiply_tile(false, rows, weights, (span){0, min64(run, steps)}, true, totals, first);
        for (int step = run; step < steps; step += run)
            multiply_tile(false, rows, weights, (span){step, min64(step + run, steps)}, false,
                          totals, first);
    }
}

PE_NOINLINE void sieve_panel(const pe_search *job, const row_block *block, const pe_query *queries,
                             int count, sieve_memory *memory, row_set *survivors) {
    const int steps = panel_steps(&job->table);
    const int run = weight_layout_of(job->sieve, &job->table).run;
    row_summary summary;
    row_terms terms[SCAN_VECTORS];
    fill_panel(&job->table, block, memory, &summary);
    find_terms(job, block, &summary, terms);
    for (int first = 0; first < count; first += PANEL_QUERIES) {
        const int8_t *weights[PANEL_QUERIES];
        ivec products[PANEL_QUERIES][SCAN_VECTORS];
        PE_UNROLL for (int q = 0; q < PANEL_QUERIES; q++) weights[q] =
            queries[min64(first + q, count - 1)].rounded.weights;
        multiply_panel(memory->panel, vectors_in(block), steps, run, weights, products);
        for (int q = first; q < min64(first + PANEL_QUERIES, count); q++)
            survivors[q] = survivors_of(block, terms, &queries[q], products[q - first]);
    }
}

void PE_VARIANT(sieve_block)(const pe_search *job, const row_block *block, const pe_query *queries,
                             int count, sieve_memory *memory, row_set *survivors) {
    if (job->sieve == PE_ROW_SIEVE)
        sieve_rows(job, block, queries, count, survivors);
    else
        sieve_panel(job, block, queries, count, memory, survivors);
}
