/* Moves rows to other slots, and takes back the slots and ids that no view can see. */
#pragma once

#include "store/keys.h"

enum { LEAST_RUN = 32, LONGEST_SHARED_RUN = 16384, CHANGES_AHEAD = 16 };

static pe_journal *new_run(int64_t room) {
    pe_journal *run = malloc(sizeof(pe_journal) + room * sizeof(pe_change));
    if (run) *run = (pe_journal){.room = room};
    return run;
}

static void add_run(pe_generation *arrays, pe_journal *run) {
    run->first = journal_end(arrays);
    __atomic_store_n(&arrays->last_run->next, run, __ATOMIC_RELEASE);
    arrays->last_run = run;
}

static bool reserve_changes(pe_store *store, int64_t count) {
    pe_generation *arrays = generation_of(store);
    if (!store->spare_run && !(store->spare_run = new_run(0))) return false;
    if (count <= arrays->last_run->room - arrays->last_run->count) return true;
    const int64_t shared = min64(LEAST_RUN + store->current->count / 16, LONGEST_SHARED_RUN);
    pe_journal *run = new_run(max64(count, shared));
    if (run) add_run(arrays, run);
    return run;
}

/* A long write's run would otherwise take memory until the next write. */
static void close_long_run(pe_store *store) {
    if (generation_of(store)->last_run->room <= LONGEST_SHARED_RUN) return;
    add_run(generation_of(store), store->spare_run);
    store->spare_run = NULL;
}

PE_INLINE uint32_t current_slot(const pe_generation *arrays, int64_t id) {
    return slot_in(arrays->heads[id], id);
}

PE_INLINE int64_t born_in(const pe_slot_note *note) {
    const uint64_t high = __atomic_load_n(&note->born_high, __ATOMIC_RELAXED);
    return (int64_t)(high << 32 | __atomic_load_n(&note->born_low, __ATOMIC_RELAXED));
}

PE_INLINE void fill_slot(pe_generation *arrays, uint32_t slot, uint32_t id, int64_t version) {
    pe_slot_note *note = arrays->notes + slot;
    __atomic_store_n(&note->owner, id ^ slot, __ATOMIC_RELAXED);
    __atomic_store_n(&note->born_low, (uint32_t)version, __ATOMIC_RELAXED);
    __atomic_store_n(&note->born_high, (uint64_t)version >> 32, __ATOMIC_RELAXED);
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
    __builtin_prefetch(&arrays->notes[later].born_high, 1);
    __builtin_prefetch(arrays->last_born + later / 64, 1);
    __builtin_prefetch(arrays->filled + later / 64, 1);
    return arrays->num_free_slots ? arrays->free_slots[--arrays->num_free_slots]
                                  : (uint32_t)arrays->num_slots++;
}

/* Gives an id another slot, or none. Returns the one that it had. */
PE_INLINE uint32_t move_row(pe_view *draft, uint32_t id, uint32_t slot) {
    pe_generation *arrays = draft->generation;
    pe_journal *run = arrays->last_run;
    const uint64_t head = arrays->heads[id];
    const uint32_t old = slot_in(head, id);
    const int64_t count = run->count + 1;
    run->changes[count - 1] = (pe_change){head, id, slot};
    __atomic_store_n(&run->count, count, __ATOMIC_RELEASE);
    __atomic_store_n(arrays->heads + id, head_of(run->first + count, id, slot), __ATOMIC_RELEASE);
    if (slot != PE_NO_SLOT) fill_slot(arrays, slot, id, draft->version);
    if (old != PE_NO_SLOT) {
        uint64_t *bits = arrays->filled + old / 64;
        __atomic_store_n(bits, *bits & ~(UINT64_C(1) << old % 64), __ATOMIC_RELEASE);
        arrays->mapped_rows -= old < arrays->num_mapped;
    }
    draft->count += (slot != PE_NO_SLOT) - (old != PE_NO_SLOT);
    return old;
}

static void reclaim_run(pe_store *store, const pe_journal *run, int64_t begin, int64_t end) {
    pe_generation *arrays = generation_of(store);
    for (int64_t at = begin; at < end; at++) {
        const pe_change change = run->changes[at];
        const uint32_t old = slot_in(change.head_before, change.id);
        /* A mapped slot is never written, so that its page stays shared. */
        if (old != PE_NO_SLOT && old >= arrays->num_mapped)
            arrays->free_slots[arrays->num_free_slots++] = old;
        if (change.slot != PE_NO_SLOT) continue;
        const uint32_t later = run->changes[min64(at + CHANGES_AHEAD, end - 1)].id;
        const uint32_t sooner = run->changes[min64(at + CHANGES_AHEAD / 2, end - 1)].id;
        __builtin_prefetch(arrays->words + later), __builtin_prefetch(arrays->heads + later);
        prefetch_id(&store->current->keys.hash, hash_of_id(store->current, sooner));
        if (changes_up_to(arrays->heads[change.id]) == run->first + at + 1)
            forget_key(store, change.id);
    }
}

static void reclaim(pe_store *store) {
    pe_generation *arrays = generation_of(store);
    pthread_mutex_lock(&pins_mutex);
    const pe_slots oldest = arrays->oldest->keys.slots;
    pthread_mutex_unlock(&pins_mutex);
    for (pe_journal *run = arrays->first_run;; run = arrays->first_run) {
        const int64_t end = min64(run->first + run->count, oldest.position);
        reclaim_run(store, run, arrays->reclaimed - run->first, end - run->first);
        arrays->reclaimed = end;
        if (run == oldest.journal) return;
        arrays->first_run = run->next;
        free(run);
    }
}
