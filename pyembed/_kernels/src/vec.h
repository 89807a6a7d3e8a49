/* The vector vocabulary. Arithmetic uses C's operators; each ISA's header supplies the rest:

   REGISTER_SUMS                  accumulators that fit in registers beside a kernel's temporaries
   HAS_BYTE_MASKS                 whether partial loads and stores are single instructions
   vec_fma, vec_fma_exact         a * b + c; the second always rounds once
   vec_min, vec_max               b when either is NaN
   vec_max_nan                    NaN when either is NaN
   ivec_min, ivec_max, uvec_max   lane by lane
   ivec_least                     across the lanes
   vec_from_f32, vec_from_f16, uvec_from_u16, uvec_from_u8, u64_from_u32
                                  load and widen a chunk
   vec_from_e4m3                  the same for the default fp8 format, divided by E4M3_FACTOR
   bytes_from_f16, _u16, _u8      narrow
   bytes_store_some               fewer bytes than a vector, touching no others
   bytes_stream, finish_streaming a whole or half vector, aligned, past the cache if CAN_STREAM
   bytes_pin                      as pin does for one integer
   u64_multiply_u32               on 64-bit lanes, for addresses
   quad_from_f16                  a scale and bias
   round_to_u8                    four vectors, at most 255, to the nearest bytes; 0 if negative
   vec_low_bits                   the low bits of each lane, as a float
   vec_zip                        interleaves two vectors

   uvec_from_u8 and vec_zip may order lanes as they like for a given number of codes per byte, as
   long as one vec_zip (two codes) or two rounds of it (four) put the codes in column order. */
#ifndef PE_VEC_H
#define PE_VEC_H

#include "compiler.h"

enum { LANES = PE_LANES, VEC_BYTES = 4 * LANES };

typedef float vec __attribute__((vector_size(VEC_BYTES)));
typedef int32_t ivec __attribute__((vector_size(VEC_BYTES)));
typedef uint32_t uvec __attribute__((vector_size(VEC_BYTES)));
typedef long long bytes __attribute__((vector_size(VEC_BYTES)));
typedef float quad __attribute__((vector_size(16)));

/* Adding this to a small positive float leaves the nearest integer, ties to even, in the low bits.
 */
#define ROUNDER 0x1p23f

/* Bytes that are yet to be loaded, so that the load can be part of the instruction that widens
   them. Unless it is whole, a chunk stops short after `count` bytes and the rest reads as 0. */
typedef struct {
    const void *from;
    bool whole;
    int count;
} chunk;

PE_INLINE chunk whole_chunk(const void *from) { return (chunk){from, true, 0}; }
PE_INLINE chunk short_chunk(const void *from, int count) { return (chunk){from, false, count}; }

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

/* A masked load waits for every line under it, so a prefetch must reach as far as this. */
PE_INLINE int64_t bytes_touched(int64_t count, int chunk_size) {
    return HAS_BYTE_MASKS ? (count + chunk_size - 1) & -(int64_t)chunk_size : count;
}

enum { CAN_STREAM = LANES > 4 };

#if PE_LANES == 4
PE_INLINE void bytes_stream(void *to, bytes value, int count) { bytes_store(to, value, count); }
PE_INLINE void finish_streaming(void) {}
#endif

#endif
