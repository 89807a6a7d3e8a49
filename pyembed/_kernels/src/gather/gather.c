/* Gathers items of 1 to 16 bytes. The last two axes form a plane; the others are only counted. */

#include "gather/job.h"
#include "runtime/numbers.h"
#include "simd/copy.h"
#include "simd/prefetch.h"

enum {
    STRIP_BYTES = 256,
    SMALL_STRIP = 64 * 1024, /* a copy of this size is mostly read from L1 */
    SMALL_SOURCE = 2 * 1024 * 1024,
    STRIP_AHEAD = 4, /* rows */
    FEW_COLUMNS = 8,
    BAND_ROWS = 128,
};

typedef struct {
    const uint8_t *source, *index;
    uint8_t *out;
} plane;

/* The item of the result whose index is out of range, or NULL. */
typedef const uint8_t *bad_item;

/* One row of the result: item j comes from source + index[j] * step + j * source_stride. */
typedef struct {
    int64_t limit, step, source_stride, index_stride;
} row_walk;

/* In a strip, `ahead` leads to a later row: the hardware does not follow short runs far apart. */
PE_INLINE bad_item gather_row(int size, pe_type type, row_walk walk, plane at, int64_t count,
                              bool is_strip, pe_axis ahead) {
#define GATHER_ONE(j)                                                                              \
    do {                                                                                           \
        const int64_t index = pin(load_int(type, at.index + (j) * walk.index_stride));             \
        if (unlikely((uint64_t)index >= (uint64_t)walk.limit)) return at.out + (j) * size;         \
        memcpy(at.out + (j) * size, at.source + index * walk.step + (j) * walk.source_stride,      \
               size);                                                                              \
    } while (0)
    for (; count >= 8; count -= 8) {
        if (is_strip) {
            prefetch(TO_L1, (uintptr_t)at.index + ahead.index_stride);
            prefetch(TO_L1, (uintptr_t)at.out + ahead.out_stride);
        }
        PE_UNROLL for (int j = 0; j < 8; j++) GATHER_ONE(j);
        at.source += 8 * walk.source_stride, at.index += 8 * walk.index_stride, at.out += 8 * size;
    }
    for (int j = 0; j < count; j++) GATHER_ONE(j);
    return NULL;
#undef GATHER_ONE
}

PE_INLINE plane advance(plane at, const pe_axis *axis, int64_t steps) {
    return (plane){at.source + steps * axis->source_stride, at.index + steps * axis->index_stride,
                   at.out + steps * axis->out_stride};
}

PE_INLINE bad_item gather_rows(int size, pe_type type, row_walk walk, plane at, pe_axis down,
                               int64_t width, bool is_strip) {
    const pe_axis ahead = {.index_stride = (uint64_t)down.index_stride * STRIP_AHEAD,
                           .out_stride = (uint64_t)down.out_stride * STRIP_AHEAD};
    for (int64_t row = 0; row < down.size; row++, at = advance(at, &down, 1)) {
        const bad_item bad = gather_row(size, type, walk, at, width, is_strip, ahead);
        if (bad) return bad;
    }
    return NULL;
}

/* Short rows that share their indices go a column at a time, in bands that stay in L1. */
PE_INLINE bad_item select_columns(int size, pe_type type, row_walk walk, plane at, pe_axis down,
                                  int64_t width) {
    for (int64_t first = 0; first < down.size; first += BAND_ROWS) {
        const plane band = advance(at, &down, first);
        const int64_t count = min64(BAND_ROWS, down.size - first);
        for (int64_t j = 0; j < width; j++) {
            const int64_t index = pin(load_int(type, band.index + j * walk.index_stride));
            uint8_t *out = band.out + j * size;
            if (unlikely((uint64_t)index >= (uint64_t)walk.limit)) return out;
            const uint8_t *item = band.source + index * walk.step + j * walk.source_stride;
            _Pragma("GCC unroll 4") for (int64_t row = 0; row < count; row++)
                memcpy(out + row * down.out_stride, item + row * down.source_stride, size);
        }
    }
    return NULL;
}

/* The commonest strides become literals. */
PE_INLINE bad_item gather_sized(int size, pe_type type, row_walk walk, plane at, pe_axis down,
                                int64_t width, bool is_strip) {
    const int64_t limit = walk.limit, plain = size_of(type);
    if (!down.index_stride && width < FEW_COLUMNS && (uint64_t)down.source_stride <= LINE)
        return select_columns(size, type, walk, at, down, width);
    if (walk.index_stride == plain && walk.source_stride == 0 && walk.step == size)
        return gather_rows(size, type, (row_walk){limit, size, 0, plain}, at, down, width, false);
    if (walk.index_stride == plain && walk.source_stride == size) {
        const row_walk columns = {limit, walk.step, size, plain};
        return is_strip ? gather_rows(size, type, columns, at, down, width, true)
                        : gather_rows(size, type, columns, at, down, width, false);
    }
    return gather_rows(size, type, walk, at, down, width, false);
}

PE_NOINLINE bad_item gather_block(const pe_gather *job, row_walk walk, plane at, pe_axis down,
                                  int64_t width, bool is_strip) {
#define CASE(size)                                                                                 \
    case size:                                                                                     \
        return job->index_type == PE_I32                                                           \
                   ? gather_sized(size, PE_I32, walk, at, down, width, is_strip)                   \
                   : gather_sized(size, PE_I64, walk, at, down, width, is_strip);
    switch (job->item_bytes) { CASE(1) CASE(2) CASE(4) CASE(8) CASE(16) }
#undef CASE
    __builtin_trap();
}

