/* What every kernel has in common: how it is called, how it answers, and arrays of numbers. Each
   family describes its own job in its job.h. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { PE_SCRATCH_BYTES = 512 * 1024 };

/* Each fault says what its position counts. */
typedef enum {
    PE_OK,
    PE_BAD_INDEX,  /* ids or indices: this one is out of range */
    PE_MISSING_ID, /* ids: this one leads to no row, and the job refuses such ids */
    PE_BAD_OFFSET, /* offsets: this one is out of order or out of range */
    PE_BAD_LENGTH, /* lengths: this one is negative, or takes their sum out of range */
    PE_BAD_ROW,    /* rows: this one holds values that the job cannot take */
    PE_NO_MEMORY,
} pe_status;

typedef struct {
    pe_status status;
    int64_t position;
} pe_outcome;

#define PE_DONE ((pe_outcome){PE_OK, 0})

/* One of `count` shares of a job, with scratch memory that no other thread uses. */
typedef struct {
    int index, count;
    void *scratch;
} pe_task;

typedef pe_outcome pe_kernel(const void *job, pe_task task);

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
