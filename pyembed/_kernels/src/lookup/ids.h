/* Ids and the rows that they stand for: the input of every op that walks a table by id. */
#pragma once

#include "formats/row_format.h"
#include "lookup/id_hash.h"
#include "runtime/tuning.h"

typedef enum { PE_SUM, PE_MEAN, PE_MAX } pe_pooling;

/* What an id out of range does. */
typedef enum {
    PE_STRICT, /* it is a fault, and so is -1; under the other policies -1 is a missing id */
    PE_RAISE,
    PE_SKIP,      /* it adds nothing, but a mean counts it */
    PE_LEAVE_OUT, /* nor does a mean count it, unless missing ids are pruned */
    PE_ROW0,
} pe_policy;

/* What an id does that is -1, or that the map takes to no row. */
typedef enum {
    PE_PRUNE, /* it adds nothing, but a mean counts it */
    PE_DROP,  /* it is not counted either */
    PE_REFUSE,
    PE_SUBSTITUTE,
} pe_on_missing;

typedef enum { PE_NO_MAP, PE_DENSE_I32, PE_DENSE_I64, PE_HASHED } pe_map_kind;

typedef struct {
    pe_map_kind kind;
    /* A dense map's rows. The entries of a hashed one are rows plus 1, unless a row is too large
       for an entry: then they are positions here plus 1. */
    const void *rows;
    int64_t count;
    pe_id_hash hash;
} pe_map;

typedef struct {
    pe_rows rows;
    pe_map map;
    int64_t padding; /* a row that is skipped and not counted, or -1 */
    pe_on_missing on_missing;
    int64_t substitute; /* the row for PE_SUBSTITUTE */
    pe_pooling pooling;
    int64_t column; /* where its pooled rows start in the result */
} pe_feature;

/* A copy of a feature, in which the walk finds each row's number in place of its address. */
PE_INLINE const pe_feature *by_number(const pe_feature *feature, pe_feature *copy) {
    *copy = *feature;
    copy->rows.data = NULL, copy->rows.stride = 1, copy->rows.slots = NULL;
    return copy;
}

/* Neighbouring bags of one feature. It ends where the next segment starts. */
typedef struct {
    const pe_feature *feature;
    int64_t first_bag;
    int64_t first_sample, copies; /* each bag fills `copies` rows of the result, at least 1 */
    int64_t position;             /* of its first id; the plan checks and sets this */
    double cost;                  /* of all the segments before it; the plan sets this too */
    int64_t bad_ids, missing_ids; /* counted by the walk */
} pe_segment;

/* Where all of a call's tables together are likely to be. */
typedef enum {
    PE_IN_L2,
    PE_WARM, /* a few megabytes, read so often that the call itself brings them into L3 */
    PE_IN_L3,
    PE_IN_MEMORY,
} pe_residence;

typedef struct {
    pe_vector ids;
    pe_segment *segments; /* num_segments and one that marks the end; private to this call */
    int64_t num_segments;
    pe_policy policy;
    pe_residence residence;
    const pe_tuning *tuning;
} pe_ids;

PE_INLINE pe_residence residence_of(const pe_tuning *tuning, double table_bytes,
                                    double bytes_read) {
    if (table_bytes <= tuning->l2_bytes) return PE_IN_L2;
    if (table_bytes <= tuning->warm_bytes && table_bytes <= bytes_read) return PE_WARM;
    return table_bytes <= tuning->l3_bytes ? PE_IN_L3 : PE_IN_MEMORY;
}
