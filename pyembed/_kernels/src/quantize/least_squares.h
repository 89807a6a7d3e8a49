/* Searches for the scale and bias that minimise a row's squared error, LANES rows at a time.

   Rounding to the nearest code alternates with a least-squares fit of scale and bias. That only
   finds the nearest of many local minima, so it starts from many clipped ranges. */
#pragma once

#include "quantize/grids.h"

enum { PANEL_COLUMNS = 4096, CLIP_STEPS = 6, POLISH_ROUNDS = 8 };

/* Columns of a group of rows, transposed. Rows wider than this are loaded again for each pass. */
typedef struct {
    vec columns[PANEL_COLUMNS];
    const pe_rows *source;
    int64_t first_row, num_rows, loaded;
} panel;

static int64_t load_panel(panel *p, int64_t first) {
    const pe_rows *source = p->source;
    const int64_t width = min64(PANEL_COLUMNS, source->dim - first);
    if (p->loaded == first) return width;
    p->loaded = first;
    const pe_type type = stored_type(source->format);
    for (int lane = 0; lane < LANES; lane++) {
        const int64_t row = p->first_row + min64(lane, p->num_rows - 1);
        const uint8_t *from = source->data + row * source->stride + first * size_of(type);
        for (int64_t c = 0; c < width; c++)
            p->columns[c][lane] = (float)load_real(type, from + c * size_of(type));
    }
    return width;
}

/* A grid, and how much of the row's variance it explains, in units of the min-max scale. */
typedef struct {
    vec scale, bias, explained;
} fit;

typedef struct {
    panel *rows;
    vec mean, unit; /* unit: it brings errors near 1 */
    float top;
} search;

/* With ROUNDER still added. */
PE_INLINE vec nearest_code(vec unrounded, float top) {
    return vec_min(vec_max(unrounded, vec_splat(0)), vec_splat(top)) + ROUNDER;
}

/* One round: the best line through the codes that `start` gives. */
static fit refit(const search *s, fit start) {
    const vec multiplier = 1 / start.scale, middle = vec_splat((int)(s->top / 2) + ROUNDER);
    const vec offset = (s->mean - start.bias) * multiplier, mean = s->mean;
    const float top = s->top;
    vec codes = {0}, squares = {0}, products = {0};
    for (int64_t first = 0; first < s->rows->source->dim; first += PANEL_COLUMNS) {
        const int64_t width = load_panel(s->rows, first);
        for (int64_t c = 0; c < width; c++) {
            const vec x = (s->rows->columns[c] - mean) * multiplier;
            const vec code = nearest_code(x + offset, top) - middle;
            codes += code;
            squares += code * code;
            products += code * x;
        }
    }
    const vec mean_code = codes / (float)s->rows->source->dim;
    const vec slope = products / (squares - codes * mean_code);
    const vec scale = slope * start.scale, relative = start.scale * s->unit;
    return (fit){scale, s->mean - scale * (mean_code + (middle - ROUNDER)),
                 slope * products * relative * relative};
}

/* A row whose codes are all alike gives NaN or infinity, and never wins. */
PE_INLINE fit better_fit(fit best, fit other) {
    const ivec wins = (other.explained > best.explained) & (other.explained < __builtin_inff());
    return (fit){vec_select(wins, other.scale, best.scale), vec_select(wins, other.bias, best.bias),
                 vec_select(wins, other.explained, best.explained)};
}

/* The error of the rows as they would really be stored and read back. */
static vec squared_error(const search *s, const row_grids *grids) {
    vec total = {0};
    for (int64_t first = 0; first < s->rows->source->dim; first += PANEL_COLUMNS) {
        const int64_t width = load_panel(s->rows, first);
        for (int64_t c = 0; c < width; c++) {
            const vec x = s->rows->columns[c];
            const vec code =
                nearest_code((x - grids->origin) * grids->multiplier, s->top) - ROUNDER;
            const vec error = (vec_fma_exact(code, grids->scale, grids->bias) - x) * s->unit;
            total += error * error;
        }
    }
    return total;
}

/* Covers the rounding in two such errors, so that comparing them makes no row worse. */
PE_INLINE float margin_of(const panel *rows) { return 1 + 0x1p-22f * (rows->source->dim + 4); }

static vec mean_of(panel *rows, vec low) {
    vec total = {0};
    for (int64_t first = 0; first < rows->source->dim; first += PANEL_COLUMNS) {
        const int64_t width = load_panel(rows, first);
        for (int64_t c = 0; c < width; c++) total += rows->columns[c] - low;
    }
    return low + total / (float)rows->source->dim;
}

/* Replaces the min-max grids of those rows that it can improve. */
static void improve_grids(pe_format format, panel *rows, vec low, vec high, row_grids *grids) {
    const float top = top_code(format);
    const search s = {rows, mean_of(rows, low), top / (high - low), top};
    /* Each end moves towards the mean by up to this share: the fewer the codes, the further. */
    const float most_clipped = top > 15 ? 0.01f : top > 3 ? 0.3f : 0.7f;
    fit best = {(high - low) / top, low, vec_splat(0)};
    for (int step = 0; step < CLIP_STEPS * CLIP_STEPS; step++) {
        const float each = most_clipped / (CLIP_STEPS - 1);
        const vec bottom = low + (s.mean - low) * (each * (step / CLIP_STEPS));
        const vec summit = high - (high - s.mean) * (each * (step % CLIP_STEPS));
        best = better_fit(best, refit(&s, (fit){.scale = (summit - bottom) / top, .bias = bottom}));
    }
    for (int round = 0; round < POLISH_ROUNDS; round++) best = better_fit(best, refit(&s, best));
    if (format != PE_ROW_INT8_F32) {
        const vec scale = round_to_half(best.scale);
        best.bias = round_to_half(best.bias + (best.scale - scale) * (top / 2));
        best.scale = scale;
    }
    const row_grids found = {best.bias, 1 / best.scale, best.scale, best.bias};
    take_grids(squared_error(&s, &found) * margin_of(rows) < squared_error(&s, grids), &found,
               grids);
}
