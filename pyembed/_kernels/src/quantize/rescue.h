/* Mends the rows on which the peers' min-max grids fail: faint ones, whose scale is lost, and wide
   ones with outliers, which can read back further from their values than zeros would. */
#pragma once

#include "quantize/least_squares.h"

/* With a smaller range, float16's spacing or the peers' 1e-8 moves values by half a code. */
PE_INLINE float least_range(pe_format format) {
    return format == PE_ROW_INT8_F32 ? 0x1p-17f : top_code(format) * top_code(format) * 0x1p-24f;
}

PE_INLINE ivec faint_rows(pe_format format, vec low, vec high) {
    const float least = least_range(format);
    return (high > low) & (high - low < least) & (vec_abs(low) < 16 * least);
}

/* The scale is rounded up, so that the codes reach the greatest value. */
PE_INLINE row_grids faint_grids(pe_format format, vec low, vec high) {
    const bool is_half = format != PE_ROW_INT8_F32;
    const vec bias = is_half ? round_to_half(low) : low, step = (high - bias) / top_code(format);
    const vec scale = is_half ? vec_max(round_to_half(step + 0x1p-25f), vec_splat(0x1p-24f))
                              : vec_max(step, vec_splat(0x1p-126f));
    return (row_grids){bias, 1 / scale, scale, bias};
}

/* The most that min-max moves a value of a row that is not faint, as a share of its peak. */
PE_INLINE vec worst_error(pe_format format, vec range) {
    return range * ((bits_of(format) == 8 ? 1.1f : 0.55f) / top_code(format)) + 0x1p-9f;
}

/* In a narrow row, the squares of the two ends alone outweigh all the errors. */
PE_INLINE bool may_need_rescue(pe_format format, int64_t dim, vec low, vec high) {
    const float error = worst_error(format, vec_splat(1))[0];
    return dim * error * error > 0.45f || lane_bits(faint_rows(format, low, high));
}

/* True only if the squares of a row's values, each times `unit`, add up to `goal`. An eighth of
   most rows is enough. */
PE_INLINE bool squares_reach(pe_format from, const uint8_t *row, int64_t dim, float unit,
                             float goal) {
    enum { STEP = 2 * LANES };
    const int64_t whole = dim & -STEP, part = 64 * ceil_div(dim, 512);
    vec squares[2] = {{0}};
    for (int64_t c = 0; c < whole;) {
        for (const int64_t end = min64(c + part, whole); c < end; c += STEP) {
            PE_UNROLL for (int v = 0; v < 2; v++) {
                const vec x = load_values(from, row, c + v * LANES, LANES) * unit;
                squares[v] = vec_fma(x, x, squares[v]);
            }
        }
        if (vec_total(squares[0] + squares[1]) >= goal) return true;
    }
    return false;
}

/* False only if every row is well clear of zeros, so ISAs that differ here give the same bytes. */
PE_INLINE bool may_lose_to_zeros(pe_format format, const panel *rows, vec low, vec high, vec unit) {
    const pe_rows source = *rows->source;
    const vec error = worst_error(format, (high - low) * unit);
    const vec goal = error * error * (1.1f * source.dim);
    const vec ends = (low * unit) * (low * unit) + (high * unit) * (high * unit);
    const ivec is_open = (goal > ends) & (high > low) & (lane_numbers() < (int32_t)rows->num_rows);
    for (uint64_t open = lane_bits(is_open); open; open &= open - 1) {
        const int r = __builtin_ctzll(open);
        const uint8_t *row = source.data + (rows->first_row + r) * source.stride;
        const bool is_clear = source.format == PE_ROW_F32
                                  ? squares_reach(PE_ROW_F32, row, source.dim, unit[r], goal[r])
                                  : squares_reach(source.format, row, source.dim, unit[r], goal[r]);
        if (!is_clear) return true;
    }
    return false;
}

/* Starts from the min-max grids. Those that are good enough stay, unless `always_searches`. */
PE_NOINLINE void rescue_grids(pe_format format, panel *rows, vec low, vec high,
                              bool always_searches, row_grids *grids) {
    const vec peak = vec_max(vec_abs(low), vec_abs(high));
    const ivec varies = high > low, is_faint = faint_rows(format, low, high);
    const search s = {
        .rows = rows, .unit = 1 / vec_max(peak, vec_splat(0x1p-100f)), .top = top_code(format)};
    const bool has_faint = lane_bits(is_faint);
    if (has_faint) {
        const row_grids faint = faint_grids(format, low, high);
        take_grids(is_faint & (squared_error(&s, &faint) < squared_error(&s, grids)), &faint,
                   grids);
    }
    if (always_searches) improve_grids(format, rows, low, high, grids);
    if (!has_faint && !may_lose_to_zeros(format, rows, low, high, s.unit)) return;
    const row_grids zeros = {0};
    const vec limit = squared_error(&s, &zeros) / margin_of(rows);
    const ivec loses = varies & (squared_error(&s, grids) > limit);
    if (!lane_bits(loses)) return;
    row_grids searched = *grids;
    if (!always_searches) improve_grids(format, rows, low, high, &searched);
    take_grids(squared_error(&s, &searched) > limit, &zeros, &searched);
    take_grids(loses, &searched, grids);
}
