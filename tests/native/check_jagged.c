#include "jagged/job.h"
#include "runtime/numbers.h"
#include "trial.h"

static pe_type offset_type(trial *t) { return setting(t, "int32", 0, 1, 1) ? PE_I32 : PE_I64; }

static void spoil_one(trial *t, const pe_vector *integers) {
    if (spoils(t) && integers->count > 2) set_int(integers, pick(t, 1, integers->count - 2), -7);
}

/* These two kernels take no shares. */
static bool run_whole(trial *t, pe_kernel *kernel, const void *job, int64_t items) {
    t->may_use_threads = false;
    return run_kernel(t, kernel, job, items);
}

void check_cumsum(trial *t) {
    const int64_t count = setting(t, "count", 0, 1200, 100000);
    pe_cumsum job = {.type = offset_type(t)};
    job.lengths = random_ints(t, setting(t, "type", PE_I64, PE_I8, PE_I32), count, 0, 99);
    job.offsets = allocate(t, (count + 1) * size_of(job.type));
    spoil_one(t, &job.lengths);
    if (run_whole(t, t->kernels->cumsum, &job, count))
        expect_same_bytes(t, job.offsets, (count + 1) * size_of(job.type));
}

void check_pad(trial *t) {
    const int64_t count = setting(t, "segments", 1, 30, 2000);
    pe_pad job = {.tuning = &t->tuning, .max_length = setting(t, "length", 0, 40, 40)};
    job.item_bytes = setting(t, "item_bytes", 1, 70, 8);
    const pe_type type = offset_type(t);
    job.offsets = random_offsets(t, type, count, 0, job.max_length);
    job.num_items = int_at(&job.offsets, count);
    const int64_t jagged_bytes = job.num_items * job.item_bytes;
    const int64_t padded_bytes = count * job.max_length * job.item_bytes;
    job.jagged = (uint8_t *)random_ints(t, PE_U8, jagged_bytes, 0, 255).data;
    job.padded = (uint8_t *)random_ints(t, PE_U8, padded_bytes, 0, 255).data;
    job.padding = setting(t, "unpad", 0, 1, 0) ? NULL : (const uint8_t *)"*";
    job.padding_bytes = 1;
    spoil_one(t, &job.offsets);
    if (!run_kernel(t, t->kernels->pad, &job, count)) return;
    expect_same_bytes(t, job.jagged, jagged_bytes);
    expect_same_bytes(t, job.padded, padded_bytes);
}

/* The offsets after reordering, for requests with equally many candidates. */
static pe_vector reordered_offsets(trial *t, const pe_reorder *job, int64_t each) {
    const pe_vector target =
        random_offsets(t, job->source.type, job->num_features * job->batch, 0, 0);
    const int64_t *before = job->shared_before, num_shared = before[job->num_features];
    const int64_t per_request = num_shared + (job->num_features - num_shared) * each;
    for (int64_t j = 0; j < target.count - 1; j++) {
        const int64_t f = j / job->batch, request = j % job->batch / each;
        const int64_t i = request * per_request + before[f] + (f - before[f]) * each +
                          (before[f + 1] > before[f] ? 0 : j % each);
        const int64_t length = int_at(&job->source, i + 1) - int_at(&job->source, i);
        set_int(&target, j + 1, int_at(&target, j) + length);
    }
    return target;
}

void check_reorder(trial *t) {
    pe_reorder job = {.tuning = &t->tuning, .num_requests = setting(t, "requests", 1, 4, 8)};
    job.num_features = setting(t, "features", 1, 6, 20);
    job.item_bytes = setting(t, "item_bytes", 1, 12, 8);
    const int64_t each = setting(t, "candidates", 1, pick(t, 0, 1) ? 4 : 50, 100);
    const int64_t num_shared = setting(t, "broadcast", 0, job.num_features, 0);
    int64_t *shared_before = allocate(t, (job.num_features + 1) * sizeof(int64_t));
    for (int64_t f = 0; f <= job.num_features; f++) shared_before[f] = min64(f, num_shared);
    job.shared_before = shared_before;
    job.batch = job.num_requests * each;
    const int64_t segments =
        job.num_requests * num_shared + job.batch * (job.num_features - num_shared);
    const pe_type type = offset_type(t);
    job.source = random_offsets(t, type, segments, 0, setting(t, "length", 0, 30, 20));
    job.target = reordered_offsets(t, &job, each);
    const int64_t num_items = int_at(&job.source, segments);
    const uint8_t *items = random_ints(t, PE_U8, num_items * job.item_bytes, 0, 255).data;
    pe_request *requests = allocate(t, (job.num_requests + 1) * sizeof(pe_request));
    for (int64_t b = 0; b <= job.num_requests; b++)
        requests[b] = (pe_request){items, 0, num_items, b * each};
    job.requests = requests;
    job.out_items = int_at(&job.target, job.target.count - 1);
    job.out = allocate(t, job.out_items * job.item_bytes);
    spoil_one(t, pick(t, 0, 1) ? &job.source : &job.target);
    if (run_kernel(t, t->kernels->reorder, &job, job.target.count - 1))
        expect_same_bytes(t, job.out, job.out_items * job.item_bytes);
}

void check_bucketize(trial *t) {
    pe_bucketize job = {.num_features = 1, .batch = setting(t, "bags", 1, 40, 2000)};
    job.num_owners = setting(t, "owners", 1, 5, 4);
    const pe_split split = {100 * job.num_owners, 100, 0};
    job.splits = &split;
    job.offsets = random_offsets(t, offset_type(t), job.batch, 0, 9);
    const int64_t count = int_at(&job.offsets, job.batch), cells = job.num_owners * job.batch;
    job.ids = random_ints(t, PE_I64, count, -1, split.num_rows - 1);
    job.weights = random_floats(t, count);
    job.lengths = allocate(t, cells * 8);
    job.cursors = allocate(t, 2 * job.num_owners * 8);
    job.local_ids = allocate(t, count * 8);
    job.local_weights = allocate(t, count * 4);
    spoil_one(t, &job.ids);
    if (!run_whole(t, t->kernels->bucketize, &job, count)) return;
    expect_same_bytes(t, job.lengths, cells * 8);
    expect_same_bytes(t, job.local_ids, count * 8);
    expect_same_bytes(t, job.local_weights, count * 4);
}
