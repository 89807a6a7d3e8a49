#include "graph/link.h"

#include <float.h>

#include "graph/walk.h"

enum {
    MOST_CANDIDATES = 256,
    NEW_DEGREE = 36,    /* leaves room for edges back */
    PRUNED_DEGREE = 44, /* so that not every offer needs a pruning */
    MENDING_EDGES = PE_OFFERS / PE_DEGREE / 2,
};

#define GAP_OF_COPIES 0x1p-18f

typedef struct {
    uint32_t nodes[MOST_CANDIDATES + LANES];
    int count;
} node_list;

_Static_assert(sizeof(walker) <= PE_SCRATCH_BYTES, "a walker must fit in a task's scratch");

PE_INLINE uint64_t offer_of(uint32_t start, uint32_t end) { return (uint64_t)start << 32 | end; }
PE_INLINE uint32_t start_of(uint64_t offer) { return offer >> 32; }

PE_INLINE uint64_t *offer_both_ways(uint64_t *offers, uint32_t a, uint32_t b) {
    offers[0] = offer_of(a, b), offers[1] = offer_of(b, a);
    return offers + 2;
}

PE_INLINE uint64_t *blank_offers(const pe_graph_job *job, int64_t number) {
    return memset(job->offers + number * PE_OFFERS, 0xff, PE_OFFERS * sizeof *job->offers);
}

/* Copies of a node need edges to be found, but must not crowd out the ways to leave them. Keeps a
   few by lot, so that together they form one web, and gives them a gap below any other. */
static void thin_copies(uint32_t node, float least_gap, node_list *list, float *gaps) {
    uint32_t copies = 0, kept = 0;
    for (int i = 0; i < list->count; i++) copies += gaps[i] <= least_gap;
    if (!copies) return;
    for (int i = 0; i < list->count; i++) {
        const bool is_copy = gaps[i] <= least_gap;
        const uint32_t lot = hash_of(hash_of(node, 32) ^ list->nodes[i], 16) * copies >> 16;
        list->nodes[kept] = list->nodes[i], gaps[kept] = is_copy ? -FLT_MAX : gaps[i];
        kept += !is_copy || lot < USUAL_COPIES;
    }
    list->count = kept;
}

/* Keeps at most `most` of the candidates for a node, whose probe is in `p`. Each is dropped if a
   better one that was kept is nearer to it than the node is. Ranking by score but judging nearness
   by angle is what lets the graph serve dot products of rows whose lengths differ. */
static void prune(const pe_graph *graph, uint32_t node, probe *p, node_list *ranked, int most) {
    float own_gaps[MOST_CANDIDATES + LANES], gaps[MOST_CANDIDATES + LANES];
    uint32_t *nodes = ranked->nodes;
    const float slack = graph->frame.slack;
    const float unit = graph->frame.metric == PE_BY_L2 ? p->length * p->length : 1;
    PE_VARIANT(measure_nodes)(GAPS, graph, p, nodes, ranked->count, own_gaps);
    thin_copies(node, GAP_OF_COPIES * unit, ranked, own_gaps);
    int count = ranked->count;
    for (int kept = 1; kept < min64(count, most); kept++) {
        probe_from_node(graph, nodes[kept - 1], p);
        PE_VARIANT(measure_nodes)(GAPS, graph, p, nodes + kept, count - kept, gaps + kept);
        int64_t left = kept;
        for (int i = kept; i < count; i++) {
            const float own_gap = own_gaps[i];
            nodes[left] = nodes[i], own_gaps[left] = own_gap;
            left += slack * gaps[i] >= own_gap;
        }
        count = left;
    }
    ranked->count = min64(count, most);
}

/* Sorts by key, and drops the nodes that are not in the graph. */
static void rank(const pe_graph *graph, const probe *p, node_list *list) {
    float keys[MOST_CANDIDATES + LANES];
    entry sorted[MOST_CANDIDATES];
    int count = 0;
    PE_VARIANT(measure_nodes)(KEYS, graph, p, list->nodes, list->count, keys);
    for (int i = 0; i < list->count; i++) {
        keys[count] = keys[i], list->nodes[count] = list->nodes[i];
        count += keys[i] > -__builtin_inff();
    }
    sort_by_key(keys, list->nodes, count, sorted);
    for (int i = 0; i < count; i++) list->nodes[i] = sorted[i].tag;
    list->count = count;
}

static void read_edges(const pe_graph_job *job, uint32_t node, node_list *list) {
    const uint32_t *edges = edges_of(&job->graph, job->level, node);
    for (list->count = 0; list->count < PE_DEGREE; list->count++) {
        list->nodes[list->count] = read_edge(edges + list->count);
        if (list->nodes[list->count] >= job->graph.count) break;
    }
}

