/* Encodes float rows in every stored format, byte for byte as PyTorch and FBGEMM do. */
#ifndef PE_QUANTIZE_H
#define PE_QUANTIZE_H

#include "least_squares.h"
#include "prefetch.h"

enum { CODE_BUFFER = 4096, QUANTIZE_AHEAD = 8192 };

typedef struct {
    panel panel;
    uint8_t codes[CODE_BUFFER + VEC_BYTES];
} quantize_scratch;

_Static_assert(sizeof(quantize_scratch) <= PE_SCRATCH_BYTES, "scratch is too small");

/* Maps floats to integers of the same order, with NaN outermost, and back. */
PE_INLINE ivec order_key(ivec bits) { return bits ^ (ivec)((uvec)(bits >> 31) >> 1); }

PE_INLINE void find_range(pe_format from, const uint8_t *row, int64_t dim, int32_t *low_key,
                          int32_t *high_key) {
    const vec last = load_values(from, row, max64(dim - LANES, 0), dim);
    const ivec present = lane_numbers() < (int32_t)min64(dim, LANES);
    ivec low = order_key((ivec)vec_select(present, last, vec_splat(last[0]))), high = low;
    for (int64_t column = 0; column < dim - LANES; column += LANES) {
        const ivec key = order_key((ivec)load_values(from, row, column, LANES));
        low = ivec_min(low, key);
        high = ivec_max(high, key);
    }
    *low_key = ivec_least(low);
    *high_key = ~ivec_least(~high);
}

PE_INLINE row_grids min_max_grids(pe_format format, vec low, vec high) {
    if (bits_of(format) == 8) {
        const vec range = high - low;
        row_grids grids = {low, 255 / (range + 1e-8f), range / 255, low};
        if (format == PE_ROW_INT8) {
            grids.scale = round_to_half(grids.scale);
            grids.bias = round_to_half(grids.bias);
        }
        return grids;
    }
    const vec bias = round_to_half(low), step = round_to_half((high - bias) / top_code(format));
    const vec scale = vec_select(step == 0, vec_splat(1), step);
    return (row_grids){bias, 1 / scale, scale, bias};
}

PE_INLINE void store_at_most(uint8_t *to, bytes value, int size, int64_t room) {
    if (room >= size)
        bytes_store(to, value, size);
    else
        bytes_store_some(to, value, room);
}

/* Packs one code a byte, followed by a vector of zeros, into `count` bytes. */
PE_INLINE void pack_codes(int bits, const uint8_t *codes, uint8_t *out, int64_t count) {
    for (int64_t at = 0; at < count; at += bits * LANES / 2, codes += VEC_BYTES) {
        const uvec four = (uvec)vec_load(codes);
        if (bits == 4) {
            const uvec pairs = (four | four >> 4) & 0x00ff00ff;
            store_at_most(out + at, bytes_from_u16((pairs | pairs >> 8) & 0xffff), 2 * LANES, count - at);
        } else {
            const uvec pairs = four | four >> 6;
            store_at_most(out + at, bytes_from_u8((pairs | pairs >> 12) & 0xff), LANES, count - at);
        }
    }
}

PE_INLINE void encode_codes(pe_format from, const pe_rows *target, const uint8_t *row, float origin,
                            float multiplier, uint8_t *out, uint8_t *buffer) {
    const int bits = bits_of(target->format), size = bits_of(from) / 8;
    const float top = top_code(target->format);
    const int64_t dim = target->dim;
    for (int64_t first = 0; first < dim; first += CODE_BUFFER) {
        const int64_t width = min64(CODE_BUFFER, dim - first);
        uint8_t *codes = bits == 8 ? out + first : buffer;
        for (int64_t c = 0; c < width; c += LANES) {
            prefetch(FAR, (uintptr_t)row + (first + c) * size + QUANTIZE_AHEAD);
            const vec x = load_values(from, row, first + c, width - c);
            const vec code = nearest_code_plus_rounder(x, vec_splat(origin), vec_splat(multiplier), top);
            store_at_most(codes + c, bytes_from_u8((uvec)code & 0xff), LANES, width - c);
        }
        if (bits == 8) continue;
        vec_store(buffer + width, vec_splat(0));
        if (bits == 4) pack_codes(4, buffer, out + first / 2, (width + 1) / 2);
        if (bits == 2) pack_codes(2, buffer, out + first / 4, (width + 3) / 4);
    }
}

