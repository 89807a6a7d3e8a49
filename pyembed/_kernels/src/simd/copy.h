/* Copies and repeats runs of bytes. Short runs are the common case and must not pay for a call. */
#pragma once

#include "simd/prefetch.h"
#include "simd/vec.h"

PE_INLINE void copy_vector(uint8_t *to, const uint8_t *from) { vec_store(to, vec_load(from)); }

/* Both ends of a run of `size` to twice `size` bytes, `times` times over. */
PE_INLINE void copy_ends(uint8_t *to, const uint8_t *from, int64_t count, int64_t times, int size) {
    uint8_t head[VEC_BYTES], tail[VEC_BYTES];
    memcpy(head, from, size);
    memcpy(tail, from + count - size, size);
    for (; times; times--, to += count) {
        memcpy(to, head, size);
        memcpy(to + count - size, tail, size);
    }
}

/* Writes `times` copies of a run that is shorter than a vector. */
PE_INLINE void copy_short_run(uint8_t *to, const uint8_t *from, int64_t count, int64_t times) {
    if (HAS_BYTE_MASKS) {
        const bytes run = (bytes)vec_from_f32(short_chunk(from, count));
        for (; times; times--, to += count) bytes_store_some(to, run, count);
    } else if (VEC_BYTES > 16 && count >= 16) {
        copy_ends(to, from, count, times, 16);
    } else if (count >= 8) {
        copy_ends(to, from, count, times, 8);
    } else if (count >= 4) {
        copy_ends(to, from, count, times, 4);
    } else if (count >= 2) {
        copy_ends(to, from, count, times, 2);
    } else if (count) {
        copy_ends(to, from, count, times, 1);
    }
}

_Static_assert(HAS_BYTE_MASKS || VEC_BYTES <= 32, "copy_short_run needs another size");

enum {
    SHORT_RUN = 256,
    LONG_COPY = 2048, /* past this, the C library's copy repays its start-up */
};

PE_NOINLINE void copy_many_vectors(uint8_t *restrict to, const uint8_t *restrict from,
                                   int64_t count) {
    if (count > LONG_COPY) {
        memcpy(to, from, count);
        return;
    }
    copy_vector(to, from);
    for (int64_t at = VEC_BYTES - (uintptr_t)to % VEC_BYTES; at + VEC_BYTES < count;
         at += VEC_BYTES)
        vec_store(to + at, (vec)bytes_pin((bytes)vec_load(from + at))); /* or it becomes a memcpy */
    copy_vector(to + count - VEC_BYTES, from + count - VEC_BYTES);
}

PE_INLINE void copy_bytes(uint8_t *restrict to, const uint8_t *restrict from, int64_t count) {
    enum { INLINE_VECTORS = WANTS_SPECIAL_LOOPS ? SHORT_RUN / VEC_BYTES : 4 };
    if (count > INLINE_VECTORS * VEC_BYTES) {
        copy_many_vectors(to, from, count);
        return;
    }
    if (count >= VEC_BYTES) {
        PE_UNROLL for (int v = 0; v < INLINE_VECTORS - 1; v++) {
            if ((v + 1) * VEC_BYTES >= count) break;
            copy_vector(to + v * VEC_BYTES, from + v * VEC_BYTES);
        }
        copy_vector(to + count - VEC_BYTES, from + count - VEC_BYTES);
        return;
    }
    copy_short_run(to, from, count, 1);
}

PE_INLINE void copy_line(uint8_t *to, const uint8_t *from) {
    PE_UNROLL for (int at = 0; at < LINE; at += VEC_BYTES) copy_vector(to + at, from + at);
}

/* Where the next copy starts. The addresses need not be valid. */
typedef struct {
    uint64_t to, from;
} next_copy;

/* At least a line, into a result that is not cached. The hardware would start afresh at each run
   and each page; this looks ahead across both. */
PE_NOINLINE void copy_uncached(uint8_t *restrict to, const uint8_t *restrict from, int64_t count,
                               next_copy next) {
    const int64_t ahead = min64(RESULT_DISTANCE, count), turn = count - ahead;
    copy_line(to, from);
    prefetch(TO_L1, next.to);
    prefetch(TO_L1, next.from);
    for (int64_t at = LINE - (uintptr_t)to % LINE; at + LINE < count; at += LINE) {
        prefetch(TO_L1, at + (at < turn ? (uintptr_t)to + ahead : next.to - turn));
        prefetch(TO_L1, at + (at < turn ? (uintptr_t)from + ahead : next.from - turn));
        copy_line(to + at, from + at);
    }
    copy_line(to + count - LINE, from + count - LINE);
}

PE_INLINE void copy_run(bool uncached, uint8_t *restrict to, const uint8_t *restrict from,
                        int64_t count, next_copy next) {
    if (count > SHORT_RUN && uncached)
        copy_uncached(to, from, count, next);
    else
        copy_bytes(to, from, count);
}

PE_INLINE int64_t bytes_touched_by_copy(int64_t count) {
    return count < VEC_BYTES ? bytes_touched(count, VEC_BYTES) : count;
}

enum { PATTERN_BYTES = 4096, FILL_STEP = 4 * VEC_BYTES };

PE_INLINE uint32_t wrap_around(uint32_t at, uint32_t period) {
    return at < period ? at : at - period;
}

/* Writes `times` copies of a run. `pattern` is scratch of 2 * PATTERN_BYTES. */
PE_INLINE void repeat_bytes(uint8_t *to, const uint8_t *from, int64_t count, int64_t times,
                            uint8_t *pattern) {
    const int64_t total = count * times;
    if (total < 4 * FILL_STEP || times < 8 || count > PATTERN_BYTES) {
        if (count < VEC_BYTES)
            copy_short_run(to, from, count, times);
        else
            for (int64_t at = 0; at < total; at += count) copy_bytes(to + at, from, count);
        return;
    }
    /* With the run followed by its own start, any vector of the result is one load away, and
       every store can be whole and aligned. */
    int64_t period = 0;
    for (; period < VEC_BYTES; period += count) copy_bytes(pattern + period, from, count);
    for (int64_t at = 0; at < VEC_BYTES; at += count)
        copy_bytes(pattern + period + at, from, min64(count, VEC_BYTES - at));
    copy_vector(to, pattern);
    int64_t at = -(uintptr_t)to & (VEC_BYTES - 1);
    const uint32_t wrap = period, step = FILL_STEP % wrap;
    uint32_t phases[4] = {at};
    PE_UNROLL for (int v = 1; v < 4; v++) phases[v] = wrap_around(phases[v - 1] + VEC_BYTES, wrap);
    for (; at + FILL_STEP <= total; at += FILL_STEP) {
        PE_UNROLL for (int v = 0; v < 4; v++) {
            copy_vector(to + at + v * VEC_BYTES, pattern + phases[v]);
            phases[v] = wrap_around(phases[v] + step, wrap);
        }
    }
    PE_UNROLL for (int v = 0; v < 3; v++) {
        if (at + (v + 1) * VEC_BYTES <= total)
            copy_vector(to + at + v * VEC_BYTES, pattern + phases[v]);
    }
    copy_vector(to + total - VEC_BYTES, pattern + period - VEC_BYTES);
}
