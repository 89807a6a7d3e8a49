/* Turns rows into records and queries into probes, and measures nodes with a probe. */

#include "graph/codes.h"

#include "formats/floats.h"

enum { SUMS = 16, MOST_WEIGHT = 127 };

/* The even grid of 16 codes that best fits a normal variable, and its error, in half steps. */
#define STEP_IN_DEVIATIONS 0.335
#define CODE_ERROR 0.64f
/* Terms stay within these, so that their products neither overflow nor vanish. */
#define LARGEST_TERM 0x1p50
#define LEAST_LENGTH 0x1p-50

/* Measuring */

PE_INLINE void measure_all(measure what, bool by_dots, pe_graph graph, const probe *p,
                           const uint32_t *nodes, int count, float *values) {
    const int ahead = records_ahead(&graph);
    for (int at = 0; at < count; at += LANES) {
        const uint32_t *later = nodes + min64(at + ahead, count);
        vec_store(values + at, measure_lanes(what, by_dots, &graph, p, nodes + at, later));
    }
}

PE_INLINE void measure_by(bool by_dots, measure what, const pe_graph *graph, const probe *p,
                          const uint32_t *nodes, int count, float *values) {
    pe_graph narrow = *graph;
    narrow.record_bytes = LINE; /* as a constant, it removes the loop over lines */
    if (WANTS_SPECIAL_LOOPS && graph->record_bytes == LINE && what == KEYS)
        measure_all(KEYS, by_dots, narrow, p, nodes, count, values);
    else if (what == KEYS)
        measure_all(KEYS, by_dots, *graph, p, nodes, count, values);
    else
        measure_all(GAPS, by_dots, *graph, p, nodes, count, values);
}

void PE_VARIANT(measure_nodes)(measure what, const pe_graph *graph, const probe *p, uint32_t *nodes,
                               int count, float *values) {
    if (!count) return;
    vec_store(nodes + count, (vec)((uvec){0} + nodes[count - 1]));
    if (has_byte_dots())
        measure_by(true, what, graph, p, nodes, count, values);
    else
        measure_by(false, what, graph, p, nodes, count, values);
}

/* The frame */

/* In one order on every ISA, and in float64, where no square of a float32 overflows. */
static double dot_of(const float *a, const float *b, int64_t count) {
    double sums[SUMS] = {0};
    for (int64_t at = 0; at < count; at += SUMS)
        for (int i = 0; i < SUMS; i++) sums[i] += (double)a[at + i] * b[at + i];
    PE_UNROLL for (int half = SUMS / 2; half; half /= 2) {
        for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    }
    return sums[0];
}

/* Each round adds and subtracts the two halves, under random signs, and interleaves the results.
   After log2(columns) rounds, every column has reached every other. */
static float *rotate(const uint32_t *signs, int64_t half, float *from, float *to) {
    const int rounds = 2 * (64 - __builtin_clzll(half));
    for (int round = 0; round < rounds; round++) {
        const float factor = round % 2 ? 0.5f : 1;
        for (int64_t at = 0; at < half; at += LANES) {
            const uvec flips = (uvec)vec_load(signs + at) << round & 0x80000000;
            const vec a = (vec)((uvec)vec_load(from + at) ^ flips) * factor;
            const vec b = vec_load(from + half + at) * factor;
            vec first, second;
            vec_zip(2, a + b, a - b, &first, &second);
            vec_store(to + 2 * at, first), vec_store(to + 2 * at + LANES, second);
        }
        float *const next = to;
        to = from, from = next;
    }
    return from;
}

/* A vector in the frame. */
typedef struct {
    float *across; /* rotated */
    double along;  /* from the origin */
    double squares, factor;
} framed;

