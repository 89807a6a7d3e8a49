/* The hash map from sparse ids to rows: linear probing, at most half full. */
#ifndef PE_ID_MAP_H
#define PE_ID_MAP_H

#include "compiler.h"

/* The seed is random, so nobody can pick ids that collide. */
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

#endif
