/* Which cores the workers run on. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

static inline bool openmp_may_bind(void) {
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
           getenv("KMP_AFFINITY");
}

#ifdef __linux__
#include <sched.h>

typedef struct {
    bool narrowed;
    cpu_set_t own_cores;
} affinity;

static cpu_set_t process_cores;

static inline void add_process_core(int core) { CPU_SET(core, &process_cores); }

/* A new thread inherits its starter's cores, and OpenMP may have left that thread only one. */
static inline void undo_openmp_binding(pthread_t thread) {
    if (openmp_may_bind()) pthread_setaffinity_np(thread, sizeof process_cores, &process_cores);
}

/* In a virtual machine, Linux often takes an idle core for a busy one and queues a woken thread
   behind its waker, where it stays for milliseconds. It regains its own cores once it runs.
   The kernel refuses an empty set, so a thread with no other core stays as it is. */
static inline void keep_off_this_core(pthread_t thread, affinity *a) {
    const int core = sched_getcpu();
    if (core < 0) return;
    if (!a->narrowed && pthread_getaffinity_np(thread, sizeof(cpu_set_t), &a->own_cores)) return;
    cpu_set_t others = a->own_cores;
    CPU_CLR(core, &others);
    a->narrowed |= pthread_setaffinity_np(thread, sizeof others, &others) == 0;
}

static inline void regain_cores(affinity *a) {
    if (a->narrowed) pthread_setaffinity_np(pthread_self(), sizeof(cpu_set_t), &a->own_cores);
    a->narrowed = false;
}
#else
typedef struct {
    bool narrowed;
} affinity;

static inline void add_process_core(int core) { (void)core; }
static inline void undo_openmp_binding(pthread_t thread) { (void)thread; }
static inline void keep_off_this_core(pthread_t thread, affinity *a) { (void)thread, (void)a; }
static inline void regain_cores(affinity *a) { (void)a; }
#endif
