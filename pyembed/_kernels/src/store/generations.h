/* Makes a store's first set of arrays, and copies its live rows to the next. */
#pragma once

#include "store/journal.h"

enum {
    LEAST_ROOM = 16,
    LARGEST_PAGE_BITS = 12,
    /* A huge page that is barely begun must be a small part of its array. */
    LEAST_HUGE_ROOM = 16 << 20,
    DEAD_TEXT_FOR_EACH_ROW = 2, /* bytes */
    WORTH_RETURNING = 1 << 20,  /* bytes */
};

/* The most that a write can use up. */
typedef struct {
    int64_t slots, ids, text_bytes, changes;
} pe_needs;

/* Where the values of one field come from. Without data, a row keeps those that it has. */
typedef struct {
    const uint8_t *data;
    int64_t stride;
} pe_values;

/* What a store starts with. */
typedef struct {
    int64_t count;
    const pe_values *values;
    int file; /* if it is not -1, the rows are mapped from here */
    int64_t offset;
    pe_key_list keys;
    pe_key_kind kind;
    const uint32_t *ages; /* or NULL */
    uint64_t seed;
    int64_t version;
    pe_history history;
} pe_contents;

static int64_t slot_bytes(const pe_store *store) {
    int64_t total = 0;
    for (int64_t f = 0; f < store->num_fields; f++) total += store->widths[f];
    return total;
}

/* Twice the need makes copying take constant time for each row that is written. */
static int64_t room_for(int64_t count) { return min64(2 * count + LEAST_ROOM, PE_NO_SLOT - 1); }

static void *add_array(pe_generation *arrays, int64_t count, int64_t width, bool *has_failed) {
    const size_t size = (count + 1) * width;
    const bool is_huge = size >= LEAST_HUGE_ROOM && !arrays->num_mapped;
    void *array = reserve_region(arrays->regions + arrays->num_regions++, size, is_huge);
    *has_failed |= !array;
    return array;
}

static pe_generation *new_generation(const pe_store *store, int64_t rows, int64_t ids,
                                     int64_t text_bytes, const pe_contents *mapped) {
    const int64_t own_bytes = slot_bytes(store) - (mapped ? store->widths[0] : 0);
    if ((double)rows * own_bytes + text_bytes > store->memory_limit) return NULL;
    const size_t size = sizeof(pe_generation) + store->num_fields * sizeof(uint8_t *);
    const int64_t num_regions = store->num_fields + ARRAYS_BESIDE_FIELDS;
    pe_generation *g = calloc(1, size + num_regions * sizeof(pe_region));
    if (!g) return NULL;
    g->regions = (pe_region *)((char *)g + size);
    const int64_t slots = g->slots_room = room_for(rows);
    ids = g->ids_room = max64(ids, slots);
    bool failed = false;
    const int bits = 64 - __builtin_clzll(3 * slots); /* a write may remove all and write as many */
    g->journal.page_bits = min64(max64(bits - 8, 4), LARGEST_PAGE_BITS);
    g->journal.ring_mask = (INT64_C(1) << (bits + 1 - g->journal.page_bits)) - 1;
    g->journal.pages = add_array(g, g->journal.ring_mask, sizeof(pe_change *), &failed);
    g->pinned = -1;
    if (mapped) {
        g->num_mapped = g->mapped_rows = rows;
        g->fields[0] = reserve_over_file(g->regions + g->num_regions++, slots * store->widths[0],
                                         mapped->file, mapped->offset, rows * store->widths[0]);
        failed |= !g->fields[0];
    }
    for (int64_t f = mapped != NULL; f < store->num_fields; f++)
        g->fields[f] = add_array(g, slots, store->widths[f], &failed);
    g->notes = add_array(g, slots, sizeof *g->notes, &failed);
    g->filled = add_array(g, slots / 64, sizeof *g->filled, &failed);
    g->last_born = add_array(g, slots / 64, sizeof *g->last_born, &failed);
    g->heads = add_array(g, ids, sizeof *g->heads, &failed);
    g->free_slots = reserve_region(g->regions + g->num_regions++, 4 * slots, false);
    failed |= !g->free_slots;
    if (store->has_keys) {
        g->text_room = 2 * text_bytes + 256;
        g->words = add_array(g, ids, sizeof *g->words, &failed);
        g->tenancies = add_array(g, ids, sizeof *g->tenancies, &failed);
        g->last_arrival = add_array(g, ids / 64, sizeof *g->last_arrival, &failed);
        g->last_departure = add_array(g, ids / 64, sizeof *g->last_departure, &failed);
        g->text = add_array(g, g->text_room, 1, &failed);
        g->free_ids = reserve_region(g->regions + g->num_regions++, 4 * ids, false);
        failed |= !g->free_ids;
    }
    if (store->capacity) {
        g->victims_room = min64(ids, ids / 32 + 16384);
        g->last_used = add_array(g, ids, sizeof *g->last_used, &failed);
        g->victims = add_array(g, g->victims_room, sizeof *g->victims, &failed);
    }
    if (failed) free_generation(g);
    return failed ? NULL : g;
}

