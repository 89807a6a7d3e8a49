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
    SHORT_BAG_ROWS = 6,        /* on average; with fewer, a block for each bag does not pay */
    MOST_PAIRED_COLUMNS = 512,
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
    prefetch_plan prefetch;
    bool has_gaps;       /* some of `numbers` are PE_NO_ROW */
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
    for (; survivors; survivors &= survivors - 1) {
        const int i = __builtin_ctzll(survivors);
        if (!is_allowed(job, block->numbers[i])) continue;
        const int at = few.count++;
        rows[at] = block->rows[i], numbers[at] = block->numbers[i];
        if (!block->bias) continue;
        if (at % LANES == 0) bias.vectors[at / LANES] = (vec){0};
        bias.of[at] = block->bias[i];
    }
    if (!few.count) return;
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
    s->has_gaps = false;
    const pe_ids input = {.residence = residence_of(job->tuning, table_bytes, bytes_read),
                          .tuning = job->tuning};
    s->prefetch = plan_prefetch(&input, table, table->row_bytes, false);
}

PE_INLINE row_address address_in(const pe_rows *table, int64_t row) {
    return (uintptr_t)table->data + (uint64_t)row * table->stride;
}

PE_INLINE void gather_bias(pe_type type, pe_vector bias, row_block block, float *values) {
    for (int i = 0; i < block.count; i++)
        values[i] = load_real(type, bias.data + block.numbers[i] * bias.stride);
}

