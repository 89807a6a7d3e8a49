/* Copies and repeats runs of bytes. Short runs are the common case and must not pay for a call. */
#ifndef PE_COPY_H
#define PE_COPY_H

#include "vec.h"

PE_INLINE void copy_vector(uint8_t *to, const uint8_t *from) { vec_store(to, vec_load(from)); }

/* Both ends of a run of `size` to twice `size` bytes. */
PE_INLINE void copy_ends(uint8_t *to, const uint8_t *from, int64_t count, int size) {
    memcpy(to, from, size);
    memcpy(to + count - size, from + count - size, size);
}

PE_INLINE void copy_bytes(uint8_t *restrict to, const uint8_t *restrict from, int64_t count) {
    if (count >= VEC_BYTES) {
        if (count > 8 * VEC_BYTES) {
            memcpy(to, from, count);
            return;
        }
        copy_vector(to, from);
        PE_UNROLL for (int at = VEC_BYTES; at < 7 * VEC_BYTES; at += VEC_BYTES) {
            if (at + VEC_BYTES >= count) break;
            copy_vector(to + at, from + at);
        }
        copy_vector(to + count - VEC_BYTES, from + count - VEC_BYTES);
        return;
    }
    PE_UNROLL for (int size = VEC_BYTES / 2; size; size /= 2) {
        if (count < size) continue;
        copy_ends(to, from, count, size);
        return;
    }
}

enum { PATTERN_BYTES = 4096, FILL_STEP = 4 * VEC_BYTES };

/* Writes `times` copies of a run. `pattern` is scratch of 2 * PATTERN_BYTES. */
PE_INLINE void repeat_bytes(uint8_t *to, const uint8_t *from, int64_t count, int64_t times,
                            uint8_t *pattern) {
    const int64_t total = count * times;
    if (total < 4 * FILL_STEP || times < 8 || count > PATTERN_BYTES) {
        for (int64_t at = 0; at < total; at += count) copy_bytes(to + at, from, count);
        return;
    }
    /* With the run laid out a few times over, every store can be whole and aligned. */
    int64_t period = 0, filled = 0;
    while (period < FILL_STEP) period += count;
    for (; filled < period; filled += count) copy_bytes(pattern + filled, from, count);
    for (int64_t at = 0; at < FILL_STEP; at += count)
        copy_bytes(pattern + period + at, from, min64(count, FILL_STEP - at));
    copy_vector(to, pattern);
    int64_t at = -(uintptr_t)to & (VEC_BYTES - 1), phase = at;
    for (; at + FILL_STEP <= total; at += FILL_STEP) {
        PE_UNROLL for (int v = 0; v < FILL_STEP; v += VEC_BYTES)
            copy_vector(to + at + v, pattern + phase + v);
        phase += phase + FILL_STEP < period ? FILL_STEP : FILL_STEP - period;
    }
    copy_bytes(to + at, pattern + phase, total - at);
}

#endif
