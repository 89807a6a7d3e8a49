/* The dot products of each pair of a sample's features, and their gradients. */
#pragma once

#include "runtime/contract.h"

/* Rows of adjacent floats, some for each sample, at any alignment. */
typedef struct {
    uint8_t *data;
    int64_t sample_stride, row_stride;
    pe_type type; /* PE_F32, PE_F16 or PE_BF16 */
} pe_samples;

/* Feature 0 of a sample is its row of `dense`, and the others are its rows of `pooled`. Its row of
   `result` holds feature 0, and then the products of the pairs (0, 1), (0, 2) ... (1, 2) ...

   The backward kernel reads the result's gradient from `result`, and fills the last two arrays.
   Neither kernel is run when it would have nothing to write. */
typedef struct {
    int64_t num_samples, dim;
    int64_t num_features; /* with the dense one */
    pe_samples dense, pooled, result;
    pe_samples dense_gradient, pooled_gradient;
} pe_interaction;
