/* The vector vocabulary. Arithmetic uses C's operators, and each ISA's header supplies the rest.

   It first declares what it has:

   LANES                          floats in a vector
   REGISTER_ACCUMULATORS          how many fit in registers beside a loop's temporaries
   TILE_ACCUMULATORS              how many are worth keeping, if spilling beats another pass
   HAS_FMA                        vec_fma rounds once, and is one instruction
   HAS_HALF_CONVERSION            to and from float16; without it, soft_half.h stands in
   HAS_BYTE_MASKS                 partial loads and stores; without them, unmasked.h stands in
   HAS_LANE_SHIFTS                a shift by a different count in each lane
   HAS_STREAMING_STORES           stores that bypass the cache
   MAY_HAVE_BYTE_DOTS             some of its processors can run add_byte_dots, as with VNNI
   WANTS_SPECIAL_LOOPS            it is used widely enough to repay code for common cases

   Then come its functions:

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
   bytes_stream, finish_streaming a whole or half vector, aligned, past the cache
   bytes_pin                      as pin does for one integer
   u64_multiply_u32               on 64-bit lanes, for addresses
   quad_from_f16                  a scale and bias
   round_to_u8                    four vectors, at most 255, to the nearest bytes; 0 if negative
   vec_low_bits                   the low bits of each lane as a float, by table look-up if it can
   vec_zip                        interleaves two vectors
   vec_sqrt                       correctly rounded
   add_products                   unsigned bytes times signed ones, added in pairs to 16-bit sums,
                                  which the caller keeps within int16
   finish_products                each lane's two sums, added as integers
   add_byte_dots, has_byte_dots   both at once and with no 16-bit limit; whether this processor can
   unzip_lanes                    in each quad, the even lanes of a and of b; and the odd ones
   unzip_quads                    the same with whole quads, if a vector has more than one
   lane_bits                      a bit for each lane of a comparison, lane 0 lowest

   uvec_from_u8 and vec_zip may order lanes as they like for a given number of codes per byte, as
   long as one vec_zip (two codes) or two rounds of it (four) put the codes in column order. */
#pragma once

#include "simd/isa.h"

#if !HAS_HALF_CONVERSION
#include "simd/soft_half.h"
#endif

#if !HAS_STREAMING_STORES
PE_INLINE void bytes_stream(void *to, bytes value, int count) { bytes_store(to, value, count); }
PE_INLINE void finish_streaming(void) {}
#endif

#if !MAY_HAVE_BYTE_DOTS
PE_INLINE bool has_byte_dots(void) { return false; }
#define add_byte_dots(sums, codes, weights) (__builtin_trap(), sums)
#endif

/* A masked load waits for every line under it, so a prefetch must reach as far as this. */
PE_INLINE int64_t bytes_touched(int64_t count, int chunk_size) {
    return HAS_BYTE_MASKS ? (count + chunk_size - 1) & -(int64_t)chunk_size : count;
}
