/* The steps that need a whole pooled row, once all its tiles are done. */
#pragma once

#include <math.h>

#include "formats/floats.h"
#include "simd/copy.h"

/* Dividing by the largest value first keeps the squares in range. */
PE_NOINLINE void normalize_carefully(pe_type type, uint8_t *row, int64_t dim) {
    const int size = size_of(type);
    double largest = 0, squares = 0;
    for (int64_t c = 0; c < dim; c++)
        largest = max_nan(fabs(load_real(type, row + c * size)), largest);
    if (largest == 0) return;
    for (int64_t c = 0; c < dim; c++) {
        const double value = load_real(type, row + c * size) / largest;
        squares += value * value;
    }
    const double length = sqrt(squares);
    for (int64_t c = 0; c < dim; c++) {
        const double wide = load_real(type, row + c * size) / largest / length;
        const float narrow = (float)wide;
        memcpy(row + c * size, type == PE_F64 ? (const void *)&wide : &narrow, size);
    }
}

/* To unit length, in place. Zeros stay zeros. `type` is PE_F32 or PE_F64. */
PE_INLINE void normalize_row(pe_type type, uint8_t *row, int64_t dim) {
    enum { STEP = 4 * VEC_BYTES, MOST_COLUMNS = 4096 /* past this, float32 sums lose too much */ };
    if (type == PE_F64 || dim > MOST_COLUMNS) return normalize_carefully(type, row, dim);
    const int64_t whole = 4 * dim & -VEC_BYTES, rest = 4 * dim - whole;
    const vec tail = vec_from_f32(short_chunk(row + whole, rest));
    vec squares[4] = {tail * tail};
    for (int64_t at = 0; at < whole; at += STEP) {
        PE_UNROLL for (int v = 0; v < 4; v++) {
            if (at + v * VEC_BYTES >= whole) break;
            const vec values = vec_load(row + at + v * VEC_BYTES);
            squares[v] = vec_fma(values, values, squares[v]);
        }
    }
    const float total = vec_total((squares[0] + squares[1]) + (squares[2] + squares[3]));
    if (unlikely(!(total > 0x1p-80f && total < 0x1p120f)))
        return normalize_carefully(type, row, dim);
    const float factor = 1 / sqrtf(total);
    for (int64_t at = 0; at < whole; at += VEC_BYTES)
        vec_store(row + at, vec_load(row + at) * factor);
    if (rest) bytes_store_some(row + whole, (bytes)(tail * factor), rest);
}

/* Repeats a row of the result in the rows below it, to `copies` in all. */
PE_INLINE void broadcast_row(uint8_t *row, int64_t length, int64_t stride, int64_t copies) {
    for (int64_t copy = 1; copy < copies; copy++) copy_bytes(row + copy * stride, row, length);
}
