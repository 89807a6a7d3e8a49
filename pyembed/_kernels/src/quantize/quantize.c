/* Encodes float rows in every stored format. */

#include "quantize/job.h"
#include "quantize/rescue.h"
#include "quantize/row_ranges.h"

enum {
    TARGET_DISTANCE = 2048, /* bytes to prefetch ahead */
    JOINED_VALUES = 4096,
};

_Static_assert(sizeof(panel) <= PE_SCRATCH_BYTES, "scratch is too small");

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

/* From one code a byte. */
PE_INLINE bytes pack_codes(int bits, uvec codes) {
    if (bits == 8) return (bytes)codes;
    if (bits == 4) {
        const uvec pairs = (codes | codes >> 4) & 0x00ff00ff;
        return bytes_from_u16((pairs | pairs >> 8) & 0xffff);
    }
    const uvec pairs = codes | codes >> 6;
    return bytes_from_u8((pairs | pairs >> 12) & 0xff);
}

/* Up to four vectors of values. The spare codes in a row's last byte are 0. */
PE_INLINE bytes encode_some(pe_format from, pe_format to, const uint8_t *values, int64_t count,
                            float origin, float multiplier) {
    vec unrounded[4] = {0};
    PE_UNROLL for (int v = 0; v < 4; v++) {
        const int64_t left = count - v * LANES;
        if (left <= 0) break;
        const vec x = load_values(from, values, v * LANES, left);
        unrounded[v] = vec_min((x - origin) * multiplier, vec_splat(top_code(to)));
        if (left < LANES)
            unrounded[v] = (vec)((ivec)unrounded[v] & (lane_numbers() < (int32_t)left));
    }
    return pack_codes(bits_of(to), (uvec)round_to_u8(unrounded));
}

PE_INLINE void encode_codes(pe_format from, pe_format to, const uint8_t *row, int64_t dim,
                            float origin, float multiplier, uint8_t *out) {
    enum { STEP = 4 * LANES };
    const int read = code_bytes(from, STEP), written = code_bytes(to, STEP);
    for (; dim >= STEP; dim -= STEP, row += read, out += written) {
        prefetch(TO_L2, (uintptr_t)out + TARGET_DISTANCE);
        bytes_store(out, encode_some(from, to, row, STEP, origin, multiplier), written);
    }
    if (dim)
        store_at_most(out, encode_some(from, to, row, dim, origin, multiplier), written,
                      code_bytes(to, dim));
}

PE_INLINE void encode_row(pe_format from, pe_format to, const uint8_t *row, int64_t dim,
                          float origin, float multiplier, uint8_t *out) {
    if (to == PE_ROW_INT4)
        encode_codes(from, PE_ROW_INT4, row, dim, origin, multiplier, out);
    else if (to == PE_ROW_INT2)
        encode_codes(from, PE_ROW_INT2, row, dim, origin, multiplier, out);
    else
        encode_codes(from, PE_ROW_INT8, row, dim, origin, multiplier, out);
}

/* For a group of up to LANES rows. Returns the first that cannot be stored, or -1. */
static int64_t choose_grids(const pe_quantize *job, span group, row_ranges *ranges, panel *scratch,
                            row_grids *grids) {
    vec low, high;
    finish_ranges(ranges, &low, &high);
    *grids = min_max_grids(job->target.format, low, high);
    const ivec finite =
        (vec_abs(grids->scale) < __builtin_inff()) & (vec_abs(grids->bias) < __builtin_inff());
    if (ivec_least(~finite))
        for (int r = 0; r < group.end - group.begin; r++)
            if (!finite[r]) return group.begin + r;
    if (job->fit == PE_LEAST_SQUARES ||
        (job->fit == PE_RESCUED_RANGE &&
         may_need_rescue(job->target.format, job->source.dim, low, high))) {
        scratch->source = &job->source;
        scratch->first_row = group.begin;
        scratch->num_rows = group.end - group.begin;
        scratch->loaded = -1;
        rescue_grids(job->target.format, scratch, low, high, job->fit == PE_LEAST_SQUARES, grids);
    }
    return -1;
}

/* Each row's scale and bias, side by side as they are stored. */
PE_INLINE void pair_params(pe_format to, const row_grids *grids, vec *pairs) {
    if (to == PE_ROW_INT8_F32) {
        vec_zip(2, grids->scale, grids->bias, &pairs[0], &pairs[1]);
        return;
    }
    const bytes scales = bytes_from_f16(grids->scale), biases = bytes_from_f16(grids->bias);
    *pairs = (vec)(uvec_from_u16(whole_chunk(&scales)) | uvec_from_u16(whole_chunk(&biases)) << 16);
}

