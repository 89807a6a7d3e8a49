/* Checks a call's ids and gradient, and gives each id a key: its row, and the source of what it
   adds to that row's gradient. A skipped id gets the row after the last, which sorts to the end. */
#include "lookup/plan.h"
#include "simd/copy.h"
#include "update/job.h"
#include "update/row_reads.h"

typedef struct {
    id_walk walk;
    read_scratch read;
} route_scratch;

_Static_assert(sizeof(route_scratch) <= PE_SCRATCH_BYTES, "scratch is too small");

/* What stays the same while one segment is routed. Positions count from its first id. */
typedef struct {
    const pe_call *call;
    const pe_segment *segment;
    pe_route route;
    const pe_rows *table;
    int64_t *rows; /* the keys, while they are still row numbers */
    pe_source *sources;
    int source_bits;
    route_scratch *scratch;
} router;

typedef struct {
    int64_t number, first; /* both count from the segment's start */
    bag_rows ids;
    const uint8_t *gradient;
    int64_t divisor;
} bag;

PE_INLINE int64_t start_of(const pe_call *call, int64_t number) {
    return call->starts ? call->starts[number] : number * call->lookup.bag_size;
}

static void raise_to(uint32_t *shared, uint32_t bits) {
    uint32_t seen = __atomic_load_n(shared, __ATOMIC_RELAXED);
    while (seen < bits && !__atomic_compare_exchange_n(shared, &seen, bits, true, __ATOMIC_RELAXED,
                                                       __ATOMIC_RELAXED)) {
    }
}

static void measure_gradient(const pe_call *call, pe_task task) {
    const span mine = share_of(call->gradient_rows, task);
    uvec largest = {0};
    for (int64_t row = mine.begin; row < mine.end; row++)
        largest = largest_bits(call->gradient + row * call->gradient_stride, call->gradient_columns,
                               largest);
    raise_to(&call->backward->extremes->gradient, largest_lane(largest));
}

PE_INLINE int64_t count_for_mean(const bag_rows *ids) {
    int64_t count = 0;
    for (int64_t i = 0; i < ids->count; i++) count += ids->rows[i] >= 0 || is_pruned(ids->rows[i]);
    return max64(count, 1);
}

PE_INLINE double real_at(const pe_vector *numbers, int64_t at) {
    return numbers->data ? load_real(numbers->type, address_of(numbers, at)) : 1;
}

/* What the lookup multiplied a row by, but for the sample's weight. */
PE_INLINE double row_factor(const router *r, const bag *b, int64_t i) {
    const double factor = real_at(&r->call->lookup.row_weights, b->ids.rows[i]);
    return b->divisor > 1 ? factor / b->divisor : factor;
}

PE_INLINE double full_factor(const router *r, const bag *b, int64_t i) {
    const int64_t position = r->segment->position + b->first + i;
    return real_at(&r->call->lookup.weights, position) * row_factor(r, b, i);
}

PE_INLINE uint64_t key_of(const router *r, int64_t row, int64_t source) {
    const uint64_t skipped = r->table->count;
    return ((uint64_t)row < skipped ? (uint64_t)row : skipped) << r->source_bits |
           (r->route.first_source + source);
}

PE_NOINLINE void clip_row(float *row, int64_t dim, float clip) {
    for (int64_t c = 0; c < dim; c++)
        row[c] = row[c] > clip ? clip : row[c] < -clip ? -clip : row[c];
}

/* The bag's gradient, where the sums will read it. */
PE_INLINE const uint8_t *settle_gradient(const router *r, const bag *b) {
    if (!r->route.copies) return b->gradient;
    uint8_t *copy = r->route.copies + b->number * r->route.copy_bytes;
    const float clip = r->call->backward->rule.clip;
    copy_bytes(copy, b->gradient, 4 * r->table->dim);
    if (clip < __builtin_inff()) clip_row((float *)copy, r->table->dim, clip);
    return copy;
}

PE_INLINE void route_plain_bag(const router *r, const bag *b) {
    const float factor = b->divisor > 1 ? 1.0f / b->divisor : 1;
    r->sources[b->number] = (pe_source){settle_gradient(r, b), factor, 0};
    for (int64_t at = b->first; at < b->first + b->ids.count; at++)
        r->rows[at] = key_of(r, r->rows[at], b->number);
}

/* Returns the bits of the largest factor. */
static uint32_t route_each_id(const router *r, const bag *b) {
    const uint8_t *gradient = settle_gradient(r, b);
    const bool is_max = r->segment->feature->pooling == PE_MAX;
    if (is_max)
        find_winners(&b->ids, &r->scratch->read,
                     (uint32_t *)(gradient + winners_at(r->table->dim)));
    uint32_t largest = 0;
    for (int64_t i = 0, at = b->first; i < b->ids.count; i++, at++) {
        const float factor = r->rows[at] < 0 ? 0 : (float)full_factor(r, b, i);
        largest = max64(largest, LOAD_AS(uint32_t, &factor) & 0x7fffffff);
        r->sources[at] = (pe_source){gradient, factor, is_max ? i + 1 : 0};
        r->rows[at] = key_of(r, r->rows[at], at);
    }
    return largest;
}

