/* Chooses edges. Jobs first make offers from a graph that holds still, and only then accept them,
   each node its own in order. So threads cannot change the result. */
#pragma once

#include "graph/codes.h"

void PE_VARIANT(link_nodes)(const pe_graph_job *job, pe_task task);
void PE_VARIANT(unlink_nodes)(const pe_graph_job *job, pe_task task);
void PE_VARIANT(accept_offers)(const pe_graph_job *job, pe_task task);
