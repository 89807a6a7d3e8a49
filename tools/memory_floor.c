/* The least that a lookup can cost: touch each line of each row, and compute nothing. */
#include <stdint.h>

enum { LINE = 64, UNROLLED_LINES = 16 };

static inline __attribute__((always_inline)) uint64_t touch(int stop_at_l2, const uint8_t *row,
                                                            const uint8_t *later, int64_t at) {
    if (stop_at_l2)
        __builtin_prefetch(later + at, 0, 2);
    else
        __builtin_prefetch(later + at, 0, 3);
    return row[at];
}

static inline __attribute__((always_inline)) uint64_t touch_all(int stop_at_l2,
                                                                const uint8_t *table, int64_t width,
                                                                const int64_t *ids, int64_t count,
                                                                int64_t ahead) {
    uint64_t total = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint8_t *row = table + ids[i] * width;
        const uint8_t *later = i + ahead < count ? table + ids[i + ahead] * width : row;
        total += touch(stop_at_l2, row, later, width - 1);
#pragma GCC unroll 16
        for (int line = 0; line < UNROLLED_LINES; line++) {
            if (line * LINE >= width) break;
            total += touch(stop_at_l2, row, later, line * LINE);
        }
        for (int64_t at = UNROLLED_LINES * LINE; at < width; at += LINE) total += row[at];
    }
    return total;
}

uint64_t touch_rows(int64_t stop_at_l2, const uint8_t *table, int64_t width, const int64_t *ids,
                    int64_t count, int64_t ahead) {
    return stop_at_l2 ? touch_all(1, table, width, ids, count, ahead)
                      : touch_all(0, table, width, ids, count, ahead);
}
