/* The writer's side of a store's keys: their words, and a hash table that can lose entries.

   A removed key keeps its id and its entry until no view can see its row. A reader may pair a
   bucket's old key with its new entry, or the reverse; both ids are then without a row for it. */
#pragma once

#include "store/store.h"

enum {
    WORTH_HUGE_PAGES = 4 << 20,
    ADDED_FOR_EACH_BUCKET = 16, /* by then, its marks of keys that were sent on slow searches */
};

/* What the hash table knows an id's key by. */
PE_INLINE uint64_t hash_of_id(const pe_view *view, int64_t id) {
    const pe_generation *arrays = view->generation;
    if (view->kind != PE_STRING_KEYS) return arrays->words[id];
    return hash_string(secrets_of(view->keys.hash.seed),
                       string_in(arrays->text, arrays->words[id]));
}

static void store_string(pe_generation *arrays, int64_t id, pe_string string) {
    arrays->words[id] = (uint64_t)arrays->text_bytes << PE_KEY_LENGTH_BITS | string.length;
    memcpy(arrays->text + arrays->text_bytes, string.bytes, string.length);
    arrays->text_bytes += string.length;
}

static void store_key(pe_generation *arrays, int64_t id, const pe_key_list *keys, int64_t at) {
    if (keys->text)
        store_string(arrays, id, listed_string(keys, at));
    else
        arrays->words[id] = keys->words[at];
}

PE_INLINE bool is_key_of(const pe_generation *arrays, int64_t id, const pe_key_list *keys,
                         int64_t at) {
    return !keys->text ||
           strings_equal(listed_string(keys, at), string_in(arrays->text, arrays->words[id]));
}

/* The id of each key, with a row or without, or -1. */
static void find_ids(const pe_view *view, const pe_key_list *keys, int64_t *ids) {
    enum { BLOCK = 128 };
    const pe_generation *arrays = view->generation;
    uint64_t hashes[BLOCK];
    uint32_t entries[BLOCK];
    for (int64_t first = 0; first < keys->count; first += BLOCK, ids += BLOCK) {
        const int count = min64(BLOCK, keys->count - first);
        for (int i = 0; i < count; i++)
            hashes[i] = hash_of_listed(keys, first + i, view->keys.hash.seed);
        find_entries(&view->keys.hash, hashes, count, entries);
        for (int i = 0; i < count; i++) ids[i] = (int64_t)entries[i] - 1;
        if (!keys->text) continue;
        for (int i = 0; i < count; i++) __builtin_prefetch(arrays->words + max64(ids[i], 0));
        for (int i = 0; i < count; i++)
            __builtin_prefetch(string_in(arrays->text, arrays->words[max64(ids[i], 0)]).bytes);
        for (int i = 0; i < count; i++)
            if (ids[i] >= 0 && !is_key_of(arrays, ids[i], keys, first + i)) ids[i] = -1;
    }
}

/* For a key that the table lacks. It takes the first empty place, so that no stale copy of the key
   comes before it. False if too many keys collide. */
static bool insert_entry(const pe_id_hash *table, uint64_t key, uint32_t entry) {
    const uint64_t hash = hash_id(table->seed, key);
    pe_bucket *bucket = home_bucket(table, hash);
    for (int probe = 0; probe < PE_MAX_PROBES; probe++, bucket = next_bucket(table, bucket)) {
        unsigned empty = 0;
        for (int at = 0; at < PE_BUCKET_SLOTS; at++) empty |= !bucket->entries[at] << at;
        if (empty) {
            __atomic_store_n(&bucket->ids[__builtin_ctz(empty)], key, __ATOMIC_RELAXED);
            __atomic_store_n(&bucket->entries[__builtin_ctz(empty)], entry, __ATOMIC_RELAXED);
            return true;
        }
        __atomic_store_n(&bucket->passed, bucket->passed | 1u << (hash & 31), __ATOMIC_RELAXED);
    }
    return false;
}

static void forget_key(pe_store *store, uint32_t id) {
    const pe_id_hash *table = &store->current->keys.hash;
    pe_generation *arrays = generation_of(store);
    pe_bucket *bucket = home_bucket(table, hash_id(table->seed, hash_of_id(store->current, id)));
    for (;; bucket = next_bucket(table, bucket)) {
        unsigned matches = 0;
        for (int at = 0; at < PE_BUCKET_SLOTS; at++)
            matches |= (bucket->entries[at] == id + 1) << at;
        if (!matches) continue;
        __atomic_store_n(&bucket->entries[__builtin_ctz(matches)], 0, __ATOMIC_RELAXED);
        break;
    }
    arrays->free_ids[arrays->num_free_ids++] = id;
    if (store->current->kind == PE_STRING_KEYS)
        arrays->dead_text_bytes += string_in(arrays->text, arrays->words[id]).length;
    store->num_hashed--;
}

