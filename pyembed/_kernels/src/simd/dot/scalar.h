/* Portable C, for four lanes. dot.h says what each function does. */
#pragma once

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
