/* Divides a lookup into shares of equal estimated work. */
#ifndef PE_PLAN_H
#define PE_PLAN_H

#include "numbers.h"
#include "prefetch.h"

/* Rough nanoseconds. They only balance tasks and decide whether threads will pay. */
PE_INLINE double row_cost(const pe_feature *feature) {
    const double mapping = feature->map.kind == PE_NO_MAP ? 0 : 3;
    return 2 + mapping + feature->rows.row_bytes / 32.0 + feature->rows.dim / 64.0;
}

PE_INLINE double result_cost(const pe_feature *feature) { return 2 + feature->rows.dim / 16.0; }

/* Where a bag starts, unchecked. Bags are numbered through all the features. */
PE_INLINE int64_t bag_start(const pe_lookup *job, int64_t bag) {
    if (!job->offsets.data) return bag * job->bag_size;
    return bag < job->offsets.count ? int_at(&job->offsets, bag) : job->ids.count;
}

PE_INLINE pe_residence residence_of(double table_bytes, double bytes_read) {
    if (table_bytes <= FITS_L2) return PE_IN_L2;
    if (table_bytes <= STAYS_WARM && table_bytes <= bytes_read) return PE_WARM;
    return table_bytes <= FITS_L3 ? PE_IN_L3 : PE_IN_MEMORY;
}

/* Fills `starts` and `residence`. A sequence writes a result for each id, a pooled lookup for each
 * bag. */
static inline pe_status plan_lookup(pe_lookup *job, bool pooled, pe_start *starts) {
    starts[0] = (pe_start){0, 0};
    const bool no_bags = job->batch == 0 || job->num_features == 0;
    if (no_bags && job->ids.count) return PE_BAD_OFFSETS;
    if (bag_start(job, 0) != 0) return PE_BAD_OFFSETS;
    double table_bytes = 0, bytes_read = 0;
    for (int64_t f = 0; f < job->num_features; f++) {
        table_bytes += (double)job->features[f].rows.count * job->features[f].rows.row_bytes;
        const int64_t end = bag_start(job, (f + 1) * job->batch);
        if (end < starts[f].position || end > job->ids.count) return PE_BAD_OFFSETS;
        const int64_t count = end - starts[f].position;
        bytes_read += (double)count * max64(job->features[f].rows.row_bytes, LINE);
        const double cost = count * row_cost(&job->features[f]) +
                            (pooled ? job->batch : count) * result_cost(&job->features[f]);
        starts[f + 1] = (pe_start){end, starts[f].cost + cost};
    }
    job->residence = residence_of(table_bytes, bytes_read);
    return starts[job->num_features].position == job->ids.count ? PE_OK : PE_BAD_OFFSETS;
}

/* The first bag of a task. Neighbours agree on their border, as both ask this function. */
static inline int64_t first_bag_of(const pe_lookup *job, int index, int count) {
    if (index == 0) return 0;
    int64_t low = 0, high = job->num_features * job->batch;
    if (index == count) return high;
    const double goal = job->starts[job->num_features].cost * index / count;
    while (low < high) {
        const int64_t bag = low + (high - low) / 2, f = bag / job->batch;
        const double ids_before = (double)bag_start(job, bag) - job->starts[f].position;
        const double cost = job->starts[f].cost + ids_before * row_cost(&job->features[f]) +
                            bag % job->batch * result_cost(&job->features[f]);
        if (cost < goal)
            low = bag + 1;
        else
            high = bag;
    }
    return low;
}

#endif
