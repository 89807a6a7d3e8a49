/* Lookups without pooling: each row is decoded straight into its place in the result. */

#include "formats/decode.h"
#include "formats/floats.h"
#include "lookup/plan.h"
#include "lookup/prefetch_plan.h"
#include "lookup/walk.h"
#include "simd/copy.h"

enum { GROUP_ROWS = 8, GROUP_DISTANCE = 16, NARROW_COLUMNS = 32 };

typedef struct {
    const row_address *rows;
    int64_t count;
    prefetch_plan prefetch;
    pe_loop loop;
    uint8_t *out;
    int64_t out_stride;
    pe_type out_type;
    bool is_cached; /* the table */
} sequence_block;

PE_INLINE bool streams(const sequence_block *b) {
    return HAS_STREAMING_STORES && b->loop == PE_STREAMED_STORES;
}

/* A `result_distance` of 0 prefetches no line that the stores would not fetch anyway. */
PE_INLINE void decode_row(pe_format format, pe_type type, const pe_rows *table, const uint8_t *row,
                          uint8_t *out, bool streamed, int64_t result_distance) {
    const int size = chunk_bytes(format), columns = chunk_columns(format), parts = parts_of(format);
    const int stored = LANES * size_of(type);
    const minifloat fp8 = fp8_of(table);
    const quad params = is_scaled(format) ? load_params(format, row + table->params_at) : (quad){0};
    const uint8_t *codes = row + table->codes_at;
    vec values[MAX_PARTS];
    int64_t left = table->dim;
    for (; streamed && left >= columns; left -= columns, codes += size, out += parts * stored) {
        decode_chunk(format, fp8, whole_chunk(codes), params, values);
        PE_UNROLL for (int p = 0; p < parts; p++)
            bytes_stream(out + p * stored, encode_floats(type, values[p]), stored);
    }
    for (; left >= columns; left -= columns, codes += size, out += parts * stored) {
        decode_chunk(format, fp8, whole_chunk(codes), params, values);
        PE_UNROLL for (int at = 0; at < parts * stored; at += LINE)
            prefetch(TO_L1, (uintptr_t)out + result_distance + at);
        PE_UNROLL for (int p = 0; p < parts; p++) store_floats(type, out + p * stored, values[p]);
    }
    if (!left) return;
    decode_chunk(format, fp8, short_chunk(codes, code_bytes(format, left)), params, values);
    PE_UNROLL for (int p = 0; p < parts; p++, left -= LANES) {
        const bytes encoded = encode_floats(type, values[p]);
        if (left >= LANES)
            bytes_store(out + p * stored, encoded, stored);
        else if (left > 0)
            bytes_store_some(out + p * stored, encoded, left * size_of(type));
    }
}

PE_INLINE void stream_row(uint8_t *out, const uint8_t *row, int64_t length) {
    for (int64_t at = 0; at < length; at += VEC_BYTES)
        bytes_stream(out + at, (bytes)vec_load(row + at), VEC_BYTES);
}

PE_NOINLINE void prefetch_group(const row_address *rows, int64_t extent) {
    keep_prefetches();
    for (int i = 0; i < GROUP_ROWS; i++) prefetch_row(TO_L1, rows[i], extent);
}

/* Choosing the type for each row costs little, and spares two copies of the loop around it. */
PE_INLINE void convert_row(pe_format format, const pe_rows *table, const uint8_t *row, uint8_t *out,
                           const sequence_block *b) {
    const int64_t result_distance = b->loop == PE_PREFETCHED_STORES ? RESULT_DISTANCE : 0;
    if (b->out_type == stored_type(format)) __builtin_unreachable();
    if (format == PE_ROW_F64)
        write_doubles(b->out_type, &(results){row, 0, out, 0, 1, table->dim});
    else if (b->out_type == PE_F32)
        decode_row(format, PE_F32, table, row, out, streams(b), result_distance);
    else if (b->out_type == PE_F16)
        decode_row(format, PE_F16, table, row, out, streams(b), result_distance);
    else if (b->out_type == PE_BF16)
        decode_row(format, PE_BF16, table, row, out, streams(b), result_distance);
}

PE_INLINE void write_sequence_as(pe_format format, bool copies, const pe_rows *table_in,
                                 const sequence_block *block_in) {
    const pe_rows table = *table_in;
    const sequence_block b = *block_in;
    const int64_t extent = copies ? bytes_touched_by_copy(table.row_bytes)
                                  : row_extent(format, &table, chunk_bytes(format));
    for (int64_t i = 0; i < b.count; i++) {
        uint8_t *out = b.out + i * b.out_stride;
        const row_address soon = b.rows[i + b.prefetch.soon];
        if (b.prefetch.later) prefetch_row(TO_L2, b.rows[i + b.prefetch.later], extent);
        if (b.prefetch.schedule == IN_GROUPS) {
            if (i % GROUP_ROWS == 0) prefetch_group(b.rows + i + GROUP_DISTANCE, extent);
        } else if (b.prefetch.schedule == IN_BURSTS) {
            prefetch(TO_L1, soon);
            prefetch(TO_L1, soon + extent - 1);
        } else {
            prefetch_row(TO_L1, soon, extent);
        }
        if (unlikely(b.rows[i] < 0))
            memset(out, 0, copies ? table.row_bytes : table.dim * size_of(b.out_type));
        else if (copies && streams(&b))
            stream_row(out, row_at(b.rows[i]), table.row_bytes);
        else if (copies)
            copy_run(b.loop == PE_PREFETCHED_STORES, out, row_at(b.rows[i]), table.row_bytes,
                     (next_copy){(uintptr_t)out + b.out_stride, b.rows[i + 1]});
        else
            convert_row(format, &table, row_at(b.rows[i]), out, &b);
    }
}

