"""Reads a float from text."""

from libc.math cimport isfinite, pow
from libc.stdint cimport int64_t, uint8_t, uint64_t

ctypedef const uint8_t *cursor

cdef extern from * nogil:
    """
    static const double powers_of_ten[] = {
        1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11,
        1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    """
    const double powers_of_ten[]

cdef enum:
    EXACT_POWERS = 23  # of ten, in a double
    MOST_DIGITS = 19  # that fit in 64 bits


cdef inline bint is_digit(uint8_t byte) noexcept nogil:
    return <unsigned>(byte - 48) < 10


cdef inline void read_long_mantissa(
    cursor at, cursor end, uint64_t *mantissa, int64_t *exponent
) noexcept nogil:
    """Keeps the first digits that are not zero."""
    cdef bint is_fraction = False
    mantissa[0] = exponent[0] = 0
    while at < end:
        if at[0] == b".":
            is_fraction = True
        elif mantissa[0] < 1000000000000000000ULL:
            mantissa[0] = mantissa[0] * 10 + (at[0] - 48)
            exponent[0] -= is_fraction
        else:
            exponent[0] += not is_fraction
        at += 1


cdef inline cursor read_number(cursor at, cursor end, float *value) noexcept nogil:
    """Returns where it ends, or NULL. strtod is several times slower, and heeds the locale."""
    cdef bint is_negative = at[0] == b"-", is_small
    cdef uint64_t mantissa = 0
    cdef int64_t exponent = 0, written = 0, digits
    at += is_negative | (at[0] == b"+")
    cdef cursor first = at, fraction
    while at < end and is_digit(at[0]):
        mantissa = mantissa * 10 + (at[0] - 48)
        at += 1
    digits = at - first
    if at < end and at[0] == b".":
        fraction = at = at + 1
        while at < end and is_digit(at[0]):
            mantissa = mantissa * 10 + (at[0] - 48)
            at += 1
        exponent = fraction - at
        digits -= exponent
    if not digits:
        return NULL
    if digits > MOST_DIGITS:
        read_long_mantissa(first, at, &mantissa, &exponent)
    if end - at > 1 and at[0] | 32 == b"e":
        is_small = at[1] == b"-"
        first = at = at + 1 + (is_small | (at[1] == b"+"))
        while at < end and is_digit(at[0]):
            written = min(written * 10 + (at[0] - 48), 1000000000)
            at += 1
        if at == first:
            return NULL
        exponent += -written if is_small else written
    cdef double size = <double>mantissa
    if -EXACT_POWERS < exponent <= 0:
        size /= powers_of_ten[-exponent]
    elif mantissa:
        size *= pow(10, <double>exponent)
    value[0] = <float>(size * (1 - 2 * is_negative))
    return at if isfinite(value[0]) else NULL
