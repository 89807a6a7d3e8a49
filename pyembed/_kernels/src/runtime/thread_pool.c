#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* for affinity.h */
#endif
#include "runtime/thread_pool.h"

#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "runtime/affinity.h"
#include "runtime/subnormals.h"

enum {
    COST_PER_THREAD = 40000, /* less work than this does not repay waking a worker */
    COST_PER_TASK = 15000,
    TASKS_PER_THREAD = 16,
    SPIN_NANOSECONDS = 100000, /* short, because other libraries' threads want the cores too */
};

typedef struct {
    pthread_t thread;
    pthread_cond_t wake;
    atomic_bool asleep;
    affinity cores; /* its waker's to change while it is asleep, under the lock */
    void *scratch;
} worker;

static atomic_int num_threads = 1;

static struct {
    atomic_bool busy; /* one caller at a time owns the workers; the others work alone */
    int num_workers;
    pthread_mutex_t lock;
    pthread_cond_t finished;

    /* The owner waits for every task that was claimed, so these hold still for whoever has one. */
    pe_kernel *kernel;
    const void *job;
    fenv_t rounding;

    /* Helpers wanted, task count and next task, 16 bits each: one exchange claims a task. */
    _Alignas(64) _Atomic uint64_t ticket;
    _Alignas(64) atomic_int unfinished;
    atomic_int first_failed; /* the task whose outcome is kept; both change under the lock */
    pe_outcome outcome;
    worker workers[PE_MAX_THREADS - 1];
} pool;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t scratch_key;
static bool has_scratch_key;

void pe_set_num_threads(int count) { num_threads = count; }
int pe_get_num_threads(void) { return num_threads; }
bool pe_openmp_may_bind(void) { return openmp_may_bind(); }
void pe_add_process_core(int core) { add_process_core(core); }

/* Also runs in a forked child, which has none of the workers and may have inherited a held lock. */
static void reset_pool(void) {
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.finished, NULL);
    pool.num_workers = 0;
    pool.ticket = 0;
    pool.busy = false;
}

static void set_up(void) {
    reset_pool();
    has_scratch_key =
        pthread_key_create(&scratch_key, free) == 0 && pthread_atfork(NULL, NULL, reset_pool) == 0;
}

/* From the heap, since a caller's stack may be small. Pages that are never used cost nothing. */
static void *new_scratch(void) {
    void *scratch; /* aligned_alloc would need macOS 10.15 */
    return posix_memalign(&scratch, 4096, PE_SCRATCH_BYTES) ? NULL : scratch;
}

static void *callers_scratch(void) {
    pthread_once(&once, set_up);
    if (!has_scratch_key) return NULL;
    void *scratch = pthread_getspecific(scratch_key);
    if (scratch) return scratch;
    scratch = new_scratch();
    if (pthread_setspecific(scratch_key, scratch) == 0) return scratch;
    free(scratch);
    return NULL;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static bool keep_spinning(int64_t since) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
    return nanoseconds() - since < SPIN_NANOSECONDS;
}

enum { OWNER = -1 };

static bool has_task_for(uint64_t ticket, int helper) {
    return helper < (int)(ticket >> 32) && (uint16_t)ticket < (uint16_t)(ticket >> 16);
}

static void run_task(pe_task task) {
    if (task.index > pool.first_failed) return;
    const pe_outcome outcome = pool.kernel(pool.job, task);
    if (!outcome.status) return;
    pthread_mutex_lock(&pool.lock);
    if (task.index < pool.first_failed) {
        pool.first_failed = task.index;
        pool.outcome = outcome;
    }
    pthread_mutex_unlock(&pool.lock);
}

