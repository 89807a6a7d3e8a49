/* Totals and transposes of many vectors at once, for dot products. */
#pragma once

#include "simd/vec.h"

#if LANES == 4
PE_INLINE void unzip_quads(vec a, vec b, vec *even, vec *odd) { *even = a, *odd = b; }
#endif

enum { QUADS = LANES / 4 };

typedef enum { AS_FLOATS, AS_INTS } lane_type;

PE_INLINE vec add_as(lane_type type, vec a, vec b) {
    return type == AS_INTS ? (vec)((uvec)a + (uvec)b) : a + b;
}

PE_INLINE vec add_neighbours(lane_type type, vec a, vec b) {
    vec even, odd;
    unzip_lanes(a, b, &even, &odd);
    return add_as(type, even, odd);
}

/* Totalling LANES vectors together takes two steps, which add every vector's lanes in the same
   order. This one leaves a part of the total of four[i] in lane i of each quad. */
PE_INLINE vec fold_four(lane_type type, const vec *four) {
    return add_neighbours(type, add_neighbours(type, four[0], four[1]),
                          add_neighbours(type, four[2], four[3]));
}

/* From QUADS results of fold_four, the total of each vector in its own lane. */
PE_INLINE vec fold_quads(lane_type type, const vec *folded) {
    vec sums[QUADS];
    PE_UNROLL for (int i = 0; i < QUADS; i++) sums[i] = folded[i];
    PE_UNROLL for (int count = QUADS / 2; count; count /= 2) {
        PE_UNROLL for (int i = 0; i < count; i++) {
            vec even, odd;
            unzip_quads(sums[2 * i], sums[2 * i + 1], &even, &odd);
            sums[i] = add_as(type, even, odd);
        }
    }
    return sums[0];
}

/* Lane j of square[i] changes places with lane i of square[j]. */
PE_INLINE void transpose(vec *square) {
    PE_UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec next[LANES];
        PE_UNROLL for (int i = 0; i < LANES / 2; i++) {
            if (round < 2)
                unzip_lanes(square[2 * i], square[2 * i + 1], &next[i], &next[LANES / 2 + i]);
            else
                unzip_quads(square[2 * i], square[2 * i + 1], &next[i], &next[LANES / 2 + i]);
        }
        PE_UNROLL for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}
