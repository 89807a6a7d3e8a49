/* Scores a block of rows: straight from their bytes for one query, or staged for several. */

#include "search/exact.h"

/* Reading rows */

typedef double doubles __attribute__((vector_size(2 * VEC_BYTES)));

PE_INLINE vec vec_from_f64(chunk raw) {
    doubles wide = {0};
    if (raw.whole)
        memcpy(&wide, raw.from, sizeof wide);
    else
        memcpy(&wide, raw.from, raw.count);
    return __builtin_convertvector(wide, vec);
}

/* How to read the rows of a block. */
typedef struct {
    pe_format format;
    bool as_codes;
    minifloat fp8;
    int64_t codes_at, params_at, whole_chunks, extent;
    int tail_bytes; /* of a last chunk that the row does not fill */
    bool has_room;
    ivec in_tail[MAX_PARTS];
} row_reader;

PE_INLINE row_reader reader_of(pe_format format, bool as_codes, const pe_rows *table,
                               const row_block *block) {
    const int left = (uint64_t)table->dim % chunk_columns(format);
    row_reader reader = {
        .format = format,
        .as_codes = as_codes && is_scaled(format),
        .fp8 = fp8_of(table),
        .codes_at = table->codes_at,
        .params_at = table->params_at,
        .whole_chunks = (uint64_t)table->dim / chunk_columns(format),
        .extent = row_extent(format, table, chunk_bytes(format)),
        .tail_bytes = code_bytes(format, left),
        .has_room = block->has_room,
    };
    PE_UNROLL for (int p = 0; p < parts_of(format); p++) reader.in_tail[p] =
        columns_of_part(parts_of(format), p) < left;
    return reader;
}

PE_INLINE quad params_of(const row_reader *reader, const uint8_t *row) {
    if (!is_scaled(reader->format) || reader->as_codes) return (quad){0};
    return load_params(reader->format, row + reader->params_at);
}

PE_INLINE void read_chunk(const row_reader *reader, const uint8_t *row, quad params, int64_t number,
                          bool is_tail, vec *values) {
    const pe_format format = reader->format;
    const int parts = parts_of(format), bits = bits_of(format);
    const chunk raw = {row + reader->codes_at + number * chunk_bytes(format),
                       !is_tail || reader->has_room, reader->tail_bytes};
    if (format == PE_ROW_F64) {
        values[0] = vec_from_f64(raw);
    } else if (reader->as_codes) {
        const uvec packed = uvec_from_u8(raw, parts);
        PE_UNROLL for (int p = 0; p < parts; p++) values[p] =
            p == parts - 1 ? vec_from_int(packed >> p * bits)
                           : vec_low_bits(packed >> p * bits, bits);
    } else {
        decode_parts(format, reader->fp8, raw, params, values);
    }
    if (!is_tail) return;
    PE_UNROLL for (int p = 0; p < parts; p++) values[p] =
        (vec)((ivec)values[p] & reader->in_tail[p]);
}

/* The loops of each format */

/* Expanding the square of a difference would cancel its digits. */
PE_INLINE vec accumulate(pe_metric metric, vec value, vec query, vec sum) {
    return metric == PE_L2 ? vec_fma(value - query, value - query, sum)
                           : vec_fma(value, query, sum);
}

typedef struct {
    const uint8_t *rows[GROUP_ROWS];
    quad params[GROUP_ROWS];
    vec sums[GROUP_ROWS], squares[GROUP_ROWS];
    const float *factors; /* or NULL */
} row_group;

PE_INLINE void add_chunk(pe_metric metric, const row_reader *reader, const vec *query,
                         int64_t number, bool is_tail, row_group *group) {
    const int parts = parts_of(reader->format);
    PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) {
        vec values[MAX_PARTS];
        read_chunk(reader, group->rows[r], group->params[r], number, is_tail, values);
        PE_UNROLL for (int p = 0; p < parts; p++) {
            if (group->factors) values[p] *= group->factors[r];
            group->sums[r] =
                accumulate(metric, values[p], query[number * parts + p], group->sums[r]);
            if (metric == PE_COSINE)
                group->squares[r] = vec_fma(values[p], values[p], group->squares[r]);
        }
    }
}

/* Rows whose squares leave float32's range, unless they are multiplied by these factors. */
typedef struct {
    row_set rows;
    row_floats factors; /* 1 for the other rows */
} rescaling;

/* Leaves each group's sums, and for the cosine its squares, as fold_four gives them. With `again`,
   it only does so for the groups that hold one of its rows. */
