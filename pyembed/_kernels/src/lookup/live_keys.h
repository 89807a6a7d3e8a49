/* Finds the ids of a changing table's keys, at the version that a call has pinned.

   An entry of the hash table is an id plus 1. The writer may be adding and deleting entries, but
   never those of keys that have rows at this version, and any other id proves to have no row. */
#pragma once

#include "lookup/slots.h"
#include "lookup/vocabulary.h"

enum { PE_KEY_LENGTH_BITS = 24 };

typedef struct {
    pe_slots slots;
    pe_id_hash hash;
    const uint64_t *words; /* by id: an integer key, or where a string starts above its length */
    const uint8_t *text;
    int64_t num_ids;
    bool has_strings;
} pe_live_keys;

/* A key that stands for no row, whether or not the table has it. Its id is num_ids. */
typedef struct {
    bool is_set;
    uint64_t integer;
    pe_string string;
} pe_padding_key;

PE_INLINE pe_string string_in(const uint8_t *text, uint64_t word) {
    return (pe_string){text + (word >> PE_KEY_LENGTH_BITS), word & ((1 << PE_KEY_LENGTH_BITS) - 1)};
}

/* Only the text of a key that has a row is sure to stay as it is. */
static inline void confirm_strings(const pe_live_keys *live, const pe_strings *sought,
                                   int64_t first, int count, int64_t *ids) {
    for (int i = 0; i < count; i++) __builtin_prefetch(live->words + max64(ids[i], 0));
    for (int i = 0; i < count; i++)
        if (ids[i] >= 0) __builtin_prefetch(string_in(live->text, live->words[ids[i]]).bytes);
    for (int i = 0; i < count; i++)
        if (ids[i] >= 0 && !strings_equal(string_at(sought, first + i),
                                          string_in(live->text, live->words[ids[i]])))
            ids[i] = -1;
}

static inline void find_live_block(const pe_live_keys *shared, const pe_keys *keys, int64_t first,
                                   int count, const pe_padding_key *padding, int64_t *ids) {
    enum { AHEAD = 32 };
    const pe_live_keys live = *shared;
    if (count < 1) return;
    uint64_t hashes[PE_HASH_BLOCK];
    uint32_t entries[PE_HASH_BLOCK];
    if (keys->strings) {
        const word_pair secrets = secrets_of(live.hash.seed);
        for (int i = 0; i < count; i++)
            hashes[i] = hash_string(secrets, string_at(keys->strings, first + i));
    } else {
        read_ints(&keys->integers, first, count, (int64_t *)hashes);
    }
    find_entries(&live.hash, hashes, count, entries);
    for (int i = 0; i < count && i < AHEAD; i++) prefetch_head(&live.slots, entries[i] - 1ull);
    for (int i = 0; i < count; i++) {
        if (i + AHEAD < count) prefetch_head(&live.slots, entries[i + AHEAD] - 1ull);
        const int64_t id = (int64_t)entries[i] - 1;
        const bool has_row =
            (uint64_t)id < (uint64_t)live.num_ids && slot_of(&live.slots, id) != PE_NO_SLOT;
        ids[i] = has_row ? id : -1;
    }
    if (keys->strings) confirm_strings(&live, keys->strings, first, count, ids);
    for (int i = 0; padding->is_set && i < count; i++)
        if (keys->strings ? strings_equal(string_at(keys->strings, first + i), padding->string)
                          : hashes[i] == padding->integer)
            ids[i] = live.num_ids;
}

/* Writes the ids of `count` keys from `first` on, with -1 for those that have no row. */
static inline void find_live_keys(const pe_live_keys *live, const pe_keys *keys, int64_t first,
                                  int64_t count, const pe_padding_key *padding, int64_t *ids) {
    for (int64_t at = 0; at < count; at += PE_HASH_BLOCK)
        find_live_block(live, keys, first + at, min64(PE_HASH_BLOCK, count - at), padding,
                        ids + at);
}
