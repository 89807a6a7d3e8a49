#include "interaction/job.h"
#include "runtime/numbers.h"
#include "trial.h"

typedef pe_rows table_maker(trial *t, pe_format format, int64_t count, int64_t dim);

static pe_samples samples(trial *t, table_maker *make, int64_t count, int64_t rows, int64_t width) {
    const pe_format formats[] = {PE_ROW_F32, PE_ROW_F16, PE_ROW_BF16};
    const pe_format format = formats[setting(t, "type", 0, 2, 0)];
    const pe_rows table = make(t, format, count * rows, width);
    return (pe_samples){table.data, rows * table.stride, table.stride, stored_type(format)};
}

static int64_t result_width(const pe_interaction *job) {
    return job->dim + job->num_features * (job->num_features - 1) / 2;
}

static pe_interaction random_job(trial *t, table_maker *make_result) {
    pe_interaction job = {.num_samples = setting(t, "samples", 1, 5, 1024)};
    job.dim = setting(t, "dim", 1, 140, 64);
    job.num_features = setting(t, "features", 1, 40, 27);
    job.dense = samples(t, random_table, job.num_samples, 1, job.dim);
    job.pooled = samples(t, random_table, job.num_samples, job.num_features - 1, job.dim);
    job.result = samples(t, make_result, job.num_samples, 1, result_width(&job));
    return job;
}

static void expect_sums(trial *t, pe_samples array, int64_t num_samples, int64_t terms) {
    const int64_t count = num_samples * array.sample_stride / size_of(array.type);
    expect_close(t, array.type, array.data, count, terms * 1e-6);
}

void check_interact(trial *t) {
    const pe_interaction job = random_job(t, empty_table);
    run_kernel(t, t->kernels->interact, &job, job.num_samples);
    expect_sums(t, job.result, job.num_samples, job.dim);
}

void check_interact_backward(trial *t) {
    pe_interaction job = random_job(t, random_table);
    job.dense_gradient = samples(t, empty_table, job.num_samples, 1, job.dim);
    job.pooled_gradient = samples(t, empty_table, job.num_samples, job.num_features - 1, job.dim);
    run_kernel(t, t->kernels->interact_backward, &job, job.num_samples);
    expect_sums(t, job.dense_gradient, job.num_samples, job.num_features);
    expect_sums(t, job.pooled_gradient, job.num_samples, job.num_features);
}
