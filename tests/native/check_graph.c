#include "graphs.h"
#include "runtime/thread_pool.h"
#include "trial.h"

/* Only a search is timed. */
static void run_untimed(void *context, const pe_graph_job *job) {
    const trial *t = context;
    pe_run(t->kernels->graph, job, t->may_use_threads ? 1e6 : 0);
}

static pe_frame random_frame(trial *t, int64_t dim, int64_t half) {
    float *axis = memset(allocate(t, 2 * half * sizeof(float)), 0, 2 * half * sizeof(float));
    axis[pick(t, 0, dim - 1)] = 1;
    const pe_vector signs = random_ints(t, PE_U32, half, 0, UINT32_MAX);
    return (pe_frame){axis, (const uint32_t *)signs.data,
                      1,    uniform(t),
                      0,    1.1f,
                      dim,  setting(t, "metric", PE_BY_DOT, PE_BY_L2, PE_BY_DOT)};
}

static void damage(trial *t, uint8_t *data, int64_t size) {
    for (int64_t left = size / 8; left; left--) data[pick(t, 0, size - 1)] = pick(t, 0, 255);
}

static void check_proposals(trial *t, pe_graph_job job) {
    const int64_t nodes = job.graph.count;
    job.stage = PE_PROPOSE, job.nodes = NULL, job.count = setting(t, "queries", 1, 9, 100);
    job.vectors = random_floats(t, job.count * job.graph.frame.dim);
    job.k = setting(t, "k", 1, 12, 10), job.beam = setting(t, "beam", job.k, 200, 32);
    if (setting(t, "exclude", 0, 1, 0)) job.excluded = random_ints(t, PE_I32, 9, -1, nodes);
    if (setting(t, "where", 0, 1, 0)) {
        job.allowed = random_ints(t, PE_U8, ceil_div(nodes, 8), 0, 255).data;
        job.num_allowed = job.table.count = nodes;
    }
    job.graph.num_seeds = setting(t, "seeds", 0, PE_MAX_SEEDS, 0);
    job.graph.seeds = (const uint32_t *)random_ints(t, PE_U32, job.graph.num_seeds, 0, nodes).data;
    job.deepest = setting(t, "deepest", 1, 100, 200);
    job.proposals = allocate(t, job.count * most_proposals(&job) * sizeof(int64_t));
    job.num_proposals = allocate(t, job.count * sizeof(int64_t));
    run_kernel(t, t->kernels->graph, &job, job.count);
    expect_same_bytes(t, job.num_proposals, job.count * sizeof(int64_t));
    expect_same_bytes(t, job.proposals, job.count * most_proposals(&job) * sizeof(int64_t));
}

void check_graph(trial *t) {
    const int64_t dim = setting(t, "dim", 1, pick(t, 0, 3) ? 96 : 400, 96);
    const int64_t count = setting(t, "rows", 1, pick(t, 0, 7) ? 20 : 90, 20000);
    const int64_t size = ceil_div(ceil_div(dim, 2) + sizeof(pe_terms), 64) * 64;
    const int64_t edge_bytes = count * PE_DEGREE * sizeof(uint32_t);
    graph_maker m = {{.beam = 60}, allocate(t, count * sizeof(uint32_t)), t, run_untimed};
    pe_graph *graph = &m.job.graph;
    *graph = (pe_graph){random_frame(t, dim, size - sizeof(pe_terms)), .count = count,
                        .record_bytes = size};
    graph->records = allocate(t, count * size), graph->edges[0] = allocate(t, edge_bytes);
    m.job.drift = allocate(t, count * sizeof(float));
    m.job.offers = allocate(t, count * PE_OFFERS * sizeof(uint64_t));
    m.job.vectors = random_floats(t, count * dim);
    if (pick(t, 0, 1)) m.job.biases = (const float *)random_floats(t, count).data;
    build_graph(&m);
    const span some = {count - pick(t, 0, count / 3), count};
    if (spoils(t)) {
        damage(t, graph->records, count * size), damage(t, (uint8_t *)graph->edges[0], edge_bytes);
        add_nodes(&m, some);
    }
    remove_nodes(&m, some);
    expect_same_bytes(t, graph->records, count * size);
    expect_same_bytes(t, graph->edges[0], edge_bytes);
    check_proposals(t, m.job);
}
