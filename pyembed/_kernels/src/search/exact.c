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
} row_group;

PE_INLINE void add_chunk(pe_metric metric, const row_reader *reader, const vec *query,
                         int64_t number, bool is_tail, row_group *group) {
    const int parts = parts_of(reader->format);
    PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) {
        vec values[MAX_PARTS];
        read_chunk(reader, group->rows[r], group->params[r], number, is_tail, values);
        PE_UNROLL for (int p = 0; p < parts; p++) {
            group->sums[r] =
                accumulate(metric, values[p], query[number * parts + p], group->sums[r]);
            if (metric == PE_COSINE)
                group->squares[r] = vec_fma(values[p], values[p], group->squares[r]);
        }
    }
}

/* Leaves each group's sums, and for the cosine its squares, as fold_four gives them. */
PE_INLINE void sum_rows(pe_format format, pe_metric metric, const pe_rows *table,
                        const row_block *block, const vec *query, vec *sums, vec *squares) {
    const row_reader reader = reader_of(format, metric == PE_DOT, table, block);
    for (int first = 0; first < block->count; first += GROUP_ROWS) {
        prefetch_after(block, reader.extent, first, GROUP_ROWS);
        row_group group;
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
        *sums++ = fold_four(AS_FLOATS, group.sums);
        if (metric == PE_COSINE) *squares++ = fold_four(AS_FLOATS, group.squares);
    }
}

PE_INLINE void decode_rows(pe_format format, bool as_codes, const pe_rows *table,
                           const row_block *block, vec *values) {
    const row_reader reader = reader_of(format, as_codes, table, block);
    const int parts = parts_of(format);
    for (int i = 0; i < block->count; i++) {
        prefetch_after(block, reader.extent, i, 1);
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

/* For a row whose squares leave float32's range unless it is multiplied by `factor`. */
PE_INLINE float rescaled_cosine(pe_format format, const pe_rows *table, const row_block *block,
                                int i, const vec *query, float factor) {
    const row_reader reader = reader_of(format, false, table, block);
    const uint8_t *row = row_at(block->rows[i]);
    const quad params = params_of(&reader, row);
    vec sum = {0}, squares = {0}, values[MAX_PARTS];
    for (int64_t number = 0; number < reader.whole_chunks + !!reader.tail_bytes; number++) {
        read_chunk(&reader, row, params, number, number == reader.whole_chunks, values);
        PE_UNROLL for (int p = 0; p < parts_of(format); p++) {
            sum = vec_fma(values[p] * factor, *query++, sum);
            squares = vec_fma(values[p] * factor, values[p] * factor, squares);
        }
    }
    return vec_total(sum) / __builtin_sqrtf(vec_total(squares));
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
    float (*rescaled_cosine)(const pe_rows *, const row_block *, int, const vec *, float);
    float (*wide_dot)(const pe_rows *, const row_block *, int, const vec *);
} format_loops;

#define DEFINE_LOOPS(format, ...)                                                                  \
    static void sum_##format(pe_metric metric, const pe_rows *table, const row_block *block,       \
                             const vec *query, vec *sums, vec *squares) {                          \
        if (metric == PE_DOT) sum_rows(format, PE_DOT, table, block, query, sums, squares);        \
        if (metric == PE_COSINE) sum_rows(format, PE_COSINE, table, block, query, sums, squares);  \
        if (metric == PE_L2) sum_rows(format, PE_L2, table, block, query, sums, squares);          \
    }                                                                                              \
    static void decode_##format(bool as_codes, const pe_rows *table, const row_block *block,       \
                                vec *values) {                                                     \
        if (as_codes && is_scaled(format))                                                         \
            decode_rows(format, true, table, block, values);                                       \
        else                                                                                       \
            decode_rows(format, false, table, block, values);                                      \
    }                                                                                              \
    static float cosine_##format(const pe_rows *table, const row_block *block, int i,              \
                                 const vec *query, float factor) {                                 \
        return rescaled_cosine(format, table, block, i, query, factor);                            \
    }                                                                                              \
    static float dot_##format(const pe_rows *table, const row_block *block, int i,                 \
                              const vec *query) {                                                  \
        return wide_dot(format, table, block, i, query);                                           \
    }
