/* Many strings, read where they are. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const uint8_t *bytes;
    int64_t length;
} pe_string;

typedef struct {
    int64_t count;
    const pe_string *items; /* without them, the strings lie between offsets into `text` */
    const void *offsets;
    bool offsets_are_wide; /* int64, not int32 */
    const uint8_t *text;
    int64_t text_bytes;
    /* Or NULL. Those above are then `num_entries` strings, and these checked codes choose from
     * them. */
    const int32_t *codes;
    int64_t num_entries;
} pe_strings;

static inline uint64_t string_offset(const pe_strings *strings, int64_t at) {
    if (strings->offsets_are_wide)
        return __atomic_load_n((const int64_t *)strings->offsets + at, __ATOMIC_RELAXED);
    return __atomic_load_n((const int32_t *)strings->offsets + at, __ATOMIC_RELAXED);
}

/* Offsets may be damaged, or change: a string that would lie outside the text is empty. */
static inline pe_string string_at(const pe_strings *strings, int64_t at) {
    if (strings->codes) at = strings->codes[at];
    if (strings->items) return strings->items[at];
    const uint64_t begin = string_offset(strings, at), end = string_offset(strings, at + 1);
    if (__builtin_expect(begin > end || end > (uint64_t)strings->text_bytes, 0))
        return (pe_string){strings->text, 0};
    return (pe_string){strings->text + begin, (int64_t)(end - begin)};
}
