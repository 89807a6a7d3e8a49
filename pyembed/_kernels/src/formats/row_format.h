/* The one table of row formats, which Python reads too, and the description of stored rows. */
#pragma once

#include "runtime/compiler.h"

/* The constant, its name, the bits in a value, the bytes of scale and bias, and the type of number
   that the stored bytes are. E4M3 is fp8 with 4 exponent bits and a bias of 7 or more, which
   decodes faster. */
/* clang-format off */
#define PE_EACH_FLOAT_FORMAT(apply)                                                                \
    apply(PE_ROW_F64,      "fp64",      64, 0, PE_F64)                                             \
    apply(PE_ROW_F32,      "fp32",      32, 0, PE_F32)                                             \
    apply(PE_ROW_F16,      "fp16",      16, 0, PE_F16)                                             \
    apply(PE_ROW_BF16,     "bf16",      16, 0, PE_BF16)                                            \
    apply(PE_ROW_FP8,      "fp8",        8, 0, PE_U8)                                              \
    apply(PE_ROW_E4M3,     "fp8-e4m3",   8, 0, PE_U8)
#define PE_EACH_SCALED_FORMAT(apply)                                                               \
    apply(PE_ROW_INT8_F32, "int8-fp32",  8, 8, PE_U8)                                              \
    apply(PE_ROW_INT8,     "int8",       8, 4, PE_U8)                                              \
    apply(PE_ROW_INT4,     "int4",       4, 4, PE_U8)                                              \
    apply(PE_ROW_INT2,     "int2",       2, 4, PE_U8)
/* clang-format on */
#define PE_EACH_FORMAT(apply) PE_EACH_FLOAT_FORMAT(apply) PE_EACH_SCALED_FORMAT(apply)

#define PE_FORMAT_CONSTANT(format, ...) format,
#define PE_FORMAT_FACTS(format, ...) {__VA_ARGS__},

typedef enum { PE_EACH_FORMAT(PE_FORMAT_CONSTANT) PE_NUM_FORMATS } pe_format;

typedef struct {
    char name[12];
    uint8_t bits, params_bytes, stored_type;
} pe_format_facts;

static const pe_format_facts PE_FORMATS[PE_NUM_FORMATS] = {PE_EACH_FORMAT(PE_FORMAT_FACTS)};

PE_INLINE int bits_of(pe_format format) { return PE_FORMATS[format].bits; }
PE_INLINE int params_bytes(pe_format format) { return PE_FORMATS[format].params_bytes; }
PE_INLINE bool is_scaled(pe_format format) { return params_bytes(format) != 0; }
PE_INLINE pe_type stored_type(pe_format format) { return (pe_type)PE_FORMATS[format].stored_type; }

PE_INLINE int64_t code_bytes(pe_format format, int64_t dim) {
    return (dim * bits_of(format) + 7) >> 3;
}

typedef struct {
    uint8_t *data;
    int64_t count, stride, dim;
    int64_t row_bytes;           /* without padding */
    int64_t codes_at, params_at; /* where the values, and the scale and bias, start in a row */
    pe_format format;
    int exponent_bits, exponent_bias;
    /* NULL, unless the table changes. Its rows then go by id, and lookup/slots.h finds them. */
    const struct pe_slots *slots;
} pe_rows;