PE_INLINE void sum_rows(pe_format format, pe_metric metric, const pe_rows *table,
                        const row_block *block, const rescaling *again, const vec *query, vec *sums,
                        vec *squares) {
    const row_reader reader = reader_of(format, metric == PE_DOT, table, block);
    for (int first = 0; first < block->count; first += GROUP_ROWS, sums++, squares++) {
        if (again && !(again->rows >> first & first_rows(GROUP_ROWS))) continue;
        if (!again) prefetch_after(block, reader.extent, first, GROUP_ROWS);
        row_group group;
        group.factors = again ? again->factors.of + first : NULL;
        PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) {
            group.rows[r] = row_at(block->rows[first + r]);
            group.params[r] = params_of(&reader, group.rows[r]);
            group.sums[r] = group.squares[r] = (vec){0};
        }
        for (int64_t number = 0; number < reader.whole_chunks; number++) {
            add_chunk(metric, &reader, query, number, false, &group);
        }
        if (reader.tail_bytes) {
            add_chunk(metric, &reader, query, reader.whole_chunks, true, &group);
        }
        *sums = fold_four(AS_FLOATS, group.sums);
        if (metric == PE_COSINE) *squares = fold_four(AS_FLOATS, group.squares);
    }
}

PE_INLINE void decode_rows(pe_format format, bool as_codes, const pe_rows *table,
                           const row_block *block, vec *values) {
    const row_reader reader = reader_of(format, as_codes, table, block);
    const int parts = parts_of(format);
    const bool shares_lines = block->has_room && reader.extent <= LINE / 2;
    for (int i = 0; i < block->count; i++) {
        if (!shares_lines) prefetch_after(block, reader.extent, i, 1);
        const uint8_t *row = row_at(block->rows[i]);
        const quad params = params_of(&reader, row);
        for (int64_t number = 0; number < reader.whole_chunks; number++, values += parts) {
            read_chunk(&reader, row, params, number, false, values);
        }
        if (!reader.tail_bytes) continue;
        read_chunk(&reader, row, params, reader.whole_chunks, true, values);
        values += parts;
    }
}

/* For a dot product that overflowed in float32, which it may do on the way to a finite value. */
PE_INLINE float wide_dot(pe_format format, const pe_rows *table, const row_block *block, int i,
                         const vec *query) {
    const row_reader reader = reader_of(format, false, table, block);
    const uint8_t *row = row_at(block->rows[i]);
    const quad params = params_of(&reader, row);
    vec values[MAX_PARTS];
    doubles sums = {0};
    for (int64_t number = 0; number < reader.whole_chunks + !!reader.tail_bytes; number++) {
        read_chunk(&reader, row, params, number, number == reader.whole_chunks, values);
        PE_UNROLL for (int p = 0; p < parts_of(format); p++) sums +=
            __builtin_convertvector(values[p], doubles) *
            __builtin_convertvector(*query++, doubles);
    }
    double total = 0;
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return total;
}

typedef struct {
    void (*sum)(pe_metric, const pe_rows *, const row_block *, const vec *, vec *, vec *);
    void (*decode)(bool, const pe_rows *, const row_block *, vec *);
    void (*sum_again)(const pe_rows *, const row_block *, const rescaling *, const vec *, vec *,
                      vec *);
    float (*wide_dot)(const pe_rows *, const row_block *, int, const vec *);
} format_loops;

#define DEFINE_LOOPS(format, ...)                                                                  \
    static void sum_##format(pe_metric metric, const pe_rows *table, const row_block *block,       \
                             const vec *query, vec *sums, vec *squares) {                          \
        if (metric == PE_DOT) sum_rows(format, PE_DOT, table, block, NULL, query, sums, squares);  \
        if (metric == PE_COSINE)                                                                   \
            sum_rows(format, PE_COSINE, table, block, NULL, query, sums, squares);                 \
        if (metric == PE_L2) sum_rows(format, PE_L2, table, block, NULL, query, sums, squares);    \
    }                                                                                              \
    static void decode_##format(bool as_codes, const pe_rows *table, const row_block *block,       \
                                vec *values) {                                                     \
        if (as_codes && is_scaled(format))                                                         \
            decode_rows(format, true, table, block, values);                                       \
        else                                                                                       \
            decode_rows(format, false, table, block, values);                                      \
    }                                                                                              \
    static void again_##format(const pe_rows *table, const row_block *block,                       \
                               const rescaling *again, const vec *query, vec *sums,                \
                               vec *squares) {                                                     \
        if (!again) __builtin_unreachable();                                                       \
        sum_rows(format, PE_COSINE, table, block, again, query, sums, squares);                    \
    }                                                                                              \
    static float dot_##format(const pe_rows *table, const row_block *block, int i,                 \
                              const vec *query) {                                                  \
        return wide_dot(format, table, block, i, query);                                           \
    }