/* Publishes the draft, whose generation is new, or frees that. */
static pe_store_status start_generation(pe_store *store, int64_t more_keys, int64_t twins[2]) {
    const pe_store_status status =
        store->has_keys ? hash_keys(store->draft, more_keys, twins) : PE_STORED;
    if (status) return free_generation(store->draft->generation), status;
    store->num_hashed = store->draft->count, store->num_added = 0;
    publish(&store, 1);
    return PE_STORED;
}

static void copy_field(uint8_t *to, pe_values from, int64_t count, int64_t width) {
    if (count && from.stride == width)
        memcpy(to, from.data, count * width);
    else
        for (int64_t i = 0; i < count; i++)
            memcpy(to + i * width, from.data + i * from.stride, width);
}

/* The caller has set the fields of `store` that are not the writer's, and zeroed the others. */
static inline pe_store_status pe_open_store(pe_store *store, const pe_contents *contents,
                                            int64_t twins[2]) {
    const int64_t count = contents->count;
    const bool is_mapped = contents->file >= 0 && count * store->widths[0] >= LEAST_MAPPED_BYTES;
    if (count > PE_MAX_LIVE_ROWS) return PE_STORE_FULL;
    if (!start_draft(store)) return PE_STORE_NO_MEMORY;
    pe_view *draft = store->draft;
    pe_generation *arrays = draft->generation = new_generation(
        store, count, 0, text_bytes_of(&contents->keys), is_mapped ? contents : NULL);
    if (!arrays) return PE_STORE_NO_MEMORY;
    for (int64_t f = is_mapped; f < store->num_fields; f++)
        copy_field(arrays->fields[f], contents->values[f], count, store->widths[f]);
    memset(arrays->filled, 0xff, count / 64 * 8);
    arrays->filled[count / 64] = (UINT64_C(1) << count % 64) - 1;
    for (int64_t id = 0; id < contents->keys.count; id++)
        store_key(arrays, id, &contents->keys, id);
    for (int64_t id = 0; store->capacity && contents->ages && id < count; id++)
        arrays->last_used[id] = store->clock - contents->ages[id];
    draft->count = arrays->num_ids = arrays->num_slots = count;
    draft->kind = contents->kind, draft->keys.hash.seed = contents->seed;
    draft->version = store->removals.horizon = contents->version;
    draft->history = contents->history;
    store->longest_key = longest_of(&contents->keys);
    return start_generation(store, 0, twins);
}

