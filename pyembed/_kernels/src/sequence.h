/* Lookups without pooling: each row is decoded straight into its place in the result. */
#ifndef PE_SEQUENCE_H
#define PE_SEQUENCE_H

#include "copy.h"
#include "lookahead.h"
#include "plan.h"
#include "results.h"
#include "rows.h"
#include "stage.h"

enum { GROUP_ROWS = 8, GROUP_AHEAD = 16 };

typedef struct {
    const row_address *rows;
    int64_t count;
    lookahead ahead;
    uint8_t *out;
    int64_t out_stride;
    pe_type out_type;
    bool streams, in_groups, uncached;
} sequence_block;

/* Where a vector's codes fit in 32 bits, each lane shifts its own into place and none is moved. */
PE_INLINE void decode_by_shifts(pe_format format, const uint8_t *codes, quad params, vec *values) {
    const int bits = bits_of(format);
    PE_UNROLL for (int p = 0; p < parts_of(format); p++) {
        const int first_bit = p * LANES * bits;
        const uvec word = (uvec){0} + LOAD_AS(uint32_t, codes + first_bit / 32 * 4);
        const uvec shifted = word >> ((uvec)lane_numbers() * bits + first_bit % 32);
        values[p] =
            vec_fma(vec_low_bits(shifted, bits), vec_splat(params[0]), vec_splat(params[1]));
    }
}

PE_INLINE void decode_chunk(pe_format format, minifloat fp8, chunk raw, quad params, vec *values) {
    if (LANES > 4 && LANES * bits_of(format) <= 32 && raw.whole) {
        decode_by_shifts(format, raw.from, params, values);
        return;
    }
    decode_parts(format, fp8, raw, params, values);
    order_columns(format, values);
}

/* A `result_ahead` of 0 asks for no line that the stores would not fetch anyway. */
PE_INLINE void decode_row(pe_format format, pe_type type, const pe_rows *table, const uint8_t *row,
                          uint8_t *out, bool streams, int64_t result_ahead) {
    const int size = chunk_bytes(format), columns = chunk_columns(format), parts = parts_of(format);
    const int stored = LANES * size_of(type);
    const minifloat fp8 = fp8_of(table);
    const quad params = is_scaled(format) ? load_params(format, row + table->params_at) : (quad){0};
    const uint8_t *codes = row + table->codes_at;
    vec values[MAX_PARTS];
    int64_t left = table->dim;
    for (; streams && left >= columns; left -= columns, codes += size, out += parts * stored) {
        decode_chunk(format, fp8, whole_chunk(codes), params, values);
        PE_UNROLL for (int p = 0; p < parts; p++)
            bytes_stream(out + p * stored, encode_floats(type, values[p]), stored);
    }
    for (; left >= columns; left -= columns, codes += size, out += parts * stored) {
        decode_chunk(format, fp8, whole_chunk(codes), params, values);
        PE_UNROLL for (int at = 0; at < parts * stored; at += LINE)
            prefetch(NEAR, (uintptr_t)out + result_ahead + at);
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
    for (int i = 0; i < GROUP_ROWS; i++) prefetch_row(NEAR, rows[i], extent);
}

/* The type of result that is a copy of the stored bytes. */
PE_INLINE pe_type own_type(pe_format format) {
    return format == PE_ROW_F64    ? PE_F64
           : format == PE_ROW_F32  ? PE_F32
           : format == PE_ROW_F16  ? PE_F16
           : format == PE_ROW_BF16 ? PE_BF16
                                   : PE_U8;
}

/* Choosing the type for each row costs little, and spares two copies of the loop around it. */
PE_INLINE void convert_row(pe_format format, const pe_rows *table, const uint8_t *row, uint8_t *out,
                           const sequence_block *b) {
    const bool streams = CAN_STREAM && b->streams;
    const int64_t result_ahead = b->uncached ? RESULT_AHEAD : 0;
    if (b->out_type == own_type(format)) __builtin_unreachable();
    if (format == PE_ROW_F64)
        write_doubles(b->out_type, &(results){row, 0, out, 0, 1, table->dim});
    else if (b->out_type == PE_F32)
        decode_row(format, PE_F32, table, row, out, streams, result_ahead);
    else if (b->out_type == PE_F16)
        decode_row(format, PE_F16, table, row, out, streams, result_ahead);
    else if (b->out_type == PE_BF16)
        decode_row(format, PE_BF16, table, row, out, streams, result_ahead);
}

PE_INLINE void write_sequence_as(pe_format format, bool copies, const pe_rows *table_in,
                                 const sequence_block *block_in) {
    const pe_rows table = *table_in;
    const sequence_block b = *block_in;
    const int64_t extent =
        copies
            ? bytes_touched_by_copy(table.row_bytes)
            : max64(table.row_bytes, table.codes_at + bytes_touched(code_bytes(format, table.dim),
                                                                    chunk_bytes(format)));
    for (int64_t i = 0; i < b.count; i++) {
        uint8_t *out = b.out + i * b.out_stride;
        const row_address soon = b.rows[i + b.ahead.soon];
        if (b.ahead.later) prefetch_row(FAR, b.rows[i + b.ahead.later], extent);
        if (b.in_groups) {
            if (i % GROUP_ROWS == 0) prefetch_group(b.rows + i + GROUP_AHEAD, extent);
        } else if (b.ahead.way == SPARING_L1) {
            prefetch(NEAR, soon);
            prefetch(NEAR, soon + extent - 1);
        } else {
            prefetch_row(NEAR, soon, extent);
        }
        if (rarely(b.rows[i] < 0))
            memset(out, 0, copies ? table.row_bytes : table.dim * size_of(b.out_type));
        else if (copies && CAN_STREAM && b.streams)
            stream_row(out, row_at(b.rows[i]), table.row_bytes);
        else if (copies)
            copy_run(b.uncached, out, row_at(b.rows[i]), table.row_bytes,
                     (next_copy){(uintptr_t)out + b.out_stride, b.rows[i + 1]});
        else
            convert_row(format, &table, row_at(b.rows[i]), out, &b);
    }
}

PE_NOINLINE void copy_sequence(const pe_rows *table, const sequence_block *b) {
    write_sequence_as(PE_ROW_F32, true, table, b);
}

PE_INLINE void write_sequence(pe_format format, const pe_rows *table, const sequence_block *b) {
    if (b->out_type == own_type(format) || b->out_type == PE_U8)
        copy_sequence(table, b);
    else
        write_sequence_as(format, false, table, b);
}

typedef void sequence_kernel(const pe_rows *table, const sequence_block *b);

#define DEFINE_SEQUENCE(format)                                                                    \
    static void sequence_##format(const pe_rows *table, const sequence_block *b) {                 \
        write_sequence(format, table, b);                                                          \
    }