/* In float64, which serves to check gradients, each id gets its own finished row. */
static void route_doubles(const router *r, const bag *b) {
    const int64_t dim = r->table->dim;
    const bool is_max = r->segment->feature->pooling == PE_MAX;
    double *own = (double *)r->route.copies + b->first * dim;
    for (int64_t i = 0; i < b->ids.count; i++) {
        const double factor = b->ids.rows[i] < 0 ? 0 : full_factor(r, b, i);
        for (int64_t c = 0; c < dim; c++)
            own[i * dim + c] = is_max ? 0 : factor * LOAD_AS(double, b->gradient + 8 * c);
    }
    for (int64_t c = 0; is_max && c < dim; c++) {
        const int64_t place = winner_of_column(&b->ids, c);
        if (place) own[(place - 1) * dim + c] = LOAD_AS(double, b->gradient + 8 * c);
    }
    for (int64_t i = 0, at = b->first; i < b->ids.count; i++, at++) {
        r->sources[at] = (pe_source){own + i * dim, 1, 0};
        r->rows[at] = key_of(r, r->rows[at], at);
    }
}

static void differentiate_weights(const router *r, const bag *b) {
    const pe_type type = r->call->backward->type;
    for (int64_t i = 0; i < b->ids.count; i++) {
        const uint8_t *row = row_of(&b->ids, i);
        const double value =
            row ? row_factor(r, b, i) *
                      dot_with_row(r->table, row, type, b->gradient, &r->scratch->read)
                : 0;
        const int64_t position = r->segment->position + b->first + i;
        if (type == PE_F64)
            ((double *)r->call->weights_gradient)[position] = value;
        else
            ((float *)r->call->weights_gradient)[position] = (float)value;
    }
}

/* Once the row numbers of these bags are in place. */
static void route_bags(const router *shared, span bags) {
    const router r = *shared;
    const pe_call call = *r.call;
    const pe_segment segment = *r.segment;
    const pe_type type = call.backward->type;
    const bool is_mean = segment.feature->pooling == PE_MEAN;
    const int64_t known = start_of(&call, bags.end) - segment.position;
    const uint8_t *gradients = call.gradient + segment.first_sample * call.gradient_stride +
                               segment.feature->column * size_of(type);
    uint32_t largest = 0;
    for (int64_t number = bags.begin; number < bags.end; number++) {
        const int64_t start = start_of(&call, number), first = start - segment.position;
        bag b = {.number = number - segment.first_bag, .first = first};
        b.ids =
            (bag_rows){r.table, r.rows + first, start_of(&call, number + 1) - start, known - first};
        b.gradient = gradients + b.number * call.gradient_stride;
        b.divisor = is_mean ? count_for_mean(&b.ids) : 1;
        if (r.route.copies)
            prefetch_row(TO_L1, (uintptr_t)b.gradient + 8 * call.gradient_stride, 4 * r.table->dim);
        if (!call.weights_gradient && !r.route.source_per_id) {
            route_plain_bag(&r, &b);
            continue;
        }
        const bag own = b; /* so that the plain bag stays in registers */
        if (call.weights_gradient)
            differentiate_weights(shared, &own);
        else if (type == PE_F64)
            route_doubles(shared, &own);
        else
            largest = max64(largest, route_each_id(shared, &own));
    }
    raise_to(&call.backward->extremes->factor, largest);
}

static pe_outcome route_segment(const router *r, span bags) {
    enum { BLOCK_BAGS = 128 };
    for (int64_t first = bags.begin; first < bags.end; first += BLOCK_BAGS) {
        const span block = {first, min64(first + BLOCK_BAGS, bags.end)};
        const int64_t end = start_of(r->call, block.end);
        for (int64_t at = start_of(r->call, first); at < end; at += BLOCK_ROWS) {
            const int64_t count = min64(BLOCK_ROWS, end - at);
            const row_address *rows;
            const pe_outcome outcome = walk_rows(&r->scratch->walk, at, count, &rows);
            if (outcome.status) return outcome;
            memcpy(r->rows + (at - r->segment->position), rows, count * sizeof *rows);
        }
        if (r->route.target >= 0 || r->call->weights_gradient) route_bags(r, block);
    }
    return PE_DONE;
}

pe_outcome PE_VARIANT(route)(const void *untyped, pe_task task) {
    const pe_call *call = untyped;
    const pe_backward *job = call->backward;
    const pe_lookup *lookup = &call->lookup;
    if (job->rule.method != PE_EMIT) measure_gradient(call, task);
    const bag_place first = first_bag_of(lookup, task.index, task.count);
    const int64_t stop = first_bag_of(lookup, task.index + 1, task.count).bag;
    if (first.bag >= stop) return PE_DONE;
    route_scratch *scratch = task.scratch;
    const span positions = {start_of(call, first.bag), start_of(call, stop)};
    start_walk(&scratch->walk, &lookup->input, first.segment, positions);
    for (int64_t f = first.segment; lookup->input.segments[f].first_bag < stop; f++) {
        const pe_segment *segment = lookup->input.segments + f;
        const pe_route *route = call->routes + f;
        const router r = {.call = call,
                          .segment = segment,
                          .route = *route,
                          .table = &call->features[f].rows,
                          .rows = (int64_t *)route->keys,
                          .sources = job->sources + route->first_source,
                          .source_bits = job->source_bits,
                          .scratch = scratch};
        const span bags = {max64(first.bag, segment->first_bag), min64(stop, segment[1].first_bag)};
        const pe_outcome outcome = route_segment(&r, bags);
        if (outcome.status) return outcome;
    }
    return PE_DONE;
}