static void run_tasks(int helper, void *scratch) {
    uint64_t ticket = pool.ticket;
    while (has_task_for(ticket, helper)) {
        if (!atomic_compare_exchange_weak(&pool.ticket, &ticket, ticket + 1)) continue;
        /* The owner may have set a rounding mode; the result must not show who did the work. */
        if (helper != OWNER) fesetenv(&pool.rounding);
        run_task((pe_task){(uint16_t)ticket, (uint16_t)(ticket >> 16), scratch});
        if (--pool.unfinished == 0 && helper != OWNER) {
            pthread_mutex_lock(&pool.lock);
            pthread_cond_signal(&pool.finished);
            pthread_mutex_unlock(&pool.lock);
        }
        ticket = pool.ticket;
    }
}

static void *work(void *argument) {
    worker *self = argument;
    const int number = self - pool.workers;
    for (;;) {
        run_tasks(number, self->scratch);
        const int64_t since = nanoseconds();
        while (!has_task_for(pool.ticket, number) && keep_spinning(since)) {
        }
        if (has_task_for(pool.ticket, number)) continue;
        pthread_mutex_lock(&pool.lock);
        self->asleep = true;
        if (!has_task_for(pool.ticket, number)) pthread_cond_wait(&self->wake, &pool.lock);
        self->asleep = false;
        pthread_mutex_unlock(&pool.lock);
        regain_cores(&self->cores);
    }
    return NULL;
}

static bool start_worker(worker *self) {
    if (!self->scratch) self->scratch = new_scratch();
    if (!self->scratch) return false;
    pthread_cond_init(&self->wake, NULL);
    self->asleep = false;
    self->cores.narrowed = false;
    /* Signals are for the program's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bool started = pthread_create(&self->thread, NULL, work, self) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!started) return false;
    undo_openmp_binding(self->thread);
    pthread_detach(self->thread);
    return true;
}

static void wake_helpers(int helpers) {
    for (int number = 0; number < helpers; number++) {
        worker *helper = &pool.workers[number];
        if (!helper->asleep) continue;
        /* Holding the lock also ensures that the worker has begun to wait. */
        pthread_mutex_lock(&pool.lock);
        if (helper->asleep) keep_off_this_core(helper->thread, &helper->cores);
        pthread_mutex_unlock(&pool.lock);
        pthread_cond_signal(&helper->wake);
    }
}

static void wait_for_helpers(void) {
    const int64_t since = nanoseconds();
    while (pool.unfinished && keep_spinning(since)) {
    }
    if (!pool.unfinished) return;
    pthread_mutex_lock(&pool.lock);
    while (pool.unfinished) pthread_cond_wait(&pool.finished, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
}

static int at_most(double wanted, int limit) { return wanted < limit ? (int)wanted : limit; }

static pe_outcome run_on_threads(pe_kernel *kernel, const void *job, double cost) {
    void *scratch = callers_scratch();
    if (!scratch) return (pe_outcome){PE_NO_MEMORY, 0};
    const int threads = at_most(cost / COST_PER_THREAD, num_threads);
    if (threads < 2 || atomic_exchange(&pool.busy, true))
        return kernel(job, (pe_task){0, 1, scratch});

    /* A worker that cannot be started only makes the call slower. */
    while (pool.num_workers < threads - 1 && start_worker(&pool.workers[pool.num_workers]))
        pool.num_workers++;
    const int helpers = at_most(threads - 1, pool.num_workers);
    const int tasks = at_most(cost / COST_PER_TASK, threads * TASKS_PER_THREAD);
    pool.kernel = kernel;
    pool.job = job;
    fegetenv(&pool.rounding);
    pool.first_failed = tasks;
    pool.outcome = PE_DONE;
    pool.unfinished = tasks;
    pool.ticket = (uint64_t)helpers << 32 | (uint64_t)tasks << 16;
    wake_helpers(helpers);
    run_tasks(OWNER, scratch);
    wait_for_helpers();
    const pe_outcome outcome = pool.outcome;
    pool.busy = false;
    return outcome;
}

pe_outcome pe_run(pe_kernel *kernel, const void *job, double cost) {
    const uint64_t flushing = stop_flushing();
    const pe_outcome outcome = run_on_threads(kernel, job, cost);
    flush_again(flushing);
    return outcome;
}
