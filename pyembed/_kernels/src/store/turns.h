/* Serves writers in the order in which they come, and keeps forks out of their way.

   The state is static, so a program includes this in one unit. */
#pragma once

#include <pthread.h>

#include "runtime/compiler.h"

/* Starts as zeros. */
typedef struct {
    uint64_t next, serving;
    unsigned forks; /* the tickets are void if the process has forked since */
} pe_queue;

typedef struct {
    pe_queue *queue;
    uint64_t number;
    unsigned forks;
} pe_ticket;

/* One of each for all tables, so that a fork can take them. Neither is held during any work. */
static pthread_mutex_t queues_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t pins_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turn_ended = PTHREAD_COND_INITIALIZER;
static int writes_under_way, forks_waiting;
static unsigned forks;

static void before_fork(void) {
    pthread_mutex_lock(&queues_mutex);
    forks_waiting++;
    while (writes_under_way) pthread_cond_wait(&turn_ended, &queues_mutex);
    pthread_mutex_lock(&pins_mutex);
}

static void in_parent(void) {
    forks_waiting--;
    pthread_mutex_unlock(&pins_mutex);
    pthread_cond_broadcast(&turn_ended);
    pthread_mutex_unlock(&queues_mutex);
}

static void in_child(void) {
    pthread_mutex_init(&queues_mutex, NULL);
    pthread_mutex_init(&pins_mutex, NULL);
    pthread_cond_init(&turn_ended, NULL);
    forks_waiting = 0;
    forks++;
}

/* Once, before any table is made. */
static inline bool pe_watch_forks(void) {
    return pthread_atfork(before_fork, in_parent, in_child) == 0;
}

/* Joins distinct queues at once, so that two callers stand in the same order in all of them.
   A fork waits for a write to end, so a write must never need Python's lock. */
static inline void pe_start_turn(pe_ticket *tickets, int64_t count, bool is_write) {
    pthread_mutex_lock(&queues_mutex);
    for (int64_t i = 0; i < count; i++) {
        pe_queue *queue = tickets[i].queue;
        if (queue->forks != forks) *queue = (pe_queue){.forks = forks};
        tickets[i] = (pe_ticket){queue, queue->next++, forks};
    }
    for (int64_t i = 0; i < count; i++)
        while (tickets[i].queue->serving != tickets[i].number)
            pthread_cond_wait(&turn_ended, &queues_mutex);
    while (is_write && forks_waiting) pthread_cond_wait(&turn_ended, &queues_mutex);
    writes_under_way += is_write;
    pthread_mutex_unlock(&queues_mutex);
}

static inline void pe_end_turn(const pe_ticket *tickets, int64_t count, bool is_write) {
    pthread_mutex_lock(&queues_mutex);
    for (int64_t i = 0; i < count; i++) tickets[i].queue->serving += tickets[i].forks == forks;
    writes_under_way -= is_write;
    pthread_cond_broadcast(&turn_ended);
    pthread_mutex_unlock(&queues_mutex);
}
