/* Gathers along one axis of any array. */
#pragma once

#include "runtime/contract.h"
#include "runtime/tuning.h"

enum { PE_MAX_RANK = 64 };

typedef struct {
    int64_t size, source_stride, index_stride, out_stride;
} pe_axis;

/* out[i...] = source[i... with the gathered axis replaced by index[i...]]. The position of a
   PE_BAD_INDEX counts the items of `out`. */
typedef struct {
    const uint8_t *source, *index;
    uint8_t *out; /* contiguous along the last axis */
    pe_type index_type;
    int64_t item_bytes;
    int64_t limit, step; /* the source's size and stride along the gathered axis */
    int rank;            /* at least 2; an axis that the index runs down comes second to last */
    const pe_tuning *tuning;
    pe_axis axes[PE_MAX_RANK + 2];
} pe_gather;
