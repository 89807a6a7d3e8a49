/* What a reader can ask of the view that it has pinned, beyond finding keys and rows. */
#pragma once

#include "store/journal.h"

/* Makes a copy of a view show `count` of its rows. It lasts while that view is pinned. */
static inline void pe_slice(pe_view *view, int64_t first, int64_t step, int64_t count) {
    pe_slots *slots = &view->keys.slots;
    slots->first += first * slots->step, slots->step *= step;
    view->count = view->keys.num_ids = count;
    view->is_slice = true;
}

PE_INLINE void set_bit(uint64_t *bits, int64_t at, bool value) {
    bits[at / 64] = (bits[at / 64] & ~(UINT64_C(1) << at % 64)) | (uint64_t)value << at % 64;
}

/* Sets a bit for each slot that holds a row. The slots now, less the changes since, are those. */
static inline void pe_filled_slots(const pe_view *view, uint64_t *bits) {
    const pe_slots *slots = &view->keys.slots;
    const pe_generation *arrays = view->generation;
    const int64_t count = view->num_slots;
    if (view->is_slice) {
        memset(bits, 0, ceil_div(count, 64) * sizeof *bits);
        for (int64_t row = 0; row < view->count; row++) set_bit(bits, slot_of(slots, row), true);
        return;
    }
    for (int64_t at = 0; at < ceil_div(count, 64); at++)
        bits[at] = __atomic_load_n(arrays->filled + at, __ATOMIC_ACQUIRE);
    const int64_t end = __atomic_load_n(&arrays->journal_end, __ATOMIC_ACQUIRE);
    for (int64_t at = end - 1; at >= slots->position; at--) {
        const pe_change *change = change_at(&slots->journal, at);
        const int64_t old = slot_in(change->head_before, change->id);
        if (change->slot < count) set_bit(bits, change->slot, false);
        if (old < count) set_bit(bits, old, true);
    }
    if (count % 64) bits[count / 64] &= (UINT64_C(1) << count % 64) - 1;
}

PE_INLINE bool pe_has_row(const pe_view *view, int64_t id) {
    return id < view->keys.num_ids && slot_of(&view->keys.slots, id) != PE_NO_SLOT;
}

/* Lists and counts the ids that have rows. `ids` has room for one more than all the rows. */
static inline int64_t pe_list_ids(const pe_view *view, int64_t *ids) {
    const pe_slots slots = view->keys.slots;
    int64_t count = 0;
    for (int64_t id = 0, end = view->keys.num_ids; id < end; id++) {
        ids[count] = id;
        count += slot_of(&slots, id) != PE_NO_SLOT;
    }
    return count;
}

/* The id whose row a slot holds in this view, or -1. */
PE_INLINE int64_t id_in_slot(const pe_view *view, int64_t slot) {
    const int64_t id = owner_of_slot(&view->keys.slots, slot);
    return id >= 0 && id < view->keys.num_ids && slot_of(&view->keys.slots, id) == slot ? id : -1;
}

/* The same list, of the slots that have their bit in `passing`. `marks` has a 0 bit for each id. */
static inline int64_t pe_list_passing(const pe_view *view, const uint64_t *passing, uint64_t *marks,
                                      int64_t *ids) {
    int64_t count = 0;
    for (int64_t first = 0; first < view->num_slots; first += 64) {
        for (uint64_t bits = passing[first / 64]; bits; bits &= bits - 1) {
            const int64_t slot = first + __builtin_ctzll(bits);
            const int64_t id = slot < view->num_slots ? id_in_slot(view, slot) : -1;
            if (id >= 0) set_bit(marks, id, true);
        }
    }
    for (int64_t first = 0; first < view->keys.num_ids; first += 64)
        for (uint64_t bits = marks[first / 64]; bits; bits &= bits - 1)
            ids[count++] = first + __builtin_ctzll(bits);
    return count;
}

/* An id that is out of range or has no row gets `absent`, but the least int64 stays. */
static inline void pe_find_slots(const pe_view *view, int64_t *ids, int64_t count, int64_t absent) {
    const pe_slots slots = view->keys.slots;
    const uint64_t num_ids = view->keys.num_ids;
    for (int64_t i = 0; i < count; i++) {
        prefetch_head(&slots, ids[min64(i + 2 * CHANGES_AHEAD, count - 1)]);
        const uint32_t slot = (uint64_t)ids[i] < num_ids ? slot_of(&slots, ids[i]) : PE_NO_SLOT;
        ids[i] = slot != PE_NO_SLOT ? slot : ids[i] == INT64_MIN ? INT64_MIN : absent;
    }
}

/* Counts the rows that were written after a version, and lists as many as `ids` has room for. */
static inline int64_t pe_written_since(const pe_view *view, int64_t version, int64_t *ids,
                                       int64_t room) {
    int64_t count = 0;
    for (int64_t first = 0; first < view->num_slots; first += 64) {
        if (__atomic_load_n(view->generation->last_born + first / 64, __ATOMIC_RELAXED) <= version)
            continue;
        for (int64_t slot = first; slot < min64(first + 64, view->num_slots); slot++) {
            /* The version may be read while it is written, but not if the slot proves to be ours.
             */
            if (born_in(view->generation, slot) <= version) continue;
            const int64_t id = id_in_slot(view, slot);
            if (id < 0) continue;
            if (count < room) ids[count] = id;
            count++;
        }
    }
    return count;
}

/* The same for ids without rows: all that lost theirs after so many writes, and some others. */
static inline int64_t pe_vacated_since(const pe_view *view, int64_t writes, int64_t *ids,
                                       int64_t room) {
    const int64_t *departures = view->generation->last_departure;
    int64_t count = 0;
    for (int64_t first = 0; departures && first < view->keys.num_ids; first += 64) {
        if (__atomic_load_n(departures + first / 64, __ATOMIC_RELAXED) <= writes) continue;
        for (int64_t id = first; id < min64(first + 64, view->keys.num_ids); id++) {
            if (slot_of(&view->keys.slots, id) != PE_NO_SLOT) continue;
            if (count < room) ids[count] = id;
            count++;
        }
    }
    return count;
}

/* How many writes and admissions ago each of these rows was last used. */
static inline void pe_find_ages(const pe_store *store, const pe_view *view, const int64_t *ids,
                                int64_t count, uint32_t *ages) {
    for (int64_t i = 0; i < count; i++)
        ages[i] = __atomic_load_n(view->generation->last_used + ids[i], __ATOMIC_ACQUIRE);
    const uint32_t clock = __atomic_load_n(&store->clock, __ATOMIC_RELAXED);
    for (int64_t i = 0; i < count; i++) ages[i] = clock - ages[i];
}
