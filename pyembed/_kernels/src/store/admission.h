/* Notes that keys have come, and says which of the unseen ones have come often enough.

   Their counts are in a table of fixed size, in which a key that has not come for long gives way
   to a new one. A key is so admitted late at worst, and never early. */
#pragma once

#include "store/writes.h"

enum { WAITING_BUCKETS = 1 << 17, WAITING_IN_BUCKET = 8, PE_MAX_MIN_COUNT = 0xffff };

typedef struct {
    pe_key_list keys;
    int64_t min_count;
    int64_t *ids; /* for each key; the first num_ready become the positions of those to admit */
    int64_t num_ready, num_known; /* the second counts distinct keys, if there is a capacity */
} pe_arrivals;

PE_INLINE uint64_t *waiting_bucket(const pe_store *store, uint64_t hash) {
    return store->waiting + hash % WAITING_BUCKETS * WAITING_IN_BUCKET;
}

/* An entry is the hash, with a count in place of the bits that chose its bucket. */
static bool has_come_enough(const pe_store *store, uint64_t hash, int64_t min_count) {
    uint64_t *bucket = waiting_bucket(store, hash);
    const uint64_t name = hash & ~(uint64_t)PE_MAX_MIN_COUNT;
    int at = 0;
    while (at < WAITING_IN_BUCKET - 1 && (bucket[at] ^ name) > PE_MAX_MIN_COUNT) at++;
    const int64_t count = ((bucket[at] ^ name) > PE_MAX_MIN_COUNT ? 0 : bucket[at] ^ name) + 1;
    if (count >= min_count) {
        memmove(bucket + at, bucket + at + 1, (WAITING_IN_BUCKET - 1 - at) * sizeof *bucket);
        bucket[WAITING_IN_BUCKET - 1] = 0;
        return true;
    }
    memmove(bucket + 1, bucket, at * sizeof *bucket);
    bucket[0] = name | count;
    return false;
}

static pe_store_status greet_in_turn(pe_store *store, pe_arrivals *arrivals) {
    const pe_key_list *keys = &arrivals->keys;
    const bool counts = arrivals->min_count > 1;
    const size_t size = WAITING_BUCKETS * WAITING_IN_BUCKET * sizeof *store->waiting;
    if (!can_hold(store->current->kind, keys->text ? PE_STRING_KEYS : PE_SMALL_KEYS))
        return PE_OTHER_KEY_KIND;
    if (counts && !store->waiting &&
        !(store->waiting = reserve_region(&store->waiting_region, size, false)))
        return PE_STORE_NO_MEMORY;
    pe_generation *arrays = generation_of(store);
    int64_t *ids = arrivals->ids;
    find_ids(store->current, keys, ids);
    tick(store);
    for (int64_t i = 0; i < keys->count; i++) {
        const int64_t later = min64(i + CHANGES_AHEAD, keys->count - 1), id = ids[i];
        if (ids[later] >= 0) {
            __builtin_prefetch(arrays->heads + ids[later]);
            if (store->capacity) __builtin_prefetch(arrays->last_used + ids[later], 1);
        } else if (counts) {
            __builtin_prefetch(waiting_bucket(store, pe_lasting_hash(keys, later)), 1);
        }
        if (has_row(arrays, id)) {
            arrivals->num_known += store->capacity && arrays->last_used[id] != store->clock;
            note_use(store, arrays, id);
        } else if (!counts ||
                   has_come_enough(store, pe_lasting_hash(keys, i), arrivals->min_count)) {
            ids[arrivals->num_ready++] = i;
        }
    }
    return PE_STORED;
}

static inline pe_store_status pe_greet(pe_store *store, pe_arrivals *arrivals) {
    pe_ticket ticket = {.queue = &store->queue};
    pe_start_turn(&ticket, 1, true);
    const pe_store_status status = greet_in_turn(store, arrivals);
    pe_end_turn(&ticket, 1, true);
    return status;
}
