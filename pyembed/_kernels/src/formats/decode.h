/* Decodes each row format a chunk at a time. A chunk is the bytes that fill the lanes of one
   vector; when a byte holds several codes it yields that many vectors, called parts. */
#pragma once

#include "formats/row_format.h"
#include "simd/minifloat.h"
#include "simd/vec.h"

enum { MAX_PARTS = 4 };

PE_INLINE int parts_of(pe_format format) {
    return bits_of(format) == 4 ? 2 : bits_of(format) == 2 ? 4 : 1;
}

PE_INLINE int chunk_columns(pe_format format) { return LANES * parts_of(format); }
PE_INLINE int chunk_bytes(pe_format format) { return chunk_columns(format) * bits_of(format) / 8; }

/* How much of a row to prefetch, for a loop that loads its codes `size` bytes at a time. */
PE_INLINE int64_t row_extent(pe_format format, const pe_rows *table, int size) {
    const int64_t codes = bytes_touched(code_bytes(format, table->dim), size);
    return max64(table->row_bytes, table->codes_at + codes);
}

PE_INLINE minifloat fp8_of(const pe_rows *table) {
    return (minifloat){7 - table->exponent_bits, table->exponent_bias};
}

/* The scale in lane 0 and the bias in lane 1. */
PE_INLINE quad load_params(pe_format format, const uint8_t *from) {
    if (format == PE_ROW_INT8_F32) {
        typedef double two_doubles __attribute__((vector_size(16)));
        double pair;
        memcpy(&pair, from, sizeof pair);
        return (quad)(two_doubles){pair, 0};
    }
    uint32_t pair;
    memcpy(&pair, from, sizeof pair);
    return quad_from_f16(pair);
}

PE_INLINE float missing_factor(pe_format format, minifloat fp8) {
    return format == PE_ROW_E4M3 ? E4M3_FACTOR * power_of_two(7 - fp8.bias)[0] : 1;
}

/* The values, but for missing_factor, which a sum can apply once for a whole row. */
PE_INLINE vec decode_floats(pe_format format, minifloat fp8, chunk raw) {
    if (format == PE_ROW_F32) return vec_from_f32(raw);
    if (format == PE_ROW_F16) return vec_from_f16(raw);
    if (format == PE_ROW_BF16) return (vec)(uvec_from_u16(raw) << 16);
    return format == PE_ROW_E4M3 ? vec_from_e4m3(raw) : fp8_decode(fp8, uvec_from_u8(raw, 1));
}

/* A chunk's exact values, part by part. */
PE_INLINE void decode_parts(pe_format format, minifloat fp8, chunk raw, quad params, vec *values) {
    if (!is_scaled(format)) {
        values[0] = decode_floats(format, fp8, raw) * missing_factor(format, fp8);
        return;
    }
    const int parts = parts_of(format), bits = bits_of(format);
    const vec scale = vec_splat(params[0]), bias = vec_splat(params[1]);
    const uvec packed = uvec_from_u8(raw, parts);
    PE_UNROLL for (int part = 0; part < parts; part++) {
        const uvec shifted = packed >> part * bits;
        const vec code = part == parts - 1 ? vec_from_int(shifted) : vec_low_bits(shifted, bits);
        /* A code times a float16 scale is exact, so there any multiply-add rounds once. */
        values[part] = format == PE_ROW_INT8_F32 ? vec_fma_exact(code, scale, bias)
                                                 : vec_fma(code, scale, bias);
    }
}

/* Sums need not isolate each code. Part p adds up the low p + 1 codes of each byte as one number,
   which takes no shift and for the top part no mask; separate_parts undoes that once a bag. */
PE_INLINE void add_nested_parts(pe_format format, chunk raw, vec scale, vec *sums) {
    const int parts = parts_of(format);
    const uvec packed = uvec_from_u8(raw, parts);
    PE_UNROLL for (int part = 0; part < parts; part++) {
        const int bits = (part + 1) * bits_of(format);
        const vec codes = bits == 8 ? vec_from_int(packed) : vec_low_bits(packed, bits);
        sums[part] = vec_fma(codes, scale, sums[part]);
    }
}

/* What a nested part gains when each of its columns gains 1. */
PE_INLINE float nested_unit(pe_format format, int part) {
    const int bits = bits_of(format);
    return (float)(((1 << (part + 1) * bits) - 1) / ((1 << bits) - 1));
}

PE_INLINE void separate_parts(pe_format format, vec bias, vec *sums) {
    PE_UNROLL for (int part = parts_of(format) - 1; part > 0; part--) {
        const vec unit = vec_splat(1.0f / (1 << part * bits_of(format)));
        sums[part] = vec_fma(sums[part] - sums[part - 1], unit, bias);
    }
    sums[0] += bias;
}

PE_INLINE void order_columns(pe_format format, vec *parts) {
    if (parts_of(format) == 2) vec_zip(2, parts[0], parts[1], &parts[0], &parts[1]);
    if (parts_of(format) == 4) {
        vec even[2], odd[2];
        vec_zip(4, parts[0], parts[2], &even[0], &even[1]);
        vec_zip(4, parts[1], parts[3], &odd[0], &odd[1]);
        vec_zip(4, even[0], odd[0], &parts[0], &parts[1]);
        vec_zip(4, even[1], odd[1], &parts[2], &parts[3]);
    }
}

/* Where a vector's codes fit in 32 bits, each lane shifts its own into place and none is moved. */
PE_INLINE void decode_by_shifts(pe_format format, const uint8_t *codes, quad params, vec *values) {
    const int bits = bits_of(format);
    PE_UNROLL for (int p = 0; p < parts_of(format); p++) {
        const int first_bit = p * LANES * bits;
        uint32_t word;
        memcpy(&word, codes + first_bit / 32 * 4, sizeof word);
        const uvec shifted = ((uvec){0} + word) >> ((uvec)lane_numbers() * bits + first_bit % 32);
        values[p] =
            vec_fma(vec_low_bits(shifted, bits), vec_splat(params[0]), vec_splat(params[1]));
    }
}

/* A chunk's exact values, in column order. */
PE_INLINE void decode_chunk(pe_format format, minifloat fp8, chunk raw, quad params, vec *values) {
    if (HAS_LANE_SHIFTS && parts_of(format) > 1 && LANES * bits_of(format) <= 32 && raw.whole) {
        decode_by_shifts(format, raw.from, params, values);
        return;
    }
    decode_parts(format, fp8, raw, params, values);
    order_columns(format, values);
}
