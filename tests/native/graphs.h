/* Builds and changes a small graph of one level, as pyembed/_index does a large one. */
#pragma once

#include <stdlib.h>

#include "graph/job.h"

typedef struct {
    pe_graph_job job; /* with the graph, a vector and a drift for each node, and room for offers */
    uint32_t *numbers;
    void *context;
    void (*run)(void *context, const pe_graph_job *job);
} graph_maker;

static int by_value(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void run_stage(graph_maker *m, pe_graph_stage stage, span nodes) {
    pe_graph_job job = m->job;
    job.stage = stage, job.nodes = m->numbers + nodes.begin, job.count = nodes.end - nodes.begin;
    if (stage == PE_ACCEPT) qsort(job.offers, job.count *= PE_OFFERS, sizeof(uint64_t), by_value);
    m->run(m->context, &job);
}

/* As with the rest of a record, searches may read the sign meanwhile. */
__attribute__((no_sanitize("thread"))) static void mark(pe_graph *graph, span nodes, bool is_in) {
    for (int64_t node = nodes.begin; node < nodes.end; node++) {
        volatile uint8_t *sign = graph->records + (node + 1) * graph->record_bytes - 1;
        *sign = is_in ? *sign & 0x7f : *sign | 0x80;
    }
}

static void add_nodes(graph_maker *m, span nodes) {
    run_stage(m, PE_LINK, nodes);
    mark(&m->job.graph, nodes, true);
    run_stage(m, PE_ACCEPT, nodes);
}

static void remove_nodes(graph_maker *m, span nodes) {
    mark(&m->job.graph, nodes, false);
    run_stage(m, PE_UNLINK, nodes);
    run_stage(m, PE_ACCEPT, nodes);
}

static void build_graph(graph_maker *m) {
    pe_graph *graph = &m->job.graph;
    memset(graph->records, 0, graph->count * graph->record_bytes);
    memset(graph->edges[0], 0xff, graph->count * PE_DEGREE * sizeof(uint32_t));
    memset(m->job.drift, 0, graph->count * sizeof(float));
    for (int64_t node = 0; node < graph->count; node++) m->numbers[node] = node;
    graph->entries = m->numbers, graph->num_entries = 1, m->job.budget = INT64_MAX;
    run_stage(m, PE_ENCODE, (span){0, graph->count});
    for (int64_t done = 0; done < graph->count; done = 2 * done + 1)
        add_nodes(m, (span){done, min64(2 * done + 1, graph->count)});
}
