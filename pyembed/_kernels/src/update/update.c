/* Takes each distinct row of the sorted keys through the optimiser. Tasks own disjoint rows. */
#include "update/methods.h"
#include "update/sums.h"

enum { WIDEST_STAGED = 4096, WINDOW_KEYS = 1024, MOST_KEYS = WINDOW_KEYS + PE_PIECE_KEYS };

typedef struct {
    float sums[2 * PE_SUM_COLUMNS];
    _Alignas(LINE) uint8_t staged[WIDEST_STAGED];
    int64_t rows[MOST_KEYS + PE_MAX_DISTANCE];
    int64_t from[MOST_KEYS + PE_MAX_DISTANCE], to[MOST_KEYS + PE_MAX_DISTANCE];
    pe_source sources[MOST_KEYS + SOURCE_DISTANCE + 1];
    int32_t firsts[MOST_KEYS + 1];
} update_scratch;

_Static_assert(sizeof(update_scratch) <= PE_SCRATCH_BYTES, "scratch is too small");

/* Some distinct rows of one target. */
typedef struct {
    const pe_backward *job;
    const pe_target *target;
    summer summer;
    const uint64_t *keys;
    const int32_t *firsts;    /* each row's first key, and the end of the last */
    const int64_t *rows;      /* with PE_MAX_DISTANCE more, to prefetch */
    const int64_t *from, *to; /* their slots; in a plain table, the same as `rows` */
    const pe_source *sources; /* each row's first, and some more to prefetch */
    int64_t count;
    float *sums;     /* room for two */
    uint8_t *staged; /* if set, a new row is made here and then stored past the cache */
    bool is_first;   /* nothing has prefetched its first rows */
} window;

PE_INLINE void prefetch_columns(cache_level to, pe_format format, uint64_t row, int64_t dim) {
    prefetch_row(to, row, bytes_touched(code_bytes(format, dim), chunk_bytes(format)));
}

PE_INLINE void prefetch_update(update_kind kind, cache_level to, const pe_target *target,
                               const window *w, int64_t i) {
    const int64_t dim = target->rows.dim;
    const uint64_t row = w->rows[i], data = (uintptr_t)target->rows.data;
    prefetch_columns(to, kind.format, data + w->from[i] * target->rows.stride, dim);
    if (target->moves && !w->staged)
        prefetch_columns(to, kind.format, data + w->to[i] * target->rows.stride, dim);
    if (kind.method == PE_ROWWISE_ADAGRAD) prefetch(to, (uintptr_t)target->state[0] + 4 * row);
    PE_UNROLL for (int m = 0; m < matrices_of(kind.method); m++)
        prefetch_columns(to, PE_ROW_F32, (uintptr_t)target->state[m] + row * 4 * dim, dim);
}

PE_INLINE void move_row(update_kind kind, const pe_rule *rule, const pe_target *target,
                        const window *w, int64_t i, scaled_gradient gradient) {
    const int64_t stride = target->rows.stride;
    uint8_t *to = target->rows.data + w->to[i] * stride;
    const row_move move = {target->rows.data + w->from[i] * stride, w->staged ? w->staged : to};
    update_row(kind, rule, target, w->rows[i], move, gradient);
    for (int64_t at = 0; w->staged && at < stride; at += VEC_BYTES)
        bytes_stream(to + at, (bytes)vec_load(w->staged + at), VEC_BYTES);
}

