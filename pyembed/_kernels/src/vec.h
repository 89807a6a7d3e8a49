/* The vector vocabulary. Arithmetic uses C's operators; each ISA's header supplies the rest:

   MAX_SUMS                       accumulators that fit in registers beside a kernel's temporaries
   HAS_BYTE_MASKS                 whether partial loads and stores are single instructions
   vec_fma, vec_fma_exact         a * b + c; the second always rounds once
   vec_min, vec_max               b when either is NaN
   vec_max_nan                    NaN when either is NaN
   ivec_min, ivec_max, ivec_least lane by lane, and across the lanes
   bytes_load                     a literal LANES, 2 * LANES or 4 * LANES bytes
   bytes_load_some, _store_some   fewer bytes than a vector, touching no others
   uvec_from_u8, _u16, bytes_from_u8, _u16      widen and narrow
   u64_from_u32, u64_multiply_u32               on 64-bit lanes, for addresses
   bytes_pin                      as pin does for one integer
   vec_from_e4m3                  the default fp8 format, divided by E4M3_FACTOR
   vec_from_f16, bytes_from_f16, quad_from_f16  half precision
   round_to_u8                    four vectors, at most 255, to the nearest bytes; 0 if negative
   vec_low_bits                   the low bits of each lane, as a float
   vec_zip                        interleaves two vectors

   uvec_from_u8 may order the bytes as it likes for a given number of codes per byte, as long as
   one vec_zip (two codes) or two rounds of it (four) put the codes in column order. */
#ifndef PE_VEC_H
#define PE_VEC_H

#include "compiler.h"

enum { LANES = PE_LANES, VEC_BYTES = 4 * LANES };

typedef float vec __attribute__((vector_size(VEC_BYTES)));
typedef int32_t ivec __attribute__((vector_size(VEC_BYTES)));
typedef uint32_t uvec __attribute__((vector_size(VEC_BYTES)));
typedef long long bytes __attribute__((vector_size(VEC_BYTES)));
typedef float quad __attribute__((vector_size(16)));

/* Adding this to a small positive float leaves the nearest integer, ties to even, in the low bits. */
#define ROUNDER 0x1p23f

PE_INLINE vec vec_splat(float value) { return value - (vec){0}; }
PE_INLINE vec vec_from_int(uvec value) { return __builtin_convertvector((ivec)value, vec); }
PE_INLINE vec vec_abs(vec value) { return (vec)((uvec)value & 0x7fffffff); }

PE_INLINE uvec uvec_select(ivec mask, uvec yes, uvec no) {
    return ((uvec)mask & yes) | (~(uvec)mask & no);
}

PE_INLINE vec vec_select(ivec mask, vec yes, vec no) {
    return (vec)uvec_select(mask, (uvec)yes, (uvec)no);
}

PE_INLINE ivec lane_numbers(void) {
    ivec numbers = {0};
    PE_UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

PE_INLINE vec vec_load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

PE_INLINE void vec_store(void *to, vec value) { memcpy(to, &value, sizeof value); }
PE_INLINE void bytes_store(void *to, bytes value, int count) { memcpy(to, &value, count); }

#include PE_VEC_HEADER

#endif
