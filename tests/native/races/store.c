/* Writers change two stores while readers check that every view is whole. Built with
   ThreadSanitizer, or with AddressSanitizer.

   Each write takes a group of keys, and removes them or gives them all one value. A step adds 1 to
   one group in both stores. So a group is all there or all gone, and has a single value. */
#include <stdatomic.h>
#include <stdio.h>

#include "store/admission.h"
#include "store/reads.h"
#include "store/steps.h"

enum { GROUPS = 40, GROUP = 25, KEYS = GROUPS * GROUP, WIDTH = 4, WRITES = 3000, KEY_BYTES = 8 };

static pe_store keyed, numbered, *const both[] = {&keyed, &numbered};
static bool has_strings;
static int64_t integers[KEYS], offsets[KEYS + 1];
static char text[KEYS * KEY_BYTES + 1];
static atomic_int writers_left;

#define REQUIRE(claim)                                                                             \
    ((claim) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #claim), exit(1)))

static pe_key_list group_of(int group) {
    if (!has_strings) return (pe_key_list){GROUP, integers + group * GROUP, NULL};
    return (pe_key_list){GROUP, offsets, (uint8_t *)text + group * GROUP * KEY_BYTES};
}

static void find_group(const pe_view *view, int group, int64_t *ids) {
    const pe_key_list list = group_of(group);
    const pe_strings strings = {GROUP, NULL, list.words, true, list.text, GROUP * KEY_BYTES,
                                NULL,  0};
    const pe_keys keys = {.integers = {(uint8_t *)list.words, GROUP, 8, 0, 0, PE_I64},
                          .strings = has_strings ? &strings : NULL,
                          .count = GROUP};
    find_live_keys(&view->keys, &keys, 0, GROUP, &(pe_padding_key){0}, ids);
}

static int64_t *row_in(const pe_view *view, int64_t slot) {
    return (int64_t *)view->generation->fields[0] + slot * WIDTH;
}

static void write_group(int group, bool removes, int64_t value) {
    int64_t rows[GROUP][WIDTH], ids[GROUP];
    for (int i = 0; i < GROUP * WIDTH; i++) rows[i / WIDTH][i % WIDTH] = value;
    const pe_values values[] = {{(uint8_t *)rows, sizeof rows[0]}, {(uint8_t *)&value, 0}};
    pe_write write = {.kind = has_strings ? PE_STRING_KEYS : PE_SMALL_KEYS, .ids = ids};
    if (removes)
        write.removed = group_of(group);
    else
        write.keys = group_of(group), write.count = GROUP, write.values = values;
    REQUIRE(pe_write_store(&keyed, &write) == PE_STORED);
    REQUIRE(write.num_removed == 0 || write.num_removed == GROUP);
    free(write.evicted.words), free(write.evicted.text);
}

typedef struct {
    uint64_t keys[GROUP], moves[GROUP];
    int64_t count;
    uint8_t *rows;
} step_table;

static void add_one(void *untyped) {
    for (step_table *table = untyped; table < (step_table *)untyped + 2; table++) {
        int64_t *rows = (int64_t *)table->rows;
        for (int i = 0; i < table->count * WIDTH; i++)
            rows[(uint32_t)table->moves[i / WIDTH] * WIDTH + i % WIDTH] =
                rows[(table->moves[i / WIDTH] >> 32) * WIDTH + i % WIDTH] + 1;
    }
}

/* The last group is only ever stepped, so it has the value of the numbered rows. */
static void step_last_group(void) {
    pe_view *views[2];
    pe_pin(both, 2, views);
    step_table tables[2] = {{.count = GROUP}, {.count = GROUP}};
    pe_stepped stepped[2];
    pe_ticket tickets[2];
    find_group(views[0], GROUPS - 1, (int64_t *)tables[0].keys);
    for (int i = 0; i < GROUP; i++) tables[1].keys[i] = i;
    for (int t = 0; t < 2; t++)
        stepped[t] = (pe_stepped){.read = views[t],
                                  .keys = tables[t].keys,
                                  .num_keys = &tables[t].count,
                                  .moves = tables[t].moves,
                                  .rows = &tables[t].rows};
    REQUIRE(pe_step(both, stepped, 2, tickets, add_one, tables) == PE_STORED);
    pe_unpin(views[0]), pe_unpin(views[1]);
}

static void *write_many(void *seed) {
    for (int64_t i = 0; i < WRITES; i++) {
        const uint64_t chance = hash_id((uintptr_t)seed, i);
        const int group = chance % (GROUPS - 1), kind = chance >> 32 & 7;
        int64_t ids[GROUP];
        if (kind == 0)
            step_last_group();
        else if (kind == 1)
            REQUIRE(!pe_greet(&keyed, &(pe_arrivals){group_of(group), 3, ids, 0, 0}));
        if (kind > 1) write_group(group, kind > 4, i);
    }
    writers_left--;
    return NULL;
}

static void check_views(pe_view *const *views) {
    const pe_view *view = views[0];
    uint64_t *filled = malloc(view->num_slots / 8 + 8);
    pe_filled_slots(view, filled);
    int64_t count = 0, ids[GROUP], value = 0;
    for (int group = 0; group < GROUPS; group++) {
        find_group(view, group, ids);
        pe_find_slots(view, ids, GROUP, -1);
        for (int i = 0; i < GROUP; i++) {
            REQUIRE((ids[i] < 0) == (ids[0] < 0));
            if (ids[i] < 0) continue;
            count++, value = row_in(view, ids[0])[0];
            REQUIRE(filled[ids[i] / 64] >> ids[i] % 64 & 1);
            for (int c = 0; c < WIDTH; c++) REQUIRE(row_in(view, ids[i])[c] == value);
            const int64_t beside = ((int64_t *)view->generation->fields[1])[ids[i]];
            REQUIRE(beside == (group == GROUPS - 1 ? 0 : value));
        }
    }
    REQUIRE(count == view->count && count == pe_written_since(view, 0, NULL, 0));
    for (int64_t at = 0; at < ceil_div(view->num_slots, 64); at++)
        count -= __builtin_popcountll(filled[at]);
    REQUIRE(count == 0);
    for (int i = 0; i < GROUP; i++)
        REQUIRE(row_in(views[1], slot_of(&views[1]->keys.slots, i))[0] == value);
    free(filled);
}

/* One reader lingers, so that the writers run out of slots and start new generations. */
static void *read_many(void *lingers) {
    while (writers_left) {
        pe_view *views[2];
        pe_pin(both, 2, views);
        for (int round = 0; round < (lingers ? 20 : 1); round++) check_views(views);
        pe_unpin(views[0]), pe_unpin(views[1]);
    }
    return NULL;
}

static void open_store(pe_store *store, bool has_keys, int64_t count) {
    static const int64_t zeros[WIDTH];
    *store = (pe_store){.has_keys = has_keys, .memory_limit = 1e9, .num_fields = 2};
    store->capacity = has_keys ? KEYS : 0;
    store->widths = malloc(2 * sizeof(int64_t));
    store->widths[0] = sizeof zeros, store->widths[1] = 8;
    const pe_values values[] = {{(uint8_t *)zeros, 0}, {(uint8_t *)zeros, 0}};
    const pe_contents contents = {.count = count, .values = values, .file = -1};
    REQUIRE(pe_open_store(store, &contents, (int64_t[2]){0}) == PE_STORED);
}

int main(void) {
    REQUIRE(pe_watch_forks());
    for (int i = 0; i < KEYS; i++) {
        integers[i] = i * INT64_C(1000003), offsets[i + 1] = (i + 1) * KEY_BYTES;
        snprintf(text + i * KEY_BYTES, KEY_BYTES + 1, "key%05u", (unsigned)i % 100000);
    }
    for (int round = 0; round < 2; round++, has_strings = true) {
        open_store(&keyed, true, 0), open_store(&numbered, false, GROUP);
        write_group(GROUPS - 1, false, 0);
        writers_left = 2;
        pthread_t threads[4];
        for (uintptr_t t = 0; t < 4; t++)
            pthread_create(threads + t, NULL, t < 2 ? write_many : read_many, (void *)(t % 2));
        for (int t = 0; t < 4; t++) pthread_join(threads[t], NULL);
        pe_free_store(&keyed), pe_free_store(&numbered);
    }
    puts("every view was whole");
}
