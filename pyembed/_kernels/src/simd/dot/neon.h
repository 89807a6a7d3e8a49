/* dot.h says what each function does. */
#pragma once

/* The even bytes and then the odd ones, as 16-bit lanes: fewer steps than widening both halves. */
PE_INLINE product_sums add_products(product_sums sums, bytes codes, bytes weights) {
    const uint16x8_t pairs = (uint16x8_t)codes;
    const int16x8_t even = vshrq_n_s16(vshlq_n_s16((int16x8_t)weights, 8), 8);
    const int16x8_t odd = vshrq_n_s16((int16x8_t)weights, 8);
    const int16x8_t with_even = vmlaq_s16((int16x8_t)sums, (int16x8_t)(pairs & 0xff), even);
    return (product_sums)vmlaq_s16(with_even, (int16x8_t)vshrq_n_u16(pairs, 8), odd);
}

PE_INLINE ivec finish_products(product_sums sums) { return vpaddlq_s16((int16x8_t)sums); }

PE_INLINE void unzip_lanes(vec a, vec b, vec *even, vec *odd) {
    *even = vuzp1q_f32(a, b);
    *odd = vuzp2q_f32(a, b);
}

PE_INLINE uint64_t lane_bits(ivec mask) { return vaddvq_u32((uvec)mask & (uvec){1, 2, 4, 8}); }
PE_INLINE vec vec_sqrt(vec a) { return vsqrtq_f32(a); }
