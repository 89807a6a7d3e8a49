/* Turns ids into checked row addresses, some way ahead of the kernels that read the rows.

   Index types, remapping, padding and bad-index policies all end here. A kernel sees addresses
   alone, so it can prefetch past the end of a bag or a table without knowing of either. */
#ifndef PE_STAGE_H
#define PE_STAGE_H

#include "id_map.h"
#include "numbers.h"
#include "prefetch.h"
#include "vec.h"

enum {
    PIECE = 1024, /* the most rows that a kernel takes at once */
    STAGE_ROWS = 2 * PIECE,
    STAGE_STEP = 16, /* filling whole steps keeps the vector stores aligned */
    IDS_AHEAD = 128,
    MAP_AHEAD = 32,
};

/* A row's address, or negative for a skipped row: no address at all, so it is free to prefetch. */
typedef int64_t row_address;
#define SKIPPED INT64_MIN

PE_INLINE const uint8_t *row_at(row_address row) { return (const uint8_t *)(uintptr_t)row; }

typedef struct {
    row_address rows[STAGE_ROWS];
    int64_t ids[STAGE_ROWS];
    const pe_lookup *job;
    int64_t base, filled, end; /* positions in the ids: of rows[0], of the next to do, the last */
    int64_t feature;           /* the one that `filled` lies in, or an earlier one */
    int64_t bad_ids, counted;  /* bad ids before `counted` are in the tally already */
    bool cold;
} stage;

typedef uint64_t wide_ids __attribute__((vector_size(VEC_BYTES)));

enum { ID_LANES = LANES / 2 };

/* Returns a vector with a top bit set if an id names no row. */
PE_INLINE wide_ids address_vector(pe_type type, const pe_rows *table, int64_t padding,
                                  const uint8_t *ids, row_address *rows) {
    /* Zero-extended, a negative int32 is past the last row. */
    const bytes raw = type == PE_I64 ? (bytes)vec_load(ids) : u64_from_u32(whole_chunk(ids));
    const wide_ids id = (wide_ids)bytes_pin(raw);
    wide_ids row = (wide_ids)u64_multiply_u32((bytes)id, (bytes){0} + table->stride);
    row += (uintptr_t)table->data;
    if (padding >= 0) row |= (wide_ids)(id == (uint64_t)padding) & (uint64_t)SKIPPED;
    memcpy(rows, &row, sizeof row);
    return id | ((uint64_t)(table->count - 1) - id);
}

/* The usual case: at least a vector of contiguous ids, with no map. False if one names no row. */
PE_INLINE bool address_all(pe_type type, const pe_rows *table_in, int64_t padding,
                           const uint8_t *ids, int64_t count, row_address *rows) {
    const pe_rows table = *table_in;
    const int size = size_of(type), per_line = LINE / size;
    const int64_t last = count - ID_LANES;
    wide_ids outside = {0};
    int64_t i = 0;
    for (; i + per_line <= count; i += per_line) {
        prefetch(NEAR, (uintptr_t)ids + (i + IDS_AHEAD) * size);
        PE_UNROLL for (int k = 0; k < per_line; k += ID_LANES) outside |=
            address_vector(type, &table, padding, ids + (i + k) * size, rows + i + k);
    }
    for (; i < count; i += ID_LANES) {
        const int64_t at = min64(i, last);
        outside |= address_vector(type, &table, padding, ids + at * size, rows + at);
    }
    return ivec_least((ivec)(outside & (uint64_t)SKIPPED)) == 0;
}

enum { PRUNED = -1, NO_SUCH_ID = -2 };

PE_INLINE int64_t mapped_row(pe_map_kind kind, const pe_map *map, int64_t id) {
    if (kind == PE_NO_MAP) return id < 0 ? NO_SUCH_ID : id;
    if (kind == PE_HASHED) return ((const pe_slot *)map->entries)[find_slot(map, id)].row;
    if ((uint64_t)id >= (uint64_t)map->count) return NO_SUCH_ID;
    return pin(kind == PE_DENSE_I32 ? ((const int32_t *)map->entries)[id]
                                    : ((const int64_t *)map->entries)[id]);
}

PE_INLINE void prefetch_mapping(pe_map_kind kind, const pe_map *map, int64_t id) {
    const uint64_t entries = (uintptr_t)map->entries;
    if (kind == PE_HASHED) prefetch(FAR, entries + home_slot(map, id) * sizeof(pe_slot));
    if (kind == PE_DENSE_I32) prefetch(FAR, entries + (uint64_t)id * 4);
    if (kind == PE_DENSE_I64) prefetch(FAR, entries + (uint64_t)id * 8);
}

PE_INLINE pe_status address_each(pe_map_kind kind, stage *s, const pe_feature *feature,
                                 int64_t count, row_address *rows) {
    const pe_lookup *job = s->job;
    const int64_t *ids = s->ids;
    const pe_rows table = feature->rows;
    const pe_map map = feature->map;
    const int64_t padding = job->padding;
    const bool prunes = job->policy != PE_STRICT && job->ids.type != PE_U64;
    for (int64_t i = 0; i < min64(count, MAP_AHEAD); i++) prefetch_mapping(kind, &map, ids[i]);
    for (int64_t i = 0; i < count; i++) {
        if (i + MAP_AHEAD < count) prefetch_mapping(kind, &map, ids[i + MAP_AHEAD]);
        const int64_t id = ids[i];
        int64_t row = id == -1 && prunes ? PRUNED : mapped_row(kind, &map, id);
        if (rarely(row < PRUNED || row >= table.count)) {
            if (job->policy <= PE_RAISE) return PE_BAD_INDEX;
            s->bad_ids += s->filled + i >= s->counted;
            row = job->policy == PE_ROW0 ? mapped_row(kind, &map, 0) : PRUNED;
            if (row >= table.count) row = PRUNED;
        }
        const row_address address = (uintptr_t)table.data + (uint64_t)row * table.stride;
        rows[i] = ((row < 0) | (row == padding)) ? SKIPPED : address;
    }
    return PE_OK;
}

