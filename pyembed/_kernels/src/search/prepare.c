/* Checks a batch of queries and puts each into the forms that the loops read. */

#include "search/prepare.h"

#include "formats/floats.h"
#include "search/bounds.h"
#include "search/exact.h"
#include "simd/copy.h"

enum { SLAB = PE_MAX_STAGED_WIDTH, MOST_WEIGHT = 127 };

/* Columns in their own order, with room for zeros up to any step of a sieve. */
typedef struct {
    float of[SLAB + VEC_BYTES * MAX_PARTS];
} query_slab;

PE_INLINE void order_as_decoded(int parts, const float *from, int64_t count, float *to) {
    for (int64_t at = 0; at < count; at += parts * LANES) {
        PE_UNROLL for (int p = 0; p < parts; p++) {
            const ivec columns = columns_of_part(parts, p);
            PE_UNROLL for (int lane = 0; lane < LANES; lane++) to[at + p * LANES + lane] =
                from[at + columns[lane]];
        }
    }
}

/* Leaves the last columns in the slab: all of them, for a query that a sieve will take. */
static void read_query(const pe_search *job, int64_t number, query_slab *slab, float *values) {
    const pe_vector *queries = &job->queries;
    const int64_t dim = job->table.dim;
    const int parts = parts_of(job->table.format);
    const bool is_plain_float = queries->type == PE_F32 && queries->stride == sizeof(float);
    if (is_plain_float && parts == 1 && !job->sieve && dim) {
        vec_store(values + ((dim - 1) & -LANES), (vec){0});
        copy_bytes((uint8_t *)values, address_of(queries, number * dim), dim * sizeof(float));
        return;
    }
    for (int64_t column = 0; column < dim; column += SLAB) {
        const int64_t count = min64(SLAB, dim - column), at = number * dim + column;
        if (is_plain_float)
            memcpy(slab->of, address_of(queries, at), count * sizeof(float));
        else
            read_reals(queries, at, count, PE_F32, slab->of);
        memset(slab->of + count, 0, (-count & (VEC_BYTES * parts - 1)) * sizeof(float));
        if (parts == 1) order_as_decoded(1, slab->of, count, values + column);
        if (parts == 2) order_as_decoded(2, slab->of, count, values + column);
        if (parts == 4) order_as_decoded(4, slab->of, count, values + column);
    }
}

