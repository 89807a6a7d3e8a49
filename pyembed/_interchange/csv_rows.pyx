# cython: boundscheck=False, wraparound=False
"""Cuts CSV text between rows, and reads the rows that are plain. pyarrow reads all others."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memchr, memcpy

from .decimals cimport cursor, read_number

import numpy as np

cdef extern from * nogil:
    const uint64_t BYTES "0x0101010101010101ULL"
    int __builtin_ctzll(uint64_t)


cdef inline bint ends_line(uint8_t byte) noexcept nogil:
    return byte == b"\n" or byte == b"\r"


cdef inline cursor next_quote(cursor at, cursor end) noexcept nogil:
    cdef cursor found = <cursor>memchr(at, b'"', end - at)
    return found if found else end


def end_of_rows(const uint8_t[::1] data not None, uint8_t separator):
    """Where the last line that ends outside quotes does. A quote opens only a whole field."""
    cdef int64_t size = len(data)
    size -= size and data[size - 1] == b"\r"  # which may be the first half of a line end
    if not size:
        return 0
    cdef cursor start = &data[0], at = start, end = start + size, last = start, quote
    with nogil:
        while at < end:
            quote = next_quote(at, end)
            if memchr(at, b"\n", quote - at) or memchr(at, b"\r", quote - at):
                last = quote
            if quote == end:
                break
            at = quote + 1
            if quote == start or (quote - 1)[0] == separator or ends_line((quote - 1)[0]):
                at = next_quote(at, end)
                while end - at > 1 and at[1] == b'"':
                    at = next_quote(at + 2, end)
                at += at < end
        while last > start and not ends_line((last - 1)[0]):
            last -= 1
    return last - start


cdef inline uint64_t first_other(uint64_t digits) noexcept nogil:
    """The lowest bit of the first byte that is not from 0 to 9, or else 0."""
    cdef uint64_t others = (digits + 0x76 * BYTES | digits) & 0x80 * BYTES
    return (others & -others) >> 7


cdef inline uint64_t value_of(uint64_t digits) noexcept nogil:
    digits = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FFULL
    digits = (digits * 100 + (digits >> 16)) & 0x0000FFFF0000FFFFULL
    return (digits * 10000 + (digits >> 32)) & 0xFFFFFFFFULL


cdef inline cursor read_value(cursor at, cursor end, float *value) noexcept nogil:
    """As `read_number`. Most values are like -0.1234567, and need no branch on their length."""
    cdef bint is_negative = at[0] == b"-"
    cdef cursor first = at + is_negative
    if end - at < 20 or first[1] != b"." or <unsigned>(first[0] - 48) > 8:
        return read_number(at, end, value)
    cdef uint64_t[2] digits
    memcpy(digits, first + 2, 16)
    cdef uint64_t high = digits[0] ^ 0x30 * BYTES, low = digits[1] ^ 0x30 * BYTES
    cdef uint64_t high_end = first_other(high), is_long = -<uint64_t>(high_end == 0)
    cdef uint64_t low_end = first_other(low) & is_long | ~is_long & 1
    if not low_end:
        return read_number(at, end, value)
    first += 2 + (__builtin_ctzll(high_end | low_end & is_long) >> 3) + (is_long & 8)
    if first[0] | 32 == b"e":
        return read_number(at, end, value)
    # With 15 decimals this is below 2 ** 53, and so exact.
    cdef int64_t whole = (at[is_negative] - 48) * 100000000ULL + value_of(high & high_end - 1)
    whole = whole * 10000000 + value_of((low & low_end - 1) << 8)
    value[0] = <float>(whole / 1e15 * (1 - 2 * is_negative))
    return first


cdef inline cursor read_field(
    cursor at, cursor end, uint8_t separator, cursor *span
) noexcept nogil:
    """Returns where it ends, or NULL. `span` gets the ends of its text."""
    if at[0] == b'"':
        span[0], span[1] = at + 1, <cursor>memchr(at + 1, b'"', end - at - 1)
        return span[1] + 1 if span[1] else NULL
    span[0] = at
    while at < end and at[0] != separator and not ends_line(at[0]):
        at += 1
    span[1] = at
    return at


def read_plain_rows(const uint8_t[::1] data not None, uint8_t separator, places):
    """The floats of each row, and the start and the stop of each of its other fields.

    `places` has each field's place among the floats, or -1. The result is None unless every row
    has all its fields, its numbers are bare and finite, and no quote is doubled.
    """
    cdef int32_t[::1] place = np.array(places, np.int32)
    cdef int64_t width = len(place), dim = max(places) + 1, rows = 0, column, other
    if not len(data) or dim < 1 or sorted(p for p in places if p >= 0) != list(range(dim)):
        return None
    most = len(data) // (width + dim - 1) + 1  # pages that are not written cost nothing
    values, spans = np.empty((most, dim), np.float32), np.empty((most, width - dim, 2), np.int64)
    cdef float[:, ::1] floats = values
    cdef int64_t[:, :, ::1] others = spans
    cdef cursor start = &data[0], at = start, end = start + len(data)
    cdef cursor[2] span
    cdef bint is_last
    with nogil:
        while at and at < end:
            if ends_line(at[0]):
                at += 1
                continue
            other = 0
            for column in range(width):
                if at == end:
                    at = NULL
                elif place[column] >= 0:
                    at = read_value(at, end, &floats[rows, place[column]])
                else:
                    at = read_field(at, end, separator, span)
                    if at:
                        others[rows, other, 0] = span[0] - start
                        others[rows, other, 1] = span[1] - start
                    other += 1
                is_last = column == width - 1
                if not at or (at == end and is_last):
                    break
                if at == end or not (ends_line(at[0]) if is_last else at[0] == separator):
                    at = NULL
                    break
                at += 1
            rows += 1
    return (values[:rows], spans[:rows]) if at else None
