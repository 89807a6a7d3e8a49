/* NEON as every Armv8-A processor has it. vec.h says what each function does. */
#pragma once

#define LANES 4
#define REGISTER_ACCUMULATORS 20
#define TILE_ACCUMULATORS 20
#define HAS_FMA 1
#define HAS_HALF_CONVERSION 1
#define HAS_BYTE_MASKS 0
#define HAS_LANE_SHIFTS 1
#define HAS_STREAMING_STORES 0
#define MAY_HAVE_BYTE_DOTS 0
#define WANTS_SPECIAL_LOOPS 1

#include <arm_neon.h>

#include "simd/unmasked.h"

enum { E4M3_FACTOR = 256 };

PE_INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
PE_INLINE vec vec_fma_exact(vec a, vec b, vec c) { return vec_fma(a, b, c); }

/* NEON's own minimum and maximum let a NaN through from either side. */
PE_INLINE vec vec_min(vec a, vec b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
PE_INLINE vec vec_max(vec a, vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
PE_INLINE vec vec_max_nan(vec a, vec b) { return vmaxq_f32(a, b); }

PE_INLINE ivec ivec_min(ivec a, ivec b) { return vminq_s32(a, b); }
PE_INLINE ivec ivec_max(ivec a, ivec b) { return vmaxq_s32(a, b); }
PE_INLINE uvec uvec_max(uvec a, uvec b) { return vmaxq_u32(a, b); }
PE_INLINE int32_t ivec_least(ivec a) { return vminvq_s32(a); }

PE_INLINE uint8x8_t load_8(chunk c) {
    return c.whole ? vld1_u8(c.from) : vcreate_u8(load_word(c.from, c.count));
}

/* In the first four bytes. The others are zero, which the load gives for nothing. */
PE_INLINE uint8x16_t load_4(chunk c) {
    float word;
    if (!c.whole) return (uint8x16_t)(uvec){load_word(c.from, c.count)};
    memcpy(&word, c.from, sizeof word);
    return (uint8x16_t)(vec){word};
}

PE_INLINE vec vec_from_f32(chunk c) { return (vec)load_16(c); }
PE_INLINE vec vec_from_f16(chunk c) { return vcvt_f32_f16(vreinterpret_f16_u8(load_8(c))); }
PE_INLINE uvec uvec_from_u16(chunk c) { return vmovl_u16(vreinterpret_u16_u8(load_8(c))); }
PE_INLINE bytes u64_from_u32(chunk c) { return (bytes)vmovl_u32(vreinterpret_u32_u8(load_8(c))); }

/* One table look-up spreads the codes over the lanes, where widening takes two steps. */
PE_INLINE uvec uvec_from_u8(chunk c, int codes_per_byte) {
    (void)codes_per_byte;
    return (uvec)vqtbl1q_u8(load_4(c), (uint8x16_t)((uvec){0, 1, 2, 3} | 0xffffff00));
}

/* Moved into a half's sign, exponent and mantissa, only the exponent's bias is off. */
PE_INLINE vec vec_from_e4m3(chunk c) {
    const int16x8_t wide = vshll_n_s8(vget_low_s8((int8x16_t)load_4(c)), 7);
    return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(vget_low_s16(wide), vdup_n_s16(0x4000))));
}

PE_INLINE bytes bytes_from_u16(uvec value) {
    return (bytes)vuzp1q_u16((uint16x8_t)value, (uint16x8_t)value);
}

PE_INLINE bytes bytes_from_u8(uvec value) {
    return (bytes)vqtbl1q_u8((uint8x16_t)value, (uint8x16_t)vdupq_n_u32(0x0c080400));
}

PE_INLINE bytes bytes_from_f16(vec value) {
    return (bytes)vcombine_u16(vreinterpret_u16_f16(vcvt_f16_f32(value)), vdup_n_u16(0));
}

PE_INLINE bytes round_to_u8(const vec *four) {
    const int16x8_t low =
        vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(four[0])), vcvtnq_s32_f32(four[1]));
    const int16x8_t high =
        vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(four[2])), vcvtnq_s32_f32(four[3]));
    return (bytes)vqmovun_high_s16(vqmovun_s16(low), high);
}

PE_INLINE bytes bytes_pin(bytes value) {
    __asm__ volatile("" : "+w"(value));
    return value;
}

PE_INLINE bytes u64_multiply_u32(bytes a, bytes b) {
    return (bytes)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}

PE_INLINE quad quad_from_f16(uint32_t pair) {
    return vcvt_f32_f16(vreinterpret_f16_u32(vdup_n_u32(pair)));
}

/* A table of floats would take three steps to index, and this takes two. */
PE_INLINE vec vec_low_bits(uvec value, int bits) { return vec_from_int(value & ~(~0u << bits)); }

PE_INLINE void vec_zip(int codes_per_byte, vec even, vec odd, vec *first, vec *second) {
    (void)codes_per_byte;
    *first = vzip1q_f32(even, odd);
    *second = vzip2q_f32(even, odd);
}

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