/* Narrow rows take so few steps that the processor has many in flight by itself. From a cache, any
   prefetch or choice for each row would take longer than the row does. */
PE_INLINE bool may_run_ahead(const sequence_block *b) {
    return b->is_cached && b->loop == PE_PLAIN_STORES;
}

/* Of `size` to twice `size` bytes. */
PE_INLINE void copy_narrow_rows(int size, int64_t length, sequence_block b) {
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < b.count; i++, b.out += b.out_stride) {
        if (unlikely(b.rows[i] < 0))
            memset(b.out, 0, length);
        else
            copy_ends(b.out, row_at(b.rows[i]), length, 1, size);
    }
}

PE_INLINE void decode_narrow_rows(pe_format format, pe_rows table, sequence_block b) {
    for (int64_t i = 0; i < b.count; i++, b.out += b.out_stride) {
        if (unlikely(b.rows[i] < 0))
            memset(b.out, 0, table.dim * sizeof(float));
        else
            decode_row(format, PE_F32, &table, row_at(b.rows[i]), b.out, false, 0);
    }
}

PE_NOINLINE void copy_sequence(const pe_rows *table, const sequence_block *b) {
    const int64_t length = table->row_bytes;
    if (!may_run_ahead(b) || length < 2 || length > min64(LINE, 2 * VEC_BYTES))
        write_sequence_as(PE_ROW_F32, true, table, b);
    else if (VEC_BYTES >= 32 && length > 32)
        copy_narrow_rows(32, length, *b);
    else if (length >= 16)
        copy_narrow_rows(16, length, *b);
    else if (length >= 8)
        copy_narrow_rows(8, length, *b);
    else if (length > 4)
        copy_narrow_rows(4, length, *b);
    else if (length == 4)
        copy_narrow_rows(4, 4, *b);
    else
        copy_narrow_rows(2, length, *b);
}

PE_INLINE void write_sequence(pe_format format, const pe_rows *table, const sequence_block *b) {
    if (b->out_type == stored_type(format) || b->out_type == PE_U8)
        copy_sequence(table, b);
    else if (format != PE_ROW_F64 && b->out_type == PE_F32 && table->dim <= NARROW_COLUMNS &&
             may_run_ahead(b))
        decode_narrow_rows(format, *table, *b);
    else
        write_sequence_as(format, false, table, b);
}

typedef void sequence_kernel(const pe_rows *table, const sequence_block *b);

#define DEFINE_SEQUENCE(format, ...)                                                               \
    static void sequence_##format(const pe_rows *table, const sequence_block *b) {                 \
        write_sequence(format, table, b);                                                          \
    }
#define LIST_SEQUENCE(format, ...) [format] = sequence_##format,

PE_EACH_FORMAT(DEFINE_SEQUENCE)
static sequence_kernel *const sequence_kernels[PE_NUM_FORMATS] = {PE_EACH_FORMAT(LIST_SEQUENCE)};

/* Writing a line past the cache spares reading it first. That pays for a result that the cache
   could not hold anyway, if its rows are whole lines. */
PE_INLINE pe_loop choose_loop(const pe_lookup *job, const pe_rows *table) {
    const pe_tuning *tuning = job->input.tuning;
    const double num_rows = job->input.ids.count;
    const int64_t written =
        job->out_type == PE_U8 ? table->row_bytes : table->dim * size_of(job->out_type);
    if (wants_loop(job, PE_STREAMED_STORES,
                   tuning->stream_results && num_rows * written > tuning->l3_bytes) &&
        HAS_STREAMING_STORES && ((uintptr_t)job->out | job->out_stride | written) % LINE == 0)
        return PE_STREAMED_STORES;
    if (wants_loop(job, PE_PREFETCHED_STORES,
                   should_prefetch_result(tuning, num_rows * job->out_stride)))
        return PE_PREFETCHED_STORES;
    return PE_PLAIN_STORES;
}

/* Writing a few wide rows fills the instruction window, so TLB misses overlap only in a group. */
PE_INLINE prefetch_plan plan_sequence_prefetch(const pe_ids *input, const pe_rows *table) {
    prefetch_plan plan = plan_prefetch(input, table, table->row_bytes, false);
    if (input->tuning->prefetch_in_groups && input->residence != PE_IN_L2 && table->dim > 64 &&
        table->row_bytes <= 8 * LINE)
        plan.schedule = IN_GROUPS;
    return plan;
}

pe_outcome PE_VARIANT(sequence)(const void *untyped, pe_task task) {
    const pe_lookup *job = untyped;
    const pe_ids *input = &job->input;
    /* Only the segments' borders matter here, but bad offsets are an error all the same. */
    if (!offsets_rise(&job->offsets, task)) return bad_offset_in(&job->offsets, input->ids.count);
    const span mine = share_of(input->ids.count, task);
    const pe_segment *segment = input->segments;
    id_walk *walk = task.scratch;
    start_walk(walk, input, 0, mine);
    sequence_block b = {.out_stride = job->out_stride, .out_type = job->out_type};
    b.is_cached = input->residence <= PE_WARM;
    for (int64_t at = mine.begin; at < mine.end; at += b.count) {
        while (segment[1].position <= at) segment++;
        const pe_rows *table = &segment->feature->rows;
        b.count = min64(BLOCK_ROWS, min64(mine.end, segment[1].position) - at);
        b.prefetch = plan_sequence_prefetch(input, table);
        b.loop = note_loop(job, choose_loop(job, table));
        b.out = job->out + at * job->out_stride;
        const pe_outcome outcome = walk_rows(walk, at, b.count, &b.rows);
        if (outcome.status) return outcome;
        sequence_kernels[table->format](table, &b);
        if (streams(&b)) finish_streaming();
    }
    return PE_DONE;
}