/* These return the first row that cannot be stored, or -1. */
PE_INLINE int64_t encode_scaled_rows(pe_format from, const pe_quantize *job, span group,
                                     quantize_scratch *scratch) {
    const pe_rows *source = &job->source, *target = &job->target;
    const int count = group.end - group.begin;
    const uint8_t *rows = source->data + group.begin * source->stride;
    int32_t low_keys[LANES] = {0}, high_keys[LANES] = {0};
    for (int r = 0; r < count; r++)
        find_range(from, rows + r * source->stride, source->dim, &low_keys[r], &high_keys[r]);
    const vec low = (vec)order_key((ivec)vec_load(low_keys));
    const vec high = (vec)order_key((ivec)vec_load(high_keys));
    row_grids grids = min_max_grids(target->format, low, high);
    const ivec finite = (vec_abs(grids.scale) < __builtin_inff()) &
                        (vec_abs(grids.bias) < __builtin_inff());
    for (int r = 0; r < count; r++)
        if (!finite[r]) return group.begin + r;
    if (job->least_squares) {
        scratch->panel.source = source;
        scratch->panel.first_row = group.begin;
        scratch->panel.num_rows = count;
        scratch->panel.loaded = -1;
        improve_grids(target->format, &scratch->panel, low, high, &grids);
    }
    const uvec halves = uvec_from_u16(bytes_from_f16(grids.scale)) |
                        uvec_from_u16(bytes_from_f16(grids.bias)) << 16;
    for (int r = 0; r < count; r++) {
        uint8_t *out = target->data + (group.begin + r) * target->stride;
        encode_codes(from, target, rows + r * source->stride, grids.origin[r], grids.multiplier[r],
                     out + target->codes_at, scratch->codes);
        if (target->format == PE_ROW_INT8_F32)
            memcpy(out + target->params_at, (float[]){grids.scale[r], grids.bias[r]}, 8);
        else
            memcpy(out + target->params_at, &(uint32_t){halves[r]}, 4);
    }
    return -1;
}

PE_INLINE int64_t encode_float_rows(pe_format from, const pe_quantize *job, span group) {
    const pe_rows source = job->source, target = job->target;
    /* The least magnitudes that round to infinity. */
    const float limit = target.format == PE_ROW_F16    ? 65520.0f
                        : target.format == PE_ROW_BF16 ? 0x1.ffp127f
                                                       : __builtin_inff();
    for (int64_t r = group.begin; r < group.end; r++) {
        const uint8_t *row = source.data + r * source.stride;
        uint8_t *out = target.data + r * target.stride;
        ivec bad = {0};
        for (int64_t c = 0; c < source.dim; c += LANES) {
            const int64_t left = source.dim - c;
            const vec x = load_values(from, row, c, left);
            bad |= ~(vec_abs(x) < limit);
            if (bits_of(target.format) == 8) {
                const uvec code = minifloat_encode(fp8_of(&target), vec_abs(x));
                bad |= (ivec)code > 0x7f;
                store_at_most(out + c, bytes_from_u8((code & 0x7f) | ((uvec)x >> 24 & 0x80)), LANES, left);
            } else if (target.format == PE_ROW_F32) {
                store_at_most(out + 4 * c, (bytes)x, 4 * LANES, 4 * left);
            } else {
                const pe_type type = target.format == PE_ROW_F16 ? PE_F16 : PE_BF16;
                store_at_most(out + 2 * c, encode_floats(type, x), 2 * LANES, 2 * left);
            }
        }
        if (ivec_least(bad)) return r;
    }
    return -1;
}

PE_INLINE int64_t encode_rows(pe_format from, const pe_quantize *job, span mine, void *scratch) {
    if (!is_scaled(job->target.format)) return encode_float_rows(from, job, mine);
    int64_t bad = -1;
    for (int64_t first = mine.begin; first < mine.end && bad < 0; first += LANES)
        bad = encode_scaled_rows(from, job, (span){first, min64(first + LANES, mine.end)}, scratch);
    return bad;
}

/* A bad row stops its own task alone, so that the lowest is the one reported. */
static pe_status quantize_rows(const void *untyped, pe_task task) {
    const pe_quantize *job = untyped;
    const span mine = share_of(job->source.count, task);
    const pe_format from = job->source.format;
    const int64_t bad = from == PE_ROW_F32   ? encode_rows(PE_ROW_F32, job, mine, task.scratch)
                        : from == PE_ROW_F16 ? encode_rows(PE_ROW_F16, job, mine, task.scratch)
                                             : encode_rows(PE_ROW_BF16, job, mine, task.scratch);
    int64_t lowest = __atomic_load_n(job->first_bad_row, __ATOMIC_RELAXED);
    while (bad >= 0 && bad < lowest &&
           !__atomic_compare_exchange_n(job->first_bad_row, &lowest, bad, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED)) {
    }
    return PE_OK;
}

#endif