/* The factor is NaN, and the vector zero, if it is not finite or is far too long for the frame. */
static framed frame_vector(const pe_graph_job *job, int64_t number, bool normalises,
                           column_buffers *buffers) {
    const pe_frame *frame = &job->graph.frame;
    const int64_t dim = frame->dim, half = bytes_of_codes(&job->graph);
    const int64_t used = ceil_div(dim, SUMS) * SUMS;
    float *restrict values = buffers->of[0];
    if (job->vectors.type == PE_F32 && job->vectors.stride == sizeof(float))
        memcpy(values, address_of(&job->vectors, number * dim), dim * sizeof(float));
    else
        read_reals(&job->vectors, number * dim, dim, PE_F32, values);
    memset(values + dim, 0, (2 * half - dim) * sizeof(float));
    const double length = __builtin_sqrt(dot_of(values, values, used));
    const double factor = normalises && length ? 1 / length : frame->factor;
    if (!(length * factor < LARGEST_TERM)) {
        memset(values, 0, dim * sizeof(float));
        return (framed){values, 0, 0, __builtin_nan("")};
    }
    const double along = dot_of(values, frame->axis, used) * factor;
    for (int64_t i = 0; i < used; i++) values[i] = values[i] * factor - along * frame->axis[i];
    const double squares = dot_of(values, values, used);
    return (framed){rotate(frame->signs, half, values, buffers->of[1]), along, squares, factor};
}

/* Queries */

float PE_VARIANT(probe_from_query)(const pe_graph_job *job, int64_t number, column_buffers *buffers,
                                   probe *restrict p) {
    const pe_frame *frame = &job->graph.frame;
    const int64_t half = bytes_of_codes(&job->graph);
    const framed query = frame_vector(job, number, frame->metric != PE_BY_L2, buffers);
    const float *restrict across = query.across;
    ivec largest = (ivec)vec_splat(LEAST_LENGTH);
    for (int64_t at = 0; at < 2 * half; at += LANES)
        largest = ivec_max(largest, (ivec)vec_abs(vec_load(across + at)));
    const int32_t largest_bits = -ivec_least(-largest);
    p->step = LOAD_AS(float, &largest_bits) / MOST_WEIGHT;
    const float inverse = 1 / p->step;
    /* In a byte, ^ 128 subtracts 128, and cannot overflow when a damaged frame gives NaN. */
    for (int64_t i = 0; i < half; i++) {
        p->low[i] = (int)(across[i] * inverse + 128.5f) ^ 128;
        p->high[i] = (int)(across[half + i] * inverse + 128.5f) ^ 128;
    }
    finish_probe(&job->graph, p);
    p->along = query.along - (frame->metric == PE_BY_L2 ? frame->centre : 0);
    /* Offsets suit a query that is scaled as the rows are. */
    const double weight = frame->metric == PE_BY_DOT ? query.factor / frame->factor : 1;
    p->offset_weight = weight < LARGEST_TERM ? weight : LARGEST_TERM;
    return query.factor == query.factor ? CODE_ERROR * __builtin_sqrt(query.squares) : query.factor;
}

/* Rows */

/* Leaves the codes as odd numbers from -15 to 15. */
static pe_terms round_row(const pe_graph_job *job, int64_t number, column_buffers *buffers,
                          float *restrict odd) {
    const pe_frame *frame = &job->graph.frame;
    const int64_t columns = 2 * bytes_of_codes(&job->graph);
    const framed row = frame_vector(job, number, frame->metric == PE_BY_COSINE, buffers);
    const double deviation = __builtin_sqrt(row.squares / columns);
    const float inverse = deviation > LEAST_LENGTH ? 1 / (STEP_IN_DEVIATIONS * deviation) : 0;
    for (int64_t at = 0; at < columns; at += LANES) {
        const vec place = vec_load(row.across + at) * inverse + MOST_CODE / 2.0f;
        const vec within = vec_min(vec_max(place, vec_splat(0)), vec_splat(MOST_CODE));
        vec_store(odd + at, 2 * ((within + ROUNDER) - ROUNDER) - (float)MOST_CODE);
    }
    /* With this scale, a dot product's estimate is right on average. */
    const double scale = inverse ? row.squares / dot_of(odd, row.across, columns) : 0;
    const double along = row.along - frame->centre, from_origin = along + origin_of(frame);
    const double length =
        __builtin_sqrt(scale * scale * dot_of(odd, odd, columns) + from_origin * from_origin);
    double offset = job->biases ? job->biases[number] - frame->usual_bias : 0;
    offset *= frame->factor * frame->factor;
    if (frame->metric == PE_BY_L2) offset = -(offset + row.squares + along * along) / 2;
    if (row.factor != row.factor || !(offset > -LARGEST_TERM)) offset = -LARGEST_TERM;
    return (pe_terms){scale, along, offset < LARGEST_TERM ? offset : LARGEST_TERM,
                      length > LEAST_LENGTH ? length : LEAST_LENGTH};
}

