/* A table that changes while it is read: the store behind Collection and LiveTable.

   The rules for threads, which every other file here relies on:

   1. A row and its columns lie in a slot, which does not change while any view can see it. A
      change takes a free slot, and notes in the journal what it replaced.
   2. A view is one version of the table. A call pins the current view, reads only through it, and
      never waits for a writer.
   3. A write is one native call, made in its turn. It first reserves all that it needs, then
      changes the heads, and publishes a new view last. So it cannot fail or be interrupted half
      way, and nobody sees a part of it.
   4. A slot, a journal entry or a removed key's id is used again once the oldest pinned view of
      its generation is past it.
   5. A generation is one set of arrays. When one is full or wasteful, the writer copies the live
      rows to another and leaves the old one to its readers. So a writer never waits for a reader,
      and a reader that stays for ever costs one copy.
   6. Ids outlast generations, so optimisers and indexes keep their state by id.

   A search also reads slots that its view cannot see, and discards their scores. */
#pragma once

#include <stddef.h>

#include "lookup/live_keys.h"
#include "store/key_list.h"
#include "store/memory.h"
#include "store/turns.h"

enum { PE_MAX_BRANCHES = 16, PE_MAX_FIELDS = 256, ARRAYS_BESIDE_FIELDS = 14 };
#define PE_MAX_LIVE_ROWS (INT64_C(1) << 31)

typedef enum {
    PE_STORED,
    PE_STORE_NO_MEMORY,
    PE_STORE_FULL,
    PE_OTHER_KEY_KIND,
    PE_UNKNOWN_ROW,
    PE_TWIN_KEYS,
    PE_STORE_MOVED_ON, /* it is not at the version that the write was made for */
} pe_store_status;

/* Integers are their 64 bits. The first one with the top bit set decides how all are shown. */
typedef enum { PE_NO_KEYS_YET, PE_SMALL_KEYS, PE_SIGNED, PE_UNSIGNED, PE_STRING_KEYS } pe_key_kind;

/* Copies of a table that are changed apart give the same versions to other contents. Each starts
   a branch at its first write, so that a file of changes can say which it belongs to. */
typedef struct {
    uint64_t name;
    int64_t first_version, began; /* in nanoseconds since 1970 */
} pe_branch;

typedef struct {
    uint64_t family; /* all copies of a table share it */
    int64_t count;
    pe_branch branches[PE_MAX_BRANCHES];
    int64_t changed_at; /* when its last write was made or, if it follows, that file was written */
    bool follows;
} pe_history;

typedef struct {
    pe_region region;
    int64_t users; /* views; under pins_mutex */
} pe_buckets;

typedef struct {
    /* By slot, or by 64 slots. */
    pe_slot_note *notes;
    uint64_t *filled;
    int64_t *last_born;
    /* By id, or by 64 ids. */
    uint64_t *heads, *words;
    uint32_t *tenancies; /* how many keys have had the id, less the first of a loaded table */
    int64_t *last_arrival, *last_departure;
    uint32_t *last_used;
    uint8_t *text;
    pe_journal journal;
    int64_t journal_end;

    struct pe_view *oldest, *newest; /* under pins_mutex */

    /* The rest is the writer's, but for the fields. */
    uint32_t *free_slots, *free_ids;
    uint64_t *victims; /* see eviction.h */
    int64_t num_free_slots, num_free_ids, num_victims, next_victim, victims_room;
    int64_t num_slots, num_ids, text_bytes, slots_room, ids_room, text_room;
    int64_t dead_text_bytes;
    int64_t num_mapped, mapped_rows; /* the first slots are a file's, and so many are filled */
    /* Positions in the journal: up to where it is reclaimed and has pages, and that of the newest
       view before the current one, or -1. */
    int64_t reclaimed, paged, pinned;
    int64_t num_regions;
    pe_region *regions;
    uint8_t *fields[]; /* the rows, and then each column */
} pe_generation;

typedef struct pe_view {
    pe_live_keys keys;
    pe_generation *generation;
    int64_t count, num_slots;
    int64_t version;
    int64_t writes, removals, resets; /* since it was made; unlike the version, they only rise */
    pe_key_kind kind;
    bool is_slice;
    pe_history history;

    pe_buckets *buckets;
    int64_t pins;
    struct pe_view *older, *newer;
} pe_view;

#define PE_SHARED_VIEW_BYTES offsetof(pe_view, pins) /* those that never change */