/* Gives an id, without a row as yet, to each key whose id is -1. False if two keys collide. */
static bool add_missing_keys(pe_store *store, const pe_key_list *keys, int64_t *ids) {
    enum { AHEAD = 16 };
    const pe_id_hash *table = &store->current->keys.hash;
    pe_generation *arrays = generation_of(store);
    for (int64_t i = 0; i < keys->count; i++) {
        if (i + AHEAD < keys->count && ids[i + AHEAD] < 0)
            prefetch_id(table, hash_of_listed(keys, i + AHEAD, table->seed));
        if (ids[i] >= 0) continue;
        const uint64_t key = hash_of_listed(keys, i, table->seed);
        if ((ids[i] = (int64_t)find_entry(table, key) - 1) >= 0) {
            if (is_key_of(arrays, ids[i], keys, i)) continue;
            return false;
        }
        if (arrays->num_free_ids >= AHEAD) {
            __builtin_prefetch(arrays->words + arrays->free_ids[arrays->num_free_ids - AHEAD], 1);
        }
        if (arrays->num_free_ids) {
            ids[i] = arrays->free_ids[--arrays->num_free_ids];
        } else {
            ids[i] = arrays->num_ids++;
            arrays->heads[ids[i]] = head_of(0, ids[i], PE_NO_SLOT);
        }
        store_key(arrays, ids[i], keys, i);
        if (!insert_entry(table, key, ids[i] + 1)) return false;
        store->num_hashed++, store->num_added++;
    }
    return true;
}

/* Gives the draft an empty hash table for this many keys. */
static bool draft_buckets(pe_view *draft, int64_t num_keys, uint64_t seed) {
    /* A fuller table makes up for the text of removed strings, which stays a while. */
    if (draft->kind == PE_STRING_KEYS) num_keys -= num_keys / 10;
    const int64_t count = buckets_for(num_keys), size = count * sizeof(pe_bucket);
    if (!(draft->buckets = calloc(1, sizeof(pe_buckets)))) return false;
    pe_bucket *start = reserve_region(&draft->buckets->region, size, size >= WORTH_HUGE_PAGES);
    draft->keys.hash = (pe_id_hash){start, count, seed};
    if (!start) free_buckets(draft->buckets);
    return start;
}

PE_INLINE uint64_t another_seed(uint64_t seed) { return hash_id(seed, 3); }

/* Hashes the keys that have rows in the draft's new generation, with room for `more`. `twins`
   gets the ids of a key that is there twice. */
static pe_store_status hash_keys(pe_view *draft, int64_t more, int64_t twins[2]) {
    enum { AHEAD = 16 };
    const pe_generation *arrays = draft->generation;
    const pe_id_hash *table = &draft->keys.hash;
    for (uint64_t seed = table->seed;; seed = another_seed(seed)) {
        if (!draft_buckets(draft, draft->count + more, seed)) return PE_STORE_NO_MEMORY;
        int64_t id = 0, twin = -1;
        for (; id < arrays->num_ids; id++) {
            prefetch_id(table, hash_of_id(draft, min64(id + AHEAD, arrays->num_ids - 1)));
            if (slot_in(arrays->heads[id], id) == PE_NO_SLOT) continue;
            twin = (int64_t)add_entry(table, hash_of_id(draft, id), id + 1) - 1;
            if (twin != id) break;
        }
        if (id == arrays->num_ids) return PE_STORED;
        free_buckets(draft->buckets);
        twins[0] = twin, twins[1] = id;
        if (twin >= 0 && (draft->kind != PE_STRING_KEYS ||
                          strings_equal(string_in(arrays->text, arrays->words[twin]),
                                        string_in(arrays->text, arrays->words[id]))))
            return PE_TWIN_KEYS;
    }
}

static bool needs_rehash(const pe_store *store, int64_t more) {
    const int64_t num_buckets = store->current->keys.hash.num_buckets;
    return more && (store->num_hashed + more > room_in(num_buckets) ||
                    store->num_added > ADDED_FOR_EACH_BUCKET * num_buckets);
}

/* Publishes the same rows with a fresh hash table. False if that did not work out. */
static bool rehash(pe_store *store, int64_t more) {
    const pe_id_hash old = store->current->keys.hash;
    if (!start_draft(store) || !draft_buckets(store->draft, store->num_hashed + more, old.seed))
        return false;
    for (const pe_bucket *bucket = old.buckets; bucket < old.buckets + old.num_buckets; bucket++) {
        for (int at = 0; at < PE_BUCKET_SLOTS; at++) {
            if (!bucket->entries[at]) continue;
            if (add_entry(&store->draft->keys.hash, bucket->ids[at], bucket->entries[at])) continue;
            free_buckets(store->draft->buckets);
            return false;
        }
    }
    store->num_added = 0;
    publish(&store, 1);
    return true;
}
