/* Finds the slot that holds a row of a changing table, at the version that a call has pinned.

   Each row has an id, and each id a head: one word that names its slot now, and the place in the
   journal of the change that made it so. A reader that finds a head too new goes back through the
   journal. store/store.h has the rules that keep those slots and entries alive. */
#pragma once

#include "formats/row_format.h"

#define PE_NO_SLOT UINT32_MAX

typedef struct {
    uint64_t head_before;
    uint32_t id, slot;
} pe_change;

/* A run of changes. Their positions go on from one run to the next. */
typedef struct pe_journal {
    struct pe_journal *next;
    int64_t first, count, room;
    pe_change changes[];
} pe_journal;

/* Slots and owners are stored XOR their own index, so that untouched pages mean "row i is in slot
   i" and a mapped table needs no memory until it changes. */
typedef struct {
    uint32_t owner, born_low, born_high;
} pe_slot_note;

typedef struct pe_slots {
    const uint64_t *heads;
    const pe_slot_note *notes;
    const pe_journal *journal; /* the run that `position` lies in, or ends */
    int64_t position;          /* changes from here on are too new */
} pe_slots;

PE_INLINE uint64_t head_of(int64_t changes, int64_t id, uint32_t slot) {
    return (uint64_t)changes << 32 | (slot ^ (uint32_t)id);
}

PE_INLINE uint32_t slot_in(uint64_t head, int64_t id) { return (uint32_t)head ^ (uint32_t)id; }
PE_INLINE int64_t changes_up_to(uint64_t head) { return (int64_t)(head >> 32); }

PE_INLINE const pe_journal *next_run(const pe_journal *run) {
    return __atomic_load_n(&run->next, __ATOMIC_ACQUIRE);
}

PE_NOINLINE uint64_t older_head(const pe_slots *slots, uint64_t head) {
    while (changes_up_to(head) > slots->position) {
        const int64_t at = changes_up_to(head) - 1;
        const pe_journal *run = slots->journal, *next;
        while ((next = next_run(run)) && next->first <= at) run = next;
        head = run->changes[at - run->first].head_before;
    }
    return head;
}

/* PE_NO_SLOT if the id has no row at this version. */
PE_INLINE uint32_t slot_of(const pe_slots *slots, int64_t id) {
    uint64_t head = __atomic_load_n(slots->heads + id, __ATOMIC_ACQUIRE);
    if (unlikely(changes_up_to(head) > slots->position)) head = older_head(slots, head);
    return slot_in(head, id);
}

/* Any number, unless the slot holds a row at this version. */
PE_INLINE int64_t owner_of_slot(const pe_slots *slots, int64_t slot) {
    return __atomic_load_n(&slots->notes[slot].owner, __ATOMIC_RELAXED) ^ (uint32_t)slot;
}

/* Whether or not the table changes. If it lacks the row, the address may only be prefetched. */
PE_INLINE const uint8_t *stored_row(const pe_rows *table, int64_t row) {
    const uint64_t place = table->slots ? slot_of(table->slots, row) : row;
    return (const uint8_t *)((uintptr_t)table->data + place * table->stride);
}
