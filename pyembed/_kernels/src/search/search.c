/* Takes a task's share of the candidates past its share of the queries, a block at a time. */

#include "formats/floats.h"
#include "search/best.h"
#include "search/exact.h"
#include "search/prepare.h"
#include "search/sieve.h"

enum {
    LEAST_STAGED_QUERIES = 3,
    LEAST_TASK_ROWS = 256, /* with fewer, tasks divide the queries too */
    LEAST_STRETCH_ROWS = 256,
    STREAMED_STRETCH_ROWS = 4096, /* a stream takes a while to reach its speed */
    FEW_STRETCHES = 32,
    MOST_STRETCHES = 512,
    LONGEST_REST = 32,         /* in blocks */
    MOST_STREAMED_QUERIES = 3, /* more wait for arithmetic, not for memory */
    WINDOW = BLOCK_ROWS + PE_MAX_DISTANCE + LANES,
};

typedef struct {
    union {
        staged_rows staged;
        sieve_memory sieve;
    };
    row_floats bias;
    row_address rows[WINDOW];
    int64_t numbers[WINDOW];
    row_set survivors[PE_MAX_BATCH];
    pe_query *unsieved[PE_MAX_BATCH];

    const pe_search *job;
    pe_ids input;
    pe_feature row_numbers;
    pe_segment segments[2];
    id_walk walk;
    prefetch_plan prefetch;
    int rest, next_rest; /* blocks to go without the sieve: now, and after it next fails */
} scanner;

_Static_assert(sizeof(scanner) <= PE_SCRATCH_BYTES, "a scanner must fit in a task's scratch");

/* Scoring a block */

/* `position` is that of the block's first row among the candidates. */
PE_INLINE void deliver(const pe_search *job, pe_query *query, const row_block *block,
                       int64_t position, row_floats *scores) {
    if (job->k) {
        keep_best(job, query, block, scores);
        return;
    }
    const int64_t number = job->batch.begin + (query - job->prepared);
    const int64_t *numbers = block->numbers;
    uint8_t *out = job->scores + number * job->scores_stride;
    if (!block->is_streamed) {
        memcpy(out + position * sizeof(float), scores, block->count * sizeof(float));
        return;
    }
    for (int i = 0, count = block->count; i < count; i++)
        memcpy(out + numbers[i] * sizeof(float), &scores->of[i], sizeof(float));
}

static void score_rows(const pe_search *job, pe_query *query, const row_block *block,
                       int64_t position) {
    row_floats scores;
    PE_VARIANT(score_block)(job, block, query, &scores);
    deliver(job, query, block, position, &scores);
}

static void score_for_all(scanner *s, pe_query *const *queries, int count, const row_block *block,
                          int64_t position) {
    const pe_search *job = s->job;
    if (count < LEAST_STAGED_QUERIES || job->table.dim > PE_MAX_STAGED_WIDTH) {
        for (int q = 0; q < count; q++) score_rows(job, queries[q], block, position);
        return;
    }
    const int most = most_staged_rows(&job->table);
    for (int first = 0; first < block->count; first += most) {
        const row_block part = part_of(block, first, most);
        PE_VARIANT(stage_block)(job, &part, &s->staged);
        for (int q = 0; q < count; q += TILE_QUERIES) {
            const int tile = min64(TILE_QUERIES, count - q);
            row_floats scores[TILE_QUERIES];
            PE_VARIANT(score_staged)(job, &part, &s->staged, queries + q, tile, scores);
            for (int i = 0; i < tile; i++)
                deliver(job, queries[q + i], &part, position + first, &scores[i]);
        }
    }
}

static void score_survivors(const pe_search *job, pe_query *query, const row_block *block,
                            row_set survivors) {
    row_address rows[SCAN_ROWS];
    int64_t numbers[SCAN_ROWS];
    row_floats bias;
    row_block few = {.rows = rows, .numbers = numbers, .bias = block->bias ? bias.of : NULL};
    few.lowest = block->lowest, few.has_room = block->has_room;
    for (; survivors; survivors &= survivors - 1, few.count++) {
        const int i = __builtin_ctzll(survivors);
        rows[few.count] = block->rows[i], numbers[few.count] = block->numbers[i];
        if (!block->bias) continue;
        if (few.count % LANES == 0) bias.vectors[few.count / LANES] = (vec){0};
        bias.of[few.count] = block->bias[i];
    }
    for (int i = few.count; i % LANES; i++) rows[i] = rows[0];
    score_rows(job, query, &few, 0);
}

