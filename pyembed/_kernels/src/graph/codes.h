/* Compares a query or a node, as a byte for each column, with the records of many nodes. */
#pragma once

#include "graph/job.h"
#include "runtime/numbers.h"
#include "simd/dot.h"
#include "simd/prefetch.h"

enum { MOST_CODE = 15, LINE_VECTORS = LINE / VEC_BYTES };

typedef struct {
    /* For the low and the high halves of a record's bytes, with zeros against its terms. */
    _Alignas(LINE) int8_t low[PE_MAX_RECORD_BYTES];
    _Alignas(LINE) int8_t high[PE_MAX_RECORD_BYTES + LINE]; /* keeps the two in other cache sets */
    int32_t sum;
    float step, along, length; /* as a record's scale, along and length */
    float offset_weight;
} probe;

/* What a node is to a probe. A key estimates its score, and is larger for the better node, or -inf
   for one that is not in the graph. A gap is a squared distance, or else 1 - cosine. */
typedef enum { KEYS, GAPS } measure;

PE_INLINE uint8_t *record_of(const pe_graph *graph, uint32_t node) {
    return graph->records + node * graph->record_bytes;
}

PE_INLINE pe_terms terms_of(const pe_graph *graph, uint32_t node) {
    return LOAD_AS(pe_terms, record_of(graph, node) + bytes_of_codes(graph));
}

PE_INLINE uint32_t *edges_of(const pe_graph *graph, int level, uint32_t node) {
    return graph->edges[level] + (int64_t)(node >> level * PE_LEVEL_BITS) * PE_DEGREE;
}

PE_INLINE uint32_t read_edge(const uint32_t *edge) {
    return __atomic_load_n(edge, __ATOMIC_RELAXED);
}

PE_INLINE void prefetch_record(const pe_graph *graph, uint32_t node) {
    const uint64_t record = (uintptr_t)record_of(graph, node);
    prefetch(TO_L1, record);
    prefetch_lines(TO_L1, record, graph->record_bytes, 1, MOST_LINES);
}

PE_INLINE void prefetch_edges(const uint32_t *edges) {
    prefetch_lines(TO_L1, (uintptr_t)edges, PE_DEGREE * sizeof *edges, 0, MOST_LINES);
}

/* Distances are measured from the centre, and angles and dot products from the origin. */
PE_INLINE float origin_of(const pe_frame *frame) {
    return frame->metric == PE_BY_L2 ? 0 : (float)frame->centre;
}

/* Completes a probe whose weights are set. */
PE_INLINE void finish_probe(const pe_graph *graph, probe *p) {
    int32_t sum = 0;
    memset(p->low + bytes_of_codes(graph), 0, sizeof(pe_terms));
    memset(p->high + bytes_of_codes(graph), 0, sizeof(pe_terms));
    for (int64_t at = 0; at < graph->record_bytes; at += LINE) {
        int16_t line = 0;
        for (int i = 0; i < LINE; i++) line += p->low[at + i] + p->high[at + i];
        sum += line;
    }
    p->sum = sum;
}

/* Makes a node the query, as its record has it. */
static inline void probe_from_node(const pe_graph *graph, uint32_t node, probe *restrict p) {
    const uint8_t *restrict codes = record_of(graph, node);
    const pe_terms terms = terms_of(graph, node);
    for (int64_t at = 0; at < graph->record_bytes; at += LINE) {
        for (int i = 0; i < LINE; i++) {
            p->low[at + i] = 2 * (codes[at + i] & MOST_CODE) - MOST_CODE;
            p->high[at + i] = 2 * (codes[at + i] >> 4) - MOST_CODE;
        }
    }
    finish_probe(graph, p);
    p->step = terms.scale, p->along = terms.along + origin_of(&graph->frame);
    p->length = __builtin_fabsf(terms.length), p->offset_weight = 1;
}

/* The sums of products for four records, as fold_four leaves them. It prefetches four later ones,
   if there are any, a line at a time: a burst would wait for room among the misses in flight. */
