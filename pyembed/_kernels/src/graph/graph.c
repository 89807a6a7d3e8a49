/* Runs a stage of a job, and picks the rows to propose from a finished beam. */

#include "graph/link.h"
#include "graph/walk.h"

/* A row is proposed if its key is within this many deviations of the k-th's. */
#define DOUBT 2.5f

/* False if there are too many. */
static bool read_exclusions(walker *w, int64_t number) {
    const pe_graph_job *job = w->job;
    const int64_t *offsets = job->excluded_offsets;
    const int64_t first = offsets ? offsets[number] : 0;
    const int64_t count = offsets ? offsets[number + 1] - first : job->excluded.count;
    if (count > 1 << (MOST_EXCLUDED_BITS - 1)) return false;
    w->num_excluded = count;
    w->excluded_bits = count ? 64 - __builtin_clzll(2 * count - 1) : 0;
    memset(w->excluded, 0xff, sizeof *w->excluded << w->excluded_bits);
    for (int64_t at = first; at < first + count; at++) {
        const int64_t node = int_at(&job->excluded, at);
        if (node >= 0 && node < job->graph.count) *exclusion_slot(w, node) = node;
    }
    return true;
}

/* The best k wanted nodes, and those that rounding may have put behind them. Each unwanted node
   before the k-th makes room for one more. If there is none, exact search must answer. */
static int64_t pick_proposals(const walker *w, float error, int64_t *proposals) {
    const pe_graph_job *job = w->job;
    const float doubt = DOUBT * DOUBT * error * error;
    float kth_key = 0, kth_scale = 0;
    int64_t count = 0, wanted = job->beam;
    for (int at = 0; at < w->count && count < wanted; at++) {
        const entry e = w->beam[at];
        wanted += (e.tag & UNWANTED) && count < job->k;
        if (e.tag & UNWANTED) continue;
        if (count == most_proposals(job)) return 0;
        const float scale = terms_of(&job->graph, node_of(e)).scale;
        if (count < job->k) kth_key = e.key, kth_scale = scale;
        const float behind = kth_key - e.key;
        proposals[count] = node_of(e);
        count += !(behind * behind > doubt * (scale * scale + kth_scale * kth_scale));
    }
    return count;
}

static void propose(const pe_graph_job *job, pe_task task) {
    const span mine = share_of(job->count, task);
    walker *w = task.scratch;
    bool can_exclude = false;
    w->job = job;
    for (int64_t i = mine.begin; i < mine.end; i++) {
        const int64_t number = job->first + i;
        if (i == mine.begin || job->excluded_offsets) can_exclude = read_exclusions(w, number);
        w->hidden = job->nodes ? job->nodes[number] : PE_NO_NODE;
        const float error = PE_VARIANT(probe_from_query)(job, number, &w->buffers, &w->query);
        const bool has_walked = can_exclude && error == error && PE_VARIANT(walk)(w);
        job->num_proposals[i] =
            has_walked ? pick_proposals(w, error, job->proposals + i * most_proposals(job)) : 0;
    }
}

pe_outcome PE_VARIANT(graph)(const void *untyped, pe_task task) {
    const pe_graph_job *job = untyped;
    switch (job->stage) {
    case PE_ENCODE: PE_VARIANT(encode_nodes)(job, task); break;
    case PE_LINK: PE_VARIANT(link_nodes)(job, task); break;
    case PE_UNLINK: PE_VARIANT(unlink_nodes)(job, task); break;
    case PE_ACCEPT: PE_VARIANT(accept_offers)(job, task); break;
    case PE_PROPOSE: propose(job, task);
    }
    return PE_DONE;
}
