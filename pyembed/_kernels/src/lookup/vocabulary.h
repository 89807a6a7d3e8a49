/* Finds and adds the keys of a vocabulary. An entry of its hash table is a row plus 1.

   A string's id is its hash, and a match is confirmed by the text. No two strings of a vocabulary
   share a hash: if they would, it takes another seed. An integer's id is its 64 bits, whether
   they are signed or not. */
#pragma once

#include <stdlib.h>

#include "lookup/id_hash.h"
#include "lookup/string_hash.h"
#include "runtime/numbers.h"

typedef struct {
    pe_id_hash hash;
    int64_t count, capacity;
    int64_t *words; /* integer keys; or, from 0, the count + 1 offsets of strings in `text` */
    uint8_t *text;
    int64_t text_capacity;
    bool has_strings;
} pe_vocabulary;

typedef struct {
    pe_vector integers;
    const pe_strings *strings; /* if there are no integers */
    int64_t count;
} pe_keys;

typedef enum { PE_KEYS_DONE, PE_KEYS_NEED_ROOM, PE_KEYS_COLLIDE, PE_KEY_REPEATED } pe_keys_status;

enum { KEYS_IN_CACHE = 8192, LOOKUPS_FOR_EACH = 16 };

/* Blocks lie on the caller's stack, which may be as small as 32 KiB, and strings take more. */
enum { STRING_BLOCK = PE_HASH_BLOCK / 2 };

static inline int block_of(const pe_vocabulary *vocabulary, int64_t left) {
    return (int)min64(left, vocabulary->has_strings ? STRING_BLOCK : PE_HASH_BLOCK);
}

/* Its length is -1 if the offsets, which may come from a file, are damaged. */
static inline pe_string stored_string(const pe_vocabulary *vocabulary, int64_t row) {
    const uint64_t begin = __atomic_load_n(&vocabulary->words[row], __ATOMIC_RELAXED);
    const uint64_t end = __atomic_load_n(&vocabulary->words[row + 1], __ATOMIC_RELAXED);
    if (begin > end || end > (uint64_t)vocabulary->text_capacity)
        return (pe_string){vocabulary->text, -1};
    return (pe_string){vocabulary->text + begin, (int64_t)(end - begin)};
}

/* The rows of a block of keys, or -1. `ids` gets what the hash table knows them by. */
static inline void find_block(const pe_vocabulary *shared, const pe_keys *keys, int64_t first,
                              int count, uint64_t *restrict ids, int64_t *restrict rows) {
    const pe_vocabulary vocabulary = *shared;
    pe_string strings[STRING_BLOCK];
    if (vocabulary.has_strings) {
        const pe_strings source = *keys->strings;
        const word_pair secrets = secrets_of(vocabulary.hash.seed);
        for (int i = 0; i < count; i++)
            ids[i] = hash_string(secrets, strings[i] = string_at(&source, first + i));
    } else {
        read_ints(&keys->integers, first, count, (int64_t *)ids);
    }

    uint32_t entries[PE_HASH_BLOCK];
    find_entries(&vocabulary.hash, ids, count, entries);
    const uint32_t last_entry = (uint32_t)vocabulary.count;
    for (int i = 0; i < count; i++)
        rows[i] = (int64_t)(entries[i] <= last_entry ? entries[i] : 0) - 1;
    if (!vocabulary.has_strings) return;

    if (vocabulary.count <= KEYS_IN_CACHE) {
        for (int i = 0; i < count; i++)
            if (rows[i] >= 0 && !strings_equal(strings[i], stored_string(&vocabulary, rows[i])))
                rows[i] = -1;
        return;
    }
    uint16_t matches[STRING_BLOCK];
    int num_matches = 0;
    for (int i = 0; i < count; i++) {
        __builtin_prefetch(vocabulary.words + (rows[i] + 1));
        matches[num_matches] = (uint16_t)i;
        num_matches += rows[i] >= 0;
    }
    pe_string stored[STRING_BLOCK];
    for (int k = 0; k < num_matches; k++) {
        stored[k] = stored_string(&vocabulary, rows[matches[k]]);
        __builtin_prefetch(stored[k].bytes);
    }
    for (int k = 0; k < num_matches; k++)
        if (!strings_equal(strings[matches[k]], stored[k])) rows[matches[k]] = -1;
}

enum { SLOTS_FOR_EACH = 16, SHARED_SLOT = UINT16_MAX };