/* Scores the rows that survive. Returns how many queries have so many that they had better score
   the whole block, and lists them in `unsieved`. */
static int sieve_and_score(scanner *s, pe_query *queries, int count, const row_block *block) {
    const pe_search *job = s->job;
    const int too_many = block->count / (count < LEAST_STAGED_QUERIES ? 2 : 4);
    int num_unsieved = 0, num_scored = 0;
    PE_VARIANT(sieve_block)(job, block, queries, count, &s->sieve, s->survivors);
    for (int q = 0; q < count; q++) {
        if (!s->survivors[q]) continue;
        const int num_survivors = __builtin_popcountll(s->survivors[q]);
        if (num_survivors > too_many && !job->probe) {
            s->unsieved[num_unsieved++] = queries + q;
            continue;
        }
        score_survivors(job, queries + q, block, s->survivors[q]);
        num_scored += num_survivors;
    }
    if (unlikely(job->probe))
        add_to_tally(&job->probe->discarded, count * block->count - num_scored);
    /* A sieve that does not pay is tried ever more rarely. */
    const bool has_paid = 2 * num_unsieved <= count;
    s->rest = has_paid ? 0 : s->next_rest;
    s->next_rest = has_paid ? 0 : min64(2 * s->next_rest + 1, LONGEST_REST);
    return num_unsieved;
}

static void search_block(scanner *s, span queries, const row_block *block, int64_t position) {
    pe_query *first = s->job->prepared + queries.begin;
    int count = queries.end - queries.begin;
    if (s->job->sieve && !s->rest) {
        count = sieve_and_score(s, first, count, block);
    } else {
        s->rest -= s->rest > 0;
        for (int q = 0; q < count; q++) s->unsieved[q] = first + q;
    }
    score_for_all(s, s->unsieved, count, block, position);
}

/* From candidates to blocks */

static void start_scanner(scanner *s, const pe_search *job) {
    const pe_rows *table = &job->table;
    const double table_bytes = (double)table->count * table->row_bytes;
    const double bytes_read = (double)num_candidates(job) * max64(table->row_bytes, LINE);
    s->job = job;
    s->rest = s->next_rest = 0;
    s->row_numbers = (pe_feature){.rows = {.count = table->count, .stride = 1}, .padding = -1};
    s->segments[0] = (pe_segment){.feature = &s->row_numbers};
    s->segments[1] = (pe_segment){.position = job->candidates.ids.count};
    s->input = (pe_ids){job->candidates.ids,
                        s->segments,
                        1,
                        PE_STRICT,
                        residence_of(job->tuning, table_bytes, bytes_read),
                        job->tuning};
    s->prefetch = plan_prefetch(&s->input, table, table->row_bytes, false);
}

PE_INLINE row_address address_in(const pe_rows *table, int64_t row) {
    return (uintptr_t)table->data + (uint64_t)row * table->stride;
}

PE_INLINE void gather_bias(pe_type type, pe_vector bias, row_block block, float *values) {
    for (int i = 0; i < block.count; i++)
        values[i] = load_real(type, bias.data + block.numbers[i] * bias.stride);
}

static void read_bias(const pe_vector *bias, const row_block *block, row_floats *values) {
    values->vectors[vectors_in(block) - 1] = (vec){0};
    if (bias->type == PE_F32)
        gather_bias(PE_F32, *bias, *block, values->of);
    else
        gather_bias(bias->type, *bias, *block, values->of);
}

/* The query whose own bag holds a position: `from` or a later one. */
PE_INLINE int64_t owner_of(const pe_search *job, int64_t position, int64_t from) {
    while (bag_begin(&job->candidates, job->batch.begin + from + 1) <= position) from++;
    return from;
}

