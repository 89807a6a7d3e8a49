/* Walks from ids to checked row addresses, some way ahead of the loop that reads the rows.

   Index types, remapping, padding and the policies for bad and missing ids all end here. A loop
   sees addresses alone, so it can prefetch past the end of a bag or a table without knowing of
   either. For row numbers, walk a table at address 0 with a stride of 1. */
#pragma once

#include "lookup/id_map.h"
#include "lookup/slots.h"
#include "runtime/numbers.h"
#include "simd/vec.h"

enum {
    BLOCK_ROWS = 1024, /* the most rows that a loop takes at once */
    WINDOW_ROWS = 2 * BLOCK_ROWS,
    WINDOW_STEP = 16, /* filling whole steps keeps the vector stores aligned */
    IDS_DISTANCE = 128,
    MAP_DISTANCE = 32,
};

/* A row's address, or negative for a row to skip: no address at all, so it is free to prefetch. */
typedef int64_t row_address;
#define SKIPPED INT64_MIN
#define PRUNED (INT64_MIN / 2) /* skipped too, but a mean counts it: the second bit says so */

PE_INLINE const uint8_t *row_at(row_address row) { return (const uint8_t *)(uintptr_t)row; }
PE_INLINE bool is_pruned(row_address skipped) { return (uint64_t)skipped >> 62 & 1; }

typedef struct {
    row_address rows[WINDOW_ROWS];
    int64_t ids[WINDOW_ROWS];
    const pe_ids *input;
    int64_t base, filled, end; /* positions in the ids: of rows[0], of the next to do, the last */
    pe_segment *segment;       /* the one that `filled` lies in, or an earlier one */
    int64_t counted;           /* bad and missing ids before this position are in the tallies */
    bool cold;                 /* nothing has prefetched the first rows */
} id_walk;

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
PE_INLINE bool address_all(pe_type type, const pe_feature *feature, const uint8_t *ids,
                           int64_t count, row_address *rows) {
    const pe_rows table = feature->rows;
    const int size = size_of(type), per_line = LINE / size;
    const int64_t last = count - ID_LANES, padding = feature->padding;
    wide_ids outside = {0};
    int64_t i = 0;
    for (; i + per_line <= count; i += per_line) {
        prefetch(TO_L1, (uintptr_t)ids + (i + IDS_DISTANCE) * size);
        PE_UNROLL for (int k = 0; k < per_line; k += ID_LANES) outside |=
            address_vector(type, &table, padding, ids + (i + k) * size, rows + i + k);
    }
    for (; i < count; i += ID_LANES) {
        const int64_t at = min64(i, last);
        outside |= address_vector(type, &table, padding, ids + at * size, rows + at);
    }
    return ivec_least((ivec)(outside & (uint64_t)SKIPPED)) == 0;
}

PE_INLINE row_address address_of_row(const pe_rows *table, int64_t padding, int64_t row) {
    const row_address address = (uintptr_t)table->data + (uint64_t)row * table->stride;
    return row == padding ? SKIPPED : address;
}

PE_INLINE row_address address_for_missing(const pe_feature *feature) {
    if (feature->on_missing == PE_PRUNE) return PRUNED;
    if (feature->on_missing != PE_SUBSTITUTE) return SKIPPED;
    return address_of_row(&feature->rows, feature->padding, feature->substitute);
}

PE_INLINE void add_to_tally(int64_t *tally, int64_t count) {
    if (count) __atomic_fetch_add(tally, count, __ATOMIC_RELAXED);
}

