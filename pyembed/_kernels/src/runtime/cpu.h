/* The variants in this build, whether this CPU and OS can run them, and its microarchitecture. */
#pragma once

#include "runtime/kernels.h"
#include "runtime/tuning.h"

/* Best first; NULL past the last. */
const pe_kernels *pe_variant(int rank);
bool pe_can_run(const pe_kernels *variant);

pe_microarchitecture pe_this_microarchitecture(void);
