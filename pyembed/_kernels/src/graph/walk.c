/* A step expands several nodes at once, and prefetches their neighbours well ahead of scoring them,
   so that many cache misses are in flight. */

#include "graph/walk.h"

enum { USUAL_STEP = 8, SEEN_PER_PLACE = 128, LEAST_SEEN_BITS = 12, SCORED_AT_ONCE = 64 };

PE_INLINE uint16_t tag_of(uint32_t node) { return node | 0x8000; }

static bool is_wanted(walker *w, uint32_t node) {
    const pe_graph_job *job = w->job;
    if (job->allowed) {
        if (node >= job->table.count) return false;
        const uint32_t bit = job->table.slots ? slot_of(job->table.slots, node) : node;
        if (bit >= job->num_allowed || !(job->allowed[bit / 8] >> bit % 8 & 1)) return false;
    }
    return !w->excluded_bits || *exclusion_slot(w, node) != node;
}

/* Under a filter the best k wanted nodes lie further down the beam, which widens in proportion to
   their mean place. */
static void fit_to_filter(walker *w) {
    const int64_t k = w->job->k, deepest = w->job->deepest + w->num_excluded;
    int64_t at = 0, wanted = 0, places = 0;
    while (at < min64(w->count, deepest) && wanted < k)
        if (!(w->beam[at++].tag & UNWANTED)) wanted++, places += at;
    const int64_t width =
        wanted < k ? deepest : max64(w->job->beam * places / (k * (k + 1) / 2), at);
    w->has_enough = wanted == k && width <= PE_MAX_BEAM;
    w->width = min64(max64(width, w->job->beam), PE_MAX_BEAM);
    w->count = min64(w->count, w->width);
}

/* Whether a node that would go at `end` is in the beam already. Or enough copies of it may be: more
   would only push out the nodes that lead further. */
PE_INLINE bool repeats(const walker *w, const entry *first, const entry *end, entry e) {
    for (int copies = 0; end > first && unlikely(end[-1].key == e.key); end--) {
        copies += !(end[-1].tag & UNWANTED);
        if (node_of(end[-1]) == node_of(e) || copies == max64(w->job->k, USUAL_COPIES)) return true;
    }
    return false;
}

/* Copies at least `count` entries, in whole lines. */
PE_INLINE void copy_entries(entry *to, const entry *from, int count) {
    int at = 0;
    do {
        PE_UNROLL for (int v = 0; v < LINE_VECTORS; v++)
            vec_store((vec *)(to + at) + v, vec_load((const vec *)(from + at) + v));
    } while ((at = opaque(at + LINE_ENTRIES)) < count);
}

static void merge(walker *w, float *keys, const uint32_t *tags, int count) {
    entry sorted[MOST_CONTENDERS];
    int places[MOST_CONTENDERS];
    memset(places, 0, count * sizeof *places);
    const entry *const old = w->beam;
    const int room = w->filters ? PE_MAX_BEAM : w->width;
    sort_by_key(keys, tags, count, sorted);
    /* The binary searches advance together, so that none waits for its own loads. */
    w->beam[w->count].key = -__builtin_inff();
    for (int left = w->count + 1; left > 1; left -= left / 2) {
        for (int i = 0; i < count; i++)
            places[i] += -(old[places[i] + left / 2 - 1].key >= sorted[i].key) & left / 2;
    }
    entry *const merged = w->beams[old == w->beams[0]];
    int from = 0, to = 0;
    for (int i = 0; i < count && to + places[i] - from < room; i++) {
        entry e = sorted[i];
        copy_entries(merged + to, old + from, places[i] - from);
        to += places[i] - from, from = places[i];
        if (node_of(e) == w->hidden || repeats(w, merged, merged + to, e)) continue;
        if (w->filters && !is_wanted(w, node_of(e))) e.tag |= UNWANTED;
        merged[to++] = e;
    }
    const int rest = min64(w->count - from, room - to);
    copy_entries(merged + to, old + from, rest);
    w->first_unexpanded = min64(w->first_unexpanded, places[0]);
    w->beam = merged, w->count = to + rest;
    if (w->filters) fit_to_filter(w);
    w->bar = w->count == w->width ? merged[w->count - 1].key : -__builtin_inff();
}

