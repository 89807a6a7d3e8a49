/* Portable C: no intrinsics. The compiler maps four lanes to whatever the target has, such as
   NEON. vec.h says what each function does. */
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

#include <math.h>

#include "simd/unmasked.h"

typedef uint8_t sixteen_u8 __attribute__((vector_size(16)));
typedef uint16_t eight_u16 __attribute__((vector_size(16)));

/* Picks lanes of `raw` and, past its end, zeros. */
#ifdef __clang__
#define SHUFFLE(type, raw, ...) __builtin_shufflevector((type)raw, (type){0}, __VA_ARGS__)
#else
#define SHUFFLE(type, raw, ...) __builtin_shuffle((type)raw, (type){0}, (type){__VA_ARGS__})
#endif

PE_INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }

PE_INLINE vec vec_fma_exact(vec a, vec b, vec c) {
    PE_UNROLL for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
}

PE_INLINE vec vec_min(vec a, vec b) { return vec_select(a < b, a, b); }
PE_INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }
PE_INLINE vec vec_max_nan(vec a, vec b) { return vec_select((a > b) | (a != a), a, b); }
PE_INLINE ivec ivec_min(ivec a, ivec b) { return (ivec)uvec_select(a < b, (uvec)a, (uvec)b); }
PE_INLINE ivec ivec_max(ivec a, ivec b) { return (ivec)uvec_select(a > b, (uvec)a, (uvec)b); }
PE_INLINE uvec uvec_max(uvec a, uvec b) { return uvec_select(a > b, a, b); }
PE_INLINE int32_t ivec_least(ivec a) { return min64(min64(a[0], a[1]), min64(a[2], a[3])); }

PE_INLINE bytes load_low(chunk c, int size) {
    return (bytes){load_word(c.from, c.whole ? size : c.count)};
}

PE_INLINE uvec widen_u16(bytes raw) {
    return (uvec)SHUFFLE(eight_u16, raw, 0, 8, 1, 9, 2, 10, 3, 11);
}

PE_INLINE vec vec_from_f32(chunk c) { return (vec)load_16(c); }
PE_INLINE uvec uvec_from_u16(chunk c) { return widen_u16(load_low(c, 8)); }
PE_INLINE bytes u64_from_u32(chunk c) { return (bytes)SHUFFLE(uvec, load_low(c, 8), 0, 4, 1, 5); }

PE_INLINE uvec uvec_from_u8(chunk c, int codes_per_byte) {
    (void)codes_per_byte;
    return widen_u16((bytes)SHUFFLE(sixteen_u8, load_low(c, 4), 0, 16, 1, 17, 2, 18, 3, 19, 4, 20,
                                    5, 21, 6, 22, 7, 23));
}

PE_INLINE bytes bytes_from_u16(uvec value) {
    return (bytes)(uvec){value[0] | value[1] << 16, value[2] | value[3] << 16};
}

PE_INLINE bytes bytes_from_u8(uvec value) {
    return (bytes)(uvec){value[0] | value[1] << 8 | value[2] << 16 | value[3] << 24};
}

PE_INLINE bytes round_to_u8(const vec *four) {
    uvec words = {0};
    PE_UNROLL for (int v = 0; v < 4; v++) {
        const uvec codes = (uvec)(vec_max(four[v], vec_splat(0)) + ROUNDER) & 0xff;
        words[v] = ((uvec)bytes_from_u8(codes))[0];
    }
    return (bytes)words;
}

PE_INLINE bytes bytes_pin(bytes value) { return (bytes){pin(value[0]), pin(value[1])}; }

PE_INLINE bytes u64_multiply_u32(bytes a, bytes b) {
    return (bytes){(uint64_t)(uint32_t)a[0] * (uint32_t)b[0],
                   (uint64_t)(uint32_t)a[1] * (uint32_t)b[1]};
}

PE_INLINE vec vec_low_bits(uvec value, int bits) { return vec_from_int(value & ~(~0u << bits)); }

PE_INLINE void vec_zip(int codes_per_byte, vec even, vec odd, vec *first, vec *second) {
    (void)codes_per_byte;
    *first = (vec){even[0], odd[0], even[1], odd[1]};
    *second = (vec){even[2], odd[2], even[3], odd[3]};
}

typedef uint16_t byte_pairs __attribute__((vector_size(VEC_BYTES)));
typedef int16_t signed_pairs __attribute__((vector_size(VEC_BYTES)));

PE_INLINE product_sums add_products(product_sums sums, bytes codes, bytes weights) {
    const byte_pairs even = (byte_pairs)((signed_pairs)((byte_pairs)weights << 8) >> 8);
    const byte_pairs odd = (byte_pairs)((signed_pairs)weights >> 8);
    const byte_pairs pairs = (byte_pairs)codes;
    return sums + (pairs & 0xff) * even + (pairs >> 8) * odd;
}

PE_INLINE ivec finish_products(product_sums sums) {
    return ((ivec)((uvec)sums << 16) >> 16) + ((ivec)sums >> 16);
}

PE_INLINE void unzip_lanes(vec a, vec b, vec *even, vec *odd) {
    *even = (vec){a[0], a[2], b[0], b[2]};
    *odd = (vec){a[1], a[3], b[1], b[3]};
}

PE_INLINE uint64_t lane_bits(ivec mask) {
    const ivec bits = mask & (ivec){1, 2, 4, 8};
    return (unsigned)(bits[0] | bits[1] | bits[2] | bits[3]);
}

PE_INLINE vec vec_sqrt(vec a) {
    PE_UNROLL for (int lane = 0; lane < LANES; lane++) a[lane] = __builtin_sqrtf(a[lane]);
    return a;
}
