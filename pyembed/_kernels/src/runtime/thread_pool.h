/* Runs a kernel on the calling thread and, when the job is large, on a pool of workers too. */
#pragma once

#include "runtime/contract.h"

enum { PE_MAX_THREADS = 1024 };

void pe_set_num_threads(int count);
/* Exported: threadpoolctl recognises the library by this symbol. */
__attribute__((visibility("default"))) int pe_get_num_threads(void);

/* Whether the environment asks OpenMP to bind threads. Workers then start on the cores that were
   added, before any job, and not on those of the thread that starts them. */
bool pe_openmp_may_bind(void);
void pe_add_process_core(int core);

/* `cost` is the job's estimated time in nanoseconds; 0 keeps it in one task. If several tasks fail,
   the outcome is that of the first, whichever thread ran it. */
pe_outcome pe_run(pe_kernel *kernel, const void *job, double cost);
