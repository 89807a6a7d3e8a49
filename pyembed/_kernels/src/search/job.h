/* The job of scoring rows against queries, and of keeping the best rows of each.

   Queries are taken a batch at a time, through the stages that plan.h runs. */
#pragma once

#include <pthread.h>

#include "formats/row_format.h"
#include "runtime/tuning.h"

enum {
    PE_MAX_BATCH = 1024,
    PE_MAX_STAGED_WIDTH = 4096, /* wider rows are scored a query at a time, with no sieve */
};

#define PE_NO_ROW INT64_MIN /* fills a short result, and names nothing among row numbers */

typedef enum { PE_PREPARE_QUERIES, PE_SCAN_ROWS, PE_WRITE_BEST } pe_search_stage;

typedef enum { PE_DOT, PE_COSINE, PE_L2 } pe_metric;

/* The first pass, which proves from integer products that most rows are not among the best. */
typedef enum {
    PE_NO_SIEVE,
    PE_ROW_SIEVE,   /* integer rows as they are stored, a query at a time */
    PE_PANEL_SIEVE, /* any rows, laid out once for many queries */
    PE_DOT_SIEVE,   /* the panel sieve, with dot-product instructions if the processor has them */
    PE_ANY_SIEVE,
} pe_sieve;

/* For tests: takes one sieve wherever it fits, and counts the pairs of query and row it spared. */
typedef struct {
    pe_sieve forced;
    int64_t discarded;
} pe_sieve_probe;

typedef enum { PE_NO_BAG, PE_SHARED_BAG, PE_OWN_BAGS } pe_bags_kind;

/* Row numbers for the queries. */
typedef struct {
    pe_bags_kind kind;
    pe_vector ids;
    const int64_t *offsets; /* private and checked; without them, each bag has `size` ids */
    int64_t size;
} pe_row_bags;

PE_INLINE int64_t bag_begin(const pe_row_bags *bags, int64_t query) {
    return bags->offsets ? bags->offsets[query] : query * bags->size;
}

/* 2^63 has the same bits as PE_NO_ROW, and is merely out of range. */
PE_INLINE bool is_no_row(const pe_row_bags *bags, int64_t number) {
    return number == PE_NO_ROW && bags->ids.type == PE_I64;
}

/* A key and a row, as one number that is larger for the better entry. A key is a score, negated if
   smaller is better. */
typedef unsigned __int128 pe_entry;

/* A query's best rows so far, which all threads share. */
typedef struct {
    pthread_mutex_t lock;
    pe_entry *entries; /* `count` in order; the waiting ones start at the job's `capacity` */
    int64_t count, num_waiting;
    int64_t *excluded; /* a hash set of rows, with -1 in empty slots */
    int64_t num_slots;
} pe_best;

/* An entry until the job ends, and then a row and its score. */
typedef union {
    pe_entry entry;
    struct {
        int64_t row;
        float score;
    };
} pe_match;

/* The rows that reach one query's threshold, best first, in memory that the caller frees. */
typedef struct {
    pe_match *of;
    int64_t count, room;
} pe_matches;

/* Makes a job keep every row that reaches a threshold, and not the best k, which must be 1. */
typedef struct {
    const float *thresholds; /* for each query, as are the matches, which start as zeros */
    pe_matches *matches;
    int64_t room_left; /* for all queries; below 0, the job fails with PE_NO_MEMORY */
} pe_within;

/* A query rounded to bytes, as step * weights + residue. bounds.h uses the rest. */
typedef struct {
    int8_t *weights;
    float step, offset, sum, residue, length, constant;
} pe_rounded;

typedef struct {
    _Alignas(64) float *values; /* in the order in which rows decode, then zeros */
    float sum;                  /* for integer rows */
    float bar; /* no lower key can be among the best; it only rises, and is read without the lock */
    pe_rounded rounded;
    pe_best best;
} pe_query;

typedef struct {
    /* In a table that changes, `count`, the candidates and `allowed` go by slot. What is excluded
       and what is found go by id, of which there are `num_ids`. */
    pe_rows table;
    int64_t num_ids;
    bool bias_by_id;
    const uint8_t *allowed; /* a bit for each row that may be among the best; or NULL for all */
    pe_metric metric;
    pe_vector queries; /* one after another */
    int64_t num_queries;
    pe_vector bias; /* one for each row of the table; without data, none */
    pe_row_bags candidates, excluded;
    int64_t k; /* 0 asks for every score */
    /* A row of scores for each query; every score of PE_OWN_BAGS is at its id's position instead.
     */
    uint8_t *scores;
    int64_t scores_stride;
    int64_t *best_rows;
    pe_within *within; /* or NULL */
    const pe_tuning *tuning;
    pe_sieve_probe *probe; /* or NULL */

    /* The plan sets the rest. */
    pe_search_stage stage;
    pe_sieve sieve;
    int64_t capacity, waiting_room; /* of each pe_best; as much again follows, for sorting */
    span batch;
    pe_query *prepared; /* the batch */
} pe_search;

/* Of all queries, unless each has its own. */
PE_INLINE int64_t num_candidates(const pe_search *job) {
    return job->candidates.kind == PE_NO_BAG ? job->table.count : job->candidates.ids.count;
}

PE_INLINE bool is_allowed(const pe_search *job, uint64_t row) {
    return !job->allowed || job->allowed[row / 8] >> row % 8 & 1;
}
