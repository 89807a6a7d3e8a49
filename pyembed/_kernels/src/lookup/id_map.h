/* Takes an id to a row number: as it is, through a dense array, or through a hash map. */
#pragma once

#include "lookup/ids.h"
#include "simd/prefetch.h"

enum { MISSING = -1, OUT_OF_RANGE = -2 };

/* A hashed map takes two steps, so that the misses of many ids overlap. This makes ids entries. */
PE_NOINLINE void hash_ids(const pe_map *map, int64_t *ids, int64_t count) {
    uint32_t entries[PE_HASH_BLOCK];
    for (int64_t at = 0; at < count; at += PE_HASH_BLOCK) {
        const int size = (int)min64(PE_HASH_BLOCK, count - at);
        find_entries(&map->hash, (const uint64_t *)ids + at, size, entries);
        for (int i = 0; i < size; i++) ids[at + i] = entries[i];
    }
}

PE_INLINE int64_t row_of_entry(const pe_map *map, int64_t entry) {
    const int64_t found = entry - 1;
    return unlikely(map->rows) && found >= 0 ? ((const int64_t *)map->rows)[found] : found;
}

/* The row is yet to be checked against the table. A hashed map wants what hash_ids made. */
PE_INLINE int64_t mapped_row(pe_map_kind kind, const pe_map *map, int64_t id) {
    if (kind == PE_NO_MAP) return id < 0 ? OUT_OF_RANGE : id;
    if (kind == PE_HASHED) return row_of_entry(map, id);
    if ((uint64_t)id >= (uint64_t)map->count) return OUT_OF_RANGE;
    return pin(kind == PE_DENSE_I32 ? ((const int32_t *)map->rows)[id]
                                    : ((const int64_t *)map->rows)[id]);
}

PE_INLINE void prefetch_mapping(pe_map_kind kind, const pe_map *map, int64_t id) {
    const uint64_t rows = (uintptr_t)map->rows;
    if (kind == PE_DENSE_I32) prefetch(TO_L2, rows + (uint64_t)id * 4);
    if (kind == PE_DENSE_I64) prefetch(TO_L2, rows + (uint64_t)id * 8);
}
