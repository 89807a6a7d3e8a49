/* Magnitudes of small floats with any mantissa width and exponent bias. No float32 subnormal is
   ever formed: those are slow on some processors and flushed to zero in some processes. */
#pragma once

#include "simd/isa.h"

typedef struct {
    int mantissa_bits, bias;
} minifloat;

PE_INLINE vec power_of_two(int exponent) {
    return (vec)((uvec){0} + ((uint32_t)(127 + exponent) << 23));
}

PE_INLINE vec minifloat_decode(minifloat kind, uvec code) {
    const vec normal = (vec)((code << (23 - kind.mantissa_bits)) + (uvec)power_of_two(-kind.bias));
    /* The second is right for subnormals, and is the smaller for those alone. */
    return vec_min(normal, vec_fma(normal, vec_splat(2), -power_of_two(1 - kind.bias)));
}

PE_INLINE vec fp8_decode(minifloat kind, uvec code) {
    return (vec)((uvec)minifloat_decode(kind, code & 0x7f) | (code << 24 & 0x80000000));
}

/* Rounds ties to even. A magnitude that is too large gives a code that is too large. */
PE_INLINE uvec minifloat_encode(minifloat kind, vec magnitude) {
    const int dropped = 23 - kind.mantissa_bits;
    const uvec rebased = (uvec)magnitude - (uvec)power_of_two(-kind.bias);
    const uvec odd = (((uvec)magnitude | 1 << 23) >> dropped) & 1;
    const uvec normal = (rebased + ((1u << (dropped - 1)) - 1) + odd) >> dropped;
    const vec rounder = power_of_two(1 - kind.bias + dropped);
    const uvec subnormal = (uvec)(magnitude + rounder) - (uvec)rounder;
    return uvec_select(magnitude < power_of_two(1 - kind.bias), subnormal, normal);
}