static void write_edges(const pe_graph_job *job, uint32_t node, const node_list *list) {
    uint32_t *edges = edges_of(&job->graph, job->level, node);
    for (int i = 0; i < PE_DEGREE; i++)
        __atomic_store_n(edges + i, i < list->count ? list->nodes[i] : PE_NO_NODE,
                         __ATOMIC_RELAXED);
}

static void prefetch_records(const pe_graph *graph, const node_list *list) {
    keep_prefetches();
    for (int i = 0; i < list->count; i++) prefetch_record(graph, list->nodes[i]);
}

void PE_VARIANT(link_nodes)(const pe_graph_job *job, pe_task task) {
    const span mine = share_of(job->count, task);
    walker *w = task.scratch;
    w->job = job, w->excluded_bits = w->num_excluded = 0;
    for (int64_t number = mine.begin; number < mine.end; number++) {
        const uint32_t node = w->hidden = job->nodes[number];
        probe_from_node(&job->graph, node, &w->query);
        PE_VARIANT(walk)(w);
        node_list found;
        found.count = min64(w->count, MOST_CANDIDATES);
        for (int i = 0; i < found.count; i++) found.nodes[i] = node_of(w->beam[i]);
        prune(&job->graph, node, &w->query, &found, NEW_DEGREE);
        uint64_t *offers = blank_offers(job, number);
        for (int i = 0; i < found.count; i++)
            offers = offer_both_ways(offers, node, found.nodes[i]);
    }
}

/* Most edges go both ways, so a node's neighbours are also those that lose a way through it.
   Each is joined to the best two of the others. */
void PE_VARIANT(unlink_nodes)(const pe_graph_job *job, pe_task task) {
    const pe_graph *graph = &job->graph;
    const span mine = share_of(job->count, task);
    probe *p = task.scratch;
    for (int64_t number = mine.begin; number < mine.end; number++) {
        uint64_t *offers = blank_offers(job, number);
        node_list around, others;
        read_edges(job, job->nodes[number], &around);
        prefetch_records(graph, &around);
        for (int i = 0; i < around.count; i++) {
            const uint32_t neighbour = around.nodes[i];
            if (!(terms_of(graph, neighbour).length > 0)) continue;
            probe_from_node(graph, neighbour, p);
            others.count = around.count - 1;
            for (int j = 0; j < others.count; j++) others.nodes[j] = around.nodes[j + (j >= i)];
            rank(graph, p, &others);
            for (int j = 0; j < min64(others.count, MENDING_EDGES); j++)
                offers = offer_both_ways(offers, neighbour, others.nodes[j]);
        }
        around.count = 0;
        write_edges(job, job->nodes[number], &around);
    }
}

static void make_room(const pe_graph *graph, uint32_t node, probe *p, node_list *list) {
    prefetch_records(graph, list);
    probe_from_node(graph, node, p);
    rank(graph, p, list);
    if (list->count > PRUNED_DEGREE) prune(graph, node, p, list, PRUNED_DEGREE);
}

/* Moves a task's bound past the offers of a node that an earlier task began. */
PE_INLINE int64_t between_nodes(const pe_graph_job *job, int64_t at) {
    while (at && at < job->count && start_of(job->offers[at]) == start_of(job->offers[at - 1]))
        at++;
    return at;
}

void PE_VARIANT(accept_offers)(const pe_graph_job *job, pe_task task) {
    enum { AHEAD = 16 };
    const pe_graph *graph = &job->graph;
    const span mine = share_of(job->count, task);
    const int64_t stop = between_nodes(job, mine.end);
    for (int64_t at = between_nodes(job, mine.begin); at < stop;) {
        const uint32_t node = start_of(job->offers[at]);
        if (node >= graph->count) break;
        node_list list;
        read_edges(job, node, &list);
        for (; at < stop && start_of(job->offers[at]) == node; at++) {
            const uint32_t later = start_of(job->offers[min64(at + AHEAD, stop - 1)]);
            if (later < graph->count) prefetch_edges(edges_of(graph, job->level, later));
            const uint32_t end = job->offers[at];
            int known = end == node || end >= graph->count;
            for (int i = 0; i < list.count; i++) known |= list.nodes[i] == end;
            if (!known) list.nodes[list.count++] = end;
            if (list.count == MOST_CANDIDATES) make_room(graph, node, task.scratch, &list);
        }
        if (list.count > PE_DEGREE) make_room(graph, node, task.scratch, &list);
        write_edges(job, node, &list);
    }
}
