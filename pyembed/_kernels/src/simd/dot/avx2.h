/* dot.h says what each function does. */
#pragma once

PE_INLINE product_sums add_products(product_sums sums, bytes codes, bytes weights) {
    return sums + (product_sums)_mm256_maddubs_epi16(codes, weights);
}

PE_INLINE ivec finish_products(product_sums sums) {
    return (ivec)_mm256_madd_epi16((bytes)sums, _mm256_set1_epi16(1));
}

PE_INLINE void unzip_lanes(vec a, vec b, vec *even, vec *odd) {
    *even = _mm256_shuffle_ps(a, b, 0x88);
    *odd = _mm256_shuffle_ps(a, b, 0xdd);
}

PE_INLINE void unzip_quads(vec a, vec b, vec *even, vec *odd) {
    *even = _mm256_insertf128_ps(a, _mm256_castps256_ps128(b), 1);
    *odd = _mm256_permute2f128_ps(a, b, 0x31);
}

PE_INLINE uint64_t lane_bits(ivec mask) { return (unsigned)_mm256_movemask_ps((vec)mask); }
PE_INLINE vec vec_sqrt(vec a) { return _mm256_sqrt_ps(a); }