PE_INLINE vec multiply_four(bool by_dots, int64_t record_bytes, const probe *p,
                            const uint8_t *const *records, const uint8_t *const *later) {
    const bytes half = (bytes)((uvec){0} + 0x0f0f0f0f);
    ivec totals[4];
    PE_UNROLL for (int r = 0; r < 4; r++) totals[r] = (ivec){0};
    if (record_bytes < LINE) __builtin_unreachable();
    for (int64_t line = 0; line < record_bytes; line += LINE) {
        PE_UNROLL for (int r = 0; r < 4; r++) {
            product_sums sums = {0}; /* a line adds at most 16 * 15 * 127 to each */
            if (later) prefetch(TO_L1, (uintptr_t)later[r] + line);
            PE_UNROLL for (int v = 0; v < LINE_VECTORS; v++) {
                const int64_t at = line + v * VEC_BYTES;
                const bytes for_low = (bytes)vec_load(p->low + at);
                const bytes for_high = (bytes)vec_load(p->high + at);
                const bytes packed = (bytes)vec_load(records[r] + at);
                const bytes low = packed & half, high = (bytes)((uvec)packed >> 4) & half;
                if (by_dots) {
                    totals[r] = add_byte_dots(totals[r], low, for_low);
                    totals[r] = add_byte_dots(totals[r], high, for_high);
                } else {
                    sums = add_products(add_products(sums, low, for_low), high, for_high);
                }
            }
            if (!by_dots) totals[r] += finish_products(sums);
        }
    }
    return fold_four(AS_INTS,
                     (vec[]){(vec)totals[0], (vec)totals[1], (vec)totals[2], (vec)totals[3]});
}

typedef struct {
    vec scale, along, offset, length;
} lane_terms;

/* Each record's last vector has its terms in the last quad. */
PE_INLINE lane_terms gather_terms(int64_t record_bytes, const uint8_t *const *records) {
    vec four[4], even[2], odd[2], unused;
    PE_UNROLL for (int r = 0; r < 4; r++) {
        vec last[QUADS];
        PE_UNROLL for (int q = 0; q < QUADS; q++) last[q] =
            vec_load(records[4 * q + r] + record_bytes - VEC_BYTES);
        PE_UNROLL for (int count = QUADS / 2; count; count /= 2) {
            PE_UNROLL for (int q = 0; q < count; q++)
                unzip_quads(last[2 * q], last[2 * q + 1], &unused, &last[q]);
        }
        four[r] = last[0];
    }
    lane_terms terms;
    unzip_lanes(four[0], four[1], &even[0], &odd[0]);
    unzip_lanes(four[2], four[3], &even[1], &odd[1]);
    unzip_lanes(even[0], even[1], &terms.scale, &terms.offset);
    unzip_lanes(odd[0], odd[1], &terms.along, &terms.length);
    return terms;
}

PE_INLINE vec measure_lanes(measure what, bool by_dots, const pe_graph *graph, const probe *p,
                            const uint32_t *nodes, const uint32_t *later_nodes) {
    const uint8_t *records[LANES], *later[LANES];
    vec folded[QUADS];
    PE_UNROLL for (int q = 0; q < QUADS; q++) {
        PE_UNROLL for (int r = 4 * q; r < 4 * q + 4; r++) {
            records[r] = record_of(graph, nodes[r]);
            later[r] = record_of(graph, later_nodes[r]);
        }
        folded[q] = multiply_four(by_dots, graph->record_bytes, p, records + 4 * q,
                                  what == KEYS ? later + 4 * q : NULL);
    }
    const uvec products = 2 * (uvec)fold_quads(AS_INTS, folded) - (uint32_t)(MOST_CODE * p->sum);
    const lane_terms terms = gather_terms(graph->record_bytes, records);
    const vec across = vec_from_int(products) * terms.scale * p->step;
    if (what == KEYS) {
        const vec key = across + terms.along * p->along + terms.offset * p->offset_weight;
        return vec_select(terms.length > 0, key, vec_splat(-__builtin_inff()));
    }
    const vec dot = across + (terms.along + origin_of(&graph->frame)) * p->along;
    if (graph->frame.metric != PE_BY_L2) return 1 - dot / (terms.length * p->length);
    return terms.length * terms.length + p->length * p->length - 2 * dot;
}

PE_INLINE int records_ahead(const pe_graph *graph) {
    return graph->record_bytes == LINE ? 48 : graph->record_bytes <= 4 * LINE ? 16 : LANES;
}

/* Both lists need room for a vector past `count`. For keys, the caller prefetches the first
   records_ahead; for gaps, all. */
void PE_VARIANT(measure_nodes)(measure what, const pe_graph *graph, const probe *p, uint32_t *nodes,
                               int count, float *values);

/* Two vectors of the most columns, which take turns as the rotation's input and output. */
typedef struct {
    _Alignas(LINE) float of[2][2 * PE_MAX_RECORD_BYTES + LINE];
} column_buffers;

/* Returns the deviation of a key's error, for each unit of its record's scale. It is NaN for a
   query that is not finite. */
float PE_VARIANT(probe_from_query)(const pe_graph_job *job, int64_t number, column_buffers *buffers,
                                   probe *p);
void PE_VARIANT(encode_nodes)(const pe_graph_job *job, pe_task task);