static void copy_live_rows(const pe_store *store, const pe_generation *old, pe_generation *arrays) {
    const bool has_strings = store->current->kind == PE_STRING_KEYS;
    for (int64_t id = 0; id < old->num_ids; id++) {
        const int64_t later = current_slot(old, min64(id + CHANGES_AHEAD, old->num_ids - 1));
        if (later != PE_NO_SLOT) {
            __builtin_prefetch(old->fields[0] + later * store->widths[0]);
            __builtin_prefetch(old->notes + later);
        }
        const int64_t from = current_slot(old, id);
        const int64_t to = from == PE_NO_SLOT ? PE_NO_SLOT : arrays->num_slots++;
        arrays->heads[id] = head_of(0, id, to);
        if (from == PE_NO_SLOT) continue;
        fill_slot(arrays, to, id, born_in(old, from));
        for (int64_t f = 0, width; f < store->num_fields; f++) {
            width = store->widths[f];
            memcpy(arrays->fields[f] + to * width, old->fields[f] + from * width, width);
        }
        if (has_strings)
            store_string(arrays, id, string_in(old->text, old->words[id]));
        else if (store->has_keys)
            arrays->words[id] = old->words[id];
    }
    const int64_t num_ids = arrays->num_ids = old->num_ids;
    if (store->capacity) memcpy(arrays->last_used, old->last_used, num_ids * sizeof(uint32_t));
    if (!store->has_keys) return;
    memcpy(arrays->tenancies, old->tenancies, num_ids * sizeof(uint32_t));
    memcpy(arrays->last_arrival, old->last_arrival, ceil_div(num_ids, 64) * sizeof(int64_t));
    memcpy(arrays->last_departure, old->last_departure, ceil_div(num_ids, 64) * sizeof(int64_t));
    for (int64_t id = num_ids - 1; id >= 0; id--)
        if (current_slot(arrays, id) == PE_NO_SLOT) arrays->free_ids[arrays->num_free_ids++] = id;
}

/* Publishes the same rows in fresh arrays. Keys without rows lose their ids. */
static pe_store_status renew(pe_store *store, pe_needs needs) {
    const pe_generation *old = generation_of(store);
    const int64_t rows =
        store->current->count + max64(max64(needs.slots, needs.ids), needs.changes / 4);
    int64_t text_bytes = needs.text_bytes, twins[2];
    for (int64_t id = 0; store->current->kind == PE_STRING_KEYS && id < old->num_ids; id++)
        if (current_slot(old, id) != PE_NO_SLOT)
            text_bytes += string_in(old->text, old->words[id]).length;
    if (!start_draft(store)) return PE_STORE_NO_MEMORY;
    pe_view *draft = store->draft;
    draft->generation = new_generation(store, rows, old->num_ids, text_bytes, NULL);
    if (!draft->generation) return PE_STORE_NO_MEMORY;
    copy_live_rows(store, old, draft->generation);
    draft->keys.hash.seed = another_seed(draft->keys.hash.seed);
    return start_generation(store, needs.ids, twins);
}

static bool fits(const pe_generation *arrays, pe_needs needs) {
    return needs.slots <= arrays->num_free_slots + arrays->slots_room - arrays->num_slots &&
           needs.ids <= arrays->num_free_ids + arrays->ids_room - arrays->num_ids &&
           needs.text_bytes <= arrays->text_room - arrays->text_bytes &&
           needs.changes <= journal_room(arrays);
}

/* After a write that took `written` slots. Free slots are kept while writes keep needing them. */
static void shrink_if_idle(pe_store *store, int64_t written) {
    const pe_generation *arrays = generation_of(store);
    const int64_t idle = arrays->num_free_slots;
    const double kept = store->current->count / 16.0 + arrays->mapped_rows + 2 * store->usual_need;
    const double need = max64(written, arrays->journal_end - arrays->reclaimed);
    store->usual_need = need > store->usual_need ? need : store->usual_need * (63.0 / 64);
    const int64_t text_kept =
        max64(DEAD_TEXT_FOR_EACH_ROW * store->current->count, arrays->text_bytes / 16) +
        arrays->mapped_rows * store->widths[0];
    if ((idle > kept && idle * slot_bytes(store) > WORTH_RETURNING) ||
        arrays->dead_text_bytes > max64(text_kept, WORTH_RETURNING))
        renew(store, (pe_needs){0});
}
