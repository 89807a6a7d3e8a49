/* Collects one ISA's kernels. Like the families' units, it is compiled once for each ISA. */
#include "runtime/kernels.h"
#include "simd/isa.h"

#define DECLARE(name) pe_kernel PE_VARIANT(name);
#define FILL_SLOT(name) .name = PE_VARIANT(name),

PE_EACH_KERNEL(DECLARE)

const pe_kernels PE_VARIANT(kernels) = {.isa = PE_ISA_NAME, PE_EACH_KERNEL(FILL_SLOT)};