/* A group to encode, and the rows after it, up to `end`, to scan meanwhile. */
typedef struct {
    const pe_quantize *job;
    span group;
    int64_t end;
    const row_grids *grids;
    row_ranges *ranges;
} turn;

/* Alternating row by row never leaves memory idle. */
PE_INLINE void encode_and_scan(pe_format from, pe_format to, int64_t dim, turn t) {
    const pe_rows source = t.job->source, target = t.job->target;
    const uint8_t *row = source.data + t.group.begin * source.stride;
    uint8_t *out = target.data + t.group.begin * target.stride;
    vec params[2];
    pair_params(target.format, t.grids, params);
    const int64_t count = t.group.end - t.group.begin, unscanned = t.end - t.group.end;
    const int64_t to_next_group = opaque(LANES * source.stride);
    for (int64_t r = 0; r < count; r++, row += source.stride, out += target.stride) {
        if (r < unscanned) t.ranges->rows[r] = scan_row(from, row + to_next_group, dim);
        encode_row(from, to, row, dim, t.grids->origin[r], t.grids->multiplier[r],
                   out + target.codes_at);
        if (bits_of(to) == 8 && target.format == PE_ROW_INT8_F32)
            memcpy(out + target.params_at, (uint8_t *)params + 8 * r, 8);
        else
            memcpy(out + target.params_at, (uint8_t *)params + 4 * r, 4);
    }
}

/* In a row of a few vectors, tests on the width would outweigh the work. Writing the same width
   with a literal count of vectors lets the compiler drop them. */
PE_INLINE void encode_by_width(pe_format to, turn t) {
    enum { NARROW_COLUMNS = 64 };
    const int64_t dim = t.job->source.dim, in_last_vector = ((dim - 1) & (LANES - 1)) + 1;
#define CASE(vectors)                                                                              \
    case vectors:                                                                                  \
        encode_and_scan(PE_ROW_F32, to, (vectors - 1) * LANES + in_last_vector, t);                \
        return;
    switch (ceil_div(dim, LANES)) { CASE(1) CASE(2) CASE(3) CASE(4) }
    if (8 * LANES <= NARROW_COLUMNS && to == PE_ROW_INT8) switch (ceil_div(dim, LANES)) {
            CASE(5) CASE(6) CASE(7) CASE(8)
        }
#undef CASE
    encode_and_scan(PE_ROW_F32, to, dim, t);
}

/* Only the commonest source is worth special loops. */
PE_INLINE void encode_group(pe_format from, turn t) {
    const pe_format to = t.job->target.format;
    if (from != PE_ROW_F32 || !WANTS_SPECIAL_LOOPS)
        encode_and_scan(from, to, t.job->source.dim, t);
    else if (to == PE_ROW_INT4)
        encode_by_width(PE_ROW_INT4, t);
    else if (to == PE_ROW_INT2)
        encode_by_width(PE_ROW_INT2, t);
    else
        encode_by_width(PE_ROW_INT8, t);
}

/* This and the next return the first row that cannot be stored, or -1. */
PE_INLINE int64_t encode_scaled_rows(pe_format from, const pe_quantize *job, span mine,
                                     panel *scratch) {
    const pe_rows *source = &job->source;
    row_ranges ranges = {0};
    row_grids grids;
    for (int64_t row = mine.begin; row < min64(mine.end, mine.begin + LANES); row++)
        ranges.rows[row - mine.begin] =
            scan_row(from, source->data + row * source->stride, source->dim);
    for (int64_t first = mine.begin; first < mine.end; first += LANES) {
        const span group = {first, min64(first + LANES, mine.end)};
        const int64_t bad = choose_grids(job, group, &ranges, scratch, &grids);
        if (bad >= 0) return bad;
        encode_group(from, (turn){job, group, mine.end, &grids, &ranges});
    }
    return -1;
}

/* The least magnitude that rounds to more than the format holds. */
PE_INLINE float overflow_of(const pe_rows *target) {
    if (target->format == PE_ROW_F16) return 65520.0f;
    if (target->format == PE_ROW_BF16) return 0x1.ffp127f;
    if (target->format == PE_ROW_F32) return __builtin_inff();
    const minifloat kind = fp8_of(target);
    const vec top = power_of_two((1 << target->exponent_bits) - 1 - kind.bias);
    return top[0] * (2 - 0.5f / (1 << kind.mantissa_bits));
}