#define LIST_SEQUENCE(format) [format] = sequence_##format,

EACH_FORMAT(DEFINE_SEQUENCE)
static sequence_kernel *const sequence_kernels[PE_NUM_FORMATS] = {EACH_FORMAT(LIST_SEQUENCE)};

/* Writing a line past the cache spares reading it first. That pays for a result that the cache
   could not hold anyway, if its rows are whole lines. A shallow core streams too slowly. */
PE_INLINE bool should_stream(const pe_lookup *job, const pe_rows *table) {
    const int64_t written =
        job->out_type == PE_U8 ? table->row_bytes : table->dim * size_of(job->out_type);
    return job->core != PE_SHALLOW && (double)job->ids.count * written > FITS_L3 &&
           ((uintptr_t)job->out | job->out_stride | written) % LINE == 0;
}

/* Writing a few such rows fills the instruction window, so TLB misses overlap only in a group. */
PE_INLINE bool should_ask_in_groups(const pe_lookup *job, const pe_rows *table) {
    return job->core == PE_SHALLOW && job->residence != PE_IN_L2 && table->dim > 64 &&
           table->row_bytes <= 8 * LINE;
}

static pe_status sequence_lookup(const void *untyped, pe_task task) {
    const pe_lookup *job = untyped;
    stage *s = task.scratch;
    /* Only the features' borders matter here, but bad offsets are an error all the same. */
    if (!offsets_rise(&job->offsets, task)) return PE_BAD_OFFSETS;
    const span mine = share_of(job->ids.count, task);
    stage_start(s, job, 0, mine);
    sequence_block b = {.out_stride = job->out_stride, .out_type = job->out_type};
    for (int64_t at = mine.begin, number = 0; at < mine.end; at += b.count) {
        while (job->starts[number + 1].position <= at) number++;
        const pe_rows *table = &job->features[number].rows;
        b.count = min64(PIECE, min64(mine.end, job->starts[number + 1].position) - at);
        b.ahead = lookahead_for(job, table, table->row_bytes, false);
        b.out = job->out + at * job->out_stride;
        const pe_status status = stage_rows(s, at, b.count, &b.rows);
        if (status) return status;
        b.streams = should_stream(job, table);
        b.in_groups = should_ask_in_groups(job, table);
        b.uncached = should_ask_for_result(job->core, (double)job->ids.count * job->out_stride);
        sequence_kernels[table->format](table, &b);
        if (b.streams) finish_streaming();
    }
    stage_report(s);
    return PE_OK;
}

#endif
