/* Finds the slot that holds a row of a changing table, at the version that a call has pinned.

   Each row has an id, and each id a head: one word that names its slot now, and the place in the
   journal of the change that made it so. A reader that finds a head too new goes back through the
   journal. store/store.h has the rules that keep those slots and entries alive. */
#pragma once

#include "formats/row_format.h"

#define PE_NO_SLOT UINT32_MAX

typedef struct {
    uint64_t head_before;
    /* For a reader to whom that is too new as well: the head in the newest view that was pinned
       before this change. So a row that changes all the time makes no long way back. */
    uint64_t head_pinned;
    uint32_t id, slot;
} pe_change;

/* A ring of pages of changes. Positions only rise. */
typedef struct {
    pe_change **pages;
    int64_t page_bits, ring_mask;
} pe_journal;

/* Slots and owners are stored XOR their own index, so that untouched pages mean "row i is in slot
   i" and a mapped table needs no memory until it changes. */
typedef struct {
    uint32_t owner, born; /* the low bits of a version */
} pe_slot_note;

typedef struct pe_slots {
    const uint64_t *heads;
    const pe_slot_note *notes;
    pe_journal journal;
    int64_t position;    /* changes from here on are too new */
    int64_t first, step; /* row i has the id first + i * step, which is i but in a slice */
} pe_slots;

PE_INLINE uint64_t head_of(int64_t changes, int64_t id, uint32_t slot) {
    return (uint64_t)changes << 32 | (slot ^ (uint32_t)id);
}

PE_INLINE uint32_t slot_in(uint64_t head, int64_t id) { return (uint32_t)head ^ (uint32_t)id; }
PE_INLINE int64_t changes_up_to(uint64_t head) { return (int64_t)(head >> 32); }

PE_INLINE pe_change **page_at(const pe_journal *journal, int64_t position) {
    return journal->pages + (position >> journal->page_bits & journal->ring_mask);
}

PE_INLINE pe_change *change_at(const pe_journal *journal, int64_t position) {
    return *page_at(journal, position) + (position & ((1 << journal->page_bits) - 1));
}

/* What a head was in a view that is pinned at `position`. */
PE_NOINLINE uint64_t older_head(const pe_journal *journal, int64_t position, uint64_t head) {
    while (changes_up_to(head) > position) {
        const pe_change *change = change_at(journal, changes_up_to(head) - 1);
        if (changes_up_to(change->head_before) <= position) return change->head_before;
        head = change->head_pinned;
    }
    return head;
}

PE_INLINE bool is_slice(const pe_slots *slots) { return slots->first || slots->step != 1; }

/* Any row will do. */
PE_INLINE void prefetch_head(const pe_slots *slots, uint64_t row) {
    const uint64_t id = slots->first + row * slots->step;
    __builtin_prefetch((const void *)((uintptr_t)slots->heads + id * sizeof *slots->heads));
}

/* PE_NO_SLOT if the row is not there at this version. */
PE_INLINE uint32_t slot_of(const pe_slots *slots, int64_t row) {
    const int64_t id = slots->first + row * slots->step;
    uint64_t head = __atomic_load_n(slots->heads + id, __ATOMIC_ACQUIRE);
    if (unlikely(changes_up_to(head) > slots->position))
        head = older_head(&slots->journal, slots->position, head);
    return slot_in(head, id);
}

/* Any number, negative too, unless the slot holds a row at this version. */
PE_INLINE int64_t owner_of_slot(const pe_slots *slots, int64_t slot) {
    const int64_t id =
        __atomic_load_n(&slots->notes[slot].owner, __ATOMIC_RELAXED) ^ (uint32_t)slot;
    return unlikely(is_slice(slots)) ? (id - slots->first) / slots->step : id;
}

/* Whether or not the table changes. If it lacks the row, the address may only be prefetched. */
PE_INLINE const uint8_t *stored_row(const pe_rows *table, int64_t row) {
    const uint64_t place = table->slots ? slot_of(table->slots, row) : row;
    return (const uint8_t *)((uintptr_t)table->data + place * table->stride);
}
