/* Random arrays and tables for the checks. */
#include "quantize/job.h"
#include "runtime/numbers.h"
#include "runtime/thread_pool.h"
#include "trial.h"

static pe_vector new_vector(trial *t, pe_type type, int64_t count) {
    return (pe_vector){allocate(t, count * size_of(type)), count, size_of(type), 0, 0, type};
}

void set_int(const pe_vector *vector, int64_t at, int64_t value) {
    memcpy((uint8_t *)address_of(vector, at), &value, size_of(vector->type));
}

pe_vector random_ints(trial *t, pe_type type, int64_t count, int64_t low, int64_t high) {
    const pe_vector vector = new_vector(t, type, count);
    for (int64_t at = 0; at < count; at++) set_int(&vector, at, pick(t, low, high));
    return vector;
}

pe_vector random_floats(trial *t, int64_t count) {
    const pe_vector vector = new_vector(t, PE_F32, count);
    for (int64_t at = 0; at < count; at++) ((float *)vector.data)[at] = uniform(t);
    return vector;
}

pe_vector random_offsets(trial *t, pe_type type, int64_t count, int64_t shortest, int64_t longest) {
    const pe_vector offsets = new_vector(t, type, count + 1);
    for (int64_t at = 0, total = 0; at <= count; at++, total += pick(t, shortest, longest))
        set_int(&offsets, at, total);
    return offsets;
}

pe_rows empty_table(trial *t, pe_format format, int64_t count, int64_t dim) {
    const int64_t codes = code_bytes(format, dim), params = params_bytes(format);
    const bool params_first = pick(t, 0, 1);
    return (pe_rows){
        .data = allocate(t, count * (codes + params)),
        .count = count,
        .stride = codes + params,
        .dim = dim,
        .row_bytes = codes + params,
        .codes_at = params_first ? params : 0,
        .params_at = params_first || !params ? 0 : codes,
        .format = format,
        .exponent_bits = format == PE_ROW_FP8 ? 5 : 4,
        .exponent_bias = format == PE_ROW_FP8 ? 15 : 7,
    };
}

pe_rows random_table(trial *t, pe_format format, int64_t count, int64_t dim) {
    const pe_rows table = empty_table(t, format, count, dim);
    if (format == PE_ROW_F64) {
        for (int64_t at = 0; at < count * dim; at++) ((double *)table.data)[at] = uniform(t);
        return table;
    }
    pe_quantize job = {.source = empty_table(t, PE_ROW_F32, count, dim), .target = table};
    for (int64_t at = 0; at < count * dim; at++) ((float *)job.source.data)[at] = uniform(t);
    pe_run(t->portable->quantize, &job, 0);
    return table;
}
