/* Keeps a thread that is being woken off its waker's core.

   In a virtual machine, Linux often takes an idle core for a busy one and queues the thread behind
   its waker, where it stays for milliseconds. The thread gets its own cores back once it runs. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#ifdef __linux__
#include <sched.h>

typedef struct {
    bool narrowed;
    cpu_set_t own_cores;
} affinity;

/* The kernel refuses an empty set, so a thread with no other core stays as it is. */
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

static inline void keep_off_this_core(pthread_t thread, affinity *a) { (void)thread, (void)a; }
static inline void regain_cores(affinity *a) { (void)a; }
#endif
