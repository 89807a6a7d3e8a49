/* An optimiser's step as one write to all its tables: each row that it changes moves to a new slot,
   which the update kernel then fills from the old one. */
#pragma once

#include "store/drafts.h"
#include "store/eviction.h"

/* An optimiser's numbers for each id, and what it knows of the ids' changes of hands. */
typedef struct {
    float *arrays[2];
    int64_t count, width;
    uint32_t *tenancies;
    int64_t *writes_seen;
} pe_row_state;

typedef struct {
    const pe_view *read; /* in which the ids were found */
    pe_row_state state;
    /* In order, each with an id above its `low_bits`. Those of rows that are gone are dropped. */
    uint64_t *keys;
    int64_t *num_keys;
    int low_bits;
    uint64_t *moves; /* gets, for each key, its row's old slot above its new one */
    uint8_t **rows;  /* gets where the slots are */
} pe_stepped;

/* A key that has taken over an id starts with fresh state. */
static void refresh_state(const pe_store *store, const pe_row_state *state) {
    const pe_generation *arrays = generation_of(store);
    const int64_t count = min64(state->count, arrays->num_ids);
    if (!state->tenancies || !state->arrays[0]) return;
    for (int64_t first = 0; first < count; first += 64) {
        if (arrays->last_arrival[first / 64] <= *state->writes_seen) continue;
        for (int64_t id = first; id < min64(first + 64, count); id++) {
            if (state->tenancies[id] == arrays->tenancies[id]) continue;
            state->tenancies[id] = arrays->tenancies[id];
            for (int m = 0; m < 2 && state->arrays[m]; m++) {
                /* Only where it is needed, so that untouched pages take no memory. */
                uint32_t *values = (uint32_t *)state->arrays[m] + id * state->width, any = 0;
                for (int64_t c = 0; c < state->width; c++) any |= values[c];
                if (any) memset(values, 0, state->width * sizeof *values);
            }
        }
    }
    *state->writes_seen = store->current->writes;
}

/* Pins one moment of distinct stores, at which each state is right for the ids of its owner. */
static inline void pe_pin_with_states(pe_store *const *stores, int64_t count, pe_view **views,
                                      pe_ticket *tickets, pe_store *const *owners,
                                      const pe_row_state *states, int64_t num_states) {
    for (int64_t i = 0; i < count; i++) tickets[i].queue = &stores[i]->queue;
    pe_start_turn(tickets, count, true);
    for (int64_t i = 0; i < num_states; i++) refresh_state(owners[i], states + i);
    pe_pin(stores, count, views);
    pe_end_turn(tickets, count, true);
}

static bool has_same_key(const pe_view *now, const pe_view *then, int64_t id) {
    if (current_slot(now->generation, id) == PE_NO_SLOT) return false;
    if (now->kind != PE_STRING_KEYS) return now->keys.words[id] == then->keys.words[id];
    return strings_equal(string_in(now->keys.text, now->keys.words[id]),
                         string_in(then->keys.text, then->keys.words[id]));
}

static void drop_departed(const pe_store *store, const pe_stepped *table) {
    int64_t kept = 0;
    if (store->current->removals == table->read->removals) return;
    for (int64_t at = 0; at < *table->num_keys; at++)
        if (has_same_key(store->current, table->read, table->keys[at] >> table->low_bits))
            table->keys[kept++] = table->keys[at];
    *table->num_keys = kept;
}

static void move_stepped_rows(pe_store *store, const pe_stepped *table) {
    pe_view *draft = store->draft;
    pe_generation *arrays = draft->generation;
    const uint64_t *keys = table->keys;
    const int64_t count = *table->num_keys, bits = table->low_bits;
    for (int64_t at = 0, previous = -1; at < count; at++) {
        const int64_t id = keys[at] >> bits;
        __builtin_prefetch(arrays->heads +
                           (keys[min64(at + 2 * CHANGES_AHEAD, count - 1)] >> bits));
        if (id == previous) {
            table->moves[at] = table->moves[at - 1];
            continue;
        }
        const int64_t slot = take_slot(arrays), old = move_row(draft, previous = id, slot);
        table->moves[at] = (uint64_t)old << 32 | slot;
        note_use(store, arrays, id);
    }
    for (int64_t f = 1; f < store->num_fields; f++) {
        uint8_t *column = arrays->fields[f];
        for (int64_t at = 0, width = store->widths[f]; at < count; at++)
            copy_value(column + (uint32_t)table->moves[at] * width,
                       column + (table->moves[at] >> 32) * width, width);
    }
    *table->rows = arrays->fields[0];
}

/* Unless it fails, `update` has run, and all the tables show its work at once. The stores are
   distinct, and `tickets` has room for one for each. */
static inline pe_store_status pe_step(pe_store *const *stores, const pe_stepped *tables,
                                      int64_t count, pe_ticket *tickets, void (*update)(void *),
                                      void *context) {
    for (int64_t i = 0; i < count; i++) tickets[i].queue = &stores[i]->queue;
    pe_start_turn(tickets, count, true);
    pe_store_status status = PE_STORED;
    for (int64_t i = 0; i < count && !status; i++) {
        reclaim(stores[i]);
        drop_departed(stores[i], tables + i);
        const int64_t most = min64(*tables[i].num_keys, stores[i]->current->count);
        status = reserve(stores[i], (pe_needs){.slots = most, .changes = most});
    }
    if (!status) {
        for (int64_t i = 0; i < count; i++) {
            refresh_state(stores[i], &tables[i].state);
            number_draft(stores[i]);
            move_stepped_rows(stores[i], tables + i);
        }
        update(context);
        commit(stores, count);
        for (int64_t i = 0; i < count; i++) tidy_up(stores[i], *tables[i].num_keys);
    }
    pe_end_turn(tickets, count, true);
    return status;
}
