/* Removes and writes rows, as one change. */
#pragma once

#include "store/drafts.h"
#include "store/eviction.h"
#include "store/removals.h"

typedef enum { PE_ANY_ROWS, PE_KNOWN_ROWS, PE_NEW_ROWS } pe_write_scope;

typedef struct {
    bool removes_all;
    pe_key_list removed;
    /* Then `count` rows are written: those of `keys` or, in a store without keys, of `ids`. With
       PE_NEW_ROWS, that store fills `ids` in. Of a repeated row, the later values stay. */
    int64_t count;
    pe_key_list keys;
    pe_key_kind kind;
    pe_write_scope scope;
    const pe_values *values;
    int64_t *ids; /* private, with room for the removed keys after the others */

    /* A follower takes its source's version, unless it has had more writes than these. */
    const pe_history *history;
    int64_t version, writes_expected;

    int64_t num_removed, position; /* of the row that PE_UNKNOWN_ROW is about */
    pe_key_list evicted;           /* for the caller to free */
} pe_write;

static bool can_hold(pe_key_kind held, pe_key_kind given) {
    if (held == given || held == PE_NO_KEYS_YET || given == PE_NO_KEYS_YET) return true;
    return held != PE_STRING_KEYS && given != PE_STRING_KEYS &&
           (held == PE_SMALL_KEYS || given == PE_SMALL_KEYS);
}

PE_INLINE bool has_row(const pe_generation *arrays, int64_t id) {
    return id >= 0 && current_slot(arrays, id) != PE_NO_SLOT;
}

static int64_t count_without_rows(const pe_generation *arrays, const int64_t *ids, int64_t count) {
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) {
        __builtin_prefetch(arrays->heads + max64(ids[min64(i + CHANGES_AHEAD, count - 1)], 0));
        total += !has_row(arrays, ids[i]);
    }
    return total;
}

static pe_store_status prepare_numbered(pe_store *store, pe_write *write) {
    const int64_t count = write->count, num_rows = store->current->count;
    const bool appends = write->scope == PE_NEW_ROWS;
    for (write->position = 0; !appends && write->position < count; write->position++)
        if ((uint64_t)write->ids[write->position] >= (uint64_t)num_rows) return PE_UNKNOWN_ROW;
    const int64_t most = appends ? count : min64(count, num_rows);
    const pe_store_status status = reserve(store, (pe_needs){most, appends ? count : 0, 0, most});
    pe_generation *arrays = generation_of(store);
    for (int64_t i = 0; !status && appends && i < count; i++) {
        const int64_t id = write->ids[i] = arrays->num_ids++;
        arrays->heads[id] = head_of(0, id, PE_NO_SLOT);
    }
    return status;
}

/* `arrivals` keys may come without rows, and as many others be evicted for them. */
static pe_store_status reserve_keyed(pe_store *store, pe_write *write, int64_t arrivals) {
    const int64_t num_rows = store->current->count, removed = write->removed.count;
    const int64_t excess = store->capacity ? max64(num_rows + arrivals - store->capacity, 0) : 0;
    pe_needs needs = {.slots = write->count};
    needs.changes = write->count + removed + excess + (write->removes_all ? num_rows : 0);
    for (int64_t i = 0; i < write->count; i++) {
        if (write->ids[i] >= 0) continue;
        needs.ids++;
        needs.text_bytes += write->keys.text ? listed_string(&write->keys, i).length : 0;
    }
    const int64_t evicted_bytes =
        min64(excess * store->longest_key, generation_of(store)->text_bytes + needs.text_bytes);
    free(write->evicted.words), free(write->evicted.text);
    if (!allocate_keys(&write->evicted, excess, evicted_bytes, write->keys.text) ||
        !reserve_removals(store, removed + excess, text_bytes_of(&write->removed) + evicted_bytes))
        return PE_STORE_NO_MEMORY;
    return reserve(store, needs);
}

/* Leaves an id for each key. Those that it adds do no harm if the write goes no further, as they
   have no rows, and the next generation drops them. */
static pe_store_status prepare_keyed(pe_store *store, pe_write *write) {
    store->longest_key = max64(store->longest_key, longest_of(&write->keys));
    for (;;) {
        const uint64_t seed = store->current->keys.hash.seed; /* each generation has its own */
        const pe_generation *arrays = generation_of(store);
        find_ids(store->current, &write->keys, write->ids);
        find_ids(store->current, &write->removed, write->ids + write->count);
        for (write->position = 0; write->scope == PE_KNOWN_ROWS && write->position < write->count;
             write->position++)
            if (!has_row(arrays, write->ids[write->position])) return PE_UNKNOWN_ROW;
        const int64_t arrivals =
            store->capacity ? count_without_rows(arrays, write->ids, write->count) : 0;
        pe_store_status status = reserve_keyed(store, write, arrivals);
        if (status) return status;
        if (seed != store->current->keys.hash.seed) continue;
        if (add_missing_keys(store, &write->keys, write->ids)) return PE_STORED;
        if ((status = renew(store, (pe_needs){0}))) return status;
    }
}

static void remove_row(pe_view *draft, uint32_t id) {
    move_row(draft, id, PE_NO_SLOT);
    draft->removals++;
    __atomic_store_n(draft->generation->last_departure + id / 64, draft->writes, __ATOMIC_RELAXED);
}

