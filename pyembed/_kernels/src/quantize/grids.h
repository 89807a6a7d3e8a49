/* What both ways of choosing a scale and bias share. Lanes stand for rows here, and nothing is
   fused or summed across lanes, so every ISA produces the same bytes. */
#pragma once

#include "formats/decode.h"
#include "formats/floats.h"

/* A row's code for x is round((x - origin) * multiplier); it reads back as code * scale + bias. */
typedef struct {
    vec origin, multiplier, scale, bias;
} row_grids;

PE_INLINE void take_grids(ivec lanes, const row_grids *from, row_grids *to) {
    to->origin = vec_select(lanes, from->origin, to->origin);
    to->multiplier = vec_select(lanes, from->multiplier, to->multiplier);
    to->scale = vec_select(lanes, from->scale, to->scale);
    to->bias = vec_select(lanes, from->bias, to->bias);
}

PE_INLINE float top_code(pe_format format) { return (float)((1 << bits_of(format)) - 1); }

PE_INLINE vec round_to_half(vec value) {
    const bytes halves = bytes_from_f16(value);
    return vec_from_f16(whole_chunk(&halves));
}

/* `count` values from a float row, at most LANES; the other lanes are zero. */
PE_INLINE vec load_values(pe_format format, const uint8_t *row, int64_t column, int64_t count) {
    const int size = bits_of(format) / 8;
    const uint8_t *from = row + column * size;
    if (count >= LANES) return decode_floats(format, (minifloat){0, 0}, whole_chunk(from));
    return decode_floats(format, (minifloat){0, 0}, short_chunk(from, count * size));
}
