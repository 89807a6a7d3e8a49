/* The contract between the Cython modules and the kernels: jobs, statuses and the function table.
 */
#ifndef PE_KERNELS_H
#define PE_KERNELS_H

#include <stdbool.h>
#include <stdint.h>

enum { PE_SCRATCH_BYTES = 512 * 1024, PE_MAX_RANK = 64 };

typedef enum { PE_OK, PE_BAD_INDEX, PE_BAD_OFFSETS, PE_NO_MEMORY } pe_status;

typedef enum {
    PE_I64,
    PE_I32,
    PE_I16,
    PE_I8,
    PE_U64,
    PE_U32,
    PE_U16,
    PE_U8,
    PE_F64,
    PE_F32,
    PE_F16,
    PE_BF16,
} pe_type;

/* Numbers read in order, at any alignment. A strided matrix is a series of runs. */
typedef struct {
    const uint8_t *data;
    int64_t count, stride;
    int64_t run, run_stride; /* run is 0 when one stride reaches every number */
    pe_type type;
} pe_vector;

typedef enum {
    PE_ROW_F32,
    PE_ROW_F16,
    PE_ROW_BF16,
    PE_ROW_FP8,
    PE_ROW_E4M3,     /* fp8 with the default exponent, which decodes faster */
    PE_ROW_INT8_F32, /* float32 scale and bias; the other integer rows have float16 ones */
    PE_ROW_INT8,
    PE_ROW_INT4,
    PE_ROW_INT2,
    PE_ROW_F64,
    PE_NUM_FORMATS,
} pe_format;

typedef struct {
    uint8_t *data;
    int64_t count, stride, dim;
    int64_t row_bytes;           /* without padding */
    int64_t codes_at, params_at; /* where the values, and the scale and bias, start in a row */
    pe_format format;
    int exponent_bits, exponent_bias;
} pe_rows;

/* ---- Lookups ---- */

typedef enum { PE_SUM, PE_MEAN, PE_MAX } pe_pooling;

typedef enum {
    PE_STRICT, /* every id must name a row; under the other policies -1 means pruned */
    PE_RAISE,
    PE_SKIP,
    PE_ROW0,
} pe_policy;

/* Where all of a lookup's tables together are likely to be. */
typedef enum {
    PE_IN_L2,
    PE_WARM, /* a few megabytes, read so often that the call itself brings them into L3 */
    PE_IN_L3,
    PE_IN_MEMORY,
} pe_residence;

typedef enum { PE_NO_MAP, PE_DENSE_I32, PE_DENSE_I64, PE_HASHED } pe_map_kind;

typedef struct {
    int64_t id, row; /* both are -1 in an empty slot */
} pe_slot;

typedef struct {
    pe_map_kind kind;
    const void *entries;
    int64_t count; /* a power of two when hashed */
    uint64_t seed;
} pe_map;

typedef struct {
    pe_rows rows;
    pe_map map;
    pe_pooling pooling;
    int64_t column;
} pe_feature;

/* Where a feature starts, in the ids and in estimated work. */
typedef struct {
    int64_t position;
    double cost;
} pe_start;

/* How a core waits for memory. It decides how lookups prefetch, and never changes a result. */
typedef enum {
    PE_DEEP_L1, /* L1 tracks a hundred misses or more: AMD from Zen 5 */
    PE_DEEP_L2, /* L2 tracks enough of them to take requests in bursts: earlier AMD but Zen 3 */
    PE_SHALLOW, /* L2 gains nothing on L1's dozen: Intel before Ice Lake */
    PE_OTHER_CORE,
    PE_NUM_CORES,
} pe_core;

typedef struct {
    const pe_feature *features;
    const pe_start *starts; /* num_features + 1, checked, and private to this call */
    int64_t num_features, batch;
    pe_vector ids;
    pe_vector offsets; /* without data, every bag has bag_size ids; the last may be left out */
    pe_vector weights; /* without data, all are 1 */
    int64_t bag_size;
    int64_t padding; /* a row that is skipped and not counted, or -1 */
    pe_policy policy;
    pe_residence residence;
    pe_core core;
    uint8_t *out;
    int64_t out_stride;
    pe_type out_type; /* PE_U8 asks a sequence for the stored bytes */
    int64_t *bad_ids;
} pe_lookup;

/* ---- Quantisers ---- */

typedef struct {
    pe_rows source, target;
    bool least_squares;
    int64_t *first_bad_row;
} pe_quantize;

/* ---- Jagged data ---- */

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

typedef struct {
    const pe_request *requests; /* num_requests + 1, checked, and private to this call */
    int64_t num_requests, num_features;
    const int64_t *shared_before; /* [f]: how many features below f are broadcast */
    int64_t batch;                /* segments per feature in the target, padding included */
    pe_vector source, target;     /* both int32 or both int64; without data, segments are items */
    uint8_t *out;
    int64_t out_items, item_bytes;
    pe_core core;
    bool refuses_negative; /* the items are signed lengths, in one array */
} pe_reorder;

typedef struct {
    pe_vector offsets;
    uint8_t *jagged, *padded;
    int64_t num_items, item_bytes, max_length;
    const uint8_t *padding; /* one element; without it, items move from padded to jagged */
    int64_t padding_bytes;
    pe_core core;
} pe_pad;

/* Owners hold equal blocks of rows, starting with the first owner. */
typedef struct {
    int64_t num_rows, block_rows, first_owner;
} pe_split;

typedef struct {
    const pe_split *splits;
    int64_t num_features, batch, num_owners;
    pe_vector ids, offsets, weights;
    int64_t *lengths; /* [owner][feature][sample], zeroed */
    int64_t *cursors; /* two for each owner, zeroed */
    int64_t *local_ids;
    float *local_weights;
} pe_bucketize;

/* ---- Gather ---- */

typedef struct {
    int64_t size, source_stride, index_stride, out_stride;
} pe_axis;

/* out[i...] = source[i... with the gathered axis replaced by index[i...]]. */
typedef struct {
    const uint8_t *source, *index;
    uint8_t *out; /* contiguous along the last axis */
    pe_type index_type;
    int64_t item_bytes;
    int64_t limit, step; /* the source's size and stride along the gathered axis */
    int rank;            /* at least 2; an axis that the index runs down comes second to last */
    pe_axis axes[PE_MAX_RANK + 2];
} pe_gather;

/* ---- Dispatch ---- */

/* One of `count` shares of a job, with scratch memory that no other thread uses. */
typedef struct {
    int index, count;
    void *scratch;
} pe_task;

typedef pe_status pe_kernel(const void *job, pe_task task);

typedef struct {
    const char *isa;
    pe_kernel *pooled, *sequence, *quantize, *cumsum, *reorder, *pad, *bucketize, *gather;
} pe_kernels;

#endif
