/* The variants in this build, whether this CPU and OS can run them, and how it is best fed. */
#ifndef PE_CPU_H
#define PE_CPU_H

#include "kernels.h"

/* Best first; NULL past the last. */
const pe_kernels *pe_variant(int rank);
bool pe_can_run(const pe_kernels *variant);

pe_core pe_this_core(void);

#endif
