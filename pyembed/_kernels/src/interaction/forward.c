/* Forms only the triangle of products that the result holds, a tile of pairs at a time. */
#include "interaction/sample.h"

/* A tile pairs ROWS features with COLUMNS others. Its totals are a quad for each row. */
enum {
    COLUMNS = 4,
    ROWS = REGISTER_ACCUMULATORS / COLUMNS,
    TOTALS = (ROWS + QUADS - 1) / QUADS,
    MARGIN = ROWS + COLUMNS, /* how far tiles reach past the features, and before the products */
};

PE_INLINE void multiply_tile(const vec *rows, const vec *columns, int64_t pitch, vec *totals) {
    vec sums[ROWS][COLUMNS], folded[TOTALS * QUADS];
    PE_UNROLL for (int r = 0; r < ROWS; r++) {
        PE_UNROLL for (int c = 0; c < COLUMNS; c++) sums[r][c] = vec_splat(0);
    }
    for (int64_t v = 0; v < pitch; v++) {
        PE_UNROLL for (int c = 0; c < COLUMNS; c++) {
            PE_UNROLL for (int r = 0; r < ROWS; r++) {
                sums[r][c] = vec_fma(rows[r * pitch + v], columns[c * pitch + v], sums[r][c]);
            }
        }
    }
    PE_UNROLL for (int r = 0; r < TOTALS * QUADS; r++) {
        folded[r] = r < ROWS ? fold_four(AS_FLOATS, sums[r]) : folded[r - 1];
    }
    PE_UNROLL for (int t = 0; t < TOTALS; t++) totals[t] =
        fold_quads(AS_FLOATS, folded + t * QUADS);
}

/* Tiles end at the last feature, so they can only overshoot at the diagonal. What they store from
   there falls on the products of earlier rows, which this order writes later. */
PE_NOINLINE void multiply_pairs(const vec *features, int64_t count, int64_t pitch, float *products,
                                upcoming input, upcoming output) {
    for (int64_t i = (ceil_div(count - 1, ROWS) - 1) * ROWS; i >= 0; i -= ROWS) {
        float *starts[ROWS];
        PE_UNROLL for (int r = 0; r < ROWS; r++) {
            starts[r] = products + pairs_of(min64(i + r, count - 1), count);
        }
        const int64_t first = count - ceil_div(count - 1 - i, COLUMNS) * COLUMNS;
        for (int64_t j = first; j < count; j += COLUMNS) {
            vec totals[TOTALS];
            prefetch_share(&input);
            prefetch_share(&output);
            multiply_tile(features + i * pitch, features + j * pitch, pitch, totals);
            PE_UNROLL for (int r = ROWS - 1; r >= 0; r--) {
                memcpy(starts[r] + j, (const quad *)totals + r, sizeof(quad));
            }
        }
    }
}

pe_outcome PE_VARIANT(interact)(const void *untyped, pe_task task) {
    const pe_interaction *job = untyped;
    const span mine = share_of(job->num_samples, task);
    const int64_t count = job->num_features, dim = job->dim, pitch = ceil_div(dim, LANES);
    const int64_t width = dim + num_pairs(count), tiles = num_pairs(count) / (ROWS * COLUMNS);
    const int64_t result_at = (count + 2 * MARGIN) * pitch + MARGIN;
    vec *workspace = open_workspace(task, result_at + ceil_div(width, LANES));
    if (!workspace) return (pe_outcome){PE_NO_MEMORY, 0};
    vec *features = workspace + MARGIN * pitch;
    float *result = (float *)(workspace + result_at);
    for (int64_t sample = mine.begin; sample < mine.end; sample++) {
        decode_features(job, sample, features);
        multiply_pairs(features, count, pitch, result + dim,
                       rows_ahead(&job->pooled, sample + 1, count - 1, dim, tiles),
                       rows_ahead(&job->result, sample, 1, width, tiles));
        memcpy(result, features, dim * sizeof(float));
        encode_rows(&job->result, sample, 1, width, result);
    }
    close_workspace(task, workspace);
    return PE_DONE;
}
