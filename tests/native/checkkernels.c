/* Checks every kernel of every ISA against portable C, or times one, with no Python.

   checkkernels [--isa ISA] [--trials N] [--callers N] [KERNEL]
   checkkernels [--isa ISA] --bench KERNEL [NAME=VALUE ...]

   Each line ends with a digest of portable C's results, which no processor should change. Several
   callers share the thread pool, for ThreadSanitizer. A benchmark prints the names that it takes.
 */
#include <getopt.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/cpu.h"
#include "runtime/thread_pool.h"
#include "trial.h"

enum { MOST_CALLERS = 8, THREADS = 3 };

#define LIST_CHECK(kernel) {#kernel, check_##kernel},

static const struct {
    const char *name;
    check *body;
} checks[] = {PE_EACH_KERNEL(LIST_CHECK)};

typedef struct {
    const char *isa, *kernel;
    int trials, callers;
    char **settings;
} options;

/* One thread's share of the seeds. */
typedef struct {
    trial t;
    check *body;
    const pe_kernels *tested;
    int first, stop, step;
} caller;

static void *run_trials(void *untyped) {
    caller *c = untyped;
    for (int seed = c->first; seed < c->stop; seed += c->step) {
        c->t.seed = seed;
        run_trial(&c->t, c->body, c->tested);
    }
    return NULL;
}

static const pe_kernels *portable_variant(void) {
    int rank = 0;
    while (pe_variant(rank + 1)) rank++;
    return pe_variant(rank);
}

static void run_check(const options *o, int number, const pe_kernels *tested) {
    caller callers[MOST_CALLERS];
    pthread_t threads[MOST_CALLERS];
    uint64_t digest = 0;
    printf("%s %s ", tested->isa, checks[number].name);
    fflush(stdout); /* a stray access ends the process */
    for (int c = 0; c < o->callers; c++) {
        const trial t = {
            .portable = portable_variant(), .name = checks[number].name, .settings = o->settings};
        callers[c] = (caller){t, checks[number].body, tested, c, o->trials, o->callers};
        if (pthread_create(&threads[c], NULL, run_trials, &callers[c])) abort();
    }
    for (int c = 0; c < o->callers; c++) {
        pthread_join(threads[c], NULL);
        digest ^= callers[c].t.digest;
    }
    if (!o->settings) printf("passed %016llx\n", (unsigned long long)digest);
}

static options read_options(int count, char **words) {
    static const struct option known[] = {
        {"isa", required_argument, NULL, 'i'},
        {"trials", required_argument, NULL, 't'},
        {"callers", required_argument, NULL, 'c'},
        {"bench", no_argument, NULL, 'b'},
        {0},
    };
    options o = {.trials = 1000, .callers = 1};
    bool bench = false;
    for (int letter; (letter = getopt_long(count, words, "", known, NULL)) != -1;) {
        if (letter == '?') exit(2);
        if (letter == 'i') o.isa = optarg;
        if (letter == 't') o.trials = atoi(optarg);
        if (letter == 'c') o.callers = max64(1, min64(atoi(optarg), MOST_CALLERS));
        bench |= letter == 'b';
    }
    if (optind < count) o.kernel = words[optind++];
    if (bench) o.settings = words + optind, o.trials = o.callers = 1;
    return o;
}

static bool is_chosen(const char *choice, const char *name) {
    return !choice || !strcmp(choice, name);
}

int main(int count, char **words) {
    const options o = read_options(count, words);
    int matches = 0;
    pe_set_num_threads(THREADS);
    for (int rank = 0; pe_variant(rank); rank++) {
        const pe_kernels *variant = pe_variant(rank);
        if (!is_chosen(o.isa, variant->isa)) continue;
        for (size_t number = 0; number < sizeof checks / sizeof *checks; number++) {
            if (!is_chosen(o.kernel, checks[number].name)) continue;
            matches++;
            if (pe_can_run(variant))
                run_check(&o, number, variant);
            else
                printf("%s %s skipped: this machine cannot run it\n", variant->isa,
                       checks[number].name);
        }
    }
    if (!matches) fprintf(stderr, "no such ISA or kernel in this build\n");
    return matches ? 0 : 2;
}