/* A sparse table with a row plus 1 in each slot that only one key has. */
typedef struct {
    uint16_t *entries;
    int shift;
} few_keys;

static inline uint16_t *slot_among(few_keys few, uint64_t id) {
    return few.entries + (id * 0x9e3779b97f4a7c15u >> few.shift);
}

/* It may be another key's. */
static inline int64_t entry_among(few_keys few, const pe_vocabulary *vocabulary, uint64_t id) {
    const uint16_t entry = *slot_among(few, id);
    if (!unlikely(entry == SHARED_SLOT)) return entry;
    const int64_t found = find_entry(&vocabulary->hash, id);
    return found <= vocabulary->count ? found : 0;
}

static inline uint64_t id_of_row(const pe_vocabulary *vocabulary, int64_t row) {
    if (!vocabulary->has_strings) return vocabulary->words[row];
    const pe_string key = stored_string(vocabulary, row);
    return key.length < 0 ? 0 : hash_string(secrets_of(vocabulary->hash.seed), key);
}

/* For many lookups among few keys, as in a column of categories. A sparse table, made for the
   call, is quicker than the buckets. False if it would not pay, or there is no memory for it. */
static inline bool find_among_few(const pe_vocabulary *shared, const pe_keys *keys, int64_t first,
                                  int64_t count, int64_t absent, int64_t *rows) {
    const pe_vocabulary vocabulary = *shared;
    if (!vocabulary.count || vocabulary.count > KEYS_IN_CACHE ||
        count < max64(vocabulary.count * LOOKUPS_FOR_EACH, PE_HASH_BLOCK))
        return false;
    const int shift = __builtin_clzll(vocabulary.count * SLOTS_FOR_EACH - 1);
    const few_keys few = {calloc((UINT64_MAX >> shift) + 1, sizeof *few.entries), shift};
    if (!few.entries) return false;
    for (int64_t row = 0; row < vocabulary.count; row++) {
        uint16_t *entry = slot_among(few, id_of_row(&vocabulary, row));
        *entry = *entry ? SHARED_SLOT : row + 1;
    }
    if (vocabulary.has_strings) {
        const pe_strings source = *keys->strings;
        const word_pair secrets = secrets_of(vocabulary.hash.seed);
        for (int64_t i = 0; i < count; i++) {
            const pe_string string = string_at(&source, first + i);
            const int64_t row = entry_among(few, &vocabulary, hash_string(secrets, string)) - 1;
            const bool found = row >= 0 && strings_equal(string, stored_string(&vocabulary, row));
            rows[i] = found ? row : absent;
        }
    }
    for (int64_t i = 0; !vocabulary.has_strings && i < count; i++) {
        if (i % PE_HASH_BLOCK == 0)
            read_ints(&keys->integers, first + i, min64(PE_HASH_BLOCK, count - i), rows + i);
        const int64_t row = max64(entry_among(few, &vocabulary, rows[i]), 1) - 1;
        const int64_t is_other = -(int64_t)(vocabulary.words[row] != rows[i]);
        rows[i] = (row & ~is_other) | (absent & is_other); /* a branch would be mispredicted */
    }
    free(few.entries);
    return true;
}

/* Writes the rows of `count` keys from `first` on, with `absent` for those that have none. */
static inline void find_keys(const pe_vocabulary *vocabulary, const pe_keys *keys, int64_t first,
                             int64_t count, int64_t absent, int64_t *rows) {
    if (find_among_few(vocabulary, keys, first, count, absent, rows)) return;
    uint64_t ids[PE_HASH_BLOCK];
    for (int64_t at = 0, size; at < count; at += size) {
        size = block_of(vocabulary, count - at);
        if (vocabulary->count) /* an empty one has no kind of key yet */
            find_block(vocabulary, keys, first + at, size, ids, rows + at);
        else
            memset(rows + at, -1, size * sizeof *rows);
        if (absent != -1)
            for (int64_t i = at; i < at + size; i++) rows[i] = rows[i] < 0 ? absent : rows[i];
    }
}

static inline bool has_room(const pe_vocabulary *vocabulary, int64_t length) {
    const int64_t count = vocabulary->count;
    if (count >= vocabulary->capacity || count >= room_in(vocabulary->hash.num_buckets))
        return false;
    return !vocabulary->has_strings ||
           length <= vocabulary->text_capacity - vocabulary->words[count];
}