#define LIST_LOOPS(format, ...)                                                                    \
    [format] = {sum_##format, decode_##format, again_##format, dot_##format},

PE_EACH_FORMAT(DEFINE_LOOPS)
static const format_loops loops[PE_NUM_FORMATS] = {PE_EACH_FORMAT(LIST_LOOPS)};

void PE_VARIANT(decode_block)(const pe_rows *table, const row_block *block, bool as_codes,
                              vec *values) {
    loops[table->format].decode(as_codes, table, block, values);
}

/* From sums to scores */

PE_INLINE bool sums_codes(const pe_search *job) {
    return job->metric == PE_DOT && is_scaled(job->table.format);
}

PE_INLINE void total_groups(const row_block *block, vec *groups, row_floats *totals) {
    pad_groups(block, groups);
    for (int v = 0, count = vectors_in(block); v < count; v++)
        totals->vectors[v] = fold_quads(AS_FLOATS, groups + v * QUADS);
}

/* Returns whether any row must be rescaled. */
static bool find_lengths(const row_block *block, vec *squares, row_floats *lengths,
                         rescaling *again) {
    row_set extremes = 0;
    total_groups(block, squares, lengths);
    for (int v = 0, count = vectors_in(block); v < count; v++) {
        const vec total = lengths->vectors[v];
        const ivec is_tiny = total < 0x1p-120f, is_huge = total > 0x1p120f;
        extremes |= lane_bits(is_tiny | is_huge) << v * LANES;
        again->factors.vectors[v] = vec_select(
            is_tiny, vec_splat(0x1p100f), vec_select(is_huge, vec_splat(0x1p-80f), vec_splat(1)));
        lengths->vectors[v] = vec_sqrt(total);
    }
    return (again->rows = extremes & first_rows(block->count));
}

/* The query has unit length. */
PE_INLINE vec cosines_of(vec products, vec lengths) {
    const vec cosines = (vec)((ivec)(products / lengths) & (products != 0));
    return vec_max(vec_splat(-1), vec_min(vec_splat(1), cosines));
}

/* One query for all the rows of a block, or one for each. */
typedef struct {
    const pe_query *for_all;
    pe_query *const *for_each;
} askers;

PE_INLINE const pe_query *asker_of(askers queries, int i) {
    return queries.for_each ? queries.for_each[i] : queries.for_all;
}

PE_NOINLINE void mend_dots(const pe_rows *table, const row_block *block, askers queries,
                           row_floats *dots) {
    for (int i = 0; i < block->count; i++) {
        const vec *query = (const vec *)asker_of(queries, i)->values;
        if (!(__builtin_fabsf(dots->of[i]) < __builtin_inff()))
            dots->of[i] = loops[table->format].wide_dot(table, block, i, query) + 0.0f;
    }
}

/* `scores` holds the totals of the sums so far. Adding 0 turns -0 into 0. */
PE_INLINE void finish_scores(const pe_search *job, const row_block *block, const row_facts *facts,
                             askers queries, row_floats *scores) {
    const int count = vectors_in(block);
    vec *score = scores->vectors;
    if (sums_codes(job)) {
        vec query_sums = vec_splat(asker_of(queries, 0)->sum);
        for (int v = 0; v < count; v++) {
            for (int lane = 0; queries.for_each && lane < LANES; lane++)
                query_sums[lane] = queries.for_each[v * LANES + lane]->sum;
            score[v] = vec_fma(score[v], facts->params.scales.vectors[v],
                               facts->params.biases.vectors[v] * query_sums);
        }
    }
    if (job->metric == PE_DOT) {
        ivec largest = {0}; /* as an integer, NaN is above all */
        for (int v = 0; v < count; v++)
            largest = ivec_max(largest, (ivec)vec_abs(score[v] += 0.0f));
        if (unlikely(lane_bits(~((vec)largest < __builtin_inff()))))
            mend_dots(&job->table, block, queries, scores);
    }
    if (job->metric == PE_COSINE)
        for (int v = 0; v < count; v++)
            score[v] = cosines_of(score[v], facts->lengths.vectors[v]) + 0.0f;
    const float *bias = block->bias;
    for (int v = 0; bias && v < count; v++) score[v] += vec_load(bias + v * LANES);
}

void PE_VARIANT(score_block)(const pe_search *job, const row_block *block, const pe_query *query,
                             row_floats *scores) {
    const format_loops *loop = &loops[job->table.format];
    const vec *values = (const vec *)query->values;
    vec sums[SCAN_GROUPS], squares[SCAN_GROUPS];
    row_facts facts;
    rescaling again;
    loop->sum(job->metric, &job->table, block, values, sums, squares);
    if (sums_codes(job)) read_params(&job->table, block, &facts.params);
    if (job->metric == PE_COSINE && find_lengths(block, squares, &facts.lengths, &again)) {
        loop->sum_again(&job->table, block, &again, values, sums, squares);
        find_lengths(block, squares, &facts.lengths, &again);
    }
    total_groups(block, sums, scores);
    finish_scores(job, block, &facts, (askers){query, NULL}, scores);
}

/* Staged rows */

PE_INLINE bool is_narrow(const pe_rows *table) {
    return table->dim <= NARROW_COLUMNS && decoded_vectors(table) == 1;
}

/* As find_lengths. */
static bool measure_staged(const row_block *block, staged_rows *staged, rescaling *again) {
    const int64_t width = staged->width;
    vec squares[SCAN_GROUPS];
    for (int g = 0; g < ceil_div(block->count, GROUP_ROWS); g++) {
        const vec *rows = staged->values + g * GROUP_ROWS * width;
        vec sums[GROUP_ROWS] = {{0}};
        for (int64_t v = 0; v < width; v++) {
            PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) sums[r] =
                vec_fma(rows[r * width + v], rows[r * width + v], sums[r]);
        }
        squares[g] = fold_four(AS_FLOATS, sums);
    }
    return find_lengths(block, squares, &staged->facts.lengths, again);
}

