/* The keys that a write is given or gives back. */
#pragma once

#include "lookup/string_hash.h"

/* Integers; or, with text, count + 1 offsets into it. Nothing else may change them meanwhile. */
typedef struct {
    int64_t count;
    int64_t *words;
    uint8_t *text;
} pe_key_list;

PE_INLINE pe_string listed_string(const pe_key_list *keys, int64_t at) {
    return (pe_string){keys->text + keys->words[at], keys->words[at + 1] - keys->words[at]};
}

PE_INLINE int64_t text_bytes_of(const pe_key_list *keys) {
    return keys->text ? keys->words[keys->count] : 0;
}

PE_INLINE uint64_t hash_of_listed(const pe_key_list *keys, int64_t at, uint64_t seed) {
    if (!keys->text) return keys->words[at];
    return hash_string(secrets_of(seed), listed_string(keys, at));
}

static inline int64_t longest_of(const pe_key_list *keys) {
    int64_t longest = 0;
    for (int64_t i = 0; keys->text && i < keys->count; i++)
        longest = max64(longest, listed_string(keys, i).length);
    return longest;
}

/* The same in every process. */
PE_INLINE uint64_t pe_lasting_hash(const pe_key_list *keys, int64_t at) {
    return hash_id(UINT64_C(0x6a09e667f3bcc908), hash_of_listed(keys, at, 0));
}

enum { PE_NUM_QUANTILES = 4096 };

/* A row for each key, drawn from `quantiles` by the key and the seed alone. */
static inline void pe_draw_rows(const pe_key_list *keys, uint64_t seed, const float *quantiles,
                                int64_t dim, float *rows) {
    enum { DRAWS_IN_WORD = 4 };
    for (int64_t at = 0; at < keys->count; at++, rows += dim) {
        const uint64_t stream = hash_id(hash_id(0, seed), pe_lasting_hash(keys, at));
        for (int64_t first = 0; first < dim; first += DRAWS_IN_WORD) {
            const uint64_t bits = hash_id(0, stream + first);
            PE_UNROLL for (int i = 0; i < DRAWS_IN_WORD; i++) {
                if (first + i < dim)
                    rows[first + i] = quantiles[(bits >> 16 * i) % PE_NUM_QUANTILES];
            }
        }
    }
}
