#include <stdio.h>
#include <stdlib.h>

#include "runtime/numbers.h"
#include "runtime/thread_pool.h"
#include "search/plan.h"
#include "trial.h"

enum { THREADED = 1000000 };

static pe_outcome run_alone(pe_kernel *kernel, const void *job, double cost) {
    (void)cost;
    return pe_run(kernel, job, 0);
}

static pe_outcome run_on_threads(pe_kernel *kernel, const void *job, double cost) {
    (void)cost;
    return pe_run(kernel, job, THREADED);
}

typedef struct {
    pe_search *job;
    pe_kernel *kernel;
    pe_runner *run;
} whole_search;

/* All the stages, as one kernel that takes no shares. */
static pe_outcome run_whole(const void *untyped, pe_task task) {
    const whole_search *whole = untyped;
    (void)task;
    return run_search(whole->job, whole->kernel, whole->run, false);
}

static bool run_stages(trial *t, pe_search *job, int64_t num_pairs) {
    const bool is_threaded = t->may_use_threads;
    const whole_search whole = {job, t->kernels->search, is_threaded ? run_on_threads : run_alone};
    t->may_use_threads = false;
    const bool is_fine = run_kernel(t, run_whole, &whole, num_pairs);
    t->may_use_threads = is_threaded;
    return is_fine;
}

static pe_row_bags random_bags(trial *t, const pe_search *job, const char *name, int64_t longest) {
    pe_row_bags bags = {.kind = setting(t, name, PE_NO_BAG, PE_OWN_BAGS, PE_NO_BAG)};
    if (bags.kind == PE_NO_BAG) return bags;
    bags.size = t->settings ? longest : pick(t, 1, longest);
    const int64_t count = bags.size * (bags.kind == PE_OWN_BAGS ? job->num_queries : 1);
    bags.ids = random_ints(t, pick(t, 0, 1) ? PE_I32 : PE_I64, count, 0, job->table.count - 1);
    if (spoils(t)) set_int(&bags.ids, pick(t, 0, count - 1), job->table.count);
    return bags;
}

/* Each query's threshold is the score of its last best row, so its matches start with those. */
static void check_within(trial *t, pe_search *job, int64_t num_pairs) {
    const pe_search best = *job;
    float *thresholds = allocate(t, job->num_queries * sizeof(float));
    const int64_t size = job->num_queries * sizeof(pe_matches);
    pe_within within = {thresholds, memset(allocate(t, size), 0, size), INT64_MAX};
    for (int64_t q = 0; q < job->num_queries; q++)
        thresholds[q] = LOAD_AS(float, best.scores + ((q + 1) * best.k - 1) * sizeof(float));
    job->k = 1, job->within = &within, job->probe = &(pe_sieve_probe){PE_DOT_SIEVE, 0};
    run_stages(t, job, num_pairs);
    for (int64_t q = 0; q < job->num_queries; q++) {
        const pe_matches found = within.matches[q];
        for (int64_t at = 0; at < best.k; at++) {
            if (best.best_rows[q * best.k + at] ==
                (at < found.count ? found.of[at].row : PE_NO_ROW))
                continue;
            printf("search on %s, seed %d: a threshold lost a row\n", t->kernels->isa,
                   (int)t->seed);
            exit(1);
        }
        free(found.of);
    }
}

/* Near ties may fall either way on two ISAs, so each is held to its own unsieved search. */
static void check_best(trial *t, pe_search *job, int64_t num_pairs, double tolerance) {
    pe_sieve_probe probe = {setting(t, "sieve", PE_NO_SIEVE, PE_ANY_SIEVE, PE_ANY_SIEVE), 0};
    const int64_t count = job->num_queries * job->k;
    int64_t *sieved = allocate(t, count * sizeof(int64_t));
    job->excluded = random_bags(t, job, "exclude", 20);
    job->scores = allocate(t, count * sizeof(float));
    job->scores_stride = job->k * sizeof(float);
    job->best_rows = sieved;
    job->probe = probe.forced == PE_ANY_SIEVE ? NULL : &probe;
    if (!run_stages(t, job, num_pairs) || t->settings) return;
    expect_close(t, PE_F32, job->scores, count, tolerance);
    job->best_rows = allocate(t, count * sizeof(int64_t));
    job->probe = &(pe_sieve_probe){PE_NO_SIEVE, 0};
    run_stages(t, job, num_pairs);
    if (!memcmp(sieved, job->best_rows, count * sizeof(int64_t))) {
        check_within(t, job, num_pairs);
        return;
    }
    printf("search on %s, seed %d: a sieve changed the rows\n", t->kernels->isa, (int)t->seed);
    exit(1);
}

void check_search(trial *t) {
    const pe_format format = format_setting(t);
    const int64_t dim = setting(t, "dim", 1, pick(t, 0, 3) ? 130 : 600, 128);
    const int64_t rows = setting(t, "rows", 1, pick(t, 0, 3) ? 100 : 600, 4096);
    pe_search job = {.table = random_table(t, format, rows, dim), .tuning = &t->tuning};
    job.metric = setting(t, "metric", PE_DOT, PE_L2, PE_DOT);
    job.num_queries = setting(t, "queries", 1, 9, 1);
    job.queries = random_floats(t, job.num_queries * dim);
    if (setting(t, "bias", 0, 1, 0)) job.bias = random_floats(t, rows);
    job.candidates = random_bags(t, &job, "candidates", t->settings ? 1000 : 200);
    const bool is_shared = job.candidates.kind != PE_OWN_BAGS;
    const int64_t num_pairs = num_candidates(&job) * (is_shared ? job.num_queries : 1);
    const double tolerance = job.metric == PE_COSINE ? 1e-5 : 1e-5 * dim;
    job.k = max64(setting(t, "k", -6, 20, 10), 0);
    if (job.k) {
        check_best(t, &job, num_pairs, tolerance);
        return;
    }
    job.scores = allocate(t, num_pairs * sizeof(float));
    job.scores_stride = is_shared ? num_candidates(&job) * sizeof(float) : 0;
    if (run_stages(t, &job, num_pairs)) expect_close(t, PE_F32, job.scores, num_pairs, tolerance);
}