static void widen_peaks(pe_peaks *shared, pe_peaks mine) {
    uint32_t seen = __atomic_load_n(&shared->least, __ATOMIC_RELAXED);
    while (mine.least < seen &&
           !__atomic_compare_exchange_n(&shared->least, &seen, mine.least, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED)) {
    }
    seen = __atomic_load_n(&shared->greatest, __ATOMIC_RELAXED);
    while (mine.greatest > seen &&
           !__atomic_compare_exchange_n(&shared->greatest, &seen, mine.greatest, true,
                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

/* Up to LANES values. Returns their magnitudes as integers, among which NaN is above all. */
PE_INLINE ivec encode_vector(pe_format from, pe_format to, minifloat fp8, const uint8_t *values,
                             int64_t at, int64_t count, uint8_t *out) {
    const int size = bits_of(to) / 8;
    const vec x = load_values(from, values, at, count);
    const bytes encoded =
        to == PE_ROW_FP8
            ? bytes_from_u8((minifloat_encode(fp8, vec_abs(x)) & 0x7f) | ((uvec)x >> 24 & 0x80))
            : encode_floats(stored_type(to), x);
    store_at_most(out + at * size, encoded, LANES * size, count * size);
    return (ivec)vec_abs(x);
}

/* Returns the bits of the largest magnitude. */
PE_INLINE uint32_t encode_values_as(pe_format from, pe_format to, minifloat fp8,
                                    const uint8_t *values, int64_t count, uint8_t *out) {
    ivec largest = {0};
    int64_t at = 0;
    _Pragma("GCC unroll 2") for (; at + LANES <= count; at += LANES) largest =
        ivec_max(largest, encode_vector(from, to, fp8, values, at, LANES, out));
    if (at < count)
        largest = ivec_max(largest, encode_vector(from, to, fp8, values, at, count - at, out));
    return -ivec_least(-largest);
}

PE_INLINE uint32_t encode_values(pe_format from, const pe_rows *target, const uint8_t *values,
                                 int64_t count, uint8_t *out) {
    const minifloat fp8 = fp8_of(target);
    switch (target->format) {
    case PE_ROW_F32: return encode_values_as(from, PE_ROW_F32, fp8, values, count, out);
    case PE_ROW_F16: return encode_values_as(from, PE_ROW_F16, fp8, values, count, out);
    case PE_ROW_BF16: return encode_values_as(from, PE_ROW_BF16, fp8, values, count, out);
    default: return encode_values_as(from, PE_ROW_FP8, fp8, values, count, out);
    }
}

PE_INLINE bool has_no_gaps(const pe_rows *rows) { return rows->stride == rows->row_bytes; }

/* Floats share no scale, so neighbouring rows go as one, until a fault must be found among them. */
PE_INLINE int64_t encode_float_rows(pe_format from, const pe_quantize *job, span group) {
    const pe_rows source = job->source, target = job->target;
    const float limit = job->peaks ? __builtin_inff() : overflow_of(&target);
    const bool may_join = !job->peaks && has_no_gaps(&source) && has_no_gaps(&target);
    pe_peaks peaks = {UINT32_MAX, 0};
    int64_t at_once = may_join ? ceil_div(JOINED_VALUES, source.dim) : 1;
    for (int64_t r = group.begin; r < group.end;) {
        const int64_t count = min64(at_once, group.end - r);
        const uint32_t peak = encode_values(from, &target, source.data + r * source.stride,
                                            count * source.dim, target.data + r * target.stride);
        if (peak >= LOAD_AS(uint32_t, &limit)) {
            if (count == 1) return r;
            at_once = 1;
            continue;
        }
        if (job->peaks && peak)
            peaks = (pe_peaks){min64(peaks.least, peak), max64(peaks.greatest, peak)};
        r += count;
    }
    if (job->peaks) widen_peaks(job->peaks, peaks);
    return -1;
}

PE_INLINE int64_t encode_rows(pe_format from, const pe_quantize *job, span mine, void *scratch) {
    return is_scaled(job->target.format) ? encode_scaled_rows(from, job, mine, scratch)
                                         : encode_float_rows(from, job, mine);
}

pe_outcome PE_VARIANT(quantize)(const void *untyped, pe_task task) {
    const pe_quantize *job = untyped;
    const span mine = share_of(job->source.count, task);
    const pe_format from = job->source.format;
    const int64_t bad = from == PE_ROW_F32   ? encode_rows(PE_ROW_F32, job, mine, task.scratch)
                        : from == PE_ROW_F16 ? encode_rows(PE_ROW_F16, job, mine, task.scratch)
                                             : encode_rows(PE_ROW_BF16, job, mine, task.scratch);
    return bad < 0 ? PE_DONE : (pe_outcome){PE_BAD_ROW, bad};
}
