/* The variants in this build, whether this CPU and OS can run them, and how it is best fed. */
#ifndef PE_CPU_H
#define PE_CPU_H

#include "kernels.h"

/* Best first; NULL past the last. */
const pe_kernels *pe_variant(int rank);
bool pe_can_run(const pe_kernels *variant);

/* Whether the L1 cache can wait for a hundred lines or more at once, where most manage two dozen.
   It decides how lookups prefetch, and never changes a result. */
bool pe_has_deep_l1(void);

#endif