/* Some neighbouring positions among the candidates. */
typedef struct {
    span positions;
    /* One core reads memory half again as fast at several places as at one. A streamed stretch is
       GROUP_ROWS equal parts of the table, which take turns to give a row; the hardware prefetches
       them. */
    bool is_streamed, has_room;
} stretch;

/* Lists `count` rows of a table that is its own candidates, from a multiple of GROUP_ROWS on. */
static void list_rows(scanner *s, const stretch *along, int64_t position, int count) {
    const pe_rows *table = &s->job->table;
    const int64_t begin = along->positions.begin, length = along->positions.end - begin;
    const int64_t apart = along->is_streamed ? length / GROUP_ROWS : 1;
    const uint64_t step = along->is_streamed ? 1 : GROUP_ROWS, stride = step * table->stride;
    typedef uint64_t group __attribute__((vector_size(GROUP_ROWS * sizeof(uint64_t))));
    group numbers = (group){0, 1, 2, 3} * apart + (begin + (position - begin) / GROUP_ROWS * step);
    group rows = numbers * table->stride + (uintptr_t)table->data;
    for (int i = 0; i < count; i += GROUP_ROWS, numbers += step, rows += stride) {
        memcpy(s->numbers + i, &numbers, sizeof numbers);
        memcpy(s->rows + i, &rows, sizeof rows);
    }
}

/* Fills `rows` for `count` candidates and those that will be prefetched. */
static pe_outcome find_rows(scanner *s, const stretch *along, int64_t position, int count,
                            const int64_t **numbers) {
    const pe_rows table = s->job->table;
    const int wanted = count + (along->is_streamed ? 0 : PE_MAX_DISTANCE);
    const int found = min64(wanted, along->positions.end - position);
    if (s->job->candidates.kind == PE_NO_BAG) {
        list_rows(s, along, position, found);
        *numbers = s->numbers;
    } else {
        const pe_outcome outcome = walk_rows(&s->walk, position, count, numbers);
        if (outcome.status) return outcome;
        const int64_t *checked = *numbers;
        for (int i = 0; i < found; i++) s->rows[i] = address_in(&table, checked[i]);
    }
    const row_address last = s->rows[found - 1];
    for (int i = found; i < wanted; i++) s->rows[i] = last;
    return PE_DONE;
}

/* With PE_OWN_BAGS, each candidate meets only the query whose bag it is in. */
static pe_outcome search_stretch(scanner *s, span queries, stretch along) {
    const pe_search *job = s->job;
    const span positions = along.positions;
    row_block block = {.is_streamed = along.is_streamed, .has_room = along.has_room};
    if (!along.is_streamed) block.prefetch = s->prefetch;
    start_walk(&s->walk, &s->input, 0, positions);
    s->walk.cold = false; /* it would take the numbers for addresses */
    for (int64_t start = positions.begin; start < positions.end; start += BLOCK_ROWS) {
        const int count = min64(BLOCK_ROWS, positions.end - start);
        const int64_t *numbers;
        const pe_outcome outcome = find_rows(s, &along, start, count, &numbers);
        if (outcome.status) return outcome;
        if (start == positions.begin) {
            const int first = min64(count, max64(block.prefetch.soon, block.prefetch.later));
            for (int i = 0; i < first; i++) prefetch_row(TO_L2, s->rows[i], job->table.row_bytes);
        }
        for (int i = 0; i < count; i += block.count) {
            block.rows = s->rows + i, block.numbers = numbers + i;
            block.lowest = job->candidates.kind == PE_NO_BAG ? numbers[i] : 0;
            block.count = min64(SCAN_ROWS, count - i);
            if (job->candidates.kind == PE_OWN_BAGS) {
                queries.begin = owner_of(job, start + i, queries.begin);
                queries.end = queries.begin + 1;
                const int64_t end = bag_begin(&job->candidates, job->batch.begin + queries.end);
                block.count = min64(block.count, end - start - i);
            }
            if (job->bias.data) read_bias(&job->bias, &block, &s->bias), block.bias = s->bias.of;
            search_block(s, queries, &block, start + i);
        }
    }
    return PE_DONE;
}

