/* Keeps readers of a live table from seeing a row half written.

   Readers hold the lock for a whole call, and the one writer for moments. The writer first waits
   for a gap between calls, so that a long search delays it and not the other readers. Readers that
   meet it go in as soon as it is done, before it can come back. The state is static, so a program
   includes this in one unit. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#include "runtime/compiler.h"

/* Starts as zeros. */
typedef struct {
    atomic_int inside;
    atomic_uint openings; /* how often a writer has finished */
    int queued;
    bool wanted, closed;
    unsigned forks; /* the state is void if the process has forked since */
} pe_row_lock;

/* Times are in nanoseconds. */
enum {
    SPIN = 100000,       /* waking from sleep would add more to a short call than a write does */
    PATIENCE = 50000000, /* calls that overlap for this long are made to leave a gap */
    SHORTEST_TURN = 3000,
    WAIT_PER_TURN = 16, /* a writer that has waited long has long calls around it, and may stay */
    ROWS_AHEAD = 8,
};

/* One for all tables, so that a fork can take it. It is held for a few instructions at a time. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static int writers;
static unsigned forks;

static void before_fork(void) {
    pthread_mutex_lock(&mutex);
    while (writers) pthread_cond_wait(&changed, &mutex);
}

static void in_parent(void) { pthread_mutex_unlock(&mutex); }

static void in_child(void) {
    pthread_mutex_init(&mutex, NULL);
    pthread_cond_init(&changed, NULL);
    forks++;
}

static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

/* Takes the mutex. A child has none of the threads that held or awaited the lock. */
static void enter(pe_row_lock *lock) {
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&mutex);
    if (lock->forks == forks) return;
    lock->inside = lock->queued = 0;
    lock->wanted = lock->closed = false;
    lock->forks = forks;
}

static int64_t now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static bool keep_spinning(int64_t since) { return now(CLOCK_MONOTONIC) - since < SPIN; }

/* Never blocks. If false, the caller has a place in the queue and must wait with `ticket`. */
static bool pe_try_reading(pe_row_lock *lock, unsigned *ticket) {
    enter(lock);
    const bool is_open = !lock->closed;
    if (is_open)
        lock->inside++;
    else
        lock->queued++;
    *ticket = lock->openings;
    pthread_mutex_unlock(&mutex);
    return is_open;
}

static void pe_wait_to_read(pe_row_lock *lock, unsigned ticket) {
    for (int64_t since = now(CLOCK_MONOTONIC); lock->openings == ticket && keep_spinning(since);) {
    }
    if (lock->openings != ticket) return;
    pthread_mutex_lock(&mutex);
    while (lock->openings == ticket) pthread_cond_wait(&changed, &mutex);
    pthread_mutex_unlock(&mutex);
}

static void pe_stop_reading(pe_row_lock *lock) {
    enter(lock);
    if (lock->inside && --lock->inside == 0 && lock->wanted) {
        lock->closed = true;
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&mutex);
}

static void shut_out_readers(pe_row_lock *lock) {
    enter(lock);
    lock->wanted = true;
    if (lock->inside) {
        pthread_mutex_unlock(&mutex);
        for (int64_t since = now(CLOCK_MONOTONIC); lock->inside && keep_spinning(since);) {
        }
        const int64_t end = now(CLOCK_REALTIME) + PATIENCE;
        const struct timespec deadline = {end / 1000000000, end % 1000000000};
        pthread_mutex_lock(&mutex);
        while (lock->inside && pthread_cond_timedwait(&changed, &mutex, &deadline) == 0) {
        }
    }
    lock->closed = true;
    while (lock->inside) pthread_cond_wait(&changed, &mutex);
    pthread_mutex_unlock(&mutex);
}

/* Callers let only one writer at a time near a lock, and take several locks in order of address,
   as readers must too. A fork waits for the writer to stop. */
static void pe_start_writing(pe_row_lock *const *locks, int64_t count) {
    for (int64_t i = 0; i < count; i++) shut_out_readers(locks[i]);
    /* Only now: a fork holds Python's lock, which the readers awaited above may need to leave. */
    pthread_mutex_lock(&mutex);
    writers++;
    pthread_mutex_unlock(&mutex);
}

static void pe_stop_writing(pe_row_lock *const *locks, int64_t count) {
    pthread_mutex_lock(&mutex);
    writers--;
    for (int64_t i = 0; i < count; i++) {
        pe_row_lock *lock = locks[i];
        lock->inside += lock->queued;
        lock->queued = 0;
        lock->wanted = lock->closed = false;
        lock->openings++;
    }
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

/* Row `rows[i]` of the table, which has been checked, becomes row i of `values`. A negative
   number is passed over. */
typedef struct {
    uint8_t *table;
    const uint8_t *values;
    const int64_t *rows;
    int64_t count, row_bytes, table_stride, values_stride;
} pe_row_update;

static void write_row(const pe_row_update *update, int64_t i) {
    const int64_t later_row = max64(update->rows[min64(i + ROWS_AHEAD, update->count - 1)], 0);
    uint8_t *later = update->table + later_row * update->table_stride;
    __builtin_prefetch(later, 1);
    __builtin_prefetch(later + update->row_bytes - 1, 1);
    if (update->rows[i] < 0) return;
    memcpy(update->table + update->rows[i] * update->table_stride,
           update->values + i * update->values_stride, update->row_bytes);
}

/* Takes the lock for a few rows at a time. */
static void pe_update_rows(pe_row_lock *lock, const pe_row_update *update) {
    for (int64_t done = 0; done < update->count;) {
        const int64_t asked = now(CLOCK_MONOTONIC);
        pe_start_writing(&lock, 1);
        const int64_t start = now(CLOCK_MONOTONIC);
        const int64_t end = start + max64(SHORTEST_TURN, (start - asked) / WAIT_PER_TURN);
        do {
            const int64_t stop = min64(done + ROWS_AHEAD, update->count);
            for (; done < stop; done++) write_row(update, done);
        } while (done < update->count && now(CLOCK_MONOTONIC) < end);
        pe_stop_writing(&lock, 1);
    }
}