/* A row's gradient and rate are found while the row before it is updated. */
PE_INLINE void update_window(update_kind kind, const window *shared) {
    /* Copies, which the stores to rows cannot be taken to change. */
    const window w = *shared;
    const pe_target target = *w.target;
    const pe_rule rule = w.job->rule;
    const pe_tuning *tuning = w.job->tuning;
    const int64_t dim = target.rows.dim;
    const int64_t bytes = target.rows.row_bytes + matrices_of(kind.method) * 4 * dim;
    const int direct = bytes > 2 * LINE ? tuning->wide_direct_distance : tuning->direct_distance;
    /* Each row takes about twice as long as in a lookup. */
    const int distance = distance_for(direct ? direct : tuning->memory_distance, bytes) / 2;
    const int soon = distance_for(tuning->l2_distance, bytes) / 2;
    const bool always_sums = target.has_max || rule.l2 != 0;
    scaled_gradient ready = {0};
    for (int64_t i = w.is_first ? -distance : 0; i <= w.count; i++) {
        if (direct)
            prefetch_update(kind, TO_L1, &target, &w, i + distance);
        else
            prefetch_update(kind, TO_L2, &target, &w, i + distance);
        if (i < 0) continue;
        if (!direct) prefetch_update(kind, TO_L1, &target, &w, i + soon);
        prefetch_columns(TO_L1, PE_ROW_F32, (uintptr_t)w.sources[i + SOURCE_DISTANCE].gradient,
                         dim);
        scaled_gradient next = ready;
        if (i < w.count) {
            const int64_t num_keys = w.firsts[i + 1] - w.firsts[i];
            pe_source source = w.sources[i];
            if (num_keys > 1 || always_sums) {
                float *sum = w.sums + (i & 1) * padded_columns(dim);
                sum_sources(&shared->summer, w.keys + w.firsts[i], num_keys, sum);
                if (rule.l2 != 0)
                    add_scaled_row(kind.format, &target.rows, w.from[i], rule.l2,
                                   gradient_limit(kind.method, dim), sum);
                source = (pe_source){sum, 1, 0};
            }
            next = with_rate(kind, &rule, &target, w.rows[i], source);
        }
        if (i) move_row(kind, &rule, &target, &w, i - 1, ready);
        ready = next;
    }
}

/* clang-format off */
#define EACH_STORAGE(apply, method)                                                                \
    apply(method, PE_ROW_F32, 0)                                                                   \
    apply(method, PE_ROW_F16, 0)  apply(method, PE_ROW_F16, 1)                                     \
    apply(method, PE_ROW_BF16, 0) apply(method, PE_ROW_BF16, 1)
#define EACH_KIND(apply)                                                                           \
    EACH_STORAGE(apply, PE_SGD) EACH_STORAGE(apply, PE_ADAGRAD)                                    \
    EACH_STORAGE(apply, PE_ROWWISE_ADAGRAD) EACH_STORAGE(apply, PE_ADAM)
/* clang-format on */
#define DEFINE_LOOP(method, format, stochastic)                                                    \
    static void method##_##format##_##stochastic(const window *w) {                                \
        update_window((update_kind){method, format, stochastic}, w);                               \
    }
#define LIST_LOOP(method, format, stochastic)                                                      \
    [method][format][stochastic] = method##_##format##_##stochastic,

EACH_KIND(DEFINE_LOOP)

static void (*const loops[PE_EMIT][PE_ROW_BF16 + 1][2])(const window *) = {EACH_KIND(LIST_LOOP)};

static void emit_window(const window *w) {
    const pe_target *target = w->target;
    const int64_t bytes = target->rows.dim * size_of(w->job->type);
    const int64_t first = target->spare[w->keys - target->keys];
    memcpy(target->numbers + first, w->rows, w->count * sizeof *w->rows);
    for (int64_t i = 0; i < w->count; i++)
        sum_sources(&w->summer, w->keys + w->firsts[i], w->firsts[i + 1] - w->firsts[i],
                    target->sums + (first + i) * bytes);
}

static pe_outcome check_window(const window *w) {
    for (int64_t i = 0; i < w->count; i++) {
        sum_sources(&w->summer, w->keys + w->firsts[i], w->firsts[i + 1] - w->firsts[i], w->sums);
        const uint32_t largest = largest_lane(largest_bits(w->sums, w->summer.dim, (uvec){0}));
        if (largest > LOAD_AS(uint32_t, &w->job->limit))
            return (pe_outcome){PE_BAD_ROW, w->rows[i]};
    }
    return PE_DONE;
}

/* The first key from `at` on that starts a row, or the end. */
PE_INLINE int64_t next_row_start(const pe_target *target, int bits, int64_t at) {
    while (at > 0 && at < target->num_keys && !((target->keys[at] ^ target->keys[at - 1]) >> bits))
        at++;
    return at;
}

/* Returns how many distinct rows the keys in `range` have. Those up to `end` come next. */
PE_INLINE int64_t list_rows(const uint64_t *keys, int bits, span range, int64_t end,
                            update_scratch *scratch) {
    int64_t count = 0, previous = -1;
    for (int64_t at = range.begin; at < range.end; at++) {
        const int64_t row = keys[at] >> bits;
        scratch->rows[count] = row;
        scratch->firsts[count] = at - range.begin;
        count += row != previous;
        previous = row;
    }
    scratch->firsts[count] = range.end - range.begin;
    for (int64_t i = 0; i < PE_MAX_DISTANCE; i++)
        scratch->rows[count + i] = keys[min64(range.end + i, end - 1)] >> bits;
    return count;
}

