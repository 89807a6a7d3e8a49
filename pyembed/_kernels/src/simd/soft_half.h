/* Half precision for four-lane ISAs that have no instructions for it. */
#pragma once

#include "simd/minifloat.h"

#define HALF ((minifloat){.mantissa_bits = 10, .bias = 15})

PE_INLINE vec vec_from_f16(chunk raw) {
    const uvec half = uvec_from_u16(raw), code = half & 0x7fff;
    const uvec not_finite = (uvec)((ivec)code > 0x7bff) & 0x7f800000;
    return (vec)((uvec)minifloat_decode(HALF, code) | not_finite | (half ^ code) << 16);
}

PE_INLINE bytes bytes_from_f16(vec value) {
    const ivec code = ivec_min((ivec)minifloat_encode(HALF, vec_abs(value)), (ivec){0} + 0x7c00);
    const uvec nan = (uvec)(value != value) & 0x200;
    return bytes_from_u16((uvec)code | nan | ((uvec)value >> 16 & 0x8000));
}

PE_INLINE quad quad_from_f16(uint32_t pair) {
    return vec_from_f16(short_chunk(&pair, sizeof pair));
}

enum { E4M3_FACTOR = 1 };

PE_INLINE vec vec_from_e4m3(chunk raw) {
    return fp8_decode((minifloat){.mantissa_bits = 3, .bias = 7}, uvec_from_u8(raw, 1));
}
