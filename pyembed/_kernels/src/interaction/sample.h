/* What both directions do with one sample. Their loops know neither types nor widths: to them a row
   is `pitch` aligned vectors. Any other row is decoded into a workspace, and padded with zeros. */
#pragma once

#include <stdlib.h>

#include "formats/decode.h"
#include "formats/floats.h"
#include "interaction/job.h"
#include "simd/dot.h"
#include "simd/prefetch.h"

PE_INLINE int64_t num_pairs(int64_t features) { return features * (features - 1) / 2; }

/* The pair of features i < j is at pairs_of(i) + j among the products. */
PE_INLINE int64_t pairs_of(int64_t i, int64_t features) {
    return i * (2 * features - i - 3) / 2 - 1;
}

/* Sets room aside in a workspace of `*size` vectors so far, and returns where that room begins. */
PE_INLINE int64_t reserve(int64_t *size, int64_t count, int item_bytes) {
    const int64_t at = *size;
    *size += ceil_div(count * item_bytes, VEC_BYTES);
    return at;
}

/* Zeroed, so that what tiles compute beyond the edges is never slowed by a stale subnormal. */
static inline vec *open_workspace(pe_task task, int64_t vectors) {
    void *memory = task.scratch;
    const int64_t size = vectors * VEC_BYTES;
    if (size > PE_SCRATCH_BYTES && posix_memalign(&memory, LINE, size)) return NULL;
    return memset(memory, 0, size);
}

static inline void close_workspace(pe_task task, vec *workspace) {
    if (workspace != task.scratch) free(workspace);
}

/* Some rows of one sample. In the workspace, each takes a whole number of vectors. */
typedef struct {
    uint8_t *start;
    int64_t stride, count, width;
    pe_type type;
} block;

/* Rows with no gap between them, here or in the workspace, are taken as one. */
PE_INLINE block block_of(const pe_samples *array, int64_t sample, int64_t count, int64_t width) {
    uint8_t *start = array->data + sample * array->sample_stride;
    if (array->row_stride == width * size_of(array->type) && width % LANES == 0)
        return (block){start, 0, 1, count * width, array->type};
    return (block){start, array->row_stride, count, width, array->type};
}

PE_INLINE void decode_as(pe_format format, block rows, vec *to) {
    const int64_t whole = rows.width / LANES, rest = code_bytes(format, rows.width % LANES);
    for (int64_t row = 0; row < rows.count; row++) {
        const uint8_t *next = rows.start + row * rows.stride;
#pragma GCC unroll 4
        for (int64_t v = 0; v < whole; v++, next += chunk_bytes(format))
            *to++ = decode_floats(format, (minifloat){0}, whole_chunk(next));
        if (rest) *to++ = decode_floats(format, (minifloat){0}, short_chunk(next, rest));
    }
}

PE_NOINLINE void decode_rows(const pe_samples *array, int64_t sample, int64_t count, int64_t width,
                             vec *to) {
    const block rows = block_of(array, sample, count, width);
    if (rows.type == PE_F32) decode_as(PE_ROW_F32, rows, to);
    if (rows.type == PE_F16) decode_as(PE_ROW_F16, rows, to);
    if (rows.type == PE_BF16) decode_as(PE_ROW_BF16, rows, to);
}

PE_INLINE void encode_rows(const pe_samples *array, int64_t sample, int64_t count, int64_t width,
                           const void *from) {
    const block rows = block_of(array, sample, count, width);
    const int64_t pitch = ceil_div(rows.width, LANES) * VEC_BYTES;
    write_floats(rows.type,
                 &(results){from, pitch, rows.start, rows.stride, rows.count, rows.width});
}

/* Whether its rows can be used where they are. */
PE_INLINE bool holds_vectors(const pe_samples *array, int64_t width) {
    const uint64_t bits = (uintptr_t)array->data | array->sample_stride | array->row_stride;
    return array->type == PE_F32 && bits % VEC_BYTES == 0 && width % LANES == 0;
}

/* Points to each of a sample's features, or to each of their gradients. The dense one is in `room`,
   and so are those of `pooled` unless it holds vectors. */
PE_INLINE void place_rows(const pe_interaction *job, const pe_samples *pooled, int64_t sample,
                          vec *room, vec **rows) {
    const int64_t pitch = ceil_div(job->dim, LANES), count = job->num_features;
    const bool in_place = holds_vectors(pooled, job->dim);
    vec *rest = in_place ? (vec *)(pooled->data + sample * pooled->sample_stride) : room + pitch;
    const int64_t step = in_place ? pooled->row_stride / VEC_BYTES : pitch;
    rows[0] = room;
    for (int64_t i = 1; i < count; i++) rows[i] = rest + (i - 1) * step;
}

PE_INLINE void read_features(const pe_interaction *job, int64_t sample, vec *room, vec **rows) {
    place_rows(job, &job->pooled, sample, room, rows);
    decode_rows(&job->dense, sample, 1, job->dim, room);
    if (!holds_vectors(&job->pooled, job->dim))
        decode_rows(&job->pooled, sample, job->num_features - 1, job->dim,
                    room + ceil_div(job->dim, LANES));
}

/* Lines that are needed after the tiles, which each prefetch a share of them. */
typedef struct {
    uint64_t next;       /* past the last sample, this can be any number */
    int64_t left, share; /* in bytes */
} upcoming;

/* Rows with gaps between them are left to the hardware. */
PE_INLINE upcoming rows_ahead(const pe_samples *array, int64_t sample, int64_t count, int64_t width,
                              int64_t tiles) {
    const int64_t row_bytes = width * size_of(array->type);
    const int64_t size = count == 1 || array->row_stride == row_bytes ? count * row_bytes : 0;
    const uint64_t start = (uintptr_t)array->data + sample * array->sample_stride;
    return (upcoming){start, size, size / max64(tiles, 1) + 1};
}

PE_INLINE void prefetch_share(upcoming *lines) {
    const int64_t size = min64(lines->share, lines->left);
    int64_t done = 0;
    for (; done < size; done += LINE) prefetch(TO_L1, lines->next + done);
    lines->next += done, lines->left -= done;
}
