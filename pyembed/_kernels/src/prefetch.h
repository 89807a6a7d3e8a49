/* Asks for memory early. Keeping many cache lines in flight is what makes lookups fast. */
#ifndef PE_PREFETCH_H
#define PE_PREFETCH_H

#include "compiler.h"

enum {
    LINE = 64,
    CACHED_AHEAD = 8, /* rows, for a line that is in L2 already */
    WARM_AHEAD = 24,  /* rows of up to two lines, for a line in L3 */
    FAR_AHEAD = 64,   /* rows, for a line in memory */
    NEAR_AHEAD = 96,
    SHALLOW_AHEAD = 32,
    LINES_IN_FLIGHT = 288, /* wide rows are asked for later, to stay within this */
    BURST_ROWS = 32,
    MAX_AHEAD = 96,
    MOST_LINES = 16, /* of one row */
    INLINE_LINES = 5,
    RESULT_AHEAD = 1024, /* bytes */
};

_Static_assert(FAR_AHEAD + BURST_ROWS <= MAX_AHEAD && NEAR_AHEAD <= MAX_AHEAD, "stage more rows");

enum { FITS_L2 = 512 * 1024, STAYS_WARM = 4 * 1024 * 1024, FITS_L3 = 32 * 1024 * 1024 };

/* A far request stops at the L2 cache. A near one brings the line into L1. */
typedef enum { FAR, NEAR } reach;

/* On most processors, L2 keeps track of many more misses than L1 does. */
PE_INLINE reach reach_of(const pe_lookup *job) { return job->core == PE_DEEP_L1 ? NEAR : FAR; }

/* Whether a result of this size is written faster if its lines are asked for first. */
PE_INLINE bool should_ask_for_result(pe_core core, double bytes) {
    return core == PE_SHALLOW && bytes > FITS_L2;
}

/* Takes an integer because the address need not be valid. */
PE_INLINE void prefetch(reach to, uint64_t address) {
    if (to == FAR)
        __builtin_prefetch((const void *)(uintptr_t)address, 0, 2);
    else
        __builtin_prefetch((const void *)(uintptr_t)address, 0, 3);
}

/* GCC drops every call to a function that only prefetches, unless it is inlined or has this. */
PE_INLINE void keep_prefetches(void) { __asm__ volatile(""); }

/* How far to look ahead in memory when `bytes` of each row are wanted. */
PE_INLINE int rows_ahead(reach to, int64_t bytes) {
    const int lines = (int)min64(bytes / LINE + 1, MOST_LINES),
              most = to == FAR ? FAR_AHEAD : NEAR_AHEAD;
    return lines * most <= LINES_IN_FLIGHT ? most : LINES_IN_FLIGHT / lines;
}

/* Visits 0 to count - 1 from both ends in turn. Reading a row from start to end would set the
   hardware prefetching the lines after it, which wastes up to a quarter of the bandwidth. */
PE_INLINE int outside_in(int step, int count) { return step % 2 ? step / 2 : count - 1 - step / 2; }

/* One instruction that walked a whole row would wake the hardware's stride prefetcher, which
   then runs past the row's end. Long rows are left to it. */
PE_INLINE void prefetch_lines(reach to, uint64_t row, int64_t bytes, int first, int stop) {
    PE_UNROLL for (int line = first; line < stop; line++) {
        if (line * LINE >= bytes) break;
        prefetch(to, row + line * LINE);
    }
}

PE_NOINLINE void prefetch_later_lines(reach to, uint64_t row, int64_t bytes) {
    keep_prefetches();
    if (to == FAR)
        prefetch_lines(FAR, row, bytes, INLINE_LINES, MOST_LINES);
    else
        prefetch_lines(NEAR, row, bytes, INLINE_LINES, MOST_LINES);
}

PE_INLINE void prefetch_row(reach to, uint64_t row, int64_t bytes) {
    prefetch(to, row);
    prefetch(to, row + bytes - 1);
    prefetch_lines(to, row, bytes, 1, INLINE_LINES);
    if (bytes > INLINE_LINES * LINE) prefetch_later_lines(to, row, bytes);
}

#endif
