/* Sums the sources of one row, in the order of its keys, a tile of columns at a time. */
#pragma once

#include "simd/prefetch.h"
#include "update/columns.h"
#include "update/job.h"

enum { SUM_VECTORS = 8, SOURCE_DISTANCE = 12 };

/* What stays the same for a target's rows. */
typedef struct {
    const pe_source *sources;
    uint64_t source_mask;
    const uint64_t *last_key;
    int64_t dim;
    bool has_max, is_wide;
} summer;

PE_INLINE summer summer_for(const pe_backward *job, const pe_target *target) {
    return (summer){job->sources,
                    ((uint64_t)1 << job->source_bits) - 1,
                    target->keys + max64(target->num_keys - 1, 0),
                    target->rows.dim,
                    target->has_max,
                    job->type == PE_F64};
}

PE_INLINE const pe_source *source_of(const summer *s, const uint64_t *key) {
    return s->sources + (*key & s->source_mask);
}

PE_INLINE uint64_t later_gradient(const summer *s, const uint64_t *key) {
    return (uintptr_t)source_of(s, key + min64(SOURCE_DISTANCE, s->last_key - key))->gradient;
}

PE_INLINE void sum_tile(int vectors, bool has_max, columns first, const summer *s,
                        const uint64_t *keys, int64_t count, void *to) {
    vec sums[SUM_VECTORS];
    PE_UNROLL for (int v = 0; v < vectors; v++) sums[v] = vec_splat(0);
    for (const uint64_t *key = keys; key < keys + count; key++) {
        const uint64_t later = later_gradient(s, key) + 4 * first.first;
        PE_UNROLL for (int at = 0; at < vectors * VEC_BYTES; at += LINE)
            prefetch(TO_L1, later + at);
        const pe_source source = *source_of(s, key);
        PE_UNROLL for (int v = 0; v < vectors; v++) {
            const columns c = {first.first + v * LANES, first.whole, first.count};
            vec values = load_columns(PE_ROW_F32, source.gradient, c);
            if (has_max && source.place) {
                const uint8_t *winners = (const uint8_t *)source.gradient + winners_at(s->dim);
                const ivec won = (uvec)vec_load(winners + 4 * c.first) == source.place;
                values = (vec)((ivec)values & won);
            }
            sums[v] = vec_fma(values, vec_splat(source.factor), sums[v]);
        }
    }
    PE_UNROLL for (int v = 0; v < vectors; v++) {
        const columns c = {first.first + v * LANES, first.whole, first.count};
        store_columns(PE_ROW_F32, to, c, sums[v]);
    }
}

PE_INLINE void sum_floats(bool has_max, const summer *s, const uint64_t *keys, int64_t count,
                          void *to) {
    int64_t done = 0;
    for (; done + SUM_VECTORS * LANES <= s->dim; done += SUM_VECTORS * LANES)
        sum_tile(SUM_VECTORS, has_max, whole_columns(done), s, keys, count, to);
    PE_UNROLL for (int vectors = SUM_VECTORS / 2; vectors; vectors /= 2) {
        if (!(s->dim & vectors * LANES)) continue;
        sum_tile(vectors, has_max, whole_columns(done), s, keys, count, to);
        done += vectors * LANES;
    }
    if (done < s->dim) sum_tile(1, has_max, last_columns(s->dim), s, keys, count, to);
}

/* Routing has applied their factors already. */
PE_INLINE void sum_doubles(const summer *s, const uint64_t *keys, int64_t count, double *to) {
    memset(to, 0, 8 * s->dim);
    for (const uint64_t *key = keys; key < keys + count; key++) {
        const double *values = source_of(s, key)->gradient;
        for (int64_t c = 0; c < s->dim; c++) to[c] += values[c];
    }
}

PE_NOINLINE void sum_sources(const summer *shared, const uint64_t *keys, int64_t count, void *to) {
    const summer s = *shared;
    if (s.is_wide)
        sum_doubles(&s, keys, count, to);
    else if (s.has_max)
        sum_floats(true, &s, keys, count, to);
    else
        sum_floats(false, &s, keys, count, to);
}
