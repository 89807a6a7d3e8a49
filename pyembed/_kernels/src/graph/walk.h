/* The beam search, which keeps the best nodes so far in order and scores their neighbours. */
#pragma once

#include "graph/codes.h"

enum {
    WIDEST_STEP = 32, /* nodes that are expanded at once */
    MOST_FRESH = WIDEST_STEP * PE_DEGREE,
    MERGED_AT = 48, /* contenders */
    MOST_CONTENDERS = MERGED_AT + 64,
    USUAL_COPIES = 8, /* of one row, among a node's edges */
    MOST_SEEN_BITS = 16,
    MOST_EXCLUDED_BITS = 14,
};

_Static_assert((int)PE_MAX_SEEDS <= (int)MOST_FRESH, "the seeds are scored at once");

enum { EXPANDED = 1, UNWANTED = 2, FLAG_BITS = 2 };

typedef struct {
    float key;
    uint32_t tag; /* the node, above its flags */
} entry;

enum { LINE_ENTRIES = LINE / sizeof(entry) };

PE_INLINE uint32_t node_of(entry e) { return e.tag >> FLAG_BITS; }

typedef struct {
    probe query;
    union {
        column_buffers buffers;
        /* A tag of the last node to hash to each slot. It stays in cache whatever the graph's size,
           and a node that it forgets is only scored again. */
        uint16_t seen[1 << MOST_SEEN_BITS];
    };
    entry beams[2][PE_MAX_BEAM + 2 * LINE_ENTRIES];
    uint32_t fresh[MOST_FRESH + LANES];
    float keys[MOST_FRESH + LANES];
    uint32_t excluded[1 << MOST_EXCLUDED_BITS]; /* a hash set, with PE_NO_NODE in empty slots */
    int excluded_bits;                          /* 0 if no node is excluded */

    const pe_graph_job *job;
    uint32_t hidden;
    entry *beam;
    int count, width, seen_bits;
    int first_unexpanded; /* or an earlier place */
    float bar;            /* a node needs a higher key to enter the beam */
    int num_excluded;
    bool filters, has_enough; /* wanted nodes */
} walker;

PE_INLINE uint32_t hash_of(uint32_t node, int bits) { return node * 0x9e3779b1u >> (32 - bits); }

PE_INLINE uint32_t *exclusion_slot(walker *w, uint32_t node) {
    uint32_t slot = hash_of(node, w->excluded_bits);
    while (w->excluded[slot] != node && w->excluded[slot] != PE_NO_NODE)
        slot = (slot + 1) & ((1u << w->excluded_bits) - 1);
    return w->excluded + slot;
}

/* Puts the best first, and ties in their own order. `keys` needs room for a vector past `count`,
   which is at most 256. No key may be NaN. */
PE_INLINE void sort_by_key(float *keys, const uint32_t *tags, int count, entry *sorted) {
    uint8_t ties[256];
    memset(ties, 0, count);
    vec_store(keys + count, vec_splat(0));
    for (int first = 0; first < count; first += LANES) {
        const vec some = vec_load(keys + first);
        ivec better = {0};
        for (int i = 0; i < count; i++) better -= vec_splat(keys[i]) > some;
        int32_t ranks[LANES];
        vec_store(ranks, (vec)better);
        for (int i = first; i < min64(first + LANES, count); i++)
            sorted[ranks[i - first] + ties[ranks[i - first]]++] = (entry){keys[i], tags[i]};
    }
}

/* Fills the beam for `query`, passing over `hidden`. False if it gave up. */
bool PE_VARIANT(walk)(walker *w);
