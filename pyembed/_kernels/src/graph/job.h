/* The graph behind an Index, and the jobs that build and search it.

   The graph only proposes rows, which exact search then scores from the table. So no byte of a
   record or an edge is trusted: an edge is checked as it is read, and anything else that is stale
   or damaged costs only recall. For the same reason one thread may change the graph while any
   number search it. No job's result depends on the ISA or on the number of threads. */
#pragma once

#include "lookup/slots.h"

enum {
    PE_DEGREE = 48, /* edges that a node has room for */
    PE_LEVELS = 5,
    PE_LEVEL_BITS = 6, /* of every 64 nodes on a level, one is also on the next */
    PE_MAX_RECORD_BYTES = 8192,
    PE_MAX_NODES = 1 << 30,
    PE_MAX_BEAM = 8192,
    PE_MAX_ENTRIES = 64,
    PE_MAX_SEEDS = 256,
    PE_OFFERS = 4 * PE_DEGREE, /* the most that a job makes for one node */
};

#define PE_NO_NODE UINT32_MAX
#define PE_NO_OFFER UINT64_MAX

typedef enum { PE_BY_DOT, PE_BY_COSINE, PE_BY_L2 } pe_graph_metric;

/* The end of a record. Before it come the codes: byte i holds column i in its low half, and column
   i + the number of bytes in its high half. Code c stands for (2c - 15) * scale. */
typedef struct {
    float scale;
    float along;  /* the row's place on the axis, from the centre */
    float offset; /* the part of its score that no query changes */
    float length; /* as it decodes; above 0 only while the node is in the graph */
} pe_terms;

/* How a row becomes codes. It is multiplied by `factor`, and its part along the axis, which points
   to the table's mean, is kept exactly. The rest is padded with zeros, rotated and rounded. */
typedef struct {
    const float *axis;     /* of length 1 or 0, with a value for each column of codes */
    const uint32_t *signs; /* the rotation's random bits, for each byte of codes */
    double factor, centre, usual_bias;
    float slack; /* how many times nearer a neighbour must be, to make an edge needless */
    int64_t dim;
    pe_graph_metric metric;
} pe_frame;

typedef struct {
    pe_frame frame;
    uint8_t *records;
    int64_t count, record_bytes; /* a multiple of 64 */
    /* Node n has row n >> (level * PE_LEVEL_BITS) of each level that it is on. */
    uint32_t *edges[PE_LEVELS];
    const uint32_t *entries; /* where walks start, on level `top` */
    const uint32_t *seeds;   /* answers to queries far from them, which every walk also scores */
    int num_entries, num_seeds, top;
} pe_graph;

typedef enum {
    PE_ENCODE,  /* writes the nodes' records from `vectors` and `biases`, and adds to `drift` */
    PE_LINK,    /* finds each node's neighbours, and offers edges both ways */
    PE_UNLINK,  /* offers edges between each node's neighbours, and clears its own */
    PE_ACCEPT,  /* makes edges of sorted offers, and prunes the nodes that they overfill */
    PE_PROPOSE, /* finds the rows that may be among the best `k` for each of `vectors` */
} pe_graph_stage;

typedef struct {
    pe_graph graph;
    pe_graph_stage stage;
    int64_t count;         /* of nodes, queries or offers */
    const uint32_t *nodes; /* distinct and in range; to propose, NULL or one to hide from each */
    int level, beam;

    pe_vector vectors;   /* one after another */
    const float *biases; /* or NULL */
    /* For every node, its squared relative moves since it was linked; infinite until it is. */
    float *drift;
    /* An edge's start in the high half and its end in the low. A node's offers fill PE_OFFERS. */
    uint64_t *offers;

    int64_t first;  /* the number of the first query */
    int k;          /* at most `beam` */
    int64_t budget; /* a query that scores more nodes than this gets no proposals */
    int deepest; /* nor does one whose k-th wanted node is further down, but for those excluded */
    const uint8_t
        *allowed; /* NULL, or a bit for each of the table's rows or slots that is wanted */
    int64_t num_allowed;
    pe_rows table;                   /* only to find a node's bit */
    pe_vector excluded;              /* nodes that are not wanted */
    const int64_t *excluded_offsets; /* private and checked; without them, all queries share */
    int64_t *proposals;              /* with most_proposals for each query */
    int64_t *num_proposals;
} pe_graph_job;

PE_INLINE int64_t bytes_of_codes(const pe_graph *graph) {
    return graph->record_bytes - (int64_t)sizeof(pe_terms);
}

/* Below the rows that a filter leaves out, scores lie closer, and rounding reorders more of them.
 */
PE_INLINE int64_t most_proposals(const pe_graph_job *job) {
    return job->allowed || job->excluded.count ? 8 * job->beam + 64 : job->beam;
}

/* Rough nanoseconds, which only decide how many threads will pay. */
PE_INLINE double graph_cost(const pe_graph_job *job) {
    const double node = 2 + job->graph.record_bytes / 20.0;
    const double nodes = job->stage == PE_ENCODE   ? 100
                         : job->stage == PE_UNLINK ? 1000
                         : job->stage == PE_ACCEPT ? 50
                                                   : 500 + 30.0 * job->beam;
    return job->count > 1 ? job->count * nodes * node : 0;
}
