/* AVX-512 F, BW, DQ and VL. vec.h says what each function does. */
#pragma once

#define LANES 16
#define REGISTER_ACCUMULATORS 20
#define TILE_ACCUMULATORS 20
#define HAS_FMA 1
#define HAS_HALF_CONVERSION 1
#define HAS_BYTE_MASKS 1
#define HAS_LANE_SHIFTS 1
#define HAS_STREAMING_STORES 1
#define MAY_HAVE_BYTE_DOTS 1
#define WANTS_SPECIAL_LOOPS 1

#include <immintrin.h>

#include "simd/types.h"

enum { E4M3_FACTOR = 256 };

PE_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
PE_INLINE vec vec_fma_exact(vec a, vec b, vec c) { return vec_fma(a, b, c); }
PE_INLINE vec vec_min(vec a, vec b) { return _mm512_min_ps(a, b); }
PE_INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }

PE_INLINE vec vec_max_nan(vec a, vec b) {
    return _mm512_mask_max_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q), a, b);
}

PE_INLINE ivec ivec_min(ivec a, ivec b) { return (ivec)_mm512_min_epi32((bytes)a, (bytes)b); }
PE_INLINE ivec ivec_max(ivec a, ivec b) { return (ivec)_mm512_max_epi32((bytes)a, (bytes)b); }
PE_INLINE uvec uvec_max(uvec a, uvec b) { return (uvec)_mm512_max_epu32((bytes)a, (bytes)b); }
PE_INLINE int32_t ivec_least(ivec a) { return _mm512_reduce_min_epi32((bytes)a); }

/* Each masked load is as narrow as will do; see bytes_touched. */
PE_INLINE __m128i load_16(chunk c) {
    return c.whole ? _mm_loadu_si128(c.from)
                   : _mm_maskz_loadu_epi8(_bzhi_u32(~0u, c.count), c.from);
}

PE_INLINE __m256i load_32(chunk c) {
    return c.whole ? _mm256_loadu_si256(c.from)
                   : _mm256_maskz_loadu_epi8(_bzhi_u32(~0u, c.count), c.from);
}

PE_INLINE vec vec_from_f32(chunk c) {
    return c.whole ? vec_load(c.from)
                   : (vec)_mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, c.count), c.from);
}

PE_INLINE vec vec_from_f16(chunk c) { return _mm512_cvtph_ps(load_32(c)); }
PE_INLINE uvec uvec_from_u16(chunk c) { return (uvec)_mm512_cvtepu16_epi32(load_32(c)); }
PE_INLINE bytes u64_from_u32(chunk c) { return _mm512_cvtepu32_epi64(load_32(c)); }

PE_INLINE uvec uvec_from_u8(chunk c, int codes_per_byte) {
    (void)codes_per_byte;
    return (uvec)_mm512_cvtepu8_epi32(load_16(c));
}

/* Moved into a half's sign, exponent and mantissa, only the exponent's bias is off. */
PE_INLINE vec vec_from_e4m3(chunk c) {
    const __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16(c)), 7);
    return _mm512_cvtph_ps(wide & _mm256_set1_epi16(~0x4000));
}

PE_INLINE void bytes_store_some(void *to, bytes value, int count) {
    _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ull, count), value);
}

PE_INLINE bytes bytes_from_u8(uvec value) {
    return _mm512_castsi128_si512(_mm512_cvtepi32_epi8((bytes)value));
}

PE_INLINE bytes bytes_from_u16(uvec value) {
    return _mm512_castsi256_si512(_mm512_cvtepi32_epi16((bytes)value));
}

PE_INLINE bytes round_to_u8(const vec *four) {
    const bytes low = _mm512_packs_epi32(_mm512_cvtps_epi32(four[0]), _mm512_cvtps_epi32(four[1]));
    const bytes high = _mm512_packs_epi32(_mm512_cvtps_epi32(four[2]), _mm512_cvtps_epi32(four[3]));
    const ivec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return _mm512_permutexvar_epi32((bytes)order, _mm512_packus_epi16(low, high));
}

PE_INLINE void bytes_stream(void *to, bytes value, int count) {
    if (count == 64) _mm512_stream_si512(to, value);
    if (count == 32) _mm256_stream_si256(to, _mm512_castsi512_si256(value));
}

PE_INLINE void finish_streaming(void) { _mm_sfence(); }

PE_INLINE bytes bytes_pin(bytes value) {
    __asm__ volatile("" : "+v"(value));
    return value;
}

PE_INLINE bytes u64_multiply_u32(bytes a, bytes b) { return _mm512_mul_epu32(a, b); }

PE_INLINE bytes bytes_from_f16(vec value) {
    return _mm512_castsi256_si512(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

PE_INLINE quad quad_from_f16(uint32_t pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); }

/* A permute looks at four bits of each lane, so it masks and converts in one step. */
PE_INLINE vec vec_low_bits(uvec value, int bits) {
    const uint32_t mask = (1u << bits) - 1;
    if (bits > 4) return vec_from_int(value & mask);
    return _mm512_permutexvar_ps((bytes)value, vec_from_int((uvec)lane_numbers() & mask));
}

PE_INLINE void vec_zip(int codes_per_byte, vec even, vec odd, vec *first, vec *second) {
    (void)codes_per_byte;
    const ivec order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    *first = _mm512_permutex2var_ps(even, (bytes)order, odd);
    *second = _mm512_permutex2var_ps(even, (bytes)(order + 8), odd);
}

PE_INLINE product_sums add_products(product_sums sums, bytes codes, bytes weights) {
    return sums + (product_sums)_mm512_maddubs_epi16(codes, weights);
}

PE_INLINE ivec finish_products(product_sums sums) {
    return (ivec)_mm512_madd_epi16((bytes)sums, _mm512_set1_epi16(1));
}

PE_INLINE bool has_byte_dots(void) { return __builtin_cpu_supports("avx512vnni"); }

/* The intrinsic would need -mavx512vnni, and so a second copy of every kernel. */
PE_INLINE ivec add_byte_dots(ivec sums, bytes codes, bytes weights) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
    return sums;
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
