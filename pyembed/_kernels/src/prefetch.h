/* Asks for memory early. Keeping many cache lines in flight is what makes lookups fast. */
#ifndef PE_PREFETCH_H
#define PE_PREFETCH_H

#include "compiler.h"

enum { LINE = 64, MAX_AHEAD = 96, LINES_AHEAD = 192 };

/* Takes an integer because the address need not be valid. */
PE_INLINE void prefetch(uint64_t address) { __builtin_prefetch((const void *)(uintptr_t)address); }

/* How far to look ahead when `bytes` of each row are wanted. */
PE_INLINE int rows_ahead(int64_t bytes) {
    const int lines = (int)min64(bytes / LINE + 1, LINES_AHEAD / 4);
    return min64(MAX_AHEAD, LINES_AHEAD / lines);
}

/* One instruction that walked a whole row would wake the hardware's stride prefetcher, which
   then runs past the row's end. Long rows are left to it. */
PE_INLINE void prefetch_row(uint64_t row, int64_t bytes) {
    prefetch(row);
    prefetch(row + bytes - 1);
    PE_UNROLL for (int line = 1; line < 16; line++) {
        if (line * LINE >= bytes) break;
        prefetch(row + line * LINE);
    }
}

#endif
