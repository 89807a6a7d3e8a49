/* A feature's gradient is the sum of the other features, each times the gradient of their pair: a
   symmetric matrix of weights times the matrix of features. */
#include "interaction/sample.h"

/* A tile is some rows of up to WIDEST vectors. More than TALLEST rows would mostly be overshoot. */
enum { WIDEST = 4, TALLEST = 10 };
enum { STREAMS = 3 }; /* the arrays that tiles prefetch */

typedef struct {
    int64_t count, pitch; /* features, and the vectors in each */
    int64_t side;         /* floats in a row of weights */
    vec **features, **sums;
    float *weights;
} matrices;

PE_INLINE int rows_of_tile(int vectors) { return min64(REGISTER_ACCUMULATORS / vectors, TALLEST); }

/* Spreads the pairs' gradients over both triangles, a square of LANES at a time. */
PE_NOINLINE void mirror(const float *pairs, matrices m) {
    for (int64_t i = 0; i < m.count; i += LANES) {
        const float *starts[LANES];
        PE_UNROLL for (int r = 0; r < LANES; r++) {
            starts[r] = pairs + pairs_of(min64(i + r, m.count - 1), m.count);
        }
        for (int64_t j = i; j < m.count; j += LANES) {
            float *upper = m.weights + i * m.side + j, *lower = m.weights + j * m.side + i;
            vec square[LANES];
            PE_UNROLL for (int r = 0; r < LANES; r++) {
                square[r] = vec_load(starts[r] + j);
                if (i == j) square[r] = vec_select(lane_numbers() > r, square[r], vec_splat(0));
                vec_store(upper + r * m.side, square[r]);
            }
            transpose(square);
            PE_UNROLL for (int r = 0; r < LANES; r++) {
                if (i == j) square[r] += vec_load(upper + r * m.side);
                vec_store(lower + r * m.side, square[r]);
            }
        }
    }
}

PE_INLINE void sum_tile(int vectors, matrices m, int64_t first_row, int64_t first_vector) {
    const int rows = rows_of_tile(vectors);
    const float *weights = m.weights + first_row;
    vec sums[TALLEST][WIDEST];
    PE_UNROLL for (int r = 0; r < rows; r++) {
        PE_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = vec_splat(0);
    }
    for (int64_t j = 0; j < m.count; j++, weights += m.side) {
        const vec *feature = m.features[j] + first_vector;
        PE_UNROLL for (int v = 0; v < vectors; v++) {
            PE_UNROLL for (int r = 0; r < rows; r++) {
                sums[r][v] = vec_fma(vec_splat(weights[r]), feature[v], sums[r][v]);
            }
        }
    }
    PE_UNROLL for (int r = 0; r < rows; r++) {
        vec *to = m.sums[first_row + r] + first_vector;
        PE_UNROLL for (int v = 0; v < vectors; v++) to[v] = sums[r][v];
    }
}

/* Sums as many strips of this width as fit from `at` on, and returns where they end. */
PE_INLINE int64_t sum_strips(int vectors, matrices m, int64_t at, upcoming *ahead) {
    for (; at + vectors <= m.pitch; at += vectors) {
        for (int64_t i = 0; i < m.count; i += rows_of_tile(vectors)) {
            PE_UNROLL for (int a = 0; a < STREAMS; a++) prefetch_share(&ahead[a]);
            sum_tile(vectors, m, i, at);
        }
    }
    return at;
}

PE_NOINLINE void sum_features(matrices m, upcoming *ahead) {
    int64_t at = sum_strips(WIDEST, m, 0, ahead);
    at = sum_strips(2, m, at, ahead);
    sum_strips(1, m, at, ahead);
}

pe_outcome PE_VARIANT(interact_backward)(const void *untyped, pe_task task) {
    const pe_interaction *job = untyped;
    const span mine = share_of(job->num_samples, task);
    const int64_t count = job->num_features, dim = job->dim, pitch = ceil_div(dim, LANES);
    const int64_t width = dim + num_pairs(count), tiles = count * pitch / REGISTER_ACCUMULATORS;
    const int64_t side = ceil_div(count + TALLEST, LANES) * LANES;
    int64_t size = count * pitch;
    const int64_t sums_at = reserve(&size, (count + 1) * pitch, VEC_BYTES);
    const int64_t rows_at = reserve(&size, 2 * side, sizeof(vec *));
    const int64_t weights_at = reserve(&size, side * side, sizeof(float));
    const int64_t given_at = reserve(&size, width + LANES, sizeof(float));
    vec *workspace = open_workspace(task, size);
    if (!workspace) return (pe_outcome){PE_NO_MEMORY, 0};
    vec *sums = workspace + sums_at, *given = workspace + given_at;
    vec **rows = (vec **)(workspace + rows_at);
    const matrices m = {count, pitch, side, rows, rows + side, (float *)(workspace + weights_at)};
    for (int r = 0; r < TALLEST; r++) m.sums[count + r] = sums + count * pitch; /* for overshoot */
    for (int64_t sample = mine.begin; sample < mine.end; sample++) {
        upcoming ahead[STREAMS] = {
            rows_ahead(&job->pooled, sample + 1, count - 1, dim, tiles),
            rows_ahead(&job->result, sample + 1, 1, width, tiles),
            rows_ahead(&job->pooled_gradient, sample + 1, count - 1, dim, tiles),
        };
        decode_rows(&job->result, sample, 1, width, given);
        read_features(job, sample, workspace, m.features);
        place_rows(job, &job->pooled_gradient, sample, sums, m.sums);
        mirror((const float *)given + dim, m);
        sum_features(m, ahead);
        for (int64_t v = 0; v < pitch; v++) sums[v] += given[v]; /* the result's copy of dense */
        encode_rows(&job->dense_gradient, sample, 1, dim, sums);
        if (!holds_vectors(&job->pooled_gradient, dim))
            encode_rows(&job->pooled_gradient, sample, count - 1, dim, m.sums[1]);
    }
    close_workspace(task, workspace);
    return PE_DONE;
}