PE_NOINLINE void stage_rows(const pe_search *job, const row_block *block, staged_rows *staged) {
    const int64_t width = staged->width = decoded_vectors(&job->table);
    vec *values = staged->values;
    rescaling again;
    PE_VARIANT(decode_block)(&job->table, block, job->metric == PE_DOT, values);
    memset(values + block->count * width, 0, (-block->count & (LANES - 1)) * width * sizeof(vec));
    if (sums_codes(job)) read_params(&job->table, block, &staged->facts.params);
    if (job->metric == PE_COSINE && measure_staged(block, staged, &again)) {
        for (; again.rows; again.rows &= again.rows - 1) {
            const int i = __builtin_ctzll(again.rows);
            for (int64_t v = 0; v < width; v++) values[i * width + v] *= again.factors.of[i];
        }
        measure_staged(block, staged, &again);
    }
}

void PE_VARIANT(stage_block)(const pe_search *job, const row_block *block, staged_rows *staged) {
    stage_rows(job, block, staged);
    if (is_narrow(&job->table))
        for (int v = 0; v < vectors_in(block); v++) transpose(staged->values + v * LANES);
}

/* With a row in each lane, what would be the lanes of its accumulator are whole vectors. Columns
   past `count` are zeros, which would change nothing but the sign of a zero. */
PE_INLINE void sum_columns(pe_metric metric, int count, const row_block *block, const vec *columns,
                           const float *query, row_floats *totals) {
    vec factors[NARROW_COLUMNS], sums[NARROW_COLUMNS];
    PE_UNROLL for (int c = 0; c < count; c++) factors[c] = vec_splat(query[c]);
    for (int v = 0, num_vectors = vectors_in(block); v < num_vectors; v++, columns += LANES) {
        PE_UNROLL for (int c = 0; c < count; c++) sums[c] =
            accumulate(metric, columns[c], factors[c], (vec){0});
        PE_UNROLL for (int round = 1; round <= __builtin_ctz(count); round++) {
            PE_UNROLL for (int i = 0; i < NARROW_COLUMNS / 2; i++) {
                if (i < count >> round) sums[i] = sums[2 * i] + sums[2 * i + 1];
            }
        }
        totals->vectors[v] = sums[0];
    }
}

PE_INLINE void sum_narrow(pe_metric metric, int64_t dim, const row_block *block, const vec *columns,
                          const float *query, row_floats *totals) {
    if (LANES == 4 || dim <= 4)
        sum_columns(metric, 4, block, columns, query, totals);
    else
        sum_columns(metric, NARROW_COLUMNS, block, columns, query, totals);
}

