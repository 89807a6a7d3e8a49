/* Arrays of zeros that take memory only where they are written, and give it back when freed. */
#pragma once

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/compiler.h"

#ifndef MAP_NORESERVE
#define MAP_NORESERVE 0
#endif

enum {
    LEAST_MAPPED_BYTES = 1 << 18, /* a process may have only some thousands of mappings */
    PRIVATE_PAGES = MAP_PRIVATE | MAP_NORESERVE,
};

typedef struct {
    void *start;
    size_t mapped; /* 0 if it came from the heap */
} pe_region;

/* On a cache line; NULL if there is no memory. */
static inline void *reserve_region(pe_region *region, size_t size, bool on_huge_pages) {
    if (size < LEAST_MAPPED_BYTES) {
        *region = (pe_region){calloc(1, size + 64), 0};
        return region->start ? (char *)region->start + (-(uintptr_t)region->start & 63) : NULL;
    }
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, PRIVATE_PAGES | MAP_ANON, -1, 0);
    *region = start == MAP_FAILED ? (pe_region){NULL, 0} : (pe_region){start, size};
#ifdef MADV_HUGEPAGE
    if (region->start && on_huge_pages) madvise(start, size, MADV_HUGEPAGE);
#else
    (void)on_huge_pages;
#endif
    return region->start;
}

static inline void release_region(pe_region region) {
    if (region.mapped)
        munmap(region.start, region.mapped);
    else
        free(region.start);
}

/* A region of `size` whose first `used` bytes are a file's, and stay shared with other processes.
 */
static inline void *reserve_over_file(pe_region *region, size_t size, int file, int64_t offset,
                                      size_t used) {
    const size_t skipped = offset % sysconf(_SC_PAGESIZE);
    char *start = reserve_region(region, max64(skipped + size, LEAST_MAPPED_BYTES), false);
    if (!start) return NULL;
    const void *mapped = mmap(start, skipped + used, PROT_READ | PROT_WRITE,
                              PRIVATE_PAGES | MAP_FIXED, file, offset - skipped);
    return mapped == MAP_FAILED ? NULL : start + skipped;
}
