/* Readers and writers on two live tables at once, for ThreadSanitizer. Every byte of a row is the
   same, unless the row is torn. */
#include "runtime/row_lock.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

enum { TABLES = 2, ROWS = 64, ROW_BYTES = 200, READERS = 3, ROUNDS = 300 };

static uint8_t tables[TABLES][ROWS][ROW_BYTES];
static pe_row_lock locks[TABLES];
static atomic_bool finished;

static void *read_all(void *unused) {
    while (!finished) {
        for (int t = 0; t < TABLES; t++) {
            unsigned ticket;
            if (!pe_try_reading(&locks[t], &ticket)) pe_wait_to_read(&locks[t], ticket);
        }
        for (int t = 0; t < TABLES; t++)
            for (int row = 0; row < ROWS; row++)
                if (memcmp(tables[t][row], tables[t][row] + 1, ROW_BYTES - 1)) abort();
        for (int t = 0; t < TABLES; t++) pe_stop_reading(&locks[t]);
        sched_yield();
    }
    return unused;
}

static void *update_one(void *number) {
    const intptr_t t = (intptr_t)number;
    uint8_t values[ROW_BYTES];
    int64_t rows[ROWS];
    for (int row = 0; row < ROWS; row++) rows[row] = row * 7 % ROWS;
    for (int round = 0; round < ROUNDS; round++) {
        memset(values, round, sizeof values);
        pe_update_rows(&locks[t], &(pe_row_update){(uint8_t *)tables[t], values, rows, ROWS,
                                                   ROW_BYTES, ROW_BYTES, 0});
    }
    return NULL;
}

int main(void) {
    pthread_t readers[READERS], writers[TABLES];
    for (int r = 0; r < READERS; r++) pthread_create(&readers[r], NULL, read_all, NULL);
    for (intptr_t t = 0; t < TABLES; t++) pthread_create(&writers[t], NULL, update_one, (void *)t);
    for (int t = 0; t < TABLES; t++) pthread_join(writers[t], NULL);
    for (int round = 0; round < ROUNDS / 10; round++) { /* as an optimiser's step does */
        pe_row_lock *both[] = {&locks[0], &locks[1]};
        pe_start_writing(both, TABLES);
        memset(tables, round, sizeof tables);
        pe_stop_writing(both, TABLES);
    }
    finished = true;
    for (int r = 0; r < READERS; r++) pthread_join(readers[r], NULL);
    puts("no row was torn");
}
