/* Partial loads and stores for ISAs without byte masks. */
#pragma once

#include "simd/types.h"

typedef long long two_words __attribute__((vector_size(16)));

/* 0 to 8 bytes, by two loads that may overlap. */
PE_INLINE uint64_t load_word(const void *from, int count) {
    const uint8_t *start = from;
    if (count == 8) {
        uint64_t word;
        memcpy(&word, start, 8);
        return word;
    }
    if (count >= 4) {
        uint32_t low, high;
        memcpy(&low, start, 4);
        memcpy(&high, start + count - 4, 4);
        return low | (uint64_t)high << 8 * (count - 4);
    }
    if (count >= 2) {
        uint16_t low;
        memcpy(&low, start, 2);
        return low | (uint64_t)start[count - 1] << 8 * (count - 1);
    }
    return count ? start[0] : 0;
}

PE_INLINE two_words load_16(chunk c) {
    two_words words = {0};
    if (c.whole) {
        memcpy(&words, c.from, 16);
        return words;
    }
    if (c.count < 8) return (two_words){load_word(c.from, c.count), 0};
    return (two_words){load_word(c.from, 8), load_word((const uint8_t *)c.from + 8, c.count - 8)};
}

PE_INLINE void bytes_store_some(void *to, bytes value, int count) {
    uint8_t *next = to;
    const uint8_t *from = (const uint8_t *)&value;
    PE_UNROLL for (int size = VEC_BYTES / 2; size; size /= 2) {
        if (!(count & size)) continue;
        memcpy(next, from, size);
        next += size;
        from += size;
    }
}
