#include "trial.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "runtime/cpu.h"
#include "runtime/numbers.h"
#include "runtime/thread_pool.h"

#define ENOUGH_FOR_THREADS 2e5

static _Noreturn void fail(const trial *t, const char *what, int64_t position) {
    printf("%s on %s, seed %d: %s at %lld\n", t->name, t->kernels->isa, (int)t->seed, what,
           (long long)position);
    exit(1);
}

/* SplitMix64, because rand() differs between C libraries. */
static uint64_t next_random(trial *t) {
    uint64_t mixed = t->random += 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9u;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebu;
    return mixed ^ mixed >> 31;
}

int64_t pick(trial *t, int64_t low, int64_t high) {
    return low + next_random(t) % (high - low + 1);
}
float uniform(trial *t) { return (next_random(t) >> 40) * 0x1p-23f - 1; }
bool spoils(trial *t) { return !t->settings && pick(t, 0, 7) == 0; }

static const char *given(const trial *t, const char *name) {
    const size_t length = strlen(name);
    for (char **word = t->settings; *word; word++)
        if (!strncmp(*word, name, length) && (*word)[length] == '=') return *word + length + 1;
    return NULL;
}

int64_t setting(trial *t, const char *name, int64_t low, int64_t high, int64_t usual) {
    if (!t->settings) return pick(t, low, high);
    const int64_t value = given(t, name) ? atoll(given(t, name)) : usual;
    printf("%s=%lld ", name, (long long)value);
    return value;
}

pe_format format_setting(trial *t) {
    if (!t->settings) return pick(t, 0, PE_NUM_FORMATS - 1);
    const char *name = given(t, "format") ? given(t, "format") : "int8";
    printf("format=%s ", name);
    for (pe_format format = 0; format < PE_NUM_FORMATS; format++)
        if (!strcmp(PE_FORMATS[format].name, name)) return format;
    fail(t, "no such format", 0);
}

void *allocate(trial *t, int64_t bytes) {
    const int64_t page = sysconf(_SC_PAGESIZE), usable = ceil_div(bytes, page) * page;
    uint8_t *start = mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || t->num_blocks == MOST_BLOCKS ||
        (usable && mprotect(start + page, usable, PROT_READ | PROT_WRITE)))
        fail(t, "no memory for a block", t->num_blocks);
    t->blocks[t->num_blocks].start = start;
    t->blocks[t->num_blocks++].size = usable + 2 * page;
#ifdef MADV_HUGEPAGE
    if (t->settings) madvise(start + page, usable, MADV_HUGEPAGE); /* as NumPy does */
#endif
    const bool at_the_end = !t->settings && pick(t, 0, 2);
    return memset(start + page + (at_the_end ? usable - bytes : 0), 0x3c, bytes);
}

static void run_once(trial *t, check *body, const pe_kernels *kernels, bool compares) {
    t->kernels = kernels;
    t->compares = compares;
    t->may_use_threads = compares && t->seed % 2;
    t->random = t->seed;
    t->num_blocks = t->num_results = 0;
    t->tuning = pe_tuning_for(pe_this_microarchitecture())->tuning;
    if (!t->settings) { /* so that small inputs take the ways of large ones */
        t->tuning = pe_tuning_for(pick(t, 0, PE_NUM_MICROARCHITECTURES - 1))->tuning;
        if (pick(t, 0, 1)) t->tuning.l2_bytes = t->tuning.l3_bytes = 0;
        if (pick(t, 0, 1)) t->tuning.warm_bytes = 0;
    }
    body(t);
    for (int b = 0; b < t->num_blocks; b++) munmap(t->blocks[b].start, t->blocks[b].size);
}

void run_trial(trial *t, check *body, const pe_kernels *tested) {
    if (!t->settings) run_once(t, body, t->portable, false);
    run_once(t, body, tested, !t->settings);
    for (int r = 0; r < t->num_results; r++) free(t->results[r]);
}

/* What portable C gave in this place; NULL if this is that run, or a benchmark. */
static const uint8_t *keep_or_recall(trial *t, const void *data, int64_t size) {
    if (t->settings) return NULL;
    if (t->compares) return t->results[t->num_results++];
    if (t->num_results == MOST_RESULTS || !(t->results[t->num_results] = malloc(size + 1)))
        fail(t, "no memory for a result", t->num_results);
    memcpy(t->results[t->num_results++], data, size);
    for (int64_t at = 0; at < size; at++)
        t->digest = (t->digest ^ ((const uint8_t *)data)[at]) * 0x100000001b3u;
    return NULL;
}

void expect_same_bytes(trial *t, const void *data, int64_t size) {
    const uint8_t *expected = keep_or_recall(t, data, size);
    for (int64_t at = 0; expected && at < size; at++)
        if (((const uint8_t *)data)[at] != expected[at]) fail(t, "another byte", at);
}

static double value_of(pe_type type, const uint8_t *from) {
    if (type == PE_F64) return LOAD_AS(double, from);
    if (type == PE_F32) return LOAD_AS(float, from);
    const uint32_t bits = LOAD_AS(uint16_t, from), widened = bits << 16;
    if (type == PE_BF16) return LOAD_AS(float, &widened);
    const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    const double size = exponent ? ldexp(1024 + mantissa, exponent - 25) : ldexp(mantissa, -24);
    return bits >> 15 ? -size : size;
}

void expect_close(trial *t, pe_type type, const void *data, int64_t count, double tolerance) {
    const int size = size_of(type);
    const double unit = type == PE_F16 ? 0x1p-10 : type == PE_BF16 ? 0x1p-7 : 0x1p-23;
    const uint8_t *expected = keep_or_recall(t, data, count * size);
    for (int64_t at = 0; expected && at < count; at++) {
        const double due = value_of(type, expected + at * size);
        const double found = value_of(type, (const uint8_t *)data + at * size);
        if (found != due && !(fabs(found - due) <= tolerance + unit * fabs(due)))
            fail(t, "another value", at);
    }
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void time_kernel(pe_kernel *kernel, const void *job, int64_t items) {
    double best = INFINITY;
    for (double first = seconds(), now = first; now < first + 0.3;) {
        const double start = now;
        pe_run(kernel, job, 0);
        now = seconds();
        best = fmin(best, now - start);
    }
    printf("-> %.1f us, %.2f ns an item\n", best * 1e6, best * 1e9 / max64(items, 1));
}

/* For tools/count_instructions.py, which subtracts one run of the program from another. */
static void repeat_kernel(pe_kernel *kernel, const void *job, int64_t items, int repeats) {
    for (int done = 0; done < repeats; done++) pe_run(kernel, job, 0);
    printf("-> %lld items\n", (long long)items);
}

bool run_kernel(trial *t, pe_kernel *kernel, const void *job, int64_t items) {
    const pe_outcome outcome = pe_run(kernel, job, t->may_use_threads ? ENOUGH_FOR_THREADS : 0);
    if (t->settings && given(t, "repeats"))
        repeat_kernel(kernel, job, items, atoi(given(t, "repeats")));
    else if (t->settings)
        time_kernel(kernel, job, items);
    const int64_t words[] = {outcome.status, outcome.position};
    const uint8_t *expected = keep_or_recall(t, words, sizeof words);
    if (expected && memcmp(expected, words, sizeof words)) fail(t, "another outcome", words[1]);
    return outcome.status == PE_OK;
}
