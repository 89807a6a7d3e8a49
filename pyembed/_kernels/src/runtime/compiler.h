/* What the kernels ask of GCC and Clang beyond standard C. */
#pragma once

#include <string.h>

#include "runtime/contract.h"

/* Literal arguments fold away in an inlined body: that is how one body is specialised. */
#define PE_INLINE static inline __attribute__((always_inline))
#define PE_NOINLINE static __attribute__((noinline, unused))
#define unlikely(x) __builtin_expect(!!(x), 0) /* to the letter as Cython defines it */

#ifdef __clang__
/* Without debug information, Clang 14 reports failures for kernels that it did unroll. */
#pragma clang diagnostic ignored "-Wpass-failed"
#define PE_UNROLL _Pragma("clang loop unroll(full)")
#else
#define PE_UNROLL _Pragma("GCC unroll 32")
#endif

/* Another thread may rewrite the caller's ids and offsets. These two stop the compiler from
   reading one again after it was checked. */
PE_INLINE int64_t pin(int64_t value) {
    __asm__ volatile("" : "+r"(value));
    return value;
}

PE_INLINE void pin_memory(void) { __asm__ volatile("" ::: "memory"); }

/* Makes the compiler forget how a value was computed. */
PE_INLINE int64_t opaque(int64_t value) {
    __asm__("" : "+r"(value));
    return value;
}

PE_INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
PE_INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
PE_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

typedef struct {
    int64_t begin, end;
} span;

/* A task's even share of `total` things. */
PE_INLINE span share_of(int64_t total, pe_task task) {
    if (task.count == 1) return (span){0, total};
    const int64_t each = total / task.count, extra = total % task.count;
    const int64_t begin = each * task.index + min64(task.index, extra);
    return (span){begin, begin + each + (task.index < extra)};
}