/* One index for each run of contiguous items, as in index_select. */
PE_NOINLINE bad_item select_runs(const pe_gather *job, plane at, pe_axis down, int64_t width) {
    const int64_t run = width * job->item_bytes, limit = job->limit, step = job->step;
    const pe_type type = job->index_type == PE_I32 ? PE_I32 : PE_I64;
    const int64_t extent = bytes_touched_by_copy(run);
    const bool cached = (double)limit * run <= SMALL_SOURCE;
    const int64_t ahead =
        cached ? job->tuning->l2_distance : distance_for(job->tuning->memory_distance, run);
    for (int64_t row = 0; row < down.size; row++, at = advance(at, &down, 1)) {
        if (row + ahead < down.size) {
            const plane later = advance(at, &down, ahead);
            const uint64_t next =
                (uintptr_t)later.source + (uint64_t)load_int(type, later.index) * step;
            if (cached)
                prefetch_row(TO_L1, next, extent);
            else
                prefetch_row(TO_L2, next, extent);
        }
        const int64_t index = pin(load_int(type, at.index));
        if (unlikely((uint64_t)index >= (uint64_t)limit)) return at.out;
        copy_bytes(at.out, at.source + index * step, run);
    }
    return NULL;
}

PE_INLINE plane plane_of(const pe_gather *job, int64_t number) {
    plane at = {job->source, job->index, job->out};
    for (int axis = job->rank - 3; axis >= 0 && number; axis--) {
        at = advance(at, &job->axes[axis], number % job->axes[axis].size);
        number /= job->axes[axis].size;
    }
    return at;
}

/* Reading down a column touches a line for each item, and at some strides they all fall in a few
   cache sets. When the index visits most of a strip of columns, a compact copy of it pays.
   Returns the strip's width in items, or 0. */
PE_INLINE int64_t strip_width(const pe_gather *job, pe_axis down, pe_axis across) {
    const int64_t size = job->item_bytes;
    if (down.source_stride || across.source_stride != size || !across.index_stride) return 0;
    if (down.size * 4 < job->limit || job->limit < 16) return 0;
    const int64_t half = STRIP_BYTES / 2,
                  widest = job->limit <= SMALL_STRIP / half ? half : STRIP_BYTES;
    for (int64_t bytes = widest; bytes >= LINE; bytes /= 2)
        if (job->limit <= PE_SCRATCH_BYTES / bytes)
            return across.size * size > 2 * bytes ? bytes / size : 0;
    return 0;
}

static bad_item gather_strips(const pe_gather *job, int64_t num_planes, int64_t strip,
                              pe_task task) {
    const pe_axis down = job->axes[job->rank - 2], across = job->axes[job->rank - 1];
    const int64_t size = job->item_bytes, strips = ceil_div(across.size, strip),
                  pitch = strip * size;
    const row_walk walk = {job->limit, pitch, size, across.index_stride};
    const span mine = share_of(num_planes * strips, task);
    uint8_t *copy = task.scratch;
    for (int64_t unit = mine.begin; unit < mine.end; unit++) {
        const int64_t first = unit % strips * strip, width = min64(strip, across.size - first);
        plane at = advance(plane_of(job, unit / strips), &across, first);
        for (int64_t row = 0; row < job->limit; row++) {
            prefetch_row(TO_L1, (uintptr_t)at.source + (row + 2 * STRIP_AHEAD) * job->step,
                         width * size);
            copy_bytes(copy + row * pitch, at.source + row * job->step, width * size);
        }
        at.source = copy;
        const bad_item bad = gather_block(job, walk, at, down, width, true);
        if (bad) return bad;
    }
    return NULL;
}

static bad_item gather_directly(const pe_gather *job, int64_t num_planes, pe_task task) {
    const pe_axis down = job->axes[job->rank - 2], across = job->axes[job->rank - 1];
    const row_walk walk = {job->limit, job->step, across.source_stride, across.index_stride};
    const bool runs = !across.index_stride && across.source_stride == job->item_bytes;
    span rows = {0, num_planes * down.size}, columns = {0, across.size};
    span *divided = rows.end < task.count ? &columns : &rows;
    *divided = share_of(divided->end, task);
    const int64_t width = columns.end - columns.begin;
    while (rows.begin < rows.end && width) {
        const int64_t first = rows.begin % down.size;
        const plane corner = advance(plane_of(job, rows.begin / down.size), &across, columns.begin);
        const plane at = advance(corner, &down, first);
        pe_axis part = down;
        part.size = min64(down.size - first, rows.end - rows.begin);
        const bad_item bad = runs ? select_runs(job, at, part, width)
                                  : gather_block(job, walk, at, part, width, false);
        if (bad) return bad;
        rows.begin += part.size;
    }
    return NULL;
}

pe_outcome PE_VARIANT(gather)(const void *untyped, pe_task task) {
    const pe_gather *job = untyped;
    int64_t num_planes = 1;
    for (int axis = 0; axis < job->rank - 2; axis++) num_planes *= job->axes[axis].size;
    const int64_t strip = strip_width(job, job->axes[job->rank - 2], job->axes[job->rank - 1]);
    const bad_item bad = strip ? gather_strips(job, num_planes, strip, task)
                               : gather_directly(job, num_planes, task);
    return bad ? (pe_outcome){PE_BAD_INDEX, (bad - job->out) / job->item_bytes} : PE_DONE;
}
