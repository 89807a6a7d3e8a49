#include "gather/job.h"
#include "runtime/numbers.h"
#include "trial.h"

typedef enum { DOWN_COLUMNS, ALONG_ROWS, WHOLE_ROWS } direction;

void check_gather(trial *t) {
    const int64_t size = 1 << setting(t, "log_item_bytes", 0, 4, 2);
    const int64_t rows = setting(t, "rows", 1, 40, 512), width = setting(t, "width", 1, 300, 512);
    const direction way = setting(t, "direction", DOWN_COLUMNS, WHOLE_ROWS, DOWN_COLUMNS);
    pe_gather job = {.item_bytes = size, .rank = 2, .tuning = &t->tuning};
    job.index_type = setting(t, "int32", 0, 1, 0) ? PE_I32 : PE_I64;
    job.limit = way == ALONG_ROWS ? width : rows;
    job.step = way == ALONG_ROWS ? size : width * size;
    const int64_t per_row = way == WHOLE_ROWS ? 1 : width, plain = size_of(job.index_type);
    const pe_vector index = random_ints(t, job.index_type, rows * per_row, 0, job.limit - 1);
    if (spoils(t)) set_int(&index, pick(t, 0, index.count - 1), job.limit);
    job.index = index.data;
    job.source = random_ints(t, PE_U8, rows * width * size, 0, 255).data;
    job.out = allocate(t, rows * width * size);
    job.axes[0] =
        (pe_axis){rows, way == ALONG_ROWS ? width * size : 0, per_row * plain, width * size};
    job.axes[1] =
        (pe_axis){width, way == ALONG_ROWS ? 0 : size, way == WHOLE_ROWS ? 0 : plain, size};
    if (run_kernel(t, t->kernels->gather, &job, rows * width))
        expect_same_bytes(t, job.out, rows * width * size);
}
