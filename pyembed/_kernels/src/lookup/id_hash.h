/* The hash table from 64-bit ids to entries, for vocabularies and hashed remappings.

   A bucket is one cache line, so nearly every id costs one miss, which is prefetched. A full
   bucket sends an id on to the next. Table files store buckets: neither their layout nor the hash
   may change. Whatever the buckets hold, a search stays inside them and ends.

   One thread may add while others search. Slots fill in order and never change, so a reader finds
   every entry added before it began, and must ignore later ones. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    PE_BUCKET_SLOTS = 5,
    PE_MAX_PROBES = 256, /* by chance, one id in 10^13 needs more in a table that is 80% full */
    PE_HASH_BLOCK = 512, /* the most ids that find_entries takes */
    PE_HASH_AHEAD = 32,
};

typedef struct {
    uint64_t ids[PE_BUCKET_SLOTS];
    uint32_t entries[PE_BUCKET_SLOTS]; /* 0 in an empty slot */
    uint32_t passed;                   /* a bit, chosen by its hash, for each id that was sent on */
} pe_bucket;

typedef struct {
    pe_bucket *buckets;
    uint64_t num_buckets; /* at least 1, and below 2^32 */
    uint64_t seed;        /* 0, until ids collide as only chosen ones do */
} pe_id_hash;

/* A new table is 60% full, which takes 21.3 bytes an id, and has room until it is 80% full. */
static inline int64_t buckets_for(int64_t num_ids) { return num_ids / 3 + 1; }
static inline int64_t room_in(int64_t num_buckets) { return num_buckets * 4; }

/* Every bit of the id reaches every bit of the hash, so strides and runs spread evenly. */
static inline uint64_t hash_id(uint64_t seed, uint64_t id) {
    uint64_t mixed = id ^ seed;
    mixed = (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93u;
    return mixed ^ mixed >> 32;
}

static inline pe_bucket *home_bucket(const pe_id_hash *table, uint64_t hash) {
    return table->buckets + ((hash >> 32) * table->num_buckets >> 32);
}

static inline pe_bucket *next_bucket(const pe_id_hash *table, pe_bucket *bucket) {
    return bucket + 1 == table->buckets + table->num_buckets ? table->buckets : bucket + 1;
}

static inline void prefetch_id(const pe_id_hash *table, uint64_t id) {
    __builtin_prefetch(home_bucket(table, hash_id(table->seed, id)));
}

static inline uint32_t may_have_passed(const pe_bucket *bucket, uint64_t hash) {
    return __atomic_load_n(&bucket->passed, __ATOMIC_RELAXED) >> (hash & 31) & 1;
}

/* The first match wins, since the empty slots after it match the id 0. */
static inline uint32_t entry_in(const pe_bucket *bucket, uint64_t id) {
    uint32_t found = 0;
#pragma GCC unroll 5
    for (int slot = PE_BUCKET_SLOTS - 1; slot >= 0; slot--) {
        const uint32_t entry = __atomic_load_n(&bucket->entries[slot], __ATOMIC_RELAXED);
        found = __atomic_load_n(&bucket->ids[slot], __ATOMIC_RELAXED) == id ? entry : found;
        __asm__("" : "+r"(found)); /* keeps the choice from becoming an unpredictable branch */
    }
    return found;
}

/* The id's entry, or 0. */
static inline uint32_t find_entry(const pe_id_hash *table, uint64_t id) {
    const uint64_t hash = hash_id(table->seed, id);
    pe_bucket *bucket = home_bucket(table, hash);
    for (int probe = 0; probe < PE_MAX_PROBES; probe++, bucket = next_bucket(table, bucket)) {
        const uint32_t entry = entry_in(bucket, id);
        if (entry || !may_have_passed(bucket, hash)) return entry;
    }
    return 0;
}

/* find_entry for up to PE_HASH_BLOCK ids, with their cache misses overlapped. */
static inline void find_entries(const pe_id_hash *shared, const uint64_t *ids, int count,
                                uint32_t *entries) {
    const pe_id_hash table = *shared;
    uint64_t hashes[PE_HASH_BLOCK];
    uint16_t sent_on[PE_HASH_BLOCK];
    int num_sent_on = 0;
    for (int ahead = 0; ahead < count && ahead < PE_HASH_AHEAD; ahead++)
        __builtin_prefetch(home_bucket(&table, hashes[ahead] = hash_id(table.seed, ids[ahead])));
    for (int i = 0, ahead = PE_HASH_AHEAD; i < count; i++, ahead++) {
        if (ahead < count) {
            hashes[ahead] = hash_id(table.seed, ids[ahead]);
            __builtin_prefetch(home_bucket(&table, hashes[ahead]));
        }
        const pe_bucket *bucket = home_bucket(&table, hashes[i]);
        const uint32_t entry = entry_in(bucket, ids[i]);
        const uint32_t goes_on = (entry == 0) & may_have_passed(bucket, hashes[i]);
        entries[i] = entry;
        sent_on[num_sent_on] = (uint16_t)i;
        num_sent_on += goes_on;
        __builtin_prefetch(bucket + goes_on);
    }
    for (int k = 0; k < num_sent_on; k++) entries[sent_on[k]] = find_entry(&table, ids[sent_on[k]]);
}

/* Makes each entry `numbers[entry - 1] + 1`, which may be 0. No id can be added afterwards. */
static inline void renumber_entries(const pe_id_hash *table, const int64_t *numbers) {
    for (uint64_t bucket = 0; bucket < table->num_buckets; bucket++) {
        uint32_t *entries = table->buckets[bucket].entries;
        for (int slot = 0; slot < PE_BUCKET_SLOTS && entries[slot]; slot++)
            entries[slot] = (uint32_t)(numbers[entries[slot] - 1] + 1);
    }
}

/* Gives the id `entry`, which is not 0, unless it has one. Returns the entry that it has then,
   or 0 if too many ids collide: the table must then be built again with another seed. */
static inline uint32_t add_entry(const pe_id_hash *table, uint64_t id, uint32_t entry) {
    const uint64_t hash = hash_id(table->seed, id);
    pe_bucket *bucket = home_bucket(table, hash);
    for (int probe = 0; probe < PE_MAX_PROBES; probe++, bucket = next_bucket(table, bucket)) {
        const uint32_t found = entry_in(bucket, id);
        if (found) return found;
        int used = 0;
        for (int slot = 0; slot < PE_BUCKET_SLOTS; slot++) used += bucket->entries[slot] != 0;
        if (used < PE_BUCKET_SLOTS) {
            __atomic_store_n(&bucket->ids[used], id, __ATOMIC_RELAXED);
            __atomic_store_n(&bucket->entries[used], entry, __ATOMIC_RELAXED);
            return entry;
        }
        __atomic_store_n(&bucket->passed, bucket->passed | 1u << (hash & 31), __ATOMIC_RELAXED);
    }
    return 0;
}
