/* Stochastic rounding: a value goes to either neighbour, with chances that keep its mean. */
#pragma once

#include "update/columns.h"

#define COLUMN_STEP 0x9e3779b9u

/* The noise is a hash of the step, the table, the row and the column, so it does not depend on
   which thread has the row, nor on how many lanes it has. */
PE_INLINE uvec first_counters(uint64_t seed, uint64_t row) {
    uint64_t mixed = (seed ^ row) * 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93u;
    mixed = (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9u;
    return (uvec)lane_numbers() * COLUMN_STEP + (uint32_t)(mixed >> 32);
}

/* The high bits are the good ones. */
PE_INLINE uvec next_noise(uvec *counters) {
    const uvec noise = (*counters ^ *counters >> 15) * 0x2c1b3c6du;
    *counters += LANES * COLUMN_STEP;
    return noise;
}

PE_INLINE vec drop_bits(vec values, uvec noise, int bits) {
    return (vec)(((uvec)values + (noise >> (32 - bits))) & ~0u << bits);
}

/* To a float32 that fp16 or bf16 holds exactly, from a value within their range. */
PE_INLINE vec round_stochastically(pe_format format, vec values, uvec noise) {
    if (format == PE_ROW_BF16) return drop_bits(values, noise, 16);
    /* Subnormal halves are spaced like the smallest normal ones, so they are rounded there. */
    const vec smallest = vec_splat(0x1p-14f);
    const uvec sign = (uvec)values & 0x80000000;
    const vec lift = (vec)((uvec)(vec_abs(values) < smallest) & (sign | (uvec)smallest));
    return drop_bits(values + lift, noise, 13) - lift;
}
