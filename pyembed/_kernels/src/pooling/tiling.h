/* Cuts a row into tiles: runs of columns whose accumulators fit in registers together.

   A row's last chunk steps back to end where the row ends, so it overlaps its neighbour and needs
   no mask. Only rows shorter than one chunk take a partial load. */
#pragma once

#include "formats/decode.h"

enum {
    MAX_TILE_COLUMNS = TILE_ACCUMULATORS * LANES,
    DOUBLE_COLUMNS = MAX_TILE_COLUMNS / 2,
};

typedef struct {
    int chunks;                             /* 0 for a row shorter than one chunk */
    int64_t column, width;                  /* of the result */
    int64_t first_at, last_at, last_column; /* chunk offsets in the row; the last one's column */
    int64_t fetch_at, fetch_last;           /* the first and last byte to prefetch */
} tile;

typedef struct {
    int64_t count, chunks_each, num_larger; /* the first num_larger tiles have one chunk more */
} tiling;

/* Narrower tiles keep the code small where decoding costs far more than another pass does. */
#define MOST_ACCUMULATORS(format, max)                                                             \
    ((max) || (format) == PE_ROW_FP8 ? 8                                                           \
     : (format) == PE_ROW_F32        ? REGISTER_ACCUMULATORS                                       \
                                     : TILE_ACCUMULATORS)

PE_INLINE tiling tiling_of(const pe_rows *table, bool max) {
    if (table->format == PE_ROW_F64) return (tiling){ceil_div(table->dim, DOUBLE_COLUMNS), 0, 0};
    const int shift = __builtin_ctz(parts_of(table->format));
    const int64_t chunks = (ceil_div(table->dim, LANES) + (1 << shift) - 1) >> shift;
    const int64_t most = MOST_ACCUMULATORS(table->format, max) >> shift;
    if (chunks <= most) return (tiling){chunks > 0, chunks, 0};
    const int64_t count = ceil_div(chunks, most);
    return (tiling){count, chunks / count, chunks % count};
}

/* Tiles are visited starting next to the scale and bias, so the first prefetches them for all. */
PE_INLINE tile tile_of(const pe_rows *table, tiling plan, int64_t visit) {
    const pe_format format = table->format;
    const int64_t number = table->params_at ? plan.count - 1 - visit : visit;
    tile t = {0};
    if (format == PE_ROW_F64) {
        t.column = number * DOUBLE_COLUMNS;
        t.width = min64(DOUBLE_COLUMNS, table->dim - t.column);
        t.first_at = t.column * 8;
        return t;
    }
    const int64_t size = chunk_bytes(format), length = code_bytes(format, table->dim);
    const int64_t first = number * plan.chunks_each + min64(number, plan.num_larger);
    const int64_t chunks = plan.chunks_each + (number < plan.num_larger);
    const int64_t end = min64((first + chunks) * size, length);
    t.chunks = length < size ? 0 : chunks;
    t.column = first * chunk_columns(format);
    t.width = min64(chunks * chunk_columns(format), table->dim - t.column);
    t.first_at = table->codes_at + first * size;
    t.last_at = t.chunks ? table->codes_at + end - size : t.first_at;
    if (t.chunks == 1) { /* a lone last chunk steps back into the tile before it */
        const int64_t columns_back = (t.first_at - t.last_at) * 8 / bits_of(format);
        t.column -= columns_back;
        t.width += columns_back;
        t.first_at = t.last_at;
    }
    t.last_column = (t.last_at - t.first_at) * 8 >> __builtin_ctz(bits_of(format));
    t.fetch_at = number == 0 ? 0 : t.first_at;
    t.fetch_last = (number == plan.count - 1 ? table->row_bytes : table->codes_at + end) - 1;
    if (!t.chunks) t.fetch_last = max64(t.fetch_last, t.first_at + bytes_touched(length, size) - 1);
    return t;
}
