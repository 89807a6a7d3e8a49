#include <math.h>

#include "quantize/job.h"
#include "trial.h"

void check_quantize(trial *t) {
    const pe_format sources[] = {PE_ROW_F32, PE_ROW_F32, PE_ROW_F16, PE_ROW_BF16};
    const pe_format from = sources[setting(t, "source", 0, 3, 0)], to = format_setting(t);
    const int64_t rows = setting(t, "rows", 1, 40, 10000), dim = setting(t, "dim", 1, 140, 64);
    pe_quantize job = {.source = random_table(t, from, rows, dim)};
    job.target = empty_table(t, to == PE_ROW_F64 ? PE_ROW_F32 : to, rows, dim);
    job.fit = (pe_fit)setting(t, "fit", PE_AS_PEERS, PE_LEAST_SQUARES, PE_RESCUED_RANGE);
    if (spoils(t) && from == PE_ROW_F32)
        ((float *)job.source.data)[pick(t, 0, rows * dim - 1)] = NAN;
    if (run_kernel(t, t->kernels->quantize, &job, rows))
        expect_same_bytes(t, job.target.data, rows * job.target.stride);
}