/* In float64, no square of a float32 overflows or underflows. */
static double length_of(const float *values, int64_t count) {
    double sums[4] = {0};
    for (int64_t at = 0; at < count; at += 4) {
        PE_UNROLL for (int i = 0; i < 4; i++) sums[i] += (double)values[at + i] * values[at + i];
    }
    return __builtin_sqrt((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static void multiply(float *values, int64_t count, double factor) {
    for (int64_t at = 0; at < count; at++) values[at] = values[at] * factor;
}

/* The smallest step that keeps every weight in a byte, and every sum of a run in 16 bits. */
static double least_step(const float *ordered, int num_steps, weight_layout layout, int most_code) {
    float largest = 0, largest_sum = 0;
    for (int at = 0; at < num_steps * layout.step_bytes; at++)
        largest = __builtin_fabsf(ordered[at]) > largest ? __builtin_fabsf(ordered[at]) : largest;
    for (int first = 0; layout.run && first < num_steps; first += layout.run) {
        for (int pair = 0; pair < layout.step_bytes; pair += 2) {
            float sum = 0, size = 0;
            for (int step = first; step < min64(first + layout.run, num_steps); step++) {
                const float *two = ordered + step * layout.step_bytes + pair;
                sum += two[0] + two[1], size += __builtin_fabsf(two[0]) + __builtin_fabsf(two[1]);
            }
            const float of_one_sign = (size + __builtin_fabsf(sum)) / 2;
            largest_sum = of_one_sign > largest_sum ? of_one_sign : largest_sum;
        }
    }
    /* Rounding adds up to a half to each of a run's weights. */
    const double most_sum = INT16_MAX / most_code - layout.run - 1;
    return max_nan((double)largest / MOST_WEIGHT, largest_sum / most_sum);
}

static void round_query(const pe_search *job, const query_slab *slab, query_slab *ordered,
                        pe_rounded *rounded) {
    const weight_layout layout = weight_layout_of(job->sieve, &job->table);
    const int parts = parts_of(job->table.format), codes = num_codes(job->table.format);
    const int columns = layout.step_bytes * parts;
    const int count = ceil_div(job->table.dim, columns) * columns;
    const double length = length_of(slab->of, count);
    if (!(length > LEAST_SIZE && length < MOST_SIZE)) {
        memset(rounded->weights, 0, count);
        *rounded = (pe_rounded){.weights = rounded->weights, .constant = __builtin_nanf("")};
        return;
    }
    float *next = ordered->of;
    for (int at = 0; at < count; at += columns)
        for (int p = 0; p < parts; p++)
            for (int i = 0; i < layout.step_bytes; i++) *next++ = slab->of[at + i * parts + p];
    const float step = least_step(ordered->of, count / layout.step_bytes, layout, codes - 1);
    const double inverse = 1.0 / step;
    double sum = 0, residue_sum = 0, residue_sizes = 0, residue_squares = 0;
    for (int at = 0; at < count; at++) {
        const double value = ordered->of[at];
        const int weight = (int)(value * inverse + 128.5) - 128;
        const double residue = value - (double)step * weight;
        rounded->weights[at] = weight;
        sum += value, residue_sum += residue;
        residue_sizes += __builtin_fabs(residue), residue_squares += residue * residue;
    }
    rounded->step = step;
    rounded->offset = residue_sum * (codes / 2);
    rounded->sum = sum;
    rounded->residue = needs_moments(job) ? __builtin_sqrt(residue_squares) : residue_sizes;
    rounded->length = length;
    rounded->constant =
        job->metric == PE_L2 ? length * length * (2.0 * rounding_margin(job->table.dim) - 1) : 0;
}

/* False if the query is not finite. */
static bool prepare_query(const pe_search *job, int64_t number, query_slab *slabs,
                          pe_query *query) {
    const int64_t width = decoded_vectors(&job->table);
    const vec *values = (const vec *)query->values;
    read_query(job, number, slabs, query->values);
    ivec is_finite = ~(ivec){0};
    for (int64_t v = 0; v < width; v++) is_finite &= vec_abs(values[v]) < __builtin_inff();
    if (lane_bits(~is_finite)) return false;
    if (is_scaled(job->table.format)) {
        vec sum = {0};
        for (int64_t v = 0; v < width; v++) sum += values[v];
        query->sum = vec_total(sum);
    }
    const double length = job->metric == PE_COSINE ? length_of(query->values, width * LANES) : 0;
    if (length) multiply(query->values, width * LANES, 1 / length);
    if (length && job->sieve) multiply(slabs->of, job->table.dim, 1 / length);
    if (job->sieve) round_query(job, slabs, slabs + 1, &query->rounded);
    return true;
}

static pe_outcome exclude_rows(const pe_search *job, int64_t first, pe_best *best) {
    memset(best->excluded, -1, best->num_slots * sizeof *best->excluded);
    for (int64_t at = first; at < first + best->num_slots / 2; at++) {
        const int64_t row = int_at(&job->excluded.ids, at);
        if (is_no_row(&job->excluded, row)) continue;
        if (row < 0 || row >= (job->table.slots ? job->num_ids : job->table.count))
            return (pe_outcome){PE_BAD_INDEX, at};
        *slot_for(best, row) = row;
    }
    return PE_DONE;
}

pe_outcome PE_VARIANT(prepare_queries)(const pe_search *job, pe_task task) {
    const span mine = share_of(job->batch.end - job->batch.begin, task);
    for (int64_t i = mine.begin; i < mine.end; i++) {
        const int64_t number = job->batch.begin + i;
        pe_query *query = job->prepared + i;
        if (!prepare_query(job, number, task.scratch, query))
            return (pe_outcome){PE_BAD_ROW, number};
        if (!job->k) continue;
        query->bar = job->within ? key_sign(job->metric) * job->within->thresholds[number]
                                 : -__builtin_inff();
        query->best.count = query->best.num_waiting = 0;
        pthread_mutex_init(&query->best.lock, NULL);
        pe_outcome outcome = PE_DONE;
        if (job->excluded.kind == PE_OWN_BAGS)
            outcome = exclude_rows(job, bag_begin(&job->excluded, number), &query->best);
        else if (i == 0)
            outcome = exclude_rows(job, 0, &query->best);
        if (outcome.status) return outcome;
    }
    return PE_DONE;
}