/* The squared distance between two records, and between their offsets, beside their size. */
static float relative_move(const uint8_t *before, const uint8_t *after, int64_t half) {
    const pe_terms a = LOAD_AS(pe_terms, before + half), b = LOAD_AS(pe_terms, after + half);
    int32_t aa = 0, ab = 0, bb = 0;
    for (int shift = 0; shift < 8; shift += 4) {
        for (int64_t i = 0; i < half; i++) {
            const int16_t x = 2 * (before[i] >> shift & MOST_CODE) - MOST_CODE;
            const int16_t y = 2 * (after[i] >> shift & MOST_CODE) - MOST_CODE;
            aa += x * x, ab += x * y, bb += y * y;
        }
    }
    const double s = a.scale, t = b.scale, along = (double)a.along - b.along;
    const double move = s * s * aa - 2 * s * t * ab + t * t * bb + along * along;
    const double size = t * t * bb + (double)b.along * b.along + LEAST_LENGTH * LEAST_LENGTH;
    const double rise = 2 * ((double)a.offset - b.offset) / size;
    return move / size + rise * rise;
}

/* Searches may read a record meanwhile. Any mixture of the old and the new is only a poor estimate,
   so this race alone is hidden from ThreadSanitizer. */
__attribute__((no_sanitize("thread"), noinline)) static void
overwrite_record(volatile uint64_t *to, const uint64_t *from, int64_t record_bytes) {
    for (int64_t i = 0; i < record_bytes / 8; i++) to[i] = from[i];
}

typedef struct {
    column_buffers buffers;
    float odd[2 * PE_MAX_RECORD_BYTES];
    uint64_t record[PE_MAX_RECORD_BYTES / 8];
} encoder;

_Static_assert(sizeof(encoder) <= PE_SCRATCH_BYTES, "an encoder must fit in a task's scratch");

void PE_VARIANT(encode_nodes)(const pe_graph_job *job, pe_task task) {
    const pe_graph *graph = &job->graph;
    const int64_t half = bytes_of_codes(graph);
    const span mine = share_of(job->count, task);
    encoder *e = task.scratch;
    uint8_t *record = (uint8_t *)e->record;
    for (int64_t number = mine.begin; number < mine.end; number++) {
        const uint32_t node = job->nodes[number];
        prefetch_record(graph, node);
        pe_terms terms = round_row(job, number, &e->buffers, e->odd);
        for (int64_t i = 0; i < half; i++)
            record[i] = (int)(e->odd[i] + MOST_CODE) / 2 | (int)(e->odd[half + i] + MOST_CODE) << 3;
        const bool is_linked = terms_of(graph, node).length > 0;
        if (!is_linked) terms.length = -terms.length;
        memcpy(record + half, &terms, sizeof terms);
        job->drift[node] +=
            is_linked ? relative_move(record_of(graph, node), record, half) : __builtin_inff();
        overwrite_record((uint64_t *)record_of(graph, node), e->record, graph->record_bytes);
    }
}