static inline pe_keys_status add_key(pe_vocabulary *vocabulary, uint64_t id, pe_string string,
                                     int64_t *row) {
    const int64_t count = vocabulary->count;
    const uint32_t entry = has_room(vocabulary, string.length)
                               ? add_entry(&vocabulary->hash, id, (uint32_t)(count + 1))
                               : find_entry(&vocabulary->hash, id);
    if (!entry) return has_room(vocabulary, string.length) ? PE_KEYS_COLLIDE : PE_KEYS_NEED_ROOM;
    *row = (int64_t)entry - 1;
    if (*row < count) {
        const bool same =
            !vocabulary->has_strings || strings_equal(string, stored_string(vocabulary, *row));
        return same ? PE_KEYS_DONE : PE_KEYS_COLLIDE;
    }
    if (vocabulary->has_strings) {
        memcpy(vocabulary->text + vocabulary->words[count], string.bytes, string.length);
        vocabulary->words[count + 1] = vocabulary->words[count] + string.length;
    } else {
        vocabulary->words[count] = (int64_t)id;
    }
    vocabulary->count++;
    return PE_KEYS_DONE;
}

static inline bool has_absent(const int64_t *rows, int64_t count) {
    int64_t signs = 0;
    for (int64_t i = 0; i < count; i++) signs |= rows[i];
    return signs < 0;
}

/* Adds the unseen keys from `*position` on and writes the rows of all, or stops at a key that
   cannot go in. The vocabulary must be one that this process built. */
static inline pe_keys_status add_keys(pe_vocabulary *vocabulary, const pe_keys *keys,
                                      int64_t *position, int64_t *rows) {
    uint64_t ids[PE_HASH_BLOCK];
    /* A stop wastes the rest of a block, so blocks start small. */
    for (int64_t at = *position, count = 4, known = 0; at < keys->count; at += count) {
        /* After a run of known keys, as long a run is likely to follow. */
        count = known < LOOKUPS_FOR_EACH * PE_HASH_BLOCK ? count : min64(known, keys->count - at);
        if (count > PE_HASH_BLOCK && find_among_few(vocabulary, keys, at, count, -1, rows + at)) {
            known = has_absent(rows + at, count) ? 0 : known + count;
            if (known) continue;
        }
        count = min64(2 * count, block_of(vocabulary, keys->count - at));
        find_block(vocabulary, keys, at, count, ids, rows + at);
        known += count;
        for (int i = 0; i < count; i++) {
            if (rows[at + i] >= 0) continue;
            known = 0;
            const pe_string string =
                vocabulary->has_strings ? string_at(keys->strings, at + i) : (pe_string){NULL, 0};
            const pe_keys_status status = add_key(vocabulary, ids[i], string, rows + at + i);
            if (status) return *position = at + i, status;
        }
    }
    return PE_KEYS_DONE;
}

/* Fills empty buckets from those of a table with the same seed, without reading any text. */
static inline pe_keys_status move_entries(const pe_id_hash *from, const pe_id_hash *to) {
    for (const pe_bucket *old = from->buckets; old < from->buckets + from->num_buckets; old++)
        for (int slot = 0; slot < PE_BUCKET_SLOTS && old->entries[slot]; slot++)
            if (!add_entry(to, old->ids[slot], old->entries[slot])) return PE_KEYS_COLLIDE;
    return PE_KEYS_DONE;
}

/* Fills empty buckets from the stored keys, whose offsets must be sound. `twins` gets the two
   rows of a repeated key. */
static inline pe_keys_status hash_stored_keys(const pe_vocabulary *vocabulary, int64_t twins[2]) {
    const pe_id_hash table = vocabulary->hash;
    uint64_t ids[PE_HASH_BLOCK];
    for (int64_t at = 0, count; at < vocabulary->count; at += count) {
        count = block_of(vocabulary, vocabulary->count - at);
        for (int i = 0; i < count; i++) {
            ids[i] = id_of_row(vocabulary, at + i);
            prefetch_id(&table, ids[i]);
        }
        for (int64_t row = at; row < at + count; row++) {
            const int64_t entry = add_entry(&table, ids[row - at], (uint32_t)(row + 1));
            if (entry == row + 1) continue;
            if (!entry) return PE_KEYS_COLLIDE;
            twins[0] = entry - 1, twins[1] = row;
            const bool same =
                !vocabulary->has_strings ||
                strings_equal(stored_string(vocabulary, row), stored_string(vocabulary, entry - 1));
            return same ? PE_KEY_REPEATED : PE_KEYS_COLLIDE;
        }
    }
    return PE_KEYS_DONE;
}
