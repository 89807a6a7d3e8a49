/* Takes an id to a row number: as it is, through a dense array, or through a hash map. */
#pragma once

#include "lookup/ids.h"
#include "simd/prefetch.h"

/* Linear probing, at most half full. The seed is random, so nobody can pick ids that collide. */
PE_INLINE uint64_t home_slot(const pe_map *map, int64_t id) {
    uint64_t mixed = ((uint64_t)id ^ map->seed) * 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93u;
    return (mixed ^ mixed >> 32) & (map->count - 1);
}

/* The slot that holds `id`, or else the empty one where it would go. */
PE_INLINE uint64_t find_slot(const pe_map *map, int64_t id) {
    const pe_slot *slots = map->entries;
    uint64_t at = home_slot(map, id);
    while (slots[at].id != id && slots[at].id != -1) at = (at + 1) & (map->count - 1);
    return at;
}

enum { MISSING = -1, OUT_OF_RANGE = -2 };

/* The row is yet to be checked against the table. */
PE_INLINE int64_t mapped_row(pe_map_kind kind, const pe_map *map, int64_t id) {
    if (kind == PE_NO_MAP) return id < 0 ? OUT_OF_RANGE : id;
    if (kind == PE_HASHED) return ((const pe_slot *)map->entries)[find_slot(map, id)].row;
    if ((uint64_t)id >= (uint64_t)map->count) return OUT_OF_RANGE;
    return pin(kind == PE_DENSE_I32 ? ((const int32_t *)map->entries)[id]
                                    : ((const int64_t *)map->entries)[id]);
}

PE_INLINE void prefetch_mapping(pe_map_kind kind, const pe_map *map, int64_t id) {
    const uint64_t entries = (uintptr_t)map->entries;
    if (kind == PE_HASHED) prefetch(TO_L2, entries + home_slot(map, id) * sizeof(pe_slot));
    if (kind == PE_DENSE_I32) prefetch(TO_L2, entries + (uint64_t)id * 4);
    if (kind == PE_DENSE_I64) prefetch(TO_L2, entries + (uint64_t)id * 8);
}