static void read_bias(const pe_search *job, const row_block *block, row_floats *values) {
    const pe_vector *bias = &job->bias;
    int64_t ids[SCAN_ROWS];
    row_block by_id;
    values->vectors[vectors_in(block) - 1] = (vec){0};
    if (job->bias_by_id) {
        for (int i = 0; i < block->count; i++)
            ids[i] = max64(
                min64(owner_of_slot(job->table.slots, block->numbers[i]), job->num_ids - 1), 0);
        by_id = *block, by_id.numbers = ids, block = &by_id;
    }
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

/* Takes a private copy of `count` candidates. False if one is out of range. */
static bool read_candidates(scanner *s, int64_t position, int count) {
    const pe_row_bags *candidates = &s->job->candidates;
    const pe_rows table = s->job->table;
    uint64_t outside = 0;
    read_ints(&candidates->ids, position, count, s->numbers);
    for (int i = 0; i < count; i++) {
        const uint64_t number = s->numbers[i];
        outside |= number | ((uint64_t)(table.count - 1) - number);
        s->rows[i] = address_in(&table, number);
    }
    s->has_gaps = outside >> 63;
    for (int i = 0; unlikely(s->has_gaps) && i < count; i++) {
        if ((uint64_t)s->numbers[i] < (uint64_t)table.count) continue;
        if (!is_no_row(candidates, s->numbers[i])) return false;
        s->rows[i] = address_in(&table, 0); /* loops read past a block, up to a whole vector */
    }
    return true;
}

/* Candidates are searched out of order, so the first bad one may not be the one that was met. */
static pe_outcome first_bad_candidate(const pe_search *job) {
    int64_t at = 0;
    for (; at + 1 < job->candidates.ids.count; at++) {
        const int64_t number = int_at(&job->candidates.ids, at);
        if ((uint64_t)number >= (uint64_t)job->table.count && !is_no_row(&job->candidates, number))
            break;
    }
    return (pe_outcome){PE_BAD_INDEX, at};
}

/* Fills `rows` and `numbers` for `count` candidates and those that will be prefetched. */
static pe_outcome find_rows(scanner *s, const stretch *along, int64_t position, int count) {
    const int wanted = count + (along->is_streamed ? 0 : PE_MAX_DISTANCE);
    const int found = min64(wanted, along->positions.end - position);
    if (s->job->candidates.kind == PE_NO_BAG)
        list_rows(s, along, position, found);
    else if (!read_candidates(s, position, found))
        return first_bad_candidate(s->job);
    const row_address last = s->rows[found - 1];
    for (int i = found; i < wanted; i++) s->rows[i] = last;
    return PE_DONE;
}

/* Cuts a block short, so that all its numbers are PE_NO_ROW, which gives true, or none is. */
static bool cut_at_gap(row_block *block) {
    const bool is_gap = block->numbers[0] == PE_NO_ROW;
    int count = 1;
    while (count < block->count && (block->numbers[count] == PE_NO_ROW) == is_gap) count++;
    block->count = count;
    return is_gap;
}

/* No row has the worst score of all, as at the end of a short top_k. */
static void score_gap(const pe_search *job, span queries, const row_block *block,
                      int64_t position) {
    row_floats worst;
    for (int i = 0; i < block->count; i++) worst.of[i] = key_sign(job->metric) * -__builtin_inff();
    for (int64_t q = queries.begin; q < queries.end; q++)
        deliver(job, job->prepared + q, block, position, &worst);
}

/* Whether the queries' own bags are so short that one block had better serve many of them. */
PE_INLINE bool pairs_rows(const pe_search *job) {
    return !job->k && job->candidates.kind == PE_OWN_BAGS &&
           job->table.dim <= MOST_PAIRED_COLUMNS &&
           job->candidates.ids.count < SHORT_BAG_ROWS * job->num_queries;
}

/* Returns the query of the block's last row. That of its first is `owner` or a later one. */
static int64_t score_paired(scanner *s, int64_t owner, const row_block *block, int64_t position) {
    const pe_search *job = s->job;
    row_floats scores;
    for (int i = 0; i < vectors_in(block) * LANES; i++) {
        if (i < block->count) owner = owner_of(job, position + i, owner);
        s->unsieved[i] = job->prepared + owner;
    }
    PE_VARIANT(score_pairs)(job, block, &s->staged, s->unsieved, &scores);
    deliver(job, job->prepared, block, position, &scores);
    return owner;
}

/* With PE_OWN_BAGS, each candidate meets only the query whose bag it is in. */
static pe_outcome search_stretch(scanner *s, span queries, stretch along) {
    const pe_search *job = s->job;
    const span positions = along.positions;
    row_block block = {.is_streamed = along.is_streamed, .has_room = along.has_room};
    const bool is_paired = pairs_rows(job);
    const int most = is_paired ? most_staged_rows(&job->table) : SCAN_ROWS;
    if (!along.is_streamed) block.prefetch = s->prefetch;
    for (int64_t start = positions.begin; start < positions.end; start += BLOCK_ROWS) {
        const int count = min64(BLOCK_ROWS, positions.end - start);
        const int64_t *numbers = s->numbers;
        const pe_outcome outcome = find_rows(s, &along, start, count);
        if (outcome.status) return outcome;
        if (start == positions.begin) {
            const int first = min64(count, max64(block.prefetch.soon, block.prefetch.later));
            for (int i = 0; i < first; i++) prefetch_row(TO_L2, s->rows[i], job->table.row_bytes);
        }
        for (int i = 0; i < count; i += block.count) {
            block.rows = s->rows + i, block.numbers = numbers + i;
            block.lowest = job->candidates.kind == PE_NO_BAG ? numbers[i] : 0;
            block.count = min64(most, count - i);
            if (job->candidates.kind == PE_OWN_BAGS) {
                queries.begin = owner_of(job, start + i, queries.begin);
                queries.end = queries.begin + 1;
                const int64_t end = bag_begin(&job->candidates, job->batch.begin + queries.end);
                if (!is_paired) block.count = min64(block.count, end - start - i);
            }
            if (unlikely(s->has_gaps) && cut_at_gap(&block)) {
                if (!job->k) score_gap(job, queries, &block, start + i);
                continue;
            }
            if (job->bias.data) read_bias(job, &block, &s->bias), block.bias = s->bias.of;
            if (is_paired)
                queries.begin = score_paired(s, queries.begin, &block, start + i);
            else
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

/* Where scores rise from row to row, every row is the best so far. Taking stretches out of order,
   the last one first, sets a high bar early. `task` says which share of them to take. */
static pe_outcome search_scattered(scanner *s, span queries, span all, pe_task task) {
    const pe_search *job = s->job;
    const int64_t num_rows = all.end - all.begin;
    const bool starts_slowly = job->candidates.kind != PE_NO_BAG || streams_rows(job, queries);
    const int worthwhile = job->k ? num_stretches(num_rows, starts_slowly) : 0;
    const int each = max64(worthwhile / task.count, 1), count = each * task.count;
    const int64_t step = count > 1 ? scattering_step(count) : 1;
    for (int turn = task.index * each; turn < (task.index + 1) * each; turn++) {
        const pe_task place = {count - 1 - turn * step % count, count, 0};
        const span blocks = share_of(ceil_div(num_rows, SCAN_ROWS), place);
        const span positions = {all.begin + blocks.begin * SCAN_ROWS,
                                min64(all.begin + blocks.end * SCAN_ROWS, all.end)};
        const pe_outcome outcome = search_rows(s, queries, positions);
        if (outcome.status) return outcome;
    }
    return PE_DONE;
}

static pe_outcome search_shared_rows(scanner *s, pe_task task) {
    const pe_search *job = s->job;
    const int64_t num_rows = num_candidates(job), num_queries = job->batch.end - job->batch.begin;
    const int query_tasks =
        min64(num_queries, ceil_div(task.count, max64(num_rows / LEAST_TASK_ROWS, 1)));
    const int row_tasks = task.count / query_tasks, row_task = task.index / query_tasks;
    if (row_task >= row_tasks) return PE_DONE;
    const span queries = share_of(num_queries, (pe_task){task.index % query_tasks, query_tasks, 0});
    return search_scattered(s, queries, (span){0, num_rows}, (pe_task){row_task, row_tasks, 0});
}

/* Short bags go together, so that prefetching runs from one into the next. */
static pe_outcome search_own_rows(scanner *s, pe_task task) {
    const pe_search *job = s->job;
    const int64_t first = bag_begin(&job->candidates, job->batch.begin);
    const span share = share_of(bag_begin(&job->candidates, job->batch.end) - first, task);
    const int64_t end = first + share.end;
    int64_t done = first + share.begin;
    for (int64_t at = done, q = 0; job->k && at < end;) {
        q = owner_of(job, at, q);
        const span bag = {at, min64(bag_begin(&job->candidates, job->batch.begin + q + 1), end)};
        at = bag.end;
        if (num_stretches(bag.end - bag.begin, true) < 2) continue;
        pe_outcome outcome = search_rows(s, (span){0, 1}, (span){done, bag.begin});
        if (!outcome.status)
            outcome = search_scattered(s, (span){q, q + 1}, bag, (pe_task){0, 1, 0});
        if (outcome.status) return outcome;
        done = bag.end;
    }
    return search_rows(s, (span){0, 1}, (span){done, end});
}

pe_outcome PE_VARIANT(search)(const void *untyped, pe_task task) {
    const pe_search *job = untyped;
    if (job->stage == PE_PREPARE_QUERIES) return PE_VARIANT(prepare_queries)(job, task);
    if (job->stage == PE_WRITE_BEST) return PE_VARIANT(write_best)(job, task);
    scanner *s = task.scratch;
    start_scanner(s, job);
    return job->candidates.kind == PE_OWN_BAGS ? search_own_rows(s, task)
                                               : search_shared_rows(s, task);
}
