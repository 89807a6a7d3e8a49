/* The kernels of a backward pass only make sense in turn, so each check runs a whole pass, on
   input that strains its kernel. A benchmark times that kernel alone. */
#include "runtime/thread_pool.h"
#include "trial.h"
#include "update/backward.h"

enum { FEATURES = 2 }; /* of one table */

typedef struct {
    pe_feature features[FEATURES], numbered[FEATURES];
    pe_segment segments[FEATURES + 1];
    pe_route routes[FEATURES];
    pe_call call;
    pe_target target;
    pe_backward job;
    int64_t batch, longest;
} pass;

static _Thread_local struct {
    trial *t;
    pe_kernel *timed;
    int64_t items;
} current;

static pe_outcome run_in_trial(pe_kernel *kernel, const void *job, double cost) {
    (void)cost;
    if (current.t->settings && kernel == current.timed)
        run_kernel(current.t, kernel, job, current.items);
    return pe_run(kernel, job, current.t->may_use_threads ? 2e5 : 0);
}

static void prepare_pass(trial *t, pass *p, pe_rows table, int64_t batch, int64_t longest) {
    *p = (pass){.target = {.rows = table}, .batch = batch, .longest = longest};
    for (int f = 0; f < FEATURES; f++) {
        p->features[f] = (pe_feature){.rows = table, .column = f * table.dim};
        p->features[f].padding = setting(t, "padding", -1, 0, -1);
        p->features[f].pooling = setting(t, "pooling", PE_SUM, PE_MAX, PE_SUM);
    }
    pe_lookup *lookup = &p->call.lookup;
    *lookup = (pe_lookup){.features = p->features, .num_features = FEATURES};
    const int64_t shortest = setting(t, "uneven", 0, 1, 0) ? 0 : longest;
    lookup->offsets = random_offsets(t, PE_I64, FEATURES * batch, shortest, longest);
    const int64_t num_ids = int_at(&lookup->offsets, FEATURES * batch);
    const pe_type integers = setting(t, "int32", 0, 1, 0) ? PE_I32 : PE_I64;
    const int64_t lowest = -setting(t, "pruned", 0, 1, 0);
    lookup->input = (pe_ids){.policy = PE_RAISE, .tuning = &t->tuning};
    lookup->input.ids = random_ints(t, integers, num_ids, lowest, table.count - 1);
    if (spoils(t) && num_ids) set_int(&lookup->input.ids, pick(t, 0, num_ids - 1), table.count);
    const bool has_max = p->features[0].pooling == PE_MAX || p->features[1].pooling == PE_MAX;
    if (!has_max && setting(t, "weights", 0, 1, 0)) lookup->weights = random_floats(t, num_ids);
    p->call.routes = p->routes;
    p->call.gradient_rows = batch;
    p->call.gradient_columns = FEATURES * table.dim;
    p->call.gradient_stride = 4 * FEATURES * table.dim;
    p->call.gradient = random_floats(t, batch * FEATURES * table.dim).data;
    p->job = (pe_backward){.calls = &p->call, .num_calls = 1, .type = PE_F32, .num_threads = 3};
    p->job.targets = &p->target;
    p->job.num_targets = 1;
    p->job.tuning = &t->tuning;
    p->job.rule = (pe_rule){.method = PE_EMIT, .clip = INFINITY};
    current.t = t;
    current.items = num_ids;
}

/* Returns whether the ids were fine. */
static bool route_pass(trial *t, pass *p) {
    int64_t failed, *starts = allocate(t, 8 * (FEATURES * p->batch + 1));
    plan_call(&p->call, p->batch, true, p->numbered, p->segments, starts);
    lay_out(&p->job, allocate(t, lay_out(&p->job, NULL)));
    const pe_outcome outcome = route_calls(&p->job, (pe_runner){t->kernels, run_in_trial}, &failed);
    expect_same_bytes(t, (int64_t[]){outcome.status, outcome.position}, 16);
    return outcome.status == PE_OK;
}

static void compare_sums(trial *t, pass *p) {
    const pe_runner on = {t->kernels, run_in_trial};
    if (!route_pass(t, p)) return;
    group_by_row(&p->job, on);
    expect_same_bytes(t, p->target.keys, 8 * p->target.num_keys);
    count_distinct(&p->job);
    const int64_t count = p->target.num_distinct, dim = p->target.rows.dim;
    p->target.numbers = allocate(t, 8 * count);
    p->target.sums = allocate(t, 4 * count * dim);
    update_rows(&p->job, on);
    expect_same_bytes(t, p->target.numbers, 8 * count);
    expect_close(t, PE_F32, p->target.sums, count * dim, 1e-6 * (1 + current.items));
}