PE_INLINE pe_status address_rows(stage *s, const pe_feature *feature, int64_t count,
                                 row_address *rows) {
    const pe_rows *table = &feature->rows;
    const pe_vector *ids = &s->job->ids;
    const int64_t padding = s->job->padding;
    const bool fits_31_bits = !((table->count | table->stride) >> 31);
    if (feature->map.kind == PE_NO_MAP && fits_31_bits && count >= LANES / 2) {
        const uint8_t *first = ids->data + s->filled * ids->stride;
        if (is_plain(ids, PE_I64) && address_all(PE_I64, table, padding, first, count, rows))
            return PE_OK;
        if (is_plain(ids, PE_I32) && address_all(PE_I32, table, padding, first, count, rows))
            return PE_OK;
    }
    if (count == 1)
        s->ids[0] = int_at(ids, s->filled);
    else
        read_ints(ids, s->filled, count, s->ids);
    switch (feature->map.kind) {
    case PE_DENSE_I32: return address_each(PE_DENSE_I32, s, feature, count, rows);
    case PE_DENSE_I64: return address_each(PE_DENSE_I64, s, feature, count, rows);
    case PE_HASHED: return address_each(PE_HASHED, s, feature, count, rows);
    default: return address_each(PE_NO_MAP, s, feature, count, rows);
    }
}

/* Asks for the next `count` numbers, which the hardware would fetch too late among the rows. */
PE_INLINE void prefetch_numbers(const pe_vector *numbers, int64_t at, int64_t count) {
    if (numbers->run || numbers->stride <= 0 || numbers->stride > 8) return;
    const uint64_t from = (uintptr_t)numbers->data + at * numbers->stride;
    const int64_t length = min64(count, numbers->count - at) * numbers->stride;
    for (int64_t done = 0; done < length; done += LINE) prefetch(FAR, from + done);
}

PE_INLINE void stage_start(stage *s, const pe_lookup *job, int64_t feature, span positions) {
    s->job = job;
    s->feature = feature;
    s->base = s->filled = positions.begin;
    s->end = positions.end;
    s->bad_ids = s->counted = 0;
    s->cold = job->residence != PE_IN_L2;
}

PE_INLINE void stage_rewind(stage *s, int64_t feature, int64_t position) {
    s->counted = max64(s->counted, s->filled);
    s->feature = feature;
    s->base = s->filled = position;
}

PE_NOINLINE pe_status stage_fill(stage *s, int64_t begin, int64_t goal) {
    const pe_lookup *job = s->job;
    if (goal - s->base > STAGE_ROWS) {
        begin = max64(begin & -STAGE_STEP, s->base);
        memmove(s->rows, s->rows + (begin - s->base), (s->filled - begin) * sizeof(row_address));
        s->base = begin;
    }
    const int64_t first = s->filled, stop = min64(goal, s->end);
    if (first < stop) {
        if (job->residence != PE_IN_L2 && job->core != PE_DEEP_L1)
            prefetch_numbers(&job->ids, stop, stop - first);
        if (job->weights.data) prefetch_numbers(&job->weights, first, stop - first);
    }
    while (s->filled < stop) {
        while (job->starts[s->feature + 1].position <= s->filled) s->feature++;
        const pe_feature *feature = &job->features[s->feature];
        const int64_t count = min64(stop, job->starts[s->feature + 1].position) - s->filled;
        row_address *rows = s->rows + (s->filled - s->base);
        const pe_status status = address_rows(s, feature, count, rows);
        if (status) return status;
        if (s->cold) {
            /* No kernel has looked ahead to the first rows. */
            const int64_t bytes = feature->rows.row_bytes;
            const int64_t unseen =
                min64(count, rows_ahead(reach_of(job), bytes) - (s->filled - first));
            for (int64_t i = 0; i < unseen; i++) prefetch_row(reach_of(job), rows[i], bytes);
        }
        s->filled += count;
    }
    for (int64_t at = s->filled; at < goal; at++) s->rows[at - s->base] = SKIPPED;
    s->filled = goal;
    s->cold = false;
    return PE_OK;
}

/* The rows from `begin` on: `count` of them, at most PIECE, and MAX_AHEAD more to prefetch.
   Calls must move forward without gaps. */
PE_INLINE pe_status stage_rows(stage *s, int64_t begin, int64_t count, const row_address **rows) {
    pe_status status = PE_OK;
    const int64_t needed = begin + count + MAX_AHEAD;
    if (needed > s->filled) {
        const int64_t worthwhile = min64(s->filled + 64, s->end + MAX_AHEAD);
        status = stage_fill(s, begin, max64(ceil_div(needed, STAGE_STEP) * STAGE_STEP, worthwhile));
    }
    *rows = s->rows + (begin - s->base);
    return status;
}

PE_INLINE void stage_report(const stage *s) {
    if (s->bad_ids) __atomic_fetch_add(s->job->bad_ids, s->bad_ids, __ATOMIC_RELAXED);
}

#endif
