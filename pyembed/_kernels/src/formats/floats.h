/* Converts between sums and the float types of results and weights. */
#pragma once

#include "runtime/numbers.h"
#include "simd/vec.h"

/* Rounds ties to even. */
PE_INLINE bytes encode_floats(pe_type type, vec values) {
    if (type == PE_F32) return (bytes)values;
    if (type == PE_F16) return bytes_from_f16(values);
    const uvec bits = (uvec)values, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return bytes_from_u16(uvec_select(values != values, bits | 1 << 22, rounded) >> 16);
}

PE_INLINE void store_floats(pe_type type, uint8_t *to, vec values) {
    bytes_store(to, encode_floats(type, values), LANES * size_of(type));
}

/* Rows of sums in scratch memory, each readable up to a whole vector, and where they belong. */
typedef struct {
    const void *sums;
    int64_t sums_stride; /* in bytes, as out_stride is */
    uint8_t *out;
    int64_t out_stride, count, width;
} results;

PE_INLINE void write_rows_as(pe_type type, results rows) {
    const int size = size_of(type);
    const int64_t last = rows.width - LANES;
    for (int64_t row = 0; row < rows.count; row++) {
        const float *sums = (const float *)((const uint8_t *)rows.sums + row * rows.sums_stride);
        uint8_t *out = rows.out + row * rows.out_stride;
        if (last < 0) {
            bytes_store_some(out, encode_floats(type, vec_load(sums)), rows.width * size);
            continue;
        }
        for (int64_t column = 0; column < last; column += LANES)
            store_floats(type, out + column * size, vec_load(sums + column));
        store_floats(type, out + last * size, vec_load(sums + last));
    }
}

PE_NOINLINE void write_floats(pe_type type, const results *rows) {
    if (type == PE_F32) write_rows_as(PE_F32, *rows);
    if (type == PE_F16) write_rows_as(PE_F16, *rows);
    if (type == PE_BF16) write_rows_as(PE_BF16, *rows);
}

/* Rounding to odd on the way to a 16-bit type gives the same as rounding once. */
PE_INLINE float round_to_odd(double value) {
    float near = (float)value;
    if (near == value || value != value) return near;
    const uint32_t bits = LOAD_AS(uint32_t, &near);
    const uint32_t odd = (bits - (__builtin_fabs(near) > __builtin_fabs(value))) | 1;
    return LOAD_AS(float, &odd);
}

PE_NOINLINE void write_doubles(pe_type type, const results *rows) {
    for (int64_t row = 0; row < rows->count; row++) {
        const uint8_t *sums = (const uint8_t *)rows->sums + row * rows->sums_stride;
        uint8_t *out = rows->out + row * rows->out_stride;
        if (type == PE_F64) {
            memcpy(out, sums, rows->width * 8);
            continue;
        }
        for (int64_t column = 0; column < rows->width; column += LANES) {
            const int64_t width = min64(LANES, rows->width - column);
            float narrow[LANES] = {0};
            for (int lane = 0; lane < width; lane++) {
                const double value = LOAD_AS(double, sums + (column + lane) * 8);
                narrow[lane] = type == PE_F32 ? (float)value : round_to_odd(value);
            }
            write_floats(type, &(results){narrow, 0, out + column * size_of(type), 0, 1, width});
        }
    }
}

PE_INLINE double max_nan(double a, double b) { return a > b || a != a ? a : b; }

PE_INLINE double load_real(pe_type type, const uint8_t *from) {
    if (type == PE_F64) return LOAD_AS(double, from);
    if (type == PE_F32) return LOAD_AS(float, from);
    const uint32_t half = LOAD_AS(uint16_t, from), widened = half << 16;
    return type == PE_F16 ? quad_from_f16(half)[0] : LOAD_AS(float, &widened);
}

/* `as` is PE_F32 or PE_F64. */
PE_INLINE void read_reals(const pe_vector *numbers, int64_t at, int64_t count, pe_type as,
                          void *to) {
    for (int64_t done = 0; done < count;) {
        const int64_t run = run_from(numbers, at + done, count - done);
        const uint8_t *from = address_of(numbers, at + done);
        for (int64_t i = 0; i < run; i++) {
            const double value = load_real(numbers->type, from + i * numbers->stride);
            if (as == PE_F64)
                ((double *)to)[done + i] = value;
            else
                ((float *)to)[done + i] = (float)value;
        }
        done += run;
    }
}