#define LIST_LOOPS(format, ...)                                                                    \
    [format] = {sum_##format, decode_##format, cosine_##format, dot_##format},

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

static void find_facts(const pe_search *job, const row_block *block, vec *squares,
                       row_facts *facts) {
    if (sums_codes(job)) read_params(&job->table, block, &facts->params);
    if (job->metric != PE_COSINE) return;
    pad_groups(block, squares);
    for (int v = 0; v < vectors_in(block); v++)
        facts->lengths.vectors[v] = vec_sqrt(fold_quads(AS_FLOATS, squares + v * QUADS));
}

/* The query has unit length. */
PE_INLINE vec cosines_of(const pe_rows *table, const row_block *block, int first,
                         const pe_query *query, vec products, vec lengths) {
    const ivec is_extreme = (lengths < 0x1p-60f) | (lengths > 0x1p60f);
    vec cosines = (vec)((ivec)(products / lengths) & (products != 0));
    row_set extremes = lane_bits(is_extreme & (products != 0)) & first_rows(block->count - first);
    for (; unlikely(extremes); extremes &= extremes - 1) {
        const int lane = __builtin_ctzll(extremes);
        cosines[lane] = loops[table->format].rescaled_cosine(
            table, block, first + lane, (const vec *)query->values,
            lengths[lane] < 1 ? 0x1p100f : 0x1p-80f);
    }
    return vec_max(vec_splat(-1), vec_min(vec_splat(1), cosines));
}

PE_INLINE vec dots_of(const pe_rows *table, const row_block *block, int first,
                      const pe_query *query, vec dots) {
    row_set lost = lane_bits(~(vec_abs(dots) < __builtin_inff()));
    if (!unlikely(lost)) return dots;
    for (lost &= first_rows(block->count - first); lost; lost &= lost - 1) {
        const int lane = __builtin_ctzll(lost);
        dots[lane] =
            loops[table->format].wide_dot(table, block, first + lane, (const vec *)query->values);
    }
    return dots;
}

static void finish_scores(const pe_search *job, const row_block *block, const row_facts *facts,
                          const pe_query *query, vec *sums, row_floats *scores) {
    const bool has_params = sums_codes(job), is_cosine = job->metric == PE_COSINE;
    const float *bias = block->bias;
    const vec query_sum = vec_splat(query->sum);
    pad_groups(block, sums);
    for (int v = 0, count = vectors_in(block); v < count; v++) {
        vec score = fold_quads(AS_FLOATS, sums + v * QUADS);
        if (has_params)
            score = vec_fma(score, facts->params.scales.vectors[v],
                            facts->params.biases.vectors[v] * query_sum);
        if (job->metric == PE_DOT) score = dots_of(&job->table, block, v * LANES, query, score);
        if (is_cosine)
            score =
                cosines_of(&job->table, block, v * LANES, query, score, facts->lengths.vectors[v]);
        if (bias) score += vec_load(bias + v * LANES);
        scores->vectors[v] = score + 0.0f; /* which turns -0 into 0 */
    }
}

void PE_VARIANT(score_block)(const pe_search *job, const row_block *block, const pe_query *query,
                             row_floats *scores) {
    vec sums[SCAN_GROUPS], squares[SCAN_GROUPS];
    row_facts facts;
    loops[job->table.format].sum(job->metric, &job->table, block, (const vec *)query->values, sums,
                                 squares);
    find_facts(job, block, squares, &facts);
    finish_scores(job, block, &facts, query, sums, scores);
}

/* Staged rows */

void PE_VARIANT(stage_block)(const pe_search *job, const row_block *block, staged_rows *staged) {
    const int64_t width = staged->width = decoded_vectors(&job->table);
    const int num_groups = ceil_div(block->count, GROUP_ROWS);
    vec squares[SCAN_GROUPS];
    PE_VARIANT(decode_block)(&job->table, block, job->metric == PE_DOT, staged->values);
    memset(staged->values + block->count * width, 0,
           (num_groups * GROUP_ROWS - block->count) * width * sizeof(vec));
    for (int g = 0; g < num_groups && job->metric == PE_COSINE; g++) {
        const vec *rows = staged->values + g * GROUP_ROWS * width;
        vec sums[GROUP_ROWS] = {{0}};
        for (int64_t v = 0; v < width; v++) {
            PE_UNROLL for (int r = 0; r < GROUP_ROWS; r++) sums[r] =
                vec_fma(rows[r * width + v], rows[r * width + v], sums[r]);
        }
        squares[g] = fold_four(AS_FLOATS, sums);
    }
    find_facts(job, block, squares, &staged->facts);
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
    if (job->metric == PE_L2)
        sum_staged(PE_L2, staged->values, width, num_groups, queries, count, sums);
    else
        sum_staged(PE_DOT, staged->values, width, num_groups, queries, count, sums);
    for (int q = 0; q < count; q++)
        finish_scores(job, block, &staged->facts, queries[q], sums[q], &scores[q]);
}
