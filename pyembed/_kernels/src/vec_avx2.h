/* AVX2 with FMA and F16C. vec.h says what each function does. */
#include <immintrin.h>

#include "vec_unmasked.h"

enum { MAX_SUMS = 12, E4M3_FACTOR = 256 };

PE_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
PE_INLINE vec vec_fma_exact(vec a, vec b, vec c) { return vec_fma(a, b, c); }
PE_INLINE vec vec_min(vec a, vec b) { return _mm256_min_ps(a, b); }
PE_INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
PE_INLINE vec vec_max_nan(vec a, vec b) { return (vec)((ivec)vec_max(a, b) | (a != a)); }
PE_INLINE ivec ivec_min(ivec a, ivec b) { return (ivec)_mm256_min_epi32((bytes)a, (bytes)b); }
PE_INLINE ivec ivec_max(ivec a, ivec b) { return (ivec)_mm256_max_epi32((bytes)a, (bytes)b); }

PE_INLINE int32_t ivec_least(ivec a) {
    a = ivec_min(a, (ivec)_mm256_permute4x64_epi64((bytes)a, 0x4e));
    a = ivec_min(a, (ivec)_mm256_shuffle_epi32((bytes)a, 0x4e));
    return ivec_min(a, (ivec)_mm256_shuffle_epi32((bytes)a, 0xb1))[0];
}

/* Eight bytes go to both halves, which is free in a load and spares every later step a
   shuffle across the halves. */
PE_INLINE bytes bytes_load(const void *from, int count) {
    if (count == 8) return _mm256_set1_epi64x(load_word(from, 8));
    if (count == 16) return _mm256_castsi128_si256(_mm_loadu_si128(from));
    return _mm256_loadu_si256(from);
}

PE_INLINE bytes bytes_load_some(const void *from, int count, int at_most) {
    if (at_most == 8) return _mm256_set1_epi64x(load_word(from, count));
    const uint8_t *start = from;
    if (count < 16) return _mm256_zextsi128_si256(load_two_words(start, count));
    return _mm256_set_m128i(load_two_words(start + 16, count - 16), _mm_loadu_si128(from));
}

PE_INLINE uvec uvec_from_u8(bytes raw, int codes_per_byte) {
    const uvec order = codes_per_byte == 1   ? (uvec){0, 1, 2, 3, 4, 5, 6, 7}
                       : codes_per_byte == 2 ? (uvec){0, 1, 4, 5, 2, 3, 6, 7}
                                             : (uvec){0, 2, 4, 6, 1, 3, 5, 7};
    return (uvec)_mm256_shuffle_epi8(raw, (bytes)(order | 0x80808000));
}

PE_INLINE uvec uvec_from_u16(bytes raw) {
    return (uvec)_mm256_cvtepu16_epi32(_mm256_castsi256_si128(raw));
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

PE_INLINE bytes bytes_pin(bytes value) {
    __asm__ volatile("" : "+x"(value));
    return value;
}

PE_INLINE bytes u64_from_u32(bytes raw) { return _mm256_cvtepu32_epi64(_mm256_castsi256_si128(raw)); }
PE_INLINE bytes u64_multiply_u32(bytes a, bytes b) { return _mm256_mul_epu32(a, b); }

/* Moved into a half's sign, exponent and mantissa, only the exponent's bias is off. */
PE_INLINE vec vec_from_e4m3(bytes raw) {
    const __m128i wide = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm256_castsi256_si128(raw)), 7);
    return _mm256_cvtph_ps(wide & _mm_set1_epi16(~0x4000));
}

PE_INLINE vec vec_from_f16(bytes raw) { return _mm256_cvtph_ps(_mm256_castsi256_si128(raw)); }

PE_INLINE bytes bytes_from_f16(vec value) {
    return _mm256_castsi128_si256(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

PE_INLINE quad quad_from_f16(uint32_t pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); }

PE_INLINE vec vec_low_bits(uvec value, int bits) {
    if (bits == 2) return _mm256_permutevar_ps((vec){0, 1, 2, 3, 0, 1, 2, 3}, (bytes)value);
    return vec_from_int(value & ((1u << bits) - 1));
}

PE_INLINE void vec_zip(vec even, vec odd, vec *first, vec *second) {
    *first = _mm256_unpacklo_ps(even, odd);
    *second = _mm256_unpackhi_ps(even, odd);
}
