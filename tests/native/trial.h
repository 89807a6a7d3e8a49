/* One seeded run of a check. It runs twice, on portable C and then on the ISA under test, and
   must do the same both times: the first run keeps what it is shown, and the second compares. */
#pragma once

#include <stddef.h>

#include "formats/row_format.h"
#include "runtime/kernels.h"
#include "runtime/tuning.h"

enum { MOST_BLOCKS = 64, MOST_RESULTS = 64 };

typedef struct {
    const pe_kernels *kernels, *portable;
    const char *name;
    uint64_t seed, random;
    char **settings; /* NAME=VALUE, up to a NULL; NULL unless this is a benchmark */
    bool compares;
    bool may_use_threads; /* a check clears this for a kernel that takes no shares */
    struct {
        void *start;
        size_t size;
    } blocks[MOST_BLOCKS];
    void *results[MOST_RESULTS];
    int num_blocks, num_results;
    uint64_t digest; /* of all that portable C gave, which is the same on every processor */
    pe_tuning tuning;
} trial;

/* Each kernel has one, named after it. */
typedef void check(trial *t);

#define DECLARE_CHECK(kernel) check check_##kernel;
PE_EACH_KERNEL(DECLARE_CHECK)

void run_trial(trial *t, check *body, const pe_kernels *tested);

/* From `low` to `high`, inclusive. */
int64_t pick(trial *t, int64_t low, int64_t high);
/* From -1 to 1. */
float uniform(trial *t);
/* As pick. A benchmark takes `usual`, or what its command line says. */
int64_t setting(trial *t, const char *name, int64_t low, int64_t high, int64_t usual);
/* Any format; for a benchmark, the one that format=NAME says, or int8. */
pe_format format_setting(trial *t);
/* Whether to spoil the input this time, to compare the kernels' faults. */
bool spoils(trial *t);

/* Filled with a pattern, and with one end against a page that cannot be touched. */
void *allocate(trial *t, int64_t bytes);
pe_vector random_ints(trial *t, pe_type type, int64_t count, int64_t low, int64_t high);
pe_vector random_floats(trial *t, int64_t count);
/* `count` + 1 offsets, from 0. */
pe_vector random_offsets(trial *t, pe_type type, int64_t count, int64_t shortest, int64_t longest);
void set_int(const pe_vector *vector, int64_t at, int64_t value);
/* In either layout. A random table's values are from -1 to 1. */
pe_rows empty_table(trial *t, pe_format format, int64_t count, int64_t dim);
pe_rows random_table(trial *t, pe_format format, int64_t count, int64_t dim);

/* Runs it, on threads if it is under test, and compares the outcome. Returns whether it was fine.
   A benchmark prints the time for each of `items`. */
bool run_kernel(trial *t, pe_kernel *kernel, const void *job, int64_t items);
void expect_same_bytes(trial *t, const void *data, int64_t size);
/* To within `tolerance` and one rounding to `type`. */
void expect_close(trial *t, pe_type type, const void *data, int64_t count, double tolerance);