/* Read together, their cache misses overlap. */
PE_INLINE void list_sources(const window *w, pe_source *sources) {
    for (int64_t i = 0; i < w->count; i++)
        sources[i] = *source_of(&w->summer, w->keys + w->firsts[i]);
    const uint64_t *last = w->keys + w->firsts[w->count] - 1;
    for (int64_t i = 0; i <= SOURCE_DISTANCE; i++)
        sources[w->count + i] =
            *source_of(&w->summer, last + min64(i + 1, w->summer.last_key - last));
}

PE_INLINE void list_slots(const window *w, int64_t end, update_scratch *scratch) {
    const int64_t first = w->keys - w->target->keys;
    for (int64_t i = 0; i < w->count + PE_MAX_DISTANCE; i++) {
        const int64_t key = i < w->count ? w->firsts[i] : w->firsts[w->count] + i - w->count;
        const uint64_t move = w->target->moves[min64(first + key, end - 1)];
        scratch->from[i] = move >> 32, scratch->to[i] = (uint32_t)move;
    }
}

/* A new slot's old bytes need not be fetched, if its whole lines are written and will not be read
   again soon. */
PE_INLINE bool streams_rows(const pe_backward *job, const pe_target *target) {
    const pe_rows *rows = &target->rows;
    return HAS_STREAMING_STORES && job->tuning->stream_results && target->moves &&
           rows->stride == rows->row_bytes && rows->stride <= WIDEST_STAGED &&
           ((uintptr_t)rows->data | rows->stride) % LINE == 0 &&
           (double)rows->count * rows->stride > job->tuning->l3_bytes;
}

static pe_outcome update_range(const pe_backward *job, const pe_target *target, span range,
                               pe_task task) {
    update_scratch *scratch = task.scratch;
    const int bits = job->source_bits;
    const pe_format format = target->rows.format;
    const int64_t end = next_row_start(target, bits, range.end);
    window w = {.job = job, .target = target, .summer = summer_for(job, target), .is_first = true};
    w.firsts = scratch->firsts;
    w.rows = w.from = w.to = scratch->rows;
    if (target->moves) w.from = scratch->from, w.to = scratch->to;
    w.sources = scratch->sources;
    w.staged = streams_rows(job, target) ? scratch->staged : NULL;
    w.sums =
        job->wide_columns ? job->wide_sums + 2 * task.index * job->wide_columns : scratch->sums;
    for (int64_t at = next_row_start(target, bits, range.begin); at < end; w.is_first = false) {
        const int64_t stop = next_row_start(target, bits, min64(at + WINDOW_KEYS, end));
        w.keys = target->keys + at;
        w.count = list_rows(target->keys, bits, (span){at, stop}, end, scratch);
        at = stop;
        if (job->rule.method == PE_EMIT) {
            emit_window(&w);
        } else if (job->rule.method == PE_CHECK) {
            const pe_outcome outcome = check_window(&w);
            if (outcome.status) return outcome;
        } else {
            list_sources(&w, scratch->sources);
            if (target->moves) list_slots(&w, end, scratch);
            loops[job->rule.method][format][job->rule.stochastic && format != PE_ROW_F32](&w);
        }
    }
    if (w.staged) finish_streaming();
    return PE_DONE;
}

PE_INLINE int64_t weight_of_key(const pe_target *target) { return (int64_t)update_cost(target); }

pe_outcome PE_VARIANT(update)(const void *untyped, pe_task task) {
    const pe_backward *job = untyped;
    if (job->wide_columns) task.count = min64(task.count, job->num_threads);
    if (task.index >= task.count) return PE_DONE;
    int64_t total = 0, before = 0;
    for (int64_t t = 0; t < job->num_targets; t++)
        total += job->targets[t].num_keys * weight_of_key(job->targets + t);
    const span mine = share_of(total, task);
    /* The last tables first: their rows may still be in cache from the lookup. */
    for (int64_t t = job->num_targets - 1; t >= 0 && before < mine.end; t--) {
        const pe_target *target = job->targets + t;
        const int64_t weight = weight_of_key(target), all = target->num_keys * weight;
        const span range = {max64(mine.begin - before, 0) / weight,
                            min64(mine.end - before, all) / weight};
        before += all;
        if (range.begin >= range.end) continue;
        const pe_outcome outcome = update_range(job, target, range, task);
        if (outcome.status) return outcome;
    }
    return PE_DONE;
}