static int64_t dim_setting(trial *t) {
    return setting(t, "dim", 1, pick(t, 0, 7) ? 140 : 1100, 64);
}

void check_route(trial *t) {
    pass p;
    const pe_format format = format_setting(t);
    const int64_t dim = dim_setting(t), rows = setting(t, "rows", 1, 20, 2000);
    const int64_t batch = setting(t, "bags", 0, 12, 1024);
    const pe_rows table = random_table(t, format, rows, dim);
    prepare_pass(t, &p, table, batch, setting(t, "length", 1, 20, 20));
    current.timed = t->kernels->route;
    if (!setting(t, "weights_gradient", 0, 1, 0)) return compare_sums(t, &p);
    p.routes[0].target = p.routes[1].target = -1;
    p.call.weights_gradient = allocate(t, 4 * current.items);
    if (route_pass(t, &p))
        expect_close(t, PE_F32, p.call.weights_gradient, current.items, 1e-6 * dim);
}

void check_sort(trial *t) {
    pass p;
    const int64_t rows = setting(t, "rows", 1, (int64_t)1 << pick(t, 0, 30), 250000);
    const int64_t batch = setting(t, "bags", 1, pick(t, 0, 30) ? 30 : 2000, 1024);
    pe_rows table = random_table(t, PE_ROW_F32, 1, 1);
    table.count = rows;
    table.stride = 0;
    prepare_pass(t, &p, table, batch, setting(t, "length", 1, 20, 20));
    current.timed = t->kernels->sort;
    compare_sums(t, &p);
}

void check_fold(trial *t) {
    pass p;
    const int64_t dim = setting(t, "dim", 1, 140, 64), rows = setting(t, "rows", 1, 4, 2);
    const int64_t batch = setting(t, "bags", 1, 10, 1024);
    const pe_rows table = random_table(t, PE_ROW_F32, rows, dim);
    prepare_pass(t, &p, table, batch, setting(t, "length", 1, 100, 20));
    current.timed = t->kernels->fold;
    compare_sums(t, &p);
}

void check_update(trial *t) {
    pass p;
    const pe_format format = setting(t, "storage", PE_ROW_F32, PE_ROW_BF16, PE_ROW_F32);
    const int64_t dim = dim_setting(t), rows = setting(t, "rows", 1, 60, 250000);
    const int64_t batch = setting(t, "bags", 0, 10, 512);
    const pe_rows table = random_table(t, format, rows, dim);
    prepare_pass(t, &p, table, batch, setting(t, "length", 1, 8, 20));
    current.timed = t->kernels->update;
    pe_rule *rule = &p.job.rule;
    *rule = (pe_rule){.rate = 0.1f, .eps = 0.1f, .keep = 0.99f, .forget = {0.1f, 0.01f}};
    rule->method = setting(t, "method", PE_SGD, PE_ADAM, PE_ROWWISE_ADAGRAD);
    rule->stochastic = setting(t, "stochastic", 0, 1, 1);
    rule->l2 = setting(t, "l2", 0, 3, 0) == 1 ? 0.5f : 0;
    rule->clip = setting(t, "clip", 0, 3, 0) == 1 ? 0.5f : INFINITY;
    const int64_t state_size = rule->method == PE_ROWWISE_ADAGRAD ? rows : rows * dim;
    for (int m = 0; m < 2; m++) p.target.state[m] = allocate(t, 4 * state_size); /* all 0.0115 */
    if (!route_pass(t, &p)) return;
    const pe_runner on = {t->kernels, run_in_trial};
    group_by_row(&p.job, on);
    update_rows(&p.job, on);
    const double tolerance = 1e-5 * (1 + current.items);
    for (int m = 0; m < 2; m++) expect_close(t, PE_F32, p.target.state[m], state_size, tolerance);
    uint8_t *values = allocate(t, rows * table.row_bytes);
    for (int64_t row = 0; row < rows; row++)
        memcpy(values + row * table.row_bytes, table.data + row * table.stride, table.row_bytes);
    expect_close(t, stored_type(format), values, rows * dim, tolerance / 10);
}
