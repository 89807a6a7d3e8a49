/* AVX2 with FMA and F16C. vec.h says what each function does. */
#pragma once

#define LANES 8
#define REGISTER_ACCUMULATORS 12
#define TILE_ACCUMULATORS 16 /* spilling costs less than a second pass over 128 columns */
#define HAS_FMA 1
#define HAS_HALF_CONVERSION 1
#define HAS_BYTE_MASKS 0
#define HAS_LANE_SHIFTS 1
#define HAS_STREAMING_STORES 1
#define MAY_HAVE_BYTE_DOTS 0
#define WANTS_SPECIAL_LOOPS 1

#include <immintrin.h>

#include "simd/unmasked.h"

enum { E4M3_FACTOR = 256 };

PE_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
PE_INLINE vec vec_fma_exact(vec a, vec b, vec c) { return vec_fma(a, b, c); }
PE_INLINE vec vec_min(vec a, vec b) { return _mm256_min_ps(a, b); }
PE_INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
PE_INLINE vec vec_max_nan(vec a, vec b) { return (vec)((ivec)vec_max(a, b) | (a != a)); }
PE_INLINE ivec ivec_min(ivec a, ivec b) { return (ivec)_mm256_min_epi32((bytes)a, (bytes)b); }
PE_INLINE ivec ivec_max(ivec a, ivec b) { return (ivec)_mm256_max_epi32((bytes)a, (bytes)b); }
PE_INLINE uvec uvec_max(uvec a, uvec b) { return (uvec)_mm256_max_epu32((bytes)a, (bytes)b); }

PE_INLINE int32_t ivec_least(ivec a) {
    a = ivec_min(a, (ivec)_mm256_permute4x64_epi64((bytes)a, 0x4e));
    a = ivec_min(a, (ivec)_mm256_shuffle_epi32((bytes)a, 0x4e));
    return ivec_min(a, (ivec)_mm256_shuffle_epi32((bytes)a, 0xb1))[0];
}

PE_INLINE __m128i load_8(chunk c) {
    return c.whole ? _mm_loadl_epi64(c.from) : _mm_cvtsi64_si128(load_word(c.from, c.count));
}

PE_INLINE vec vec_from_f32(chunk c) {
    if (c.whole) return vec_load(c.from);
    if (c.count < 16) return (vec)_mm256_zextsi128_si256(load_16(c));
    const chunk rest = short_chunk((const uint8_t *)c.from + 16, c.count - 16);
    return (vec)_mm256_set_m128i(load_16(rest), _mm_loadu_si128(c.from));
}

PE_INLINE vec vec_from_f16(chunk c) { return _mm256_cvtph_ps(load_16(c)); }
PE_INLINE uvec uvec_from_u16(chunk c) { return (uvec)_mm256_cvtepu16_epi32(load_16(c)); }
PE_INLINE bytes u64_from_u32(chunk c) { return _mm256_cvtepu32_epi64(load_16(c)); }

/* With four codes to a byte, this order spares both rounds of zips a shuffle across the halves. */
PE_INLINE uvec uvec_from_u8(chunk c, int codes_per_byte) {
    if (codes_per_byte < 4) return (uvec)_mm256_cvtepu8_epi32(load_8(c));
    const bytes both_halves = _mm256_set1_epi64x(load_word(c.from, c.whole ? 8 : c.count));
    return (uvec)_mm256_shuffle_epi8(both_halves,
                                     (bytes)((uvec){0, 2, 4, 6, 1, 3, 5, 7} | 0x80808000));
}

/* Moved into a half's sign, exponent and mantissa, only the exponent's bias is off. */
PE_INLINE vec vec_from_e4m3(chunk c) {
    const __m128i wide = _mm_slli_epi16(_mm_cvtepi8_epi16(load_8(c)), 7);
    return _mm256_cvtph_ps(wide & _mm_set1_epi16(~0x4000));
}

PE_INLINE bytes bytes_from_u16(uvec value) {
    return _mm256_permute4x64_epi64(_mm256_packus_epi32((bytes)value, (bytes)value), 0x08);
}

PE_INLINE bytes bytes_from_u8(uvec value) {
    const bytes words = bytes_from_u16(value);
    return _mm256_packus_epi16(words, words);
}

PE_INLINE bytes round_to_u8(const vec *four) {
    const bytes low = _mm256_packs_epi32(_mm256_cvtps_epi32(four[0]), _mm256_cvtps_epi32(four[1]));
    const bytes high = _mm256_packs_epi32(_mm256_cvtps_epi32(four[2]), _mm256_cvtps_epi32(four[3]));
    const ivec order = {0, 4, 1, 5, 2, 6, 3, 7};
    return _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), (bytes)order);
}

PE_INLINE void bytes_stream(void *to, bytes value, int count) {
    if (count == 32) _mm256_stream_si256(to, value);
    if (count == 16) _mm_stream_si128(to, _mm256_castsi256_si128(value));
}

PE_INLINE void finish_streaming(void) { _mm_sfence(); }

PE_INLINE bytes bytes_pin(bytes value) {
    __asm__ volatile("" : "+x"(value));
    return value;
}

PE_INLINE bytes u64_multiply_u32(bytes a, bytes b) { return _mm256_mul_epu32(a, b); }

PE_INLINE bytes bytes_from_f16(vec value) {
    return _mm256_castsi128_si256(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

PE_INLINE quad quad_from_f16(uint32_t pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); }

PE_INLINE vec vec_low_bits(uvec value, int bits) {
    if (bits == 2) return _mm256_permutevar_ps((vec){0, 1, 2, 3, 0, 1, 2, 3}, (bytes)value);
    return vec_from_int(value & ((1u << bits) - 1));
}

PE_INLINE void vec_zip(int codes_per_byte, vec even, vec odd, vec *first, vec *second) {
    const vec low = _mm256_unpacklo_ps(even, odd), high = _mm256_unpackhi_ps(even, odd);
    *first = codes_per_byte == 4 ? low : (vec)_mm256_permute2f128_ps(low, high, 0x20);
    *second = codes_per_byte == 4 ? high : (vec)_mm256_permute2f128_ps(low, high, 0x31);
}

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
