/* Reads and writes a vector of a row's columns. The last of a row may be short. */
#pragma once

#include "formats/decode.h"
#include "formats/floats.h"

/* LANES columns from `first` on or, unless they are whole, `count` of them. */
typedef struct {
    int64_t first;
    bool whole;
    int count;
} columns;

PE_INLINE columns whole_columns(int64_t first) { return (columns){first, true, LANES}; }
PE_INLINE int64_t in_whole_vectors(int64_t dim) { return dim & -(int64_t)LANES; }

PE_INLINE columns last_columns(int64_t dim) {
    return (columns){in_whole_vectors(dim), false, dim & (LANES - 1)};
}

/* For fp32, fp16 and bf16. Lanes past the row's end are 0. */
PE_INLINE vec load_columns(pe_format format, const void *row, columns c) {
    const int size = bits_of(format) / 8;
    const chunk raw = {(const uint8_t *)row + c.first * size, c.whole, c.count * size};
    return decode_floats(format, (minifloat){0, 0}, raw);
}

PE_INLINE void store_columns(pe_format format, void *row, columns c, vec values) {
    const int size = bits_of(format) / 8;
    uint8_t *to = (uint8_t *)row + c.first * size;
    if (c.whole)
        store_floats(stored_type(format), to, values);
    else
        bytes_store_some(to, encode_floats(stored_type(format), values), c.count * size);
}

/* The bits of the largest magnitude in `count` floats, or in `largest`. NaN is above all. */
PE_INLINE uvec largest_bits(const void *floats, int64_t count, uvec largest) {
    for (int64_t c = 0; c < in_whole_vectors(count); c += LANES)
        largest =
            uvec_max(largest, (uvec)vec_abs(load_columns(PE_ROW_F32, floats, whole_columns(c))));
    if (count % LANES == 0) return largest;
    return uvec_max(largest, (uvec)vec_abs(load_columns(PE_ROW_F32, floats, last_columns(count))));
}

PE_INLINE uint32_t largest_lane(uvec magnitudes) { return -ivec_least(-(ivec)magnitudes); }