/* The keys that were removed lately, oldest first. */
typedef struct {
    struct pe_removal {
        int64_t version, word; /* a string's word is its length */
    } *entries;
    uint8_t *text;
    int64_t first, end, room, text_first, text_end, text_room;
    int64_t horizon; /* it has every removal after this version */
} pe_removals;

typedef struct {
    pe_view *current; /* under pins_mutex, unless it is the caller's turn */
    pe_queue queue;

    bool has_keys;
    int64_t capacity; /* 0 for none */
    double memory_limit;
    int64_t num_fields, *widths;

    /* The rest is the writer's. */
    pe_view *draft;
    pe_removals removals;
    int64_t num_hashed, num_added; /* in the hash table now, and since it was made */
    int64_t longest_key;
    double usual_need; /* of slots beyond the live ones */
    uint32_t clock;    /* of uses, for eviction */
    unsigned branch_forks;
    bool has_own_branch;
    pe_region waiting_region;
    uint64_t *waiting; /* see admission.h */
} pe_store;

PE_INLINE pe_generation *generation_of(const pe_store *store) { return store->current->generation; }

static void free_generation(pe_generation *arrays) {
    for (int64_t page = 0; arrays->journal.pages && page <= arrays->journal.ring_mask; page++)
        free(arrays->journal.pages[page]);
    for (int64_t i = 0; i < arrays->num_regions; i++) release_region(arrays->regions[i]);
    free(arrays);
}

static void free_buckets(pe_buckets *buckets) {
    if (buckets) release_region(buckets->region);
    free(buckets);
}

/* The views are of one moment. Where a store is NULL, the view is left as it is. */
static inline void pe_pin(pe_store *const *stores, int64_t count, pe_view **views) {
    pthread_mutex_lock(&pins_mutex);
    for (int64_t i = 0; i < count; i++)
        if (stores[i]) (views[i] = stores[i]->current)->pins++;
    pthread_mutex_unlock(&pins_mutex);
}

static inline void pe_unpin(pe_view *view) {
    pe_generation *arrays = view->generation;
    pthread_mutex_lock(&pins_mutex);
    if (--view->pins) {
        pthread_mutex_unlock(&pins_mutex);
        return;
    }
    *(view->older ? &view->older->newer : &arrays->oldest) = view->newer;
    *(view->newer ? &view->newer->older : &arrays->newest) = view->older;
    const bool ends_buckets = view->buckets && !--view->buckets->users;
    const bool ends_generation = !arrays->oldest;
    pthread_mutex_unlock(&pins_mutex);
    if (ends_buckets) free_buckets(view->buckets);
    if (ends_generation) free_generation(arrays);
    free(view);
}

/* The next view starts as a copy of the current one. */
static bool start_draft(pe_store *store) {
    if (!store->draft && !(store->draft = calloc(1, sizeof(pe_view)))) return false;
    if (store->current) memcpy(store->draft, store->current, PE_SHARED_VIEW_BYTES);
    return true;
}

/* Under pins_mutex. The view that it replaces becomes the draft, which the caller must unpin. */
static void install_draft(pe_store *store) {
    pe_view *view = store->draft;
    pe_generation *arrays = view->generation;
    view->keys.slots =
        (pe_slots){arrays->heads, arrays->notes, arrays->journal, arrays->journal_end, 0, 1};
    view->keys.words = arrays->words, view->keys.text = arrays->text;
    view->keys.num_ids = arrays->num_ids, view->keys.has_strings = view->kind == PE_STRING_KEYS;
    view->num_slots = arrays->num_slots;
    view->pins = 1, view->older = arrays->newest, view->newer = NULL;
    *(view->older ? &view->older->newer : &arrays->oldest) = arrays->newest = view;
    if (view->buckets) view->buckets->users++;
    store->draft = store->current;
    store->current = view;
}

/* Readers see the drafts of all these stores, or of none. */
static void publish(pe_store *const *stores, int64_t count) {
    pthread_mutex_lock(&pins_mutex);
    for (int64_t i = 0; i < count; i++) install_draft(stores[i]);
    pthread_mutex_unlock(&pins_mutex);
    for (int64_t i = 0; i < count; i++) {
        if (stores[i]->draft) pe_unpin(stores[i]->draft);
        stores[i]->draft = NULL;
    }
}

/* Views that are pinned outlast it. */
static inline void pe_free_store(pe_store *store) {
    if (store->current) pe_unpin(store->current);
    release_region(store->waiting_region);
    free(store->removals.entries), free(store->removals.text);
    free(store->draft), free(store->widths);
}