/* From the private copy of the ids. */
PE_INLINE pe_outcome address_each(pe_map_kind kind, id_walk *walk, const pe_feature *feature,
                                  int64_t count, row_address *rows) {
    const pe_rows table = feature->rows;
    const pe_map map = feature->map;
    const pe_policy policy = walk->input->policy;
    const int64_t *ids = walk->ids, padding = feature->padding;
    const int64_t first_new = walk->counted - walk->filled;
    const int64_t lowest = feature->on_missing == PE_REFUSE ? 0 : MISSING;
    const bool takes_minus_one = policy != PE_STRICT && walk->input->ids.type != PE_U64;
    const row_address for_missing = address_for_missing(feature);
    int64_t bad_ids = 0, missing_ids = 0;
    for (int64_t i = 0; i < min64(count, MAP_DISTANCE); i++) prefetch_mapping(kind, &map, ids[i]);
    for (int64_t i = 0; i < count; i++) {
        if (i + MAP_DISTANCE < count) prefetch_mapping(kind, &map, ids[i + MAP_DISTANCE]);
        int64_t row = ids[i] == -1 && takes_minus_one ? MISSING : mapped_row(kind, &map, ids[i]);
        if (unlikely(row < lowest || row >= table.count)) {
            if (row == MISSING) return (pe_outcome){PE_MISSING_ID, walk->filled + i};
            if (policy <= PE_RAISE) return (pe_outcome){PE_BAD_INDEX, walk->filled + i};
            bad_ids += i >= first_new;
            row = policy == PE_ROW0 ? mapped_row(kind, &map, 0) : MISSING;
            const bool is_counted = policy != PE_LEAVE_OUT || feature->on_missing == PE_PRUNE;
            const row_address none = is_counted ? PRUNED : SKIPPED;
            rows[i] = row < 0 || row >= table.count ? none : address_of_row(&table, padding, row);
            continue;
        }
        const row_address address = address_of_row(&table, padding, row);
        missing_ids += (row < 0) & (i >= first_new);
        rows[i] = row < 0 ? for_missing : address;
    }
    add_to_tally(&walk->segment->bad_ids, bad_ids);
    add_to_tally(&walk->segment->missing_ids, missing_ids);
    return PE_DONE;
}

PE_INLINE pe_outcome address_rows(id_walk *walk, const pe_feature *feature, int64_t count,
                                  row_address *rows) {
    const pe_vector *ids = &walk->input->ids;
    const bool fits_31_bits = !((feature->rows.count | feature->rows.stride) >> 31);
    if (feature->map.kind == PE_NO_MAP && fits_31_bits && count >= ID_LANES) {
        const uint8_t *first = ids->data + walk->filled * ids->stride;
        if (is_plain(ids, PE_I64) && address_all(PE_I64, feature, first, count, rows))
            return PE_DONE;
        if (is_plain(ids, PE_I32) && address_all(PE_I32, feature, first, count, rows))
            return PE_DONE;
    }
    if (count == 1)
        walk->ids[0] = int_at(ids, walk->filled);
    else
        read_ints(ids, walk->filled, count, walk->ids);
    switch (feature->map.kind) {
    case PE_DENSE_I32: return address_each(PE_DENSE_I32, walk, feature, count, rows);
    case PE_DENSE_I64: return address_each(PE_DENSE_I64, walk, feature, count, rows);
    case PE_HASHED:
        hash_ids(&feature->map, walk->ids, count);
        return address_each(PE_HASHED, walk, feature, count, rows);
    default: return address_each(PE_NO_MAP, walk, feature, count, rows);
    }
}

/* In a table that changes, the walk finds ids first, and this turns them into addresses. */
PE_NOINLINE void address_slots(const pe_rows *shared, int64_t count, row_address *rows) {
    const pe_rows table = *shared;
    const pe_slots slots = *table.slots;
    for (int64_t i = 0; i < min64(count, MAP_DISTANCE); i++) prefetch_head(&slots, rows[i]);
    for (int64_t i = 0; i < count; i++) {
        if (i + MAP_DISTANCE < count) prefetch_head(&slots, rows[i + MAP_DISTANCE]);
        if (rows[i] < 0) continue;
        const uint32_t slot = slot_of(&slots, rows[i]);
        rows[i] = slot == PE_NO_SLOT ? SKIPPED : address_of_row(&table, -1, slot);
    }
}

