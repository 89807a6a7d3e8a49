/* The table of kernels that each ISA fills. A unit defines one as PE_VARIANT(name). */
#pragma once

#include "runtime/contract.h"

/* clang-format off */
#define PE_EACH_KERNEL(apply)                                                                      \
    apply(pooling)                                                                                 \
    apply(sequence)                                                                                \
    apply(search)                                                                                  \
    apply(graph)                                                                                   \
    apply(quantize)                                                                                \
    apply(cumsum)                                                                                  \
    apply(reorder)                                                                                 \
    apply(pad)                                                                                     \
    apply(bucketize)                                                                               \
    apply(gather)                                                                                  \
    apply(interact)                                                                                \
    apply(interact_backward)                                                                       \
    apply(route)                                                                                   \
    apply(sort)                                                                                    \
    apply(fold)                                                                                    \
    apply(update)
/* clang-format on */

#define PE_KERNEL_SLOT(name) pe_kernel *name;

typedef struct {
    const char *isa;
    PE_EACH_KERNEL(PE_KERNEL_SLOT)
} pe_kernels;
