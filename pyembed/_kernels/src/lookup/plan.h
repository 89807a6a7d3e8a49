/* Checks where a lookup's segments start, and divides it into shares of equal estimated work. */
#pragma once

#include "lookup/job.h"
#include "runtime/numbers.h"
#include "simd/prefetch.h"

/* Rough nanoseconds. They only balance tasks and decide whether threads will pay. */
PE_INLINE double row_cost(const pe_feature *feature) {
    const double mapping = feature->map.kind == PE_NO_MAP ? 0 : 3;
    return 2 + mapping + feature->rows.row_bytes / 32.0 + feature->rows.dim / 64.0;
}

PE_INLINE double result_cost(const pe_segment *segment) {
    return (2 + segment->feature->rows.dim / 16.0) * segment->copies;
}

/* Where a bag starts, unchecked. Bags are numbered through all the segments. */
PE_INLINE int64_t bag_start(const pe_lookup *job, int64_t bag) {
    if (!job->offsets.data) return bag * job->bag_size;
    return bag < job->offsets.count ? int_at(&job->offsets, bag) : job->input.ids.count;
}

PE_INLINE pe_outcome bad_offset_of(const pe_lookup *job) {
    return bad_offset_in(&job->offsets, job->input.ids.count);
}

/* The usual layout, [feature][sample]. `segments` has room for one more than the features. */
static inline void segment_by_feature(pe_lookup *job, int64_t batch, pe_segment *segments) {
    for (int64_t f = 0; f <= job->num_features; f++)
        segments[f] =
            (pe_segment){.feature = job->features + f, .first_bag = f * batch, .copies = 1};
    job->input.segments = segments;
    job->input.num_segments = job->num_features;
}

/* Sets the segments' positions and costs, and the residence. A sequence writes a result for each
   id, a pooled lookup for each bag. */
static inline pe_outcome plan_lookup(pe_lookup *job, bool pooled) {
    pe_ids *input = &job->input;
    pe_segment *segment = input->segments, *const last = segment + input->num_segments;
    if ((last->first_bag == 0 && input->ids.count) || bag_start(job, 0) != 0)
        return bad_offset_of(job);
    double table_bytes = 0, bytes_read = 0;
    for (int64_t f = 0; f < job->num_features; f++)
        table_bytes += (double)job->features[f].rows.count * job->features[f].rows.row_bytes;
    for (segment->position = 0, segment->cost = 0; segment < last; segment++) {
        const int64_t end = bag_start(job, segment[1].first_bag);
        if (end < segment->position || end > input->ids.count) return bad_offset_of(job);
        const int64_t num_ids = end - segment->position;
        const int64_t num_results = pooled ? segment[1].first_bag - segment->first_bag : num_ids;
        bytes_read += (double)num_ids * max64(segment->feature->rows.row_bytes, LINE);
        segment[1].position = end;
        segment[1].cost = segment->cost + num_ids * row_cost(segment->feature) +
                          num_results * result_cost(segment);
    }
    input->residence = residence_of(input->tuning, table_bytes, bytes_read);
    return last->position == input->ids.count ? PE_DONE : bad_offset_of(job);
}

typedef struct {
    int64_t segment, bag;
} bag_place;

/* The first bag of a task. Neighbours agree on their border, as both ask this function. */
static inline bag_place first_bag_of(const pe_lookup *job, int index, int count) {
    const pe_segment *segments = job->input.segments;
    const int64_t num_segments = job->input.num_segments;
    if (index == 0) return (bag_place){0, 0};
    if (index == count) return (bag_place){num_segments, segments[num_segments].first_bag};
    const double goal = segments[num_segments].cost * index / count;
    int64_t number = 0;
    for (int64_t left = num_segments; left > 1; left -= left / 2)
        number += segments[number + left / 2].cost <= goal ? left / 2 : 0;
    const pe_segment *segment = segments + number;
    int64_t low = segment->first_bag, high = segment[1].first_bag;
    while (low < high) {
        const int64_t bag = low + (high - low) / 2;
        const double ids_before = (double)bag_start(job, bag) - segment->position;
        const double cost = segment->cost + ids_before * row_cost(segment->feature) +
                            (bag - segment->first_bag) * result_cost(segment);
        if (cost < goal)
            low = bag + 1;
        else
            high = bag;
    }
    return (bag_place){number, low};
}
