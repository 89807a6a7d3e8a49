#pragma once

#include "search/job.h"
#include "simd/isa.h"

/* A query that is not finite is a PE_BAD_ROW, and an excluded row out of range a PE_BAD_INDEX. */
pe_outcome PE_VARIANT(prepare_queries)(const pe_search *job, pe_task task);
