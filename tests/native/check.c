/* Checks the kernels and the thread pool without Python: for other processors, under emulation,
   and for ThreadSanitizer. Rows are quantised, decoded and pooled, then compared with plain loops.
 */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cpu.h"
#include "plan.h"
#include "pool.h"

enum { ROWS = 20, BAGS = 40, BAG_SIZE = 19, IDS = BAGS * BAG_SIZE, MAX_DIM = 101, CALLERS = 3 };
#define ENOUGH_FOR_THREADS 1e6

#define REQUIRE(condition)                                                                         \
    if (!(condition)) {                                                                            \
        printf("line %d failed: %s\n", __LINE__, #condition);                                      \
        exit(1);                                                                                   \
    }

typedef struct {
    pe_format format;
    int bits, params_bytes;
    float error; /* the most that storing a value in [-1, 1] may change it */
} kind;

static const kind kinds[] = {
    {PE_ROW_F32, 32, 0, 0},         {PE_ROW_F16, 16, 0, 3e-4f}, {PE_ROW_BF16, 16, 0, 2e-3f},
    {PE_ROW_FP8, 8, 0, 0.04f},      {PE_ROW_E4M3, 8, 0, 0.04f}, {PE_ROW_INT8, 8, 4, 6e-3f},
    {PE_ROW_INT8_F32, 8, 8, 4e-3f}, {PE_ROW_INT4, 4, 4, 0.07f}, {PE_ROW_INT2, 2, 4, 0.34f},
};

typedef struct {
    const pe_kernels *kernels;
    unsigned seed;
    float matrix[ROWS * MAX_DIM], weights[IDS], decoded[IDS * MAX_DIM], pooled[BAGS * MAX_DIM];
    uint8_t packed[ROWS * (4 * MAX_DIM + 8)];
    int32_t ids[IDS];
} workspace;

static float uniform(workspace *w) { return rand_r(&w->seed) / (RAND_MAX / 2.0f) - 1; }

static pe_rows quantize(workspace *w, kind k, int dim) {
    const int64_t code_bytes = (dim * k.bits + 7) / 8, row_bytes = code_bytes + k.params_bytes;
    int64_t bad_row = INT64_MAX;
    const pe_quantize job = {
        .source = {(uint8_t *)w->matrix, ROWS, 4 * dim, dim, 4 * dim, 0, 0, PE_ROW_F32, 0, 0},
        .target = {w->packed, ROWS, row_bytes, dim, row_bytes, 0, k.params_bytes ? code_bytes : 0,
                   k.format, 4, 7},
        .first_bad_row = &bad_row,
    };
    for (int i = 0; i < ROWS * dim; i++) w->matrix[i] = uniform(w);
    REQUIRE(pe_run(w->kernels->quantize, &job, ENOUGH_FOR_THREADS) == PE_OK &&
            bad_row == INT64_MAX);
    return job.target;
}

static pe_status look_up(workspace *w, pe_rows rows, pe_pooling pooling, bool pooled) {
    const pe_feature feature = {.rows = rows, .pooling = pooling};
    pe_start starts[2];
    pe_lookup job = {
        .features = &feature,
        .starts = starts,
        .num_features = 1,
        .batch = BAGS,
        .bag_size = BAG_SIZE,
        .ids = {(uint8_t *)w->ids, IDS, 4, 0, 0, PE_I32},
        .weights = {(uint8_t *)w->weights, IDS, 4, 0, 0, PE_F32},
        .padding = -1,
        .core = pe_this_core(),
        .out = (uint8_t *)(pooled ? w->pooled : w->decoded),
        .out_stride = 4 * rows.dim,
        .out_type = PE_F32,
    };
    REQUIRE(plan_lookup(&job, pooled, starts) == PE_OK);
    return pe_run(pooled ? w->kernels->pooled : w->kernels->sequence, &job, ENOUGH_FOR_THREADS);
}

static void check_lookups(workspace *w, kind k, int dim) {
    const pe_rows rows = quantize(w, k, dim);
    for (int i = 0; i < IDS; i++) w->ids[i] = rand_r(&w->seed) % ROWS, w->weights[i] = uniform(w);
    REQUIRE(look_up(w, rows, PE_SUM, false) == PE_OK);
    for (int i = 0; i < IDS * dim; i++)
        REQUIRE(fabsf(w->decoded[i] - w->matrix[w->ids[i / dim] * dim + i % dim]) <= k.error);
    for (pe_pooling pooling = PE_SUM; pooling <= PE_MAX; pooling++) {
        REQUIRE(look_up(w, rows, pooling, true) == PE_OK);
        for (int cell = 0; cell < BAGS * dim; cell++) {
            double due = pooling == PE_MAX ? -INFINITY : 0;
            for (int i = cell / dim * BAG_SIZE; i < (cell / dim + 1) * BAG_SIZE; i++) {
                const double value = w->decoded[i * dim + cell % dim];
                due = pooling == PE_MAX ? (value > due ? value : due) : due + w->weights[i] * value;
            }
            REQUIRE(fabs(w->pooled[cell] - due / (pooling == PE_MEAN ? BAG_SIZE : 1)) < 1e-5);
        }
    }
    w->ids[IDS / 2] = ROWS;
    REQUIRE(look_up(w, rows, PE_SUM, true) == PE_BAD_INDEX);
}

/* One request's ids go to every candidate, and are then gathered back by themselves. */
static void check_moves(workspace *w, int length) {
    int32_t source[] = {0, length}, target[BAGS + 1], copies[BAGS * MAX_DIM], picked[MAX_DIM];
    for (int i = 0; i <= BAGS; i++) target[i] = i * length;
    const pe_reorder broadcast = {
        .requests = (pe_request[]){{(uint8_t *)w->ids, 0, length, 0}, {.first_candidate = BAGS}},
        .num_requests = 1,
        .num_features = 1,
        .shared_before = (int64_t[]){0, 1},
        .batch = BAGS,
        .source = {(uint8_t *)source, 2, 4, 0, 0, PE_I32},
        .target = {(uint8_t *)target, BAGS + 1, 4, 0, 0, PE_I32},
        .out = (uint8_t *)copies,
        .out_items = BAGS * length,
        .item_bytes = 4,
    };
    REQUIRE(pe_run(w->kernels->reorder, &broadcast, ENOUGH_FOR_THREADS) == PE_OK);
    for (int i = 0; i < BAGS * length; i++) REQUIRE(copies[i] == w->ids[i % length]);
    const pe_gather gather = {
        (uint8_t *)copies,
        (uint8_t *)w->ids,
        (uint8_t *)picked,
        PE_I32,
        4,
        BAGS * length,
        4,
        2,
        {{1, 0, 0, 0}, {length, 0, 4, 4}},
    };
    REQUIRE(pe_run(w->kernels->gather, &gather, ENOUGH_FOR_THREADS) == PE_OK);
    for (int i = 0; i < length; i++) REQUIRE(picked[i] == copies[w->ids[i]]);
}

static void *check_variant(void *untyped) {
    workspace *w = untyped;
    for (int dim = 1 + w->seed; dim <= MAX_DIM; dim += CALLERS) {
        pe_set_num_threads(2 + dim % 4);
        for (size_t k = 0; k < sizeof kinds / sizeof *kinds; k++) check_lookups(w, kinds[k], dim);
        check_moves(w, dim);
    }
    return NULL;
}

int main(void) {
    static workspace spaces[CALLERS];
    for (int rank = 0; pe_variant(rank); rank++) {
        pthread_t callers[CALLERS];
        if (!pe_can_run(pe_variant(rank))) continue;
        for (int c = 0; c < CALLERS; c++) {
            spaces[c].kernels = pe_variant(rank);
            spaces[c].seed = c;
            REQUIRE(pthread_create(&callers[c], NULL, check_variant, &spaces[c]) == 0);
        }
        for (int c = 0; c < CALLERS; c++) pthread_join(callers[c], NULL);
        printf("%s passed\n", pe_variant(rank)->isa);
    }
}
