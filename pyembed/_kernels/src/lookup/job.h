/* The job of a lookup, pooled or not, and the loops that can do it. */
#pragma once

#include "lookup/ids.h"

/* Loops that fit the same work give the same bits. */
/* clang-format off */
#define PE_EACH_POOLING_LOOP(apply, ...)                                                           \
    apply(PE_GENERAL_LOOP, __VA_ARGS__)                                                            \
    apply(PE_MAX_LOOP, __VA_ARGS__)                                                                \
    apply(PE_SHORT_BAG_LOOP, __VA_ARGS__)    /* no fold, mean, float16 or prefetched result */     \
    apply(PE_SINGLE_ROW_LOOP, __VA_ARGS__)   /* no work for each bag */                            \
    apply(PE_ONE_PREFETCH_LOOP, __VA_ARGS__) /* no test of how to prefetch */                      \
    apply(PE_UNWEIGHTED_LOOP, __VA_ARGS__)   /* no weights either */
#define PE_EACH_SEQUENCE_LOOP(apply, ...)                                                          \
    apply(PE_PLAIN_STORES, __VA_ARGS__)                                                            \
    apply(PE_PREFETCHED_STORES, __VA_ARGS__)                                                       \
    apply(PE_STREAMED_STORES, __VA_ARGS__)
/* clang-format on */
#define PE_EACH_LOOP(apply) PE_EACH_POOLING_LOOP(apply, ) PE_EACH_SEQUENCE_LOOP(apply, )
#define PE_LOOP_CONSTANT(loop, ...) loop,
#define PE_LOOP_NAME(loop, ...) #loop,

typedef enum { PE_EACH_LOOP(PE_LOOP_CONSTANT) PE_ANY_LOOP } pe_loop;

PE_INLINE const char *loop_name(pe_loop loop) {
    static const char *const names[] = {PE_EACH_LOOP(PE_LOOP_NAME)};
    return names[loop];
}

/* For tests: takes one loop wherever it fits, and notes a bit for each that ran. */
typedef struct {
    pe_loop forced;
    unsigned ran;
} pe_loop_probe;

/* The widest row that `normalize` takes for a result narrower than its sums. */
enum { PE_MAX_STAGED_COLUMNS = 32768 };

typedef struct {
    pe_ids input;
    const pe_feature *features;
    int64_t num_features;
    pe_vector offsets; /* without data, every bag has bag_size ids; the last may be left out */
    int64_t bag_size;
    pe_vector weights;     /* one for each id; without data, all are 1 */
    pe_vector row_weights; /* the same for each row, of a single table without a map */
    bool normalize;        /* each pooled row to unit length */
    uint8_t *out;
    int64_t out_stride;
    pe_type out_type;     /* PE_U8 asks a sequence for the stored bytes */
    pe_loop_probe *probe; /* or NULL */
} pe_lookup;

PE_INLINE bool wants_loop(const pe_lookup *job, pe_loop loop, bool pays) {
    return unlikely(job->probe) && job->probe->forced != PE_ANY_LOOP ? job->probe->forced == loop
                                                                     : pays;
}

PE_INLINE pe_loop note_loop(const pe_lookup *job, pe_loop loop) {
    if (unlikely(job->probe)) __atomic_fetch_or(&job->probe->ran, 1u << loop, __ATOMIC_RELAXED);
    return loop;
}
