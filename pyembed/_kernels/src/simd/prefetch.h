/* Prefetches lines and rows. Keeping many cache lines in flight is what makes lookups fast. */
#pragma once

#include "runtime/compiler.h"

enum {
    LINE = 64,
    LINES_IN_FLIGHT = 288, /* wide rows are prefetched later, to stay within this */
    MOST_LINES = 16,       /* of one row */
    INLINE_LINES = 5,
    RESULT_DISTANCE = 1024, /* bytes */
};

typedef enum { TO_L2, TO_L1 } cache_level;

/* Takes an integer because the address need not be valid. */
PE_INLINE void prefetch(cache_level to, uint64_t address) {
    if (to == TO_L2)
        __builtin_prefetch((const void *)(uintptr_t)address, 0, 2);
    else
        __builtin_prefetch((const void *)(uintptr_t)address, 0, 3);
}

/* GCC drops every call to a function that only prefetches, unless it is inlined or has this. */
PE_INLINE void keep_prefetches(void) { __asm__ volatile(""); }

/* A distance in rows, shortened if `bytes` of each would put too many lines in flight. */
PE_INLINE int distance_for(int distance, int64_t bytes) {
    const int lines = (int)min64(bytes / LINE + 1, MOST_LINES);
    return lines * distance <= LINES_IN_FLIGHT ? distance : LINES_IN_FLIGHT / lines;
}

/* Visits 0 to count - 1 from both ends in turn. Reading a row from start to end would set the
   hardware prefetching the lines after it, which wastes up to a quarter of the bandwidth. */
PE_INLINE int outside_in(int step, int count) { return step % 2 ? step / 2 : count - 1 - step / 2; }

/* One instruction that walked a whole row would wake the hardware's stride prefetcher, which
   then runs past the row's end. Long rows are left to it. */
PE_INLINE void prefetch_lines(cache_level to, uint64_t row, int64_t bytes, int first, int stop) {
    PE_UNROLL for (int line = first; line < stop; line++) {
        if (line * LINE >= bytes) break;
        prefetch(to, row + line * LINE);
    }
}

PE_NOINLINE void prefetch_later_lines(cache_level to, uint64_t row, int64_t bytes) {
    keep_prefetches();
    if (to == TO_L2)
        prefetch_lines(TO_L2, row, bytes, INLINE_LINES, MOST_LINES);
    else
        prefetch_lines(TO_L1, row, bytes, INLINE_LINES, MOST_LINES);
}

PE_INLINE void prefetch_row(cache_level to, uint64_t row, int64_t bytes) {
    prefetch(to, row);
    prefetch(to, row + bytes - 1);
    prefetch_lines(to, row, bytes, 1, INLINE_LINES);
    if (bytes > INLINE_LINES * LINE) prefetch_later_lines(to, row, bytes);
}
