/* Hashes and compares short strings, reading no byte outside them. Table files store the hashes. */
#pragma once

#include <string.h>

#include "lookup/id_hash.h"
#include "lookup/string_list.h"
#include "runtime/compiler.h"

typedef struct {
    uint64_t first, second;
} word_pair;

static inline uint64_t four_bytes(const uint8_t *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

/* All of up to 16 bytes. The loads overlap, so that lengths from 4 to 16 share one branch. */
static inline word_pair words_of(const uint8_t *bytes, int64_t length) {
    if (length >= 4) {
        const uint8_t *last = bytes + length - 4;
        const int64_t step = length >> 3 << 2;
        return (word_pair){four_bytes(bytes) | four_bytes(bytes + step) << 32,
                           four_bytes(last) | four_bytes(last - step) << 32};
    }
    if (!length) return (word_pair){0, 0};
    return (word_pair){bytes[0] | bytes[length / 2] << 8 | bytes[length - 1] << 16, 0};
}

static inline uint64_t folded_product(uint64_t a, uint64_t b) {
    const __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Both factors of every product hide behind a secret, so no strings collide under every seed. */
static inline word_pair secrets_of(uint64_t seed) {
    return (word_pair){hash_id(seed, 1), hash_id(seed, 2)};
}

static inline uint64_t hash_string(word_pair secrets, pe_string string) {
    uint64_t hash = secrets.second;
    for (int64_t left = string.length;; left -= 16, string.bytes += 16) {
        const word_pair words = words_of(string.bytes, left < 16 ? left : 16);
        hash = folded_product(words.first ^ secrets.first, words.second ^ hash);
        if (left <= 16) return hash ^ (uint64_t)string.length;
    }
}

PE_INLINE bool strings_equal(pe_string a, pe_string b) {
    if (a.length != b.length) return false;
    if (a.length > 16) return !memcmp(a.bytes, b.bytes, a.length);
    const word_pair x = words_of(a.bytes, a.length), y = words_of(b.bytes, a.length);
    return !((x.first ^ y.first) | (x.second ^ y.second));
}
