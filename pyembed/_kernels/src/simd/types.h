/* Vectors of LANES numbers, and what C's operators alone can do with them. */
#pragma once

#include "runtime/compiler.h"

enum { VEC_BYTES = 4 * LANES };

typedef float vec __attribute__((vector_size(VEC_BYTES)));
typedef int32_t ivec __attribute__((vector_size(VEC_BYTES)));
typedef uint32_t uvec __attribute__((vector_size(VEC_BYTES)));
typedef long long bytes __attribute__((vector_size(VEC_BYTES)));
typedef float quad __attribute__((vector_size(16)));

/* Running sums of products of bytes. In any other type, GCC would copy them at every step. */
typedef uint16_t product_sums __attribute__((vector_size(VEC_BYTES)));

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

/* Adds the lanes pairwise, in an order that depends on LANES alone. */
PE_INLINE float vec_total(vec value) {
    quad quads[LANES / 4];
    memcpy(quads, &value, sizeof value);
    PE_UNROLL for (int half = LANES / 8; half; half /= 2) {
        PE_UNROLL for (int q = 0; q < half; q++) quads[q] += quads[q + half];
    }
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}
