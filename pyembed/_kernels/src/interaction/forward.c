/* Forms only the triangle of products that the result holds, a tile of pairs at a time. */
#include "interaction/sample.h"

/* A tile pairs ROWS features with COLUMNS others. Its totals are a quad for each row. */
enum {
    COLUMNS = 4,
    ROWS = REGISTER_ACCUMULATORS / COLUMNS,
    TOTALS = (ROWS + QUADS - 1) / QUADS,
};

/* Pairs the features from i on with those from j on. Row r leaves out the columns before
   `lag` + r, which lie on the diagonal or below it, and stores zeros for them. */
PE_INLINE void multiply_tile(int lag, vec *const *features, int64_t pitch, int64_t i, int64_t j,
                             float *const *products) {
    vec sums[ROWS][COLUMNS], folded[TOTALS * QUADS], totals[TOTALS];
    PE_UNROLL for (int r = 0; r < ROWS; r++) {
        PE_UNROLL for (int c = 0; c < COLUMNS; c++) sums[r][c] = vec_splat(0);
    }
    for (int64_t v = 0; v < pitch; v++) {
        PE_UNROLL for (int c = 0; c < COLUMNS; c++) {
            PE_UNROLL for (int r = 0; r < ROWS; r++) {
                if (c < lag + r) continue;
                sums[r][c] = vec_fma(features[i + r][v], features[j + c][v], sums[r][c]);
            }
        }
    }
    PE_UNROLL for (int r = 0; r < TOTALS * QUADS; r++) {
        folded[r] = r < ROWS ? fold_four(AS_FLOATS, sums[r]) : folded[r - 1];
    }
    PE_UNROLL for (int t = 0; t < TOTALS; t++) {
        totals[t] = fold_quads(AS_FLOATS, folded + t * QUADS);
    }
    PE_UNROLL for (int r = ROWS - 1; r >= 0; r--) {
        if (lag + r < COLUMNS) memcpy(products[r] + j, (const quad *)totals + r, sizeof(quad));
    }
}

/* Tiles end at the last feature, so they can only overshoot at the diagonal. What they store from
   there falls on the products of earlier rows, which this order writes later. */
PE_NOINLINE void multiply_pairs(vec *const *features, int64_t count, int64_t pitch, float *products,
                                upcoming input, upcoming output) {
    for (int64_t i = (ceil_div(count - 1, ROWS) - 1) * ROWS; i >= 0; i -= ROWS) {
        float *starts[ROWS];
        PE_UNROLL for (int r = 0; r < ROWS; r++) {
            starts[r] = products + pairs_of(min64(i + r, count - 1), count);
        }
        const int64_t first = count - ceil_div(count - 1 - i, COLUMNS) * COLUMNS;
        PE_UNROLL for (int lag = 0; lag < COLUMNS; lag++) {
            if (first + lag == i + 1) multiply_tile(lag, features, pitch, i, first, starts);
        }
        for (int64_t j = first + COLUMNS; j < count; j += COLUMNS) {
            prefetch_share(&input);
            prefetch_share(&output);
            multiply_tile(-ROWS, features, pitch, i, j, starts);
        }
    }
}

pe_outcome PE_VARIANT(interact)(const void *untyped, pe_task task) {
    const pe_interaction *job = untyped;
    const span mine = share_of(job->num_samples, task);
    const int64_t count = job->num_features, dim = job->dim, pitch = ceil_div(dim, LANES);
    const int64_t width = dim + num_pairs(count);
    const int64_t tiles = num_pairs(count - 2) / (ROWS * COLUMNS); /* roughly, off the diagonal */
    int64_t size = count * pitch;
    const int64_t rows_at = reserve(&size, count + ROWS, sizeof(vec *));
    const int64_t result_at = reserve(&size, COLUMNS + width + LANES, sizeof(float));
    vec *workspace = open_workspace(task, size);
    if (!workspace) return (pe_outcome){PE_NO_MEMORY, 0};
    vec **features = (vec **)(workspace + rows_at);
    float *result = (float *)(workspace + result_at) + COLUMNS; /* the first row overshoots too */
    for (int r = 0; r < ROWS; r++) features[count + r] = workspace;
    for (int64_t sample = mine.begin; sample < mine.end; sample++) {
        read_features(job, sample, workspace, features);
        multiply_pairs(features, count, pitch, result + dim,
                       rows_ahead(&job->pooled, sample + 1, count - 1, dim, tiles),
                       rows_ahead(&job->result, sample, 1, width, tiles));
        memcpy(result, features[0], dim * sizeof(float));
        encode_rows(&job->result, sample, 1, width, result);
    }
    close_workspace(task, workspace);
    return PE_DONE;
}