PE_INLINE void sum_tiles(pe_metric metric, int num_queries, const vec *rows, int64_t width,
                         int num_groups, pe_query *const *queries, vec (*sums)[SCAN_GROUPS]) {
    const vec *values[TILE_QUERIES];
    PE_UNROLL for (int q = 0; q < num_queries; q++) values[q] = (const vec *)queries[q]->values;
    for (int g = 0; g < num_groups; g++, rows += GROUP_ROWS * width) {
        vec tile[TILE_QUERIES][GROUP_ROWS];
        PE_UNROLL for (int q = 0; q < num_queries; q++) {
            PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) tile[q][r] = (vec){0};
        }
        for (int64_t v = 0; v < width; v++) {
            PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) {
                /* Or the compiler loads it again for each query. */
                const vec value = (vec)bytes_pin((bytes)rows[r * width + v]);
                PE_UNROLL for (int q = 0; q < num_queries; q++) tile[q][r] =
                    accumulate(metric, value, values[q][v], tile[q][r]);
            }
        }
        PE_UNROLL for (int q = 0; q < num_queries; q++) sums[q][g] = fold_four(AS_FLOATS, tile[q]);
    }
}

PE_INLINE void sum_staged(pe_metric metric, const vec *rows, int64_t width, int num_groups,
                          pe_query *const *queries, int count, vec (*sums)[SCAN_GROUPS]) {
    if (count == TILE_QUERIES) {
        sum_tiles(metric, TILE_QUERIES, rows, width, num_groups, queries, sums);
        return;
    }
    if (count & 2) sum_tiles(metric, 2, rows, width, num_groups, queries, sums);
    if (count & 1)
        sum_tiles(metric, 1, rows, width, num_groups, queries + count - 1, sums + count - 1);
}

void PE_VARIANT(score_staged)(const pe_search *job, const row_block *block,
                              const staged_rows *staged, pe_query *const *queries, int count,
                              row_floats *scores) {
    const int64_t width = staged->width;
    const int num_groups = ceil_div(block->count, GROUP_ROWS);
    vec sums[TILE_QUERIES][SCAN_GROUPS];
    if (is_narrow(&job->table)) {
        for (int q = 0; q < count; q++) {
            if (job->metric == PE_L2)
                sum_narrow(PE_L2, job->table.dim, block, staged->values, queries[q]->values,
                           &scores[q]);
            else
                sum_narrow(PE_DOT, job->table.dim, block, staged->values, queries[q]->values,
                           &scores[q]);
            finish_scores(job, block, &staged->facts, (askers){queries[q], NULL}, &scores[q]);
        }
        return;
    }
    if (job->metric == PE_L2)
        sum_staged(PE_L2, staged->values, width, num_groups, queries, count, sums);
    else
        sum_staged(PE_DOT, staged->values, width, num_groups, queries, count, sums);
    for (int q = 0; q < count; q++) {
        total_groups(block, sums[q], &scores[q]);
        finish_scores(job, block, &staged->facts, (askers){queries[q], NULL}, &scores[q]);
    }
}

PE_INLINE void sum_pairs(pe_metric metric, const vec *rows, int64_t width, int num_groups,
                         pe_query *const *queries, vec *sums) {
    for (int g = 0; g < num_groups; g++, rows += GROUP_ROWS * width, queries += GROUP_ROWS) {
        vec group[GROUP_ROWS] = {{0}};
        for (int64_t v = 0; v < width; v++) {
            PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) group[r] = accumulate(
                metric, rows[r * width + v], ((const vec *)queries[r]->values)[v], group[r]);
        }
        sums[g] = fold_four(AS_FLOATS, group);
    }
}

void PE_VARIANT(score_pairs)(const pe_search *job, const row_block *block, staged_rows *staged,
                             pe_query *const *queries, row_floats *scores) {
    const int num_groups = ceil_div(block->count, GROUP_ROWS);
    vec sums[SCAN_GROUPS];
    stage_rows(job, block, staged);
    if (job->metric == PE_L2)
        sum_pairs(PE_L2, staged->values, staged->width, num_groups, queries, sums);
    else
        sum_pairs(PE_DOT, staged->values, staged->width, num_groups, queries, sums);
    total_groups(block, sums, scores);
    finish_scores(job, block, &staged->facts, (askers){NULL, queries}, scores);
}
