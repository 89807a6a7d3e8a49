/* Finds the least and greatest value in each of a group of float rows. It compares integers, so
   that NaN is never lost and the sign of a zero does not depend on the ISA. */
#pragma once

#include "quantize/grids.h"
#include "simd/prefetch.h"

enum { SOURCE_L2_DISTANCE = 8192, SOURCE_L1_DISTANCE = 3072 }; /* bytes to prefetch ahead */

/* Of the floats' bits. Whatever their signs, both ends of their range are among these three. */
typedef struct {
    ivec least, greatest;
    uvec unsigned_greatest;
} extremes;

/* A vector for each row of the group, whose lanes are yet to be compared. */
typedef struct {
    extremes rows[LANES];
} row_ranges;

PE_INLINE extremes merge_extremes(extremes a, extremes b) {
    return (extremes){ivec_min(a.least, b.least), ivec_max(a.greatest, b.greatest),
                      uvec_max(a.unsigned_greatest, b.unsigned_greatest)};
}

PE_INLINE extremes extremes_of(vec values) {
    return (extremes){(ivec)values, (ivec)values, (uvec)values};
}

PE_INLINE extremes scan_row(pe_format from, const uint8_t *row, int64_t dim) {
    enum { STEP = 32 };
    if (dim < LANES) {
        prefetch(TO_L2, (uintptr_t)row + SOURCE_L2_DISTANCE);
        const vec some = load_values(from, row, 0, dim);
        return extremes_of(vec_select(lane_numbers() < (int32_t)dim, some, vec_splat(some[0])));
    }
    const int size = bits_of(from) / 8;
    extremes found = extremes_of(load_values(from, row, dim - LANES, LANES));
    for (; dim >= STEP; dim -= STEP, row += STEP * size) {
        PE_UNROLL for (int at = 0; at < STEP * size; at += LANES * size) {
            if (at % LINE == 0) {
                prefetch(TO_L2, (uintptr_t)row + at + SOURCE_L2_DISTANCE);
                prefetch(TO_L1, (uintptr_t)row + at + SOURCE_L1_DISTANCE);
            }
            found = merge_extremes(found, extremes_of(load_values(from, row + at, 0, LANES)));
        }
    }
    for (; dim > 0; dim -= LANES, row += LANES * size) {
        prefetch(TO_L2, (uintptr_t)row + SOURCE_L2_DISTANCE);
        if (dim > LANES)
            found = merge_extremes(found, extremes_of(load_values(from, row, 0, LANES)));
    }
    return found;
}

typedef enum { LEAST, GREATEST, UNSIGNED_GREATEST } extreme;

/* Gives a lane for each row. Each round halves the lanes of two rows and interleaves them. */
PE_INLINE ivec across_lanes(extreme which, const row_ranges *ranges) {
    vec rows[LANES];
    PE_UNROLL for (int r = 0; r < LANES; r++) {
        const extremes *row = &ranges->rows[r];
        rows[r] = which == LEAST      ? (vec)row->least
                  : which == GREATEST ? (vec)row->greatest
                                      : (vec)row->unsigned_greatest;
    }
    PE_UNROLL for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        const int half = LANES >> round;
        PE_UNROLL for (int r = 0; r < LANES / 2; r++) {
            if (r >= half) break;
            vec a, b;
            vec_zip(2, rows[r], rows[r + half], &a, &b);
            rows[r] = which == LEAST      ? (vec)ivec_min((ivec)a, (ivec)b)
                      : which == GREATEST ? (vec)ivec_max((ivec)a, (ivec)b)
                                          : (vec)uvec_max((uvec)a, (uvec)b);
        }
    }
    return (ivec)rows[0];
}

PE_INLINE void finish_ranges(const row_ranges *ranges, vec *low, vec *high) {
    const ivec least = across_lanes(LEAST, ranges), greatest = across_lanes(GREATEST, ranges);
    *low = vec_select(least < 0, (vec)across_lanes(UNSIGNED_GREATEST, ranges), (vec)least);
    *high = vec_select(greatest < 0, (vec)least, (vec)greatest);
}