/* The hardware would fetch the next `count` numbers too late among the rows. */
PE_INLINE void prefetch_numbers(const pe_vector *numbers, int64_t at, int64_t count) {
    if (numbers->run || numbers->stride <= 0 || numbers->stride > 8) return;
    const uint64_t from = (uintptr_t)numbers->data + at * numbers->stride;
    const int64_t length = min64(count, numbers->count - at) * numbers->stride;
    for (int64_t done = 0; done < length; done += LINE) prefetch(TO_L2, from + done);
}

/* No loop has looked ahead to a walk's first rows. These come after `seen` others. */
PE_INLINE void prefetch_first_rows(const id_walk *walk, const row_address *rows, int64_t count,
                                   int64_t seen) {
    const pe_tuning *tuning = walk->input->tuning;
    const int64_t bytes = walk->segment->feature->rows.row_bytes;
    const int direct = tuning->direct_distance;
    const int distance = distance_for(direct ? direct : tuning->memory_distance, bytes);
    for (int64_t i = 0; i < min64(count, distance - seen); i++)
        prefetch_row(direct ? TO_L1 : TO_L2, rows[i], bytes);
}

/* Over the ids at `positions`, which start in this segment or a later one. */
PE_INLINE void start_walk(id_walk *walk, const pe_ids *input, int64_t segment, span positions) {
    walk->input = input;
    walk->segment = input->segments + segment;
    walk->base = walk->filled = positions.begin;
    walk->end = positions.end;
    walk->counted = 0;
    walk->cold = input->residence != PE_IN_L2;
}

PE_INLINE void rewind_walk(id_walk *walk, int64_t segment, int64_t position) {
    walk->counted = max64(walk->counted, walk->filled);
    walk->segment = walk->input->segments + segment;
    walk->base = walk->filled = position;
}

PE_NOINLINE pe_outcome fill_window(id_walk *walk, int64_t begin, int64_t goal) {
    const pe_ids *input = walk->input;
    if (goal - walk->base > WINDOW_ROWS) {
        begin = max64(begin & -WINDOW_STEP, walk->base);
        memmove(walk->rows, walk->rows + (begin - walk->base),
                (walk->filled - begin) * sizeof(row_address));
        walk->base = begin;
    }
    const int64_t first = walk->filled, stop = min64(goal, walk->end);
    if (input->residence != PE_IN_L2 && input->tuning->prefetch_ids)
        prefetch_numbers(&input->ids, stop, stop - first);
    while (walk->filled < stop) {
        while (walk->segment[1].position <= walk->filled) walk->segment++;
        const int64_t count = min64(stop, walk->segment[1].position) - walk->filled;
        row_address *rows = walk->rows + (walk->filled - walk->base);
        const pe_feature *feature = walk->segment->feature;
        pe_feature numbered;
        const pe_outcome outcome = address_rows(
            walk, unlikely(feature->rows.slots) ? by_number(feature, &numbered) : feature, count,
            rows);
        if (outcome.status) return outcome;
        if (unlikely(feature->rows.slots)) address_slots(&feature->rows, count, rows);
        if (walk->cold) prefetch_first_rows(walk, rows, count, walk->filled - first);
        walk->filled += count;
    }
    for (int64_t at = walk->filled; at < goal; at++) walk->rows[at - walk->base] = SKIPPED;
    walk->filled = goal;
    walk->cold = false;
    return PE_DONE;
}

/* The rows from `begin` on: `count` of them, at most BLOCK_ROWS, and PE_MAX_DISTANCE more to
   prefetch. Calls must move forward without gaps. */
PE_INLINE pe_outcome walk_rows(id_walk *walk, int64_t begin, int64_t count,
                               const row_address **rows) {
    pe_outcome outcome = PE_DONE;
    const int64_t needed = begin + count + PE_MAX_DISTANCE;
    if (needed > walk->filled) {
        const int64_t worthwhile = min64(walk->filled + 64, walk->end + PE_MAX_DISTANCE);
        const int64_t whole_steps = ceil_div(needed, WINDOW_STEP) * WINDOW_STEP;
        outcome = fill_window(walk, begin, max64(whole_steps, worthwhile));
    }
    *rows = walk->rows + (begin - walk->base);
    return outcome;
}
