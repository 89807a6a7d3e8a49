/* SSE up to 4.2. vec.h says what each function does. */
#pragma once

#define LANES 4
#define REGISTER_ACCUMULATORS 12
#define TILE_ACCUMULATORS 12
#define HAS_FMA 0
#define HAS_HALF_CONVERSION 0
#define HAS_BYTE_MASKS 0
#define HAS_LANE_SHIFTS 0
#define HAS_STREAMING_STORES 0
#define MAY_HAVE_BYTE_DOTS 0
#define WANTS_SPECIAL_LOOPS 0

#include <smmintrin.h>

#include "simd/unmasked.h"

PE_INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }

/* The product is exact in float64. Rounding the sum to odd keeps the second rounding, to
   float32, from differing from a single one. */
PE_INLINE __m128 fma_low_pair(vec a, vec b, vec c) {
    const __m128d product = _mm_cvtps_pd(a) * _mm_cvtps_pd(b), addend = _mm_cvtps_pd(c);
    const __m128d sum = product + addend, added = sum - product;
    const __m128d lost = (product - (sum - added)) + (addend - added);
    const bytes inexact = (bytes)_mm_cmpgt_pd(lost * lost, _mm_setzero_pd());
    const bytes overshot = (bytes)_mm_cmplt_pd(lost * sum, _mm_setzero_pd());
    return _mm_cvtpd_ps((__m128d)(_mm_add_epi64((bytes)sum, overshot) | (inexact & 1)));
}

PE_INLINE vec vec_fma_exact(vec a, vec b, vec c) {
    const vec high = fma_low_pair(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c));
    return _mm_movelh_ps(fma_low_pair(a, b, c), high);
}

PE_INLINE vec vec_min(vec a, vec b) { return _mm_min_ps(a, b); }
PE_INLINE vec vec_max(vec a, vec b) { return _mm_max_ps(a, b); }
PE_INLINE vec vec_max_nan(vec a, vec b) { return _mm_or_ps(vec_max(a, b), _mm_cmpunord_ps(a, a)); }
PE_INLINE ivec ivec_min(ivec a, ivec b) { return (ivec)_mm_min_epi32((bytes)a, (bytes)b); }
PE_INLINE ivec ivec_max(ivec a, ivec b) { return (ivec)_mm_max_epi32((bytes)a, (bytes)b); }
PE_INLINE uvec uvec_max(uvec a, uvec b) { return (uvec)_mm_max_epu32((bytes)a, (bytes)b); }

PE_INLINE int32_t ivec_least(ivec a) {
    a = ivec_min(a, (ivec)_mm_shuffle_epi32((bytes)a, 0x4e));
    return ivec_min(a, (ivec)_mm_shuffle_epi32((bytes)a, 0xb1))[0];
}

PE_INLINE __m128i load_8(chunk c) {
    return c.whole ? _mm_loadl_epi64(c.from) : _mm_cvtsi64_si128(load_word(c.from, c.count));
}

PE_INLINE vec vec_from_f32(chunk c) { return (vec)load_16(c); }
PE_INLINE uvec uvec_from_u16(chunk c) { return (uvec)_mm_cvtepu16_epi32(load_8(c)); }
PE_INLINE bytes u64_from_u32(chunk c) { return _mm_cvtepu32_epi64(load_8(c)); }

PE_INLINE uvec uvec_from_u8(chunk c, int codes_per_byte) {
    (void)codes_per_byte;
    return (uvec)_mm_cvtepu8_epi32(_mm_cvtsi32_si128(load_word(c.from, c.whole ? 4 : c.count)));
}

PE_INLINE bytes bytes_from_u16(uvec value) { return _mm_packus_epi32((bytes)value, (bytes)value); }

PE_INLINE bytes bytes_from_u8(uvec value) {
    return _mm_shuffle_epi8((bytes)value, _mm_cvtsi32_si128(0x0c080400));
}

PE_INLINE bytes round_to_u8(const vec *four) {
    return _mm_packus_epi16(_mm_packs_epi32(_mm_cvtps_epi32(four[0]), _mm_cvtps_epi32(four[1])),
                            _mm_packs_epi32(_mm_cvtps_epi32(four[2]), _mm_cvtps_epi32(four[3])));
}

PE_INLINE bytes bytes_pin(bytes value) {
    __asm__ volatile("" : "+x"(value));
    return value;
}

PE_INLINE bytes u64_multiply_u32(bytes a, bytes b) { return _mm_mul_epu32(a, b); }

PE_INLINE vec vec_low_bits(uvec value, int bits) {
    return _mm_cvtepi32_ps((bytes)(value & ((1u << bits) - 1)));
}

PE_INLINE void vec_zip(int codes_per_byte, vec even, vec odd, vec *first, vec *second) {
    (void)codes_per_byte;
    *first = _mm_unpacklo_ps(even, odd);
    *second = _mm_unpackhi_ps(even, odd);
}

PE_INLINE product_sums add_products(product_sums sums, bytes codes, bytes weights) {
    return sums + (product_sums)_mm_maddubs_epi16(codes, weights);
}

PE_INLINE ivec finish_products(product_sums sums) {
    return (ivec)_mm_madd_epi16((bytes)sums, _mm_set1_epi16(1));
}

PE_INLINE void unzip_lanes(vec a, vec b, vec *even, vec *odd) {
    *even = _mm_shuffle_ps(a, b, 0x88);
    *odd = _mm_shuffle_ps(a, b, 0xdd);
}

PE_INLINE uint64_t lane_bits(ivec mask) { return (unsigned)_mm_movemask_ps((vec)mask); }
PE_INLINE vec vec_sqrt(vec a) { return _mm_sqrt_ps(a); }