static void remove_rows(pe_store *store, pe_write *write) {
    pe_view *draft = store->draft;
    const pe_generation *arrays = draft->generation;
    const pe_key_list *keys = &write->removed;
    const int64_t *ids = write->ids + write->count;
    for (int64_t i = 0; i < keys->count; i++) {
        __builtin_prefetch(arrays->heads +
                           max64(ids[min64(i + CHANGES_AHEAD, keys->count - 1)], 0));
        const bool is_here = has_row(arrays, ids[i]);
        if (is_here) remove_row(draft, ids[i]), write->num_removed++;
        /* Its own followers may have a key that came and went between two of its versions. */
        if (!is_here && !write->history) continue;
        if (keys->text)
            note_removed_string(store, listed_string(keys, i));
        else
            note_removed_integer(store, keys->words[i]);
    }
    if (!write->removes_all) return;
    for (int64_t id = 0; id < arrays->num_ids; id++)
        if (has_row(arrays, id)) remove_row(draft, id);
    forget_removals(store);
    draft->resets++;
}

PE_INLINE void prefetch_for_writing(const uint8_t *row, int64_t width) {
    for (int64_t at = 0; at < min64(width, 256); at += 64) __builtin_prefetch(row + at, 1);
    __builtin_prefetch(row + width - 1, 1);
}

static void write_rows(pe_store *store, const pe_write *write) {
    pe_view *draft = store->draft;
    pe_generation *arrays = draft->generation;
    const int64_t start = arrays->journal_end, *widths = store->widths;
    for (int64_t i = 0; i < write->count; i++) {
        __builtin_prefetch(arrays->heads + write->ids[min64(i + CHANGES_AHEAD, write->count - 1)],
                           1);
        prefetch_for_writing(arrays->fields[0] + upcoming_slot(arrays, CHANGES_AHEAD) * widths[0],
                             widths[0]);
        const int64_t id = write->ids[i], old = current_slot(arrays, id);
        note_use(store, arrays, id);
        if (old != PE_NO_SLOT && write->scope == PE_NEW_ROWS) continue;
        const bool is_repeat = changes_up_to(arrays->heads[id]) > start;
        const int64_t slot = is_repeat ? old : take_slot(arrays);
        if (!is_repeat) move_row(draft, id, slot);
        if (old == PE_NO_SLOT && store->has_keys)
            arrays->tenancies[id]++, arrays->last_arrival[id / 64] = draft->writes;
        for (int64_t f = 0; f < store->num_fields; f++) {
            const pe_values values = write->values[f];
            uint8_t *to = arrays->fields[f] + slot * widths[f];
            if (values.data)
                copy_value(to, values.data + i * values.stride, widths[f]);
            else if (old == PE_NO_SLOT)
                memset(to, 0, widths[f]);
            else if (!is_repeat)
                copy_value(to, arrays->fields[f] + old * widths[f], widths[f]);
        }
    }
}

static void evict_excess(pe_store *store, pe_write *write) {
    pe_view *draft = store->draft;
    pe_generation *arrays = draft->generation;
    const int64_t excess = store->capacity ? max64(draft->count - store->capacity, 0) : 0;
    for (int64_t i = 0; i < excess; i++) {
        const uint32_t id = next_victim(store, arrays);
        remove_row(draft, id);
        if (draft->kind == PE_STRING_KEYS)
            note_removed_string(store, string_in(arrays->text, arrays->words[id]));
        else
            note_removed_integer(store, arrays->words[id]);
    }
    if (excess) copy_last_removals(&store->removals, excess, &write->evicted);
}

static bool changes_nothing(const pe_store *store, const pe_write *write) {
    const int64_t removed = write->removed.count;
    return !write->history && !write->count &&
           count_without_rows(generation_of(store), write->ids, removed) == removed;
}

static pe_store_status write_in_turn(pe_store *store, pe_write *write) {
    if (write->history && store->current->writes != write->writes_expected)
        return PE_STORE_MOVED_ON;
    if (!can_hold(store->current->kind, write->kind)) return PE_OTHER_KEY_KIND;
    reclaim(store);
    const pe_store_status status =
        store->has_keys ? prepare_keyed(store, write) : prepare_numbered(store, write);
    if (status || changes_nothing(store, write)) return status;
    pe_view *draft = store->draft;
    number_draft(store);
    if (write->history) {
        draft->version = write->version, draft->history = *write->history;
        store->has_own_branch = false;
    }
    if (write->kind > draft->kind && (write->count || write->history)) draft->kind = write->kind;
    remove_rows(store, write);
    const int64_t before = draft->count;
    write_rows(store, write);
    /* A larger write pays for the copy that gives its slots back, so none are kept for the next. */
    const int64_t replaced = min64(write->count - (draft->count - before), before / 16);
    evict_excess(store, write);
    commit(&store, 1);
    tidy_up(store, replaced + write->evicted.count);
    return PE_STORED;
}

/* With a capacity, it must name no more distinct keys than that. */
static inline pe_store_status pe_write_store(pe_store *store, pe_write *write) {
    pe_ticket ticket = {.queue = &store->queue};
    pe_start_turn(&ticket, 1, true);
    const pe_store_status status = write_in_turn(store, write);
    pe_end_turn(&ticket, 1, true);
    return status;
}
