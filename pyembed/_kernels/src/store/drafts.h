/* What every write does before its first change and after its last. */
#pragma once

#include <time.h>

#include "store/generations.h"

PE_INLINE void tick(pe_store *store) {
    __atomic_store_n(&store->clock, store->clock + 1, __ATOMIC_RELAXED);
}

/* Makes sure that a write cannot run out of anything. If this gives the store another generation,
   keys without rows have lost their ids. */
static pe_store_status reserve(pe_store *store, pe_needs needs) {
    if (store->current->count + needs.ids > PE_MAX_LIVE_ROWS || needs.slots >= PE_MAX_LIVE_ROWS - 1)
        return PE_STORE_FULL;
    const bool has_room =
        fits(generation_of(store), needs) &&
        (!store->has_keys || !needs_rehash(store, needs.ids) || rehash(store, needs.ids));
    const pe_store_status status = has_room ? PE_STORED : renew(store, needs);
    if (status) return status;
    if (!fits(generation_of(store), needs)) return PE_STORE_FULL;
    return reserve_changes(generation_of(store), needs.changes) && start_draft(store)
               ? PE_STORED
               : PE_STORE_NO_MEMORY;
}

static void add_branch(pe_history *history, uint64_t seed, int64_t first_version) {
    const int64_t began = history->changed_at;
    const uint64_t name = hash_id(hash_id(seed, began), getpid());
    if (!history->family) history->family = name;
    if (history->count == PE_MAX_BRANCHES)
        memmove(history->branches, history->branches + 1, --history->count * sizeof(pe_branch));
    history->branches[history->count++] = (pe_branch){name, first_version, began};
}

/* The draft is to be a version of this store's own making. */
static void number_draft(pe_store *store) {
    pe_view *draft = store->draft;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    draft->history.changed_at = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
    draft->history.follows = false;
    draft->writes++, draft->version++;
    if (store->has_keys && !(store->has_own_branch && store->branch_forks == forks))
        add_branch(&draft->history, draft->keys.hash.seed, draft->version);
    store->has_own_branch = true, store->branch_forks = forks;
    tick(store);
}

static void commit(pe_store *const *stores, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        fill_last_page(generation_of(stores[i]), stores[i]->current->keys.slots.position);
    publish(stores, count);
}

/* Returns memory that the write has left idle. */
static void tidy_up(pe_store *store, int64_t slots_written) {
    reclaim(store);
    shrink_if_idle(store, slots_written);
}

PE_INLINE void copy_value(uint8_t *to, const uint8_t *from, int64_t width) {
    if (width == 4)
        memcpy(to, from, 4);
    else if (width == 1)
        *to = *from;
    else
        memcpy(to, from, width);
}
