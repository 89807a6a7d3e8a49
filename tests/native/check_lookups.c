#include "lookup/plan.h"
#include "trial.h"

typedef struct {
    pe_feature feature;
    pe_segment segments[2];
    pe_loop_probe probe;
    pe_lookup job;
    int64_t num_bags, longest;
} lookup;

/* All but the result. Most widths are narrow, where the special loops and the tails are. */
static void prepare_lookup(trial *t, lookup *l) {
    const pe_format format = format_setting(t);
    const int64_t dim = setting(t, "dim", 1, pick(t, 0, 3) ? 130 : 700, 64);
    const int64_t rows = setting(t, "rows", 1, 20, 2000);
    const int64_t longest[] = {1, 3, 20, 70, 1500};
    l->longest = setting(t, "length", 1, longest[pick(t, 0, 4)], 32);
    l->num_bags = setting(t, "bags", 1, l->longest > 70 ? 3 : 50, 4096);
    l->feature = (pe_feature){.rows = random_table(t, format, rows, dim)};
    l->feature.padding = setting(t, "padding", -1, 0, -1);
    l->probe = (pe_loop_probe){setting(t, "loop", 0, PE_ANY_LOOP, PE_ANY_LOOP), 0};
    const pe_type integers = setting(t, "int32", 0, 1, 0) ? PE_I32 : PE_I64;
    const int64_t shortest = setting(t, "shortest", 0, min64(l->longest, 2), l->longest);
    const pe_vector offsets = random_offsets(t, integers, l->num_bags, shortest, l->longest);
    const int64_t num_ids = int_at(&offsets, l->num_bags);
    const int64_t lowest = -setting(t, "pruned", 0, 1, 0);
    l->job = (pe_lookup){.features = &l->feature, .num_features = 1, .offsets = offsets};
    l->job.input = (pe_ids){.policy = PE_RAISE, .tuning = &t->tuning};
    l->job.input.ids = random_ints(t, integers, num_ids, lowest, rows - 1);
    l->job.probe = &l->probe;
    if (spoils(t) && num_ids) set_int(&l->job.input.ids, pick(t, 0, num_ids - 1), rows);
    const pe_type types[] = {format == PE_ROW_F64 ? PE_F64 : PE_F32, PE_F32, PE_F16, PE_BF16};
    l->job.out_type = types[setting(t, "dtype", 0, 3, 0)];
    segment_by_feature(&l->job, l->num_bags, l->segments);
}

/* Returns how many numbers it holds. */
static int64_t provide_result(trial *t, lookup *l, int64_t num_rows) {
    l->job.out_stride = l->feature.rows.dim * size_of(l->job.out_type);
    l->job.out = allocate(t, num_rows * l->job.out_stride);
    return num_rows * l->feature.rows.dim;
}

void check_pooling(trial *t) {
    lookup l;
    prepare_lookup(t, &l);
    const int64_t num_ids = l.job.input.ids.count;
    l.feature.pooling = setting(t, "pooling", PE_SUM, PE_MAX, PE_SUM);
    const bool max = l.feature.pooling == PE_MAX;
    if (!max && setting(t, "weights", 0, 1, 0)) l.job.weights = random_floats(t, num_ids);
    if (!max && setting(t, "row_weights", 0, 3, 0) == 1)
        l.job.row_weights = random_floats(t, l.feature.rows.count);
    /* Sums can cancel, and normalising would then magnify how the ISAs round. */
    l.job.normalize = (max || t->settings) && setting(t, "normalize", 0, 1, 0);
    l.segments[0].copies = setting(t, "copies", 1, 2, 1);
    const int64_t count = provide_result(t, &l, l.num_bags * l.segments[0].copies);
    plan_lookup(&l.job, true);
    if (run_kernel(t, t->kernels->pooling, &l.job, num_ids))
        expect_close(t, l.job.out_type, l.job.out, count, max ? 1e-6 : 1e-5 * l.longest);
}

void check_sequence(trial *t) {
    lookup l;
    prepare_lookup(t, &l);
    const int64_t count = provide_result(t, &l, l.job.input.ids.count);
    plan_lookup(&l.job, false);
    if (run_kernel(t, t->kernels->sequence, &l.job, l.job.input.ids.count))
        expect_same_bytes(t, l.job.out, count * size_of(l.job.out_type));
}
