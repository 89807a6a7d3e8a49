/* Reads the caller's integers and weights, whatever their type, stride and alignment. */
#pragma once

#include "runtime/compiler.h"

#define LOAD_AS(type, from)                                                                        \
    ({                                                                                             \
        type value_;                                                                               \
        memcpy(&value_, from, sizeof value_);                                                      \
        value_;                                                                                    \
    })

PE_INLINE int size_of(pe_type type) {
    static const uint8_t sizes[] = {
        [PE_I64] = 8, [PE_I32] = 4, [PE_I16] = 2, [PE_I8] = 1,  [PE_U64] = 8, [PE_U32] = 4,
        [PE_U16] = 2, [PE_U8] = 1,  [PE_F64] = 8, [PE_F32] = 4, [PE_F16] = 2, [PE_BF16] = 2,
    };
    return sizes[type];
}

/* A uint64 past the signed range comes out negative, which no check lets through. */
PE_INLINE int64_t load_int(pe_type type, const uint8_t *from) {
    if (type == PE_I64 || type == PE_U64) return LOAD_AS(int64_t, from);
    if (type == PE_I32) return LOAD_AS(int32_t, from);
    if (type == PE_U32) return LOAD_AS(uint32_t, from);
    if (type == PE_I16) return LOAD_AS(int16_t, from);
    if (type == PE_U16) return LOAD_AS(uint16_t, from);
    return type == PE_I8 ? LOAD_AS(int8_t, from) : *from;
}

PE_INLINE const uint8_t *address_of(const pe_vector *numbers, int64_t at) {
    if (!unlikely(numbers->run)) return numbers->data + at * numbers->stride;
    return numbers->data + at / numbers->run * numbers->run_stride +
           at % numbers->run * numbers->stride;
}

PE_INLINE int64_t int_at(const pe_vector *numbers, int64_t at) {
    return pin(load_int(numbers->type, address_of(numbers, at)));
}

PE_INLINE bool is_plain(const pe_vector *numbers, pe_type type) {
    return numbers->type == type && numbers->stride == size_of(type) && !numbers->run;
}

/* How many of `count` numbers from `at` on are one stride apart. */
PE_INLINE int64_t run_from(const pe_vector *numbers, int64_t at, int64_t count) {
    return numbers->run ? min64(count, numbers->run - at % numbers->run) : count;
}

PE_INLINE void widen(pe_type type, const uint8_t *restrict from, int64_t stride, int64_t count,
                     int64_t *restrict to) {
    for (int64_t i = 0; i < count; i++) to[i] = load_int(type, from + i * stride);
}

/* Makes a private copy, which no other thread can change between its check and its use. */
static inline void read_ints(const pe_vector *numbers, int64_t at, int64_t count, int64_t *to) {
    while (count > 0) {
        const int64_t run = run_from(numbers, at, count), stride = numbers->stride;
        const uint8_t *from = address_of(numbers, at);
        if (numbers->type == PE_I64 && stride == 8)
            memcpy(to, from, run * 8);
        else if (numbers->type == PE_I32 && stride == 4)
            widen(PE_I32, from, 4, run, to);
        else
            widen(numbers->type, from, stride, run, to);
        at += run, to += run, count -= run;
    }
    pin_memory();
}

enum { INT_BATCH = 512 };

/* Checks a task's share of the offsets, using its scratch. */
static inline bool offsets_rise(const pe_vector *offsets, pe_task task) {
    const span mine = share_of(max64(offsets->count - 1, 0), task);
    int64_t *buffer = task.scratch, falls = 0;
    for (int64_t at = mine.begin; at < mine.end; at += INT_BATCH) {
        const int64_t count = min64(INT_BATCH, mine.end - at);
        read_ints(offsets, at, count + 1, buffer);
        for (int64_t i = 0; i < count; i++) falls |= buffer[i + 1] < buffer[i];
    }
    return !falls;
}

/* The outcome for offsets into `num_items` that failed a check. Loops check them in bulk and in
   shares, so where one stops need not be the cause. In order, that is the first offset to fall,
   a start other than 0, the first past the items, or else the last. */
PE_NOINLINE pe_outcome bad_offset_in(const pe_vector *offsets, int64_t num_items) {
    const uint64_t sign = offsets->type == PE_U64 ? (uint64_t)INT64_MIN : 0;
    int64_t past = offsets->count - 1, next = INT64_MAX, fall = 0;
    for (int64_t at = offsets->count - 1; at >= 0; at--) {
        const uint64_t offset = int_at(offsets, at);
        if (next < (int64_t)(offset ^ sign)) fall = at + 1;
        if (offset > (uint64_t)num_items || (at == 0 && offset != 0)) past = at;
        next = offset ^ sign;
    }
    return (pe_outcome){PE_BAD_OFFSET, fall ? fall : max64(past, 0)};
}
