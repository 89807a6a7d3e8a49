/* Moves rows to other slots, and takes back the slots and ids that no view can see. */
#pragma once

#include "store/keys.h"

enum { CHANGES_AHEAD = 16, LONG_WRITE_PAGES = 16 };

PE_INLINE int64_t page_size(const pe_generation *arrays) { return 1 << arrays->journal.page_bits; }

/* How many more changes the ring and a head can hold. */
PE_INLINE int64_t journal_room(const pe_generation *arrays) {
    const int64_t ring_end = arrays->reclaimed + arrays->journal.ring_mask * page_size(arrays);
    return min64(ring_end, UINT32_MAX) - page_size(arrays) - arrays->journal_end;
}

static bool reserve_changes(pe_generation *arrays, int64_t count) {
    for (; arrays->paged < arrays->journal_end + count; arrays->paged += page_size(arrays)) {
        pe_change *page = malloc(page_size(arrays) * sizeof *page);
        if (!page) return false;
        *page_at(&arrays->journal, arrays->paged) = page;
    }
    return true;
}

/* After a long write, its last page would keep the heap from giving back all the others. */
static void fill_last_page(pe_generation *arrays, int64_t start) {
    const uint64_t nothing = head_of(0, 0, PE_NO_SLOT);
    int64_t end = arrays->journal_end;
    for (; end - start > LONG_WRITE_PAGES * page_size(arrays) && end % page_size(arrays); end++)
        *change_at(&arrays->journal, end) = (pe_change){nothing, nothing, 0, PE_NO_SLOT};
    __atomic_store_n(&arrays->journal_end, end, __ATOMIC_RELEASE);
}

PE_INLINE uint32_t current_slot(const pe_generation *arrays, int64_t id) {
    return slot_in(arrays->heads[id], id);
}

/* The version that wrote a slot, or a later one if 2^32 have passed in its neighbours. */
PE_INLINE int64_t born_in(const pe_generation *arrays, int64_t slot) {
    const int64_t latest = __atomic_load_n(arrays->last_born + slot / 64, __ATOMIC_RELAXED);
    return latest -
           (uint32_t)(latest - __atomic_load_n(&arrays->notes[slot].born, __ATOMIC_RELAXED));
}

PE_INLINE void fill_slot(pe_generation *arrays, uint32_t slot, uint32_t id, int64_t version) {
    pe_slot_note *note = arrays->notes + slot;
    __atomic_store_n(&note->owner, id ^ slot, __ATOMIC_RELAXED);
    __atomic_store_n(&note->born, (uint32_t)version, __ATOMIC_RELAXED);
    int64_t *latest = arrays->last_born + slot / 64;
    __atomic_store_n(latest, max64(*latest, version), __ATOMIC_RELAXED);
    uint64_t *bits = arrays->filled + slot / 64;
    __atomic_store_n(bits, *bits | UINT64_C(1) << slot % 64, __ATOMIC_RELEASE);
}

/* The slot that the write will take after `later` others, for prefetching. */
PE_INLINE int64_t upcoming_slot(const pe_generation *arrays, int64_t later) {
    const int64_t left = arrays->num_free_slots - later;
    return left > 0 ? arrays->free_slots[left - 1]
                    : min64(arrays->num_slots - left, arrays->slots_room);
}

PE_INLINE uint32_t take_slot(pe_generation *arrays) {
    const int64_t later = upcoming_slot(arrays, 2 * CHANGES_AHEAD);
    __builtin_prefetch(arrays->notes + later, 1);
    __builtin_prefetch(arrays->last_born + later / 64, 1);
    __builtin_prefetch(arrays->filled + later / 64, 1);
    return arrays->num_free_slots ? arrays->free_slots[--arrays->num_free_slots]
                                  : (uint32_t)arrays->num_slots++;
}

/* Gives an id another slot, or none. Returns the one that it had. */
PE_INLINE uint32_t move_row(pe_view *draft, uint32_t id, uint32_t slot) {
    pe_generation *arrays = draft->generation;
    const uint64_t head = arrays->heads[id];
    const uint32_t old = slot_in(head, id);
    const int64_t end = arrays->journal_end + 1;
    uint64_t pinned = head;
    /* A head of this very write is too new for the current view too, which no reader may skip. */
    if (arrays->pinned >= 0 && changes_up_to(head) > arrays->pinned &&
        changes_up_to(head) <= draft->keys.slots.position)
        pinned = older_head(&arrays->journal, arrays->pinned, head);
    *change_at(&arrays->journal, end - 1) = (pe_change){head, pinned, id, slot};
    __atomic_store_n(&arrays->journal_end, end, __ATOMIC_RELEASE);
    __atomic_store_n(arrays->heads + id, head_of(end, id, slot), __ATOMIC_RELEASE);
    if (slot != PE_NO_SLOT) fill_slot(arrays, slot, id, draft->version);
    if (old != PE_NO_SLOT) {
        uint64_t *bits = arrays->filled + old / 64;
        __atomic_store_n(bits, *bits & ~(UINT64_C(1) << old % 64), __ATOMIC_RELEASE);
        arrays->mapped_rows -= old < arrays->num_mapped;
    }
    draft->count += (slot != PE_NO_SLOT) - (old != PE_NO_SLOT);
    return old;
}

static void reclaim_removal(pe_store *store, int64_t at, int64_t end) {
    const pe_generation *arrays = generation_of(store);
    const pe_journal *journal = &arrays->journal;
    const uint32_t id = change_at(journal, at)->id;
    const uint32_t later = change_at(journal, min64(at + CHANGES_AHEAD, end - 1))->id;
    const uint32_t sooner = change_at(journal, min64(at + CHANGES_AHEAD / 2, end - 1))->id;
    __builtin_prefetch(arrays->words + later), __builtin_prefetch(arrays->heads + later);
    prefetch_id(&store->current->keys.hash, hash_of_id(store->current, sooner));
    if (changes_up_to(arrays->heads[id]) == at + 1) forget_key(store, id);
}

static void reclaim(pe_store *store) {
    pe_generation *arrays = generation_of(store);
    pthread_mutex_lock(&pins_mutex);
    const int64_t end = arrays->oldest->keys.slots.position;
    arrays->pinned = store->current->older ? store->current->older->keys.slots.position : -1;
    pthread_mutex_unlock(&pins_mutex);
    for (int64_t at = arrays->reclaimed, last = page_size(arrays) - 1; at < end; at++) {
        const pe_change *change = change_at(&arrays->journal, at);
        const uint32_t old = slot_in(change->head_before, change->id);
        /* A mapped slot is never written, so that its page stays shared. */
        if (old != PE_NO_SLOT && old >= arrays->num_mapped)
            arrays->free_slots[arrays->num_free_slots++] = old;
        if (old != PE_NO_SLOT && change->slot == PE_NO_SLOT) reclaim_removal(store, at, end);
        if ((at & last) != last) continue;
        free(*page_at(&arrays->journal, at));
        *page_at(&arrays->journal, at) = NULL;
    }
    arrays->reclaimed = end;
}
