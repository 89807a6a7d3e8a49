/* Threads search a graph while another removes, recodes and adds its nodes. */

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "../graphs.h"

enum { NODES = 300, DIM = 24, CODE_BYTES = 48, SEARCHERS = 2, ROUNDS = 40, BEAM = 16, K = 5 };

pe_kernel pe_scalar_graph;

static float vectors[NODES * DIM], queries[DIM], axis[2 * CODE_BYTES] = {1}, drift[NODES];
static uint32_t signs[CODE_BYTES], numbers[NODES], edges[NODES * PE_DEGREE];
static uint64_t records[NODES * 8], offers[NODES * PE_OFFERS];
static atomic_bool is_done;
static atomic_int searches, strays;

static void run(void *scratch, const pe_graph_job *job) {
    pe_scalar_graph(job, (pe_task){0, 1, scratch});
}

static pe_vector floats(const float *values, int64_t count) {
    return (pe_vector){(const uint8_t *)values, count, sizeof(float), .type = PE_F32};
}

static void draw(float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = rand() / (float)RAND_MAX - 0.5f;
}

static void *search(void *graph) {
    int64_t proposals[BEAM], count;
    pe_graph_job job = {*(const pe_graph *)graph, PE_PROPOSE, 1, .beam = BEAM, .k = K};
    job.vectors = floats(queries, DIM), job.budget = INT64_MAX;
    job.proposals = proposals, job.num_proposals = &count;
    void *scratch = aligned_alloc(64, PE_SCRATCH_BYTES);
    for (; !is_done; searches++) {
        run(scratch, &job);
        strays += count < K;
        for (int i = 0; i < count; i++) strays += proposals[i] < 0 || proposals[i] >= NODES;
    }
    free(scratch);
    return NULL;
}

int main(void) {
    draw(vectors, NODES * DIM), draw(queries, DIM);
    for (int i = 0; i < CODE_BYTES; i++) signs[i] = (uint32_t)rand() << 1;
    const pe_frame frame = {axis, signs, 1, 0, 0, 1.05f, DIM, PE_BY_COSINE};
    graph_maker m = {{.beam = 40, .drift = drift, .offers = offers}, numbers, NULL, run};
    m.job.graph = (pe_graph){frame, (uint8_t *)records, NODES, 64, .edges = {edges}};
    m.job.vectors = floats(vectors, NODES * DIM), m.context = aligned_alloc(64, PE_SCRATCH_BYTES);
    build_graph(&m);
    pthread_t threads[SEARCHERS];
    for (int i = 0; i < SEARCHERS; i++) pthread_create(threads + i, NULL, search, &m.job.graph);
    for (int round = 0; round < ROUNDS || searches < 100; round++) {
        const int64_t first = 1 + rand() % (NODES - 10);
        const span some = {first, first + 8};
        remove_nodes(&m, some);
        draw(vectors, 8 * DIM);
        run_stage(&m, PE_ENCODE, some);
        add_nodes(&m, some);
    }
    is_done = true;
    for (int i = 0; i < SEARCHERS; i++) pthread_join(threads[i], NULL);
    free(m.context);
    puts(strays ? "a search went astray" : "every search found nodes");
    return strays != 0;
}