PE_INLINE bool streams_rows(const pe_search *job, span queries) {
    return job->sieve == PE_ROW_SIEVE || queries.end - queries.begin <= MOST_STREAMED_QUERIES;
}

/* Rows that lie close together, but for the last few, can be read in quicker ways. */
static pe_outcome search_rows(scanner *s, span queries, span positions) {
    const pe_rows *table = &s->job->table;
    const int64_t gap = table->stride - table->row_bytes;
    if (s->job->candidates.kind == PE_NO_BAG && table->dim && gap >= 0 && gap < LINE) {
        const int64_t limit =
            min64(positions.end, table->count - ceil_div(OVERREAD, table->stride));
        const int64_t length = max64(limit - positions.begin, 0) / SCAN_ROWS * SCAN_ROWS;
        const span most = {positions.begin, positions.begin + length};
        search_stretch(s, queries, (stretch){most, streams_rows(s->job, queries), gap == 0});
        positions.begin = most.end;
    }
    return search_stretch(s, queries, (stretch){.positions = positions});
}

/* Dividing the work */

/* A step that visits all of `count` places, each far from the few before it. */
static int scattering_step(int count) {
    for (int step = count * 0.618 + 1;; step++) {
        int divisor = count;
        for (int other = step, rest; other; divisor = other, other = rest) rest = divisor % other;
        if (divisor == 1) return step;
    }
}

PE_INLINE int num_stretches(int64_t num_rows, bool is_streamed) {
    const int64_t most = min64(num_rows / LEAST_STRETCH_ROWS, MOST_STRETCHES);
    return is_streamed ? min64(most, max64(num_rows / STREAMED_STRETCH_ROWS, FEW_STRETCHES)) : most;
}

/* In a table whose scores rise from row to row, every row is the best so far. Taking stretches of
   it out of order sets a high bar early. Candidates go in order, to report the first bad one. */
static pe_outcome search_shared_rows(scanner *s, pe_task task) {
    const pe_search *job = s->job;
    const int64_t num_rows = num_candidates(job), num_queries = job->batch.end - job->batch.begin;
    const int query_tasks =
        min64(num_queries, ceil_div(task.count, max64(num_rows / LEAST_TASK_ROWS, 1)));
    const int row_tasks = task.count / query_tasks, row_task = task.index / query_tasks;
    if (row_task >= row_tasks) return PE_DONE;
    const span queries = share_of(num_queries, (pe_task){task.index % query_tasks, query_tasks, 0});
    const bool scatters = job->k && job->candidates.kind == PE_NO_BAG;
    const int worthwhile = scatters ? num_stretches(num_rows, streams_rows(job, queries)) : 0;
    const int each = max64(worthwhile / row_tasks, 1), count = each * row_tasks;
    const int64_t step = scatters ? scattering_step(count) : 1;
    for (int turn = row_task * each; turn < (row_task + 1) * each; turn++) {
        const span blocks =
            share_of(ceil_div(num_rows, SCAN_ROWS), (pe_task){turn * step % count, count, 0});
        const span positions = {blocks.begin * SCAN_ROWS, min64(blocks.end * SCAN_ROWS, num_rows)};
        const pe_outcome outcome = search_rows(s, queries, positions);
        if (outcome.status) return outcome;
    }
    return PE_DONE;
}

pe_outcome PE_VARIANT(search)(const void *untyped, pe_task task) {
    const pe_search *job = untyped;
    if (job->stage == PE_PREPARE_QUERIES) return PE_VARIANT(prepare_queries)(job, task);
    if (job->stage == PE_WRITE_BEST) return PE_VARIANT(write_best)(job, task);
    scanner *s = task.scratch;
    start_scanner(s, job);
    if (job->candidates.kind != PE_OWN_BAGS) return search_shared_rows(s, task);
    const int64_t first = bag_begin(&job->candidates, job->batch.begin);
    const span mine = share_of(bag_begin(&job->candidates, job->batch.end) - first, task);
    return search_rows(s, (span){0, 1}, (span){first + mine.begin, first + mine.end});
}
