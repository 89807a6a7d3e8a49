/* New entries wait until there are a quarter as many as the best, and are then sorted and merged
   in. That costs O(log k) each for any k, and leaves the best in order. */

#include "search/best.h"

#include <stdlib.h>

enum { INSERTION_SORT_MOST = 4, RADIX_SORT_LEAST = 64 };

/* Makes a float's bits rise with its value, as a signed integer, or undoes that. */
PE_INLINE int32_t in_order(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

/* No score is -0, so equal keys have equal bits. */
PE_INLINE pe_entry entry_of(float key, int64_t row) {
    const uint32_t rank = (uint32_t)in_order(LOAD_AS(int32_t, &key)) ^ 1u << 31;
    return (pe_entry)rank << 64 | ~(uint64_t)row;
}

PE_INLINE float key_of(pe_entry entry) {
    const int32_t bits = in_order((uint32_t)(entry >> 64) ^ 1u << 31);
    return LOAD_AS(float, &bits);
}

PE_INLINE int64_t row_of(pe_entry entry) { return ~(uint64_t)entry; }
PE_INLINE bool beats(pe_entry a, pe_entry b) { return a > b; }

static void merge_sort(pe_entry *entries, int64_t count, pe_entry *spare) {
    if (count <= INSERTION_SORT_MOST) {
        for (int64_t i = 1, at; i < count; i++) {
            const pe_entry entry = entries[i];
            for (at = i; at && beats(entry, entries[at - 1]); at--) entries[at] = entries[at - 1];
            entries[at] = entry;
        }
        return;
    }
    const int64_t half = count / 2;
    merge_sort(entries, half, spare);
    merge_sort(entries + half, count - half, spare);
    memcpy(spare, entries, half * sizeof *entries);
    const pe_entry *left = spare, *right = entries + half;
    pe_entry *next = entries;
    while (left < spare + half && right < entries + count) {
        const bool takes_right = beats(*right, *left);
        *next++ = *(takes_right ? right : left);
        right += takes_right, left += !takes_right;
    }
    memcpy(next, left, (spare + half - left) * sizeof *entries);
}

/* By each byte of the key in turn, and then the ties by their rows. */
static void radix_sort(pe_entry *entries, int64_t count, pe_entry *spare) {
    int64_t places[4][256] = {{0}};
    for (int64_t i = 0; i < count; i++) {
        PE_UNROLL for (int d = 0; d < 4; d++) places[d][(uint8_t)(entries[i] >> (64 + 8 * d))]++;
    }
    pe_entry *from = entries, *to = spare;
    PE_UNROLL for (int d = 0; d < 4; d++) {
        for (int64_t byte = 255, end = 0; byte >= 0; byte--) {
            const int64_t begin = end;
            end += places[d][byte], places[d][byte] = begin;
        }
        for (int64_t i = 0; i < count; i++)
            to[places[d][(uint8_t)(from[i] >> (64 + 8 * d))]++] = from[i];
        pe_entry *sorted = to;
        to = from, from = sorted;
    }
    for (int64_t begin = 0, end = 1; begin < count; begin = end++) {
        while (end < count && entries[end] >> 64 == entries[begin] >> 64) end++;
        if (end - begin > 1) merge_sort(entries + begin, end - begin, spare);
    }
}

PE_INLINE void sort_entries(pe_entry *entries, int64_t count, pe_entry *spare) {
    (count < RADIX_SORT_LEAST ? merge_sort : radix_sort)(entries, count, spare);
}

PE_INLINE bool holds(const pe_best *best, pe_entry entry) {
    const pe_entry *low = best->entries;
    for (int64_t left = best->count; left > 1; left -= left / 2)
        low += beats(entry, low[left / 2]) ? 0 : left / 2;
    return best->count && *low == entry;
}

/* A row that is named twice has the same key both times. Returns how many entries are left. */
static int64_t drop_repeats(const pe_best *best, pe_entry *sorted, int64_t count) {
    int64_t kept = 0;
    for (int64_t i = 0; i < count; i++)
        if (!(kept && sorted[kept - 1] == sorted[i]) && !holds(best, sorted[i]))
            sorted[kept++] = sorted[i];
    return kept;
}

static void merge_waiting(const pe_search *job, pe_query *query) {
    pe_best *best = &query->best;
    const int64_t capacity = job->capacity;
    pe_entry *entries = best->entries, *waiting = entries + capacity;
    int64_t old = best->count, fresh = best->num_waiting;
    sort_entries(waiting, fresh, waiting + job->waiting_room);
    if (job->candidates.kind != PE_NO_BAG) fresh = drop_repeats(best, waiting, fresh);
    while (old + fresh > capacity) {
        const bool drops_old = old && (!fresh || beats(waiting[fresh - 1], entries[old - 1]));
        old -= drops_old, fresh -= !drops_old;
    }
    best->count = old + fresh, best->num_waiting = 0;
    for (; fresh; fresh--) {
        const pe_entry entry = waiting[fresh - 1];
        for (; old && beats(entry, entries[old - 1]); old--)
            entries[old + fresh - 1] = entries[old - 1];
        entries[old + fresh - 1] = entry;
    }
    if (!capacity || best->count < capacity) return;
    float bar = key_of(entries[capacity - 1]);
    __atomic_store(&query->bar, &bar, __ATOMIC_RELAXED);
}

/* A key that at least `k` of a whole block's rows reach: each lane's best is another row. */
PE_INLINE float reached_by(int64_t k, const row_floats *keys) {
    vec peaks = vec_splat(-__builtin_inff());
    PE_UNROLL for (int v = 0; v < SCAN_VECTORS; v++) peaks = vec_max(keys->vectors[v], peaks);
    ivec reaching = {0};
    PE_UNROLL for (int lane = 0; lane < LANES; lane++) reaching -= peaks <= peaks[lane];
    peaks = vec_select(reaching >= (int32_t)k, peaks, vec_splat(-__builtin_inff()));
    float bar = peaks[0];
    PE_UNROLL for (int lane = 1; lane < LANES; lane++) bar = peaks[lane] > bar ? peaks[lane] : bar;
    return bar;
}

PE_INLINE int64_t row_in(const pe_search *job, const row_block *block, int i) {
    return job->table.slots ? owner_of_slot(job->table.slots, block->numbers[i])
                            : block->numbers[i];
}

PE_INLINE bool is_excluded(const pe_best *best, int64_t row) {
    return best->num_slots && *slot_for(best, row) >= 0;
}

/* The second collector: all that reach a bar which never rises */

static bool make_room(pe_within *within, pe_matches *matches) {
    if (matches->count < matches->room) return true;
    const int64_t more = matches->room / 2 + 4;
    void *longer = NULL;
    if (__atomic_sub_fetch(&within->room_left, more, __ATOMIC_RELAXED) >= 0)
        longer = realloc(matches->of, (matches->room + more) * sizeof *matches->of);
    if (longer)
        matches->of = longer, matches->room += more;
    else
        __atomic_store_n(&within->room_left, -1, __ATOMIC_RELAXED);
    return longer;
}

static void add_matches(const pe_search *job, pe_query *query, const row_block *block,
                        const row_floats *keys, row_set offered) {
    pe_matches *matches = job->within->matches + job->batch.begin + (query - job->prepared);
    pthread_mutex_lock(&query->best.lock);
    for (; offered && make_room(job->within, matches); offered &= offered - 1) {
        const int i = __builtin_ctzll(offered);
        const int64_t row = row_in(job, block, i);
        matches->of[matches->count].entry = entry_of(keys->of[i], row);
        matches->count += !is_excluded(&query->best, row);
    }
    pthread_mutex_unlock(&query->best.lock);
}

static pe_outcome sort_matches(const pe_search *job, span mine) {
    for (int64_t i = mine.begin; i < mine.end; i++) {
        pe_matches *matches = job->within->matches + job->batch.begin + i;
        pthread_mutex_destroy(&job->prepared[i].best.lock);
        if (job->within->room_left < 0) return (pe_outcome){PE_NO_MEMORY, 0};
        if (!matches->count) continue;
        pe_entry *entries = &matches->of->entry, *spare = malloc(matches->count * sizeof *spare);
        if (!spare) return (pe_outcome){PE_NO_MEMORY, 0};
        sort_entries(entries, matches->count, spare);
        free(spare);
        matches->count = drop_repeats(&job->prepared[i].best, entries, matches->count);
        for (int64_t at = 0; at < matches->count; at++) {
            const pe_entry entry = matches->of[at].entry;
            matches->of[at].row = row_of(entry);
            matches->of[at].score = key_sign(job->metric) * key_of(entry);
        }
    }
    return PE_DONE;
}

/* Both collectors */

void PE_VARIANT(offer_rows)(const pe_search *job, pe_query *query, const row_block *block,
                            const row_floats *keys, row_set offered) {
    pe_best *best = &query->best;
    const int64_t capacity = job->capacity;
    const pe_entry *worst = best->entries + capacity - 1;
    for (row_set left = job->allowed ? offered : 0; left; left &= left - 1)
        if (!is_allowed(job, block->numbers[__builtin_ctzll(left)])) offered ^= left & -left;
    if (!offered) return;
    if (job->within) {
        add_matches(job, query, block, keys, offered);
        return;
    }
    /* Among few rows, most would be the best so far when their turn came. */
    if (capacity <= LANES && offered & (offered - 1) && block->count == SCAN_ROWS &&
        !job->allowed && !best->num_slots && job->candidates.kind == PE_NO_BAG)
        offered &= rows_reaching(block, keys, reached_by(capacity, keys), false);
    pthread_mutex_lock(&best->lock);
    /* All the ties of a table of equal rows lose at once. */
    if (best->count == capacity && !job->table.slots && block->lowest > row_of(*worst))
        offered &= rows_reaching(block, keys, key_of(*worst), true);
    /* Rising keys would each displace the one before, so they are taken from the end. */
    const bool rises = keys->of[block->count - 1] > keys->of[0];
    while (offered) {
        const int i = rises ? 63 - __builtin_clzll(offered) : __builtin_ctzll(offered);
        offered ^= 1ull << i;
        const int64_t row = row_in(job, block, i);
        const pe_entry entry = entry_of(keys->of[i], row);
        if (best->count == capacity && !beats(entry, *worst)) continue;
        if (is_excluded(best, row)) continue;
        best->entries[capacity + best->num_waiting++] = entry;
        if (best->num_waiting == job->waiting_room) merge_waiting(job, query);
    }
    pthread_mutex_unlock(&best->lock);
}

pe_outcome PE_VARIANT(write_best)(const pe_search *job, pe_task task) {
    const span mine = share_of(job->batch.end - job->batch.begin, task);
    const float sign = key_sign(job->metric);
    if (job->within) return sort_matches(job, mine);
    for (int64_t i = mine.begin; i < mine.end; i++) {
        pe_best *best = &job->prepared[i].best;
        float *scores = (float *)(job->scores + (job->batch.begin + i) * job->scores_stride);
        int64_t *rows = job->best_rows + (job->batch.begin + i) * job->k;
        merge_waiting(job, &job->prepared[i]);
        pthread_mutex_destroy(&best->lock);
        for (int64_t at = 0; at < job->k; at++) {
            const pe_entry none = entry_of(-__builtin_inff(), PE_NO_ROW);
            const pe_entry entry = at < best->count ? best->entries[at] : none;
            scores[at] = sign * key_of(entry), rows[at] = row_of(entry);
        }
    }
    return PE_DONE;
}
