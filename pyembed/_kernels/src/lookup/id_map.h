/* Takes an id to a row number: as it is, through a dense array, or through a hash map. */
#pragma once

#include "lookup/ids.h"
#include "simd/prefetch.h"

enum { MISSING = -1, OUT_OF_RANGE = -2 };

PE_INLINE int64_t hashed_row(const pe_map *map, int64_t id) {
    const int64_t found = (int64_t)find_entry(&map->hash, id) - 1;
    return unlikely(map->rows) && found >= 0 ? ((const int64_t *)map->rows)[found] : found;
}

/* The row is yet to be checked against the table. */
PE_INLINE int64_t mapped_row(pe_map_kind kind, const pe_map *map, int64_t id) {
    if (kind == PE_NO_MAP) return id < 0 ? OUT_OF_RANGE : id;
    if (kind == PE_HASHED) return hashed_row(map, id);
    if ((uint64_t)id >= (uint64_t)map->count) return OUT_OF_RANGE;
    return pin(kind == PE_DENSE_I32 ? ((const int32_t *)map->rows)[id]
                                    : ((const int64_t *)map->rows)[id]);
}

PE_INLINE void prefetch_mapping(pe_map_kind kind, const pe_map *map, int64_t id) {
    const uint64_t rows = (uintptr_t)map->rows;
    if (kind == PE_HASHED)
        prefetch(TO_L2, (uintptr_t)home_bucket(&map->hash, hash_id(map->hash.seed, id)));
    if (kind == PE_DENSE_I32) prefetch(TO_L2, rows + (uint64_t)id * 4);
    if (kind == PE_DENSE_I64) prefetch(TO_L2, rows + (uint64_t)id * 8);
}
