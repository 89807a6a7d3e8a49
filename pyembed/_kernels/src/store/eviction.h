/* Chooses the row that has gone unused for longest, give or take 3% of its age.

   One pass over all ids lists the oldest few. An entry of that list is an id and when it was last
   used, and is passed over if it has been used since. */
#pragma once

#include "store/journal.h"

enum { AGE_BITS = 5, NUM_AGE_CLASSES = (33 - AGE_BITS) << AGE_BITS };

PE_INLINE void note_use(const pe_store *store, pe_generation *arrays, int64_t id) {
    if (store->capacity) __atomic_store_n(arrays->last_used + id, store->clock, __ATOMIC_RELAXED);
}

/* Rises with the age, like a small float. */
PE_INLINE int age_class(uint32_t age) {
    const int shift = 31 - AGE_BITS - __builtin_clz(age | 1 << AGE_BITS);
    return (shift << AGE_BITS) + (age >> shift);
}

static void list_victims(const pe_store *store, pe_generation *arrays) {
    uint32_t places[NUM_AGE_CLASSES] = {0};
    for (int64_t id = 0; id < arrays->num_ids; id++)
        places[age_class(store->clock - arrays->last_used[id])] +=
            current_slot(arrays, id) != PE_NO_SLOT;
    int64_t older = 0;
    for (int age = NUM_AGE_CLASSES - 1; age >= 0; age--) {
        older += places[age];
        places[age] = older - places[age];
    }
    arrays->num_victims = min64(older, arrays->victims_room), arrays->next_victim = 0;
    for (int64_t id = 0; id < arrays->num_ids; id++) {
        uint32_t *place = places + age_class(store->clock - arrays->last_used[id]);
        if (*place < arrays->num_victims && current_slot(arrays, id) != PE_NO_SLOT)
            arrays->victims[(*place)++] = (uint64_t)arrays->last_used[id] << 32 | id;
    }
}

/* The store has a row. */
static uint32_t next_victim(const pe_store *store, pe_generation *arrays) {
    for (;;) {
        if (arrays->next_victim == arrays->num_victims) list_victims(store, arrays);
        const uint32_t later =
            arrays->victims[min64(arrays->next_victim + CHANGES_AHEAD, arrays->num_victims - 1)];
        __builtin_prefetch(arrays->last_used + later), __builtin_prefetch(arrays->heads + later);
        __builtin_prefetch(arrays->words + later);
        const uint64_t victim = arrays->victims[arrays->next_victim++];
        const uint32_t id = (uint32_t)victim;
        if (arrays->last_used[id] == victim >> 32 && current_slot(arrays, id) != PE_NO_SLOT)
            return id;
    }
}
