/* Jobs on segments of varying length. */
#pragma once

#include "runtime/contract.h"
#include "runtime/tuning.h"

typedef struct {
    pe_vector lengths;
    void *offsets;
    pe_type type;
} pe_cumsum;

/* One request's items, [feature][candidate], and its place in the batch. */
typedef struct {
    const uint8_t *items;
    int64_t first_item, num_items; /* what `items` holds, as the source offsets count */
    int64_t first_candidate;
} pe_request;

/* A PE_BAD_OFFSET is in the source. A PE_BAD_LENGTH is a segment of the target, or a negative item.
 */
typedef struct {
    const pe_request *requests; /* num_requests + 1, checked, and private to this call */
    int64_t num_requests, num_features;
    const int64_t *shared_before; /* [f]: how many features below f are broadcast */
    int64_t batch;                /* segments per feature in the target, padding included */
    pe_vector source, target;     /* both int32 or both int64; without data, segments are items */
    uint8_t *out;
    int64_t out_items, item_bytes;
    const pe_tuning *tuning;
    bool refuses_negative; /* the items are signed lengths, in one array */
} pe_reorder;

typedef struct {
    pe_vector offsets;
    uint8_t *jagged, *padded;
    int64_t num_items, item_bytes, max_length;
    const uint8_t *padding; /* one element; without it, items move from padded to jagged */
    int64_t padding_bytes;
    const pe_tuning *tuning;
} pe_pad;

/* Owners hold equal blocks of rows, starting with the first owner. */
typedef struct {
    int64_t num_rows, block_rows, first_owner;
} pe_split;

typedef struct {
    const pe_split *splits;
    int64_t num_features, batch, num_owners;
    pe_vector ids, offsets, weights;
    int64_t *lengths; /* [owner][feature][sample] */
    int64_t *cursors; /* two for each owner */
    int64_t *local_ids;
    float *local_weights;
} pe_bucketize;
