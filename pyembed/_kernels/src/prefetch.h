/* Asks for memory early. Keeping many cache lines in flight is what makes lookups fast. */
#ifndef PE_PREFETCH_H
#define PE_PREFETCH_H

#include "compiler.h"

enum {
    LINE = 64,
    NEAR_AHEAD = 6,  /* rows */
    FAR_AHEAD = 64,  /* rows, unless they are wide */
    FAR_LINES = 256, /* the limit for wide rows */
    BURST_ROWS = 32,
    MAX_AHEAD = FAR_AHEAD + BURST_ROWS,
};

/* A far request stops at the L2 cache, which keeps track of many more misses than L1 does.
   A near one brings the line the rest of the way. */
typedef enum { FAR, NEAR } reach;

/* Takes an integer because the address need not be valid. */
PE_INLINE void prefetch(reach to, uint64_t address) {
    if (to == FAR)
        __builtin_prefetch((const void *)(uintptr_t)address, 0, 2);
    else
        __builtin_prefetch((const void *)(uintptr_t)address, 0, 3);
}

/* How far to look ahead when `bytes` of each row are wanted. */
PE_INLINE int rows_ahead(int64_t bytes) {
    const int lines = (int)min64(bytes / LINE + 1, 16);
    return lines * FAR_AHEAD <= FAR_LINES ? FAR_AHEAD : FAR_LINES / lines;
}

/* One instruction that walked a whole row would wake the hardware's stride prefetcher, which
   then runs past the row's end. Long rows are left to it. */
PE_INLINE void prefetch_row(reach to, uint64_t row, int64_t bytes) {
    prefetch(to, row);
    prefetch(to, row + bytes - 1);
    PE_UNROLL for (int line = 1; line < 16; line++) {
        if (line * LINE >= bytes) break;
        prefetch(to, row + line * LINE);
    }
}

#endif
