/* dot.h says what each function does. */
#pragma once

PE_INLINE product_sums add_products(product_sums sums, bytes codes, bytes weights) {
    return sums + (product_sums)_mm512_maddubs_epi16(codes, weights);
}

PE_INLINE ivec finish_products(product_sums sums) {
    return (ivec)_mm512_madd_epi16((bytes)sums, _mm512_set1_epi16(1));
}

PE_INLINE void unzip_lanes(vec a, vec b, vec *even, vec *odd) {
    *even = _mm512_shuffle_ps(a, b, 0x88);
    *odd = _mm512_shuffle_ps(a, b, 0xdd);
}

PE_INLINE void unzip_quads(vec a, vec b, vec *even, vec *odd) {
    *even = _mm512_shuffle_f32x4(a, b, 0x88);
    *odd = _mm512_shuffle_f32x4(a, b, 0xdd);
}

PE_INLINE uint64_t lane_bits(ivec mask) { return _mm512_movepi32_mask((bytes)mask); }
PE_INLINE vec vec_sqrt(vec a) { return _mm512_sqrt_ps(a); }