static void score_fresh(walker *w, int count) {
    float keys[MOST_CONTENDERS + LANES];
    uint32_t tags[MOST_CONTENDERS];
    int contenders = 0;
    PE_VARIANT(measure_nodes)(KEYS, &w->job->graph, &w->query, w->fresh, count, w->keys);
    for (int first = 0; first < count; first += SCORED_AT_ONCE) {
        const int some = min64(SCORED_AT_ONCE, count - first);
        uint64_t above = 0;
        for (int at = 0; at < some; at += LANES)
            above |= lane_bits(vec_load(w->keys + first + at) > w->bar) << at;
        for (above &= ~0ull >> (SCORED_AT_ONCE - some); above; above &= above - 1) {
            const int at = first + __builtin_ctzll(above);
            keys[contenders] = w->keys[at], tags[contenders++] = w->fresh[at] << FLAG_BITS;
        }
        if (contenders >= MERGED_AT) merge(w, keys, tags, contenders), contenders = 0;
    }
    if (contenders) merge(w, keys, tags, contenders);
}

/* Adds the nodes that are unseen to `fresh`, up to the first that is out of range. */
PE_INLINE int add_unseen(walker *w, const uint32_t *nodes, int num_nodes, int first) {
    const pe_graph *graph = &w->job->graph;
    const uint32_t limit = graph->count;
    const int bits = w->seen_bits;
    int64_t count = first;
    for (int i = 0; i < num_nodes; i++) {
        const uint32_t node = read_edge(nodes + i);
        if (node >= limit) break;
        uint16_t *slot = w->seen + hash_of(node, bits);
        w->fresh[count] = node;
        count += *slot != tag_of(node);
        *slot = tag_of(node);
    }
    for (int i = first, stop = min64(count, records_ahead(graph)); i < stop; i++)
        prefetch_record(graph, w->fresh[i]);
    return count;
}

/* Expands the best `most` nodes that are yet to be, within `reach` places. Returns how many nodes
   it scored, or -1 if there was none to expand. */
static int step(walker *w, int level, int most, int reach) {
    const pe_graph *graph = &w->job->graph;
    const uint32_t *edges[WIDEST_STEP + 1];
    int chosen = 0, at = w->first_unexpanded, count = 0;
    for (reach = min64(reach, w->count); at < reach && chosen < most; at++) {
        edges[chosen] = edges_of(graph, level, node_of(w->beam[at]));
        chosen += !(w->beam[at].tag & EXPANDED);
        w->beam[at].tag |= EXPANDED;
    }
    w->first_unexpanded = at;
    if (!chosen) return -1;
    for (int i = 0; i < chosen; i++) prefetch_edges(edges[i]);
    for (int i = 0; i < chosen; i++) count = add_unseen(w, edges[i], PE_DEGREE, count);
    /* Most of the next step's nodes are these. */
    for (int next = 0; at < reach && next < most; at++) {
        if (w->beam[at].tag & EXPANDED) continue;
        prefetch_edges(edges_of(graph, level, node_of(w->beam[at]))), next++;
    }
    score_fresh(w, count);
    return count;
}

bool PE_VARIANT(walk)(walker *w) {
    const pe_graph_job *job = w->job;
    const pe_graph *graph = &job->graph;
    w->filters = job->allowed || w->num_excluded, w->has_enough = !w->filters;
    const int64_t places = w->filters ? 4 * job->beam : job->beam;
    w->seen_bits = LEAST_SEEN_BITS;
    while (w->seen_bits < MOST_SEEN_BITS && 1 << w->seen_bits < places * SEEN_PER_PLACE)
        w->seen_bits++;
    memset(w->seen, 0, sizeof *w->seen << w->seen_bits);
    w->beam = w->beams[0], w->width = job->beam, w->bar = -__builtin_inff();
    w->count = w->first_unexpanded = 0;
    score_fresh(w, add_unseen(w, graph->entries, graph->num_entries, 0));
    int64_t scored = 0;
    for (int level = graph->top; level >= job->level; level--) {
        const int reach = level == job->level ? PE_MAX_BEAM : 1;
        int num_seeds = level ? 0 : graph->num_seeds;
        for (int at = 0; at < w->count; at++) w->beam[at].tag &= ~EXPANDED;
        w->first_unexpanded = 0;
        /* At first the best node is soon outdone, and expanding the others would be wasted. */
        for (int most = 1, count; (count = step(w, level, most, reach)) >= 0 || num_seeds;) {
            /* Seeds come last, or a few that are alike would fill the beam and end the walk. */
            if (count < 0) {
                score_fresh(w, count = add_unseen(w, graph->seeds, num_seeds, 0));
                num_seeds = 0;
            }
            if ((scored += count) > job->budget) return false;
            const int widest = min64(max64(USUAL_STEP, w->count / 16), WIDEST_STEP);
            most = min64(w->first_unexpanded ? 2 * most : most, widest);
        }
    }
    return w->has_enough;
}
