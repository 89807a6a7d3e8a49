/* Remembers the keys that were removed lately, for files of changes. */
#pragma once

#include "store/keys.h"

/* They take memory too. A follower that is further behind gets a file of everything. */
enum { LEAST_REMOVALS_KEPT = 32768, ROWS_FOR_EACH_REMOVAL = 32 };

/* Moves what is kept of a buffer to the start of one that has room for `more`. */
static bool make_room(void *buffer, int64_t size, int64_t *first, int64_t *end, int64_t *room,
                      int64_t more) {
    const int64_t kept = *end - *first, wanted = kept + kept / 4 + more + 16;
    if (*end + more < *room && *room <= 4 * wanted) return true;
    char *old = LOAD_AS(char *, buffer), *fresh = malloc(wanted * size);
    if (!fresh) return false;
    if (kept) memcpy(fresh, old + *first * size, kept * size);
    memcpy(buffer, &fresh, sizeof fresh);
    free(old);
    *first = 0, *end = kept, *room = wanted;
    return true;
}

/* Old removals go before a write and not after it, so those of the last write are all there. */
static bool reserve_removals(pe_store *store, int64_t count, int64_t text_bytes) {
    pe_removals *log = &store->removals;
    const int64_t most = max64(LEAST_REMOVALS_KEPT, store->current->count / ROWS_FOR_EACH_REMOVAL);
    if (!count) return true;
    for (; log->end - log->first > most; log->first++) {
        log->horizon = log->entries[log->first].version;
        if (store->current->kind == PE_STRING_KEYS)
            log->text_first += log->entries[log->first].word;
    }
    return make_room(&log->entries, sizeof *log->entries, &log->first, &log->end, &log->room,
                     count) &&
           make_room(&log->text, 1, &log->text_first, &log->text_end, &log->text_room, text_bytes);
}

static void note_removed_integer(pe_store *store, int64_t key) {
    pe_removals *log = &store->removals;
    log->entries[log->end++] = (struct pe_removal){store->draft->version, key};
}

static void note_removed_string(pe_store *store, pe_string key) {
    pe_removals *log = &store->removals;
    memcpy(log->text + log->text_end, key.bytes, key.length);
    log->text_end += key.length;
    note_removed_integer(store, key.length);
}

static void forget_removals(pe_store *store) {
    pe_removals *log = &store->removals;
    log->first = log->end, log->text_first = log->text_end, log->horizon = store->draft->version;
}

/* For the caller to free. */
static bool allocate_keys(pe_key_list *keys, int64_t count, int64_t text_bytes, bool has_strings) {
    *keys = (pe_key_list){0, calloc(count + 1, 8), has_strings ? malloc(text_bytes + 1) : NULL};
    return keys->words && (keys->text || !has_strings);
}

/* `keys` has room for them. */
static void copy_last_removals(const pe_removals *log, int64_t count, pe_key_list *keys) {
    keys->count = count;
    for (int64_t i = 0; i < count; i++) {
        const int64_t word = log->entries[log->end - count + i].word;
        keys->words[i + (keys->text != NULL)] = keys->text ? keys->words[i] + word : word;
    }
    const int64_t size = text_bytes_of(keys);
    if (size) memcpy(keys->text, log->text + log->text_end - size, size);
}

/* Pins the current view, and lists the keys removed between `version` and it. The list is whole
   only if `version` is not below `horizon`. */
static inline bool pe_removed_since(pe_store *store, int64_t version, pe_view **view,
                                    pe_key_list *keys, int64_t *horizon) {
    pe_ticket ticket = {.queue = &store->queue};
    pe_start_turn(&ticket, 1, true);
    pe_pin(&store, 1, view);
    const pe_removals *log = &store->removals;
    const bool has_strings = store->current->kind == PE_STRING_KEYS;
    int64_t at = log->end, text_bytes = 0;
    for (; at > log->first && log->entries[at - 1].version > version; at--)
        text_bytes += has_strings ? log->entries[at - 1].word : 0;
    const bool has_memory = allocate_keys(keys, log->end - at, text_bytes, has_strings);
    if (has_memory) copy_last_removals(log, log->end - at, keys);
    *horizon = log->horizon;
    pe_end_turn(&ticket, 1, true);
    return has_memory;
}
