# cython: boundscheck=False, wraparound=False
"""Splits the text and binary records of word-vector files into words and floats, and finds
where the rows of quoted text end."""

from libc.math cimport isfinite, pow
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memchr, memcpy

ctypedef const uint8_t *cursor

cdef enum:
    EXACT_POWERS = 23  # of ten, in a double
    MOST_DIGITS = 19  # that fit in 64 bits
    LONGEST_REST = 128  # of a binary word, after a space
    ODD = 16  # wildness that few ordinary vectors have
    TAME = 24  # and that hardly any exceed

cdef double[EXACT_POWERS] POWERS = [float(10 ** n) for n in range(23)]


cdef inline bint is_blank(uint8_t byte) noexcept nogil:
    return byte == b" " or byte == b"\t" or byte == b"\r"


cdef inline bint is_digit(uint8_t byte) noexcept nogil:
    return <unsigned>(byte - 48) < 10


cdef void read_long_mantissa(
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
        size /= POWERS[-exponent]
    elif mantissa:
        size *= pow(10, <double>exponent)
    value[0] = <float>(size * (1 - 2 * is_negative))
    return at if isfinite(value[0]) and (at == end or is_blank(at[0])) else NULL


cdef bint read_vector(cursor at, cursor end, float *values, int64_t dim) noexcept nogil:
    cdef int64_t column
    for column in range(dim):
        while at < end and is_blank(at[0]):
            at += 1
        if at == end:
            return False
        at = read_number(at, end, values + column)
        if not at:
            return False
    return at == end


cdef cursor end_of_word(cursor line, cursor end, int64_t dim) noexcept nogil:
    """Where the blanks before the last `dim` fields start, or NULL if there are none."""
    cdef cursor vector = end
    for _ in range(dim):
        while end > line and not is_blank((end - 1)[0]):
            end -= 1
        if end == line:
            return NULL
        vector = end
        while end > line and is_blank((end - 1)[0]):
            end -= 1
    return end if end > line else vector - 1  # the word itself may be blank


cdef int wildness(cursor floats, int64_t count) noexcept nogil:
    """How many powers of two lie between 1 and the value that is farthest from it, but for 0."""
    cdef uint32_t bits
    cdef int most = 0, power
    cdef int64_t at
    for at in range(count):
        memcpy(&bits, floats + 4 * at, 4)
        if bits << 1:
            power = <int>(bits >> 23 & 255) - 127
            most = max(most, power, -power)
    return most


cdef bint continues_word(cursor vector, cursor end, int64_t dim) noexcept nogil:
    """Whether these bytes are the rest of a word with a space in it, and only then a vector.

    Floats that are read from the wrong byte have wild exponents.
    """
    cdef int64_t at, count
    cdef int later
    for at in range(min(LONGEST_REST, end - vector)):
        if vector[at] < 32:
            break
        count = min(dim, (end - vector - at - 1) // 4)
        if vector[at] == b" " and count >= min(dim, 8):
            later = wildness(vector + at + 1, count)
            if later <= TAME and wildness(vector, dim) > max(later + 4, ODD):
                return True
    return False


def end_of_rows(const uint8_t[::1] data not None, uint8_t separator):
    """Where the last line that ends outside quotes does. A quote opens only a whole field."""
    cdef int64_t at, end = 0, size = len(data)
    cdef bint is_quoted = False, may_open = True
    cdef uint8_t byte
    with nogil:
        for at in range(size):
            byte = data[at]
            if byte == b'"' and (is_quoted or may_open):
                is_quoted, may_open = not is_quoted, True  # or a doubled quote would end the field
            elif not is_quoted:
                may_open = byte == separator or byte == b"\n" or byte == b"\r"
                if byte == b"\n" or (byte == b"\r" and at + 1 < size):
                    end = at + 1
    return end


cdef class Records:
    """Room for a block of records, and what the last call found."""

    cdef float[:, ::1] values
    cdef uint8_t[::1] text
    cdef int64_t[::1] offsets, lines
    cdef readonly int64_t count  # of the records read
    cdef readonly int64_t used  # bytes of the data
    cdef public int64_t line  # the number of the next line, or of the next binary record
    cdef readonly bint has_failed  # at `line`, which starts at `used`

    def __cinit__(
        self, float[:, ::1] values not None, uint8_t[::1] text not None,
        int64_t[::1] offsets not None, int64_t[::1] lines not None,
    ):
        if not (0 < len(values) == len(lines) == len(offsets) - 1 and values.shape[1]):
            raise ValueError("the arrays do not hold the same number of records")
        self.values, self.text, self.offsets, self.lines = values, text, offsets, lines

    cdef int start(self, const uint8_t[::1] data) except -1:
        if len(data) > len(self.text):
            raise ValueError("there is too little room for the words")
        self.count = self.used = self.offsets[0] = self.has_failed = 0
        return 0

    cdef inline void keep(self, cursor word, cursor end) noexcept nogil:
        memcpy(&self.text[0] + self.offsets[self.count], word, end - word)
        self.offsets[self.count + 1] = self.offsets[self.count] + (end - word)
        self.lines[self.count] = self.line
        self.count += 1

    cdef bint read_line(self, cursor line, cursor end) noexcept nogil:
        cdef int64_t dim = self.values.shape[1]
        cdef float *values = &self.values[self.count, 0]
        while end > line and is_blank((end - 1)[0]):
            end -= 1
        if end == line:
            return True
        cdef cursor word_end = line
        while word_end < end and not is_blank(word_end[0]):
            word_end += 1
        if word_end == line or not read_vector(word_end, end, values, dim):
            word_end = end_of_word(line, end, dim)
            if not word_end or not read_vector(word_end, end, values, dim):
                return False
        self.keep(line, word_end)
        return True

    def read_text(self, const uint8_t[::1] data not None, uint8_t newline, bint is_last):
        """Reads whole lines until the block is full or one is wrong. Blank ones are skipped."""
        self.start(data)
        cdef int64_t size = len(data)
        cdef cursor line, end
        with nogil:
            while self.used < size and self.count < self.values.shape[0]:
                line = &data[self.used]
                end = <cursor>memchr(line, newline, size - self.used)
                if not end and not is_last:
                    break
                if not self.read_line(line, end if end else &data[0] + size):
                    self.has_failed = True
                    break
                self.used = end + 1 - &data[0] if end else size
                self.line += 1

    def read_binary(self, const uint8_t[::1] data not None):
        """Reads whole records: any newlines, a word, a space and the floats. It stops at a word
        that seems to have a space of its own."""
        self.start(data)
        cdef int64_t size = len(data), vector_bytes = 4 * self.values.shape[1]
        cdef cursor word, space
        with nogil:
            while self.used < size and self.count < self.values.shape[0]:
                word = &data[self.used]
                if word[0] == b"\n":
                    self.used += 1
                    continue
                space = <cursor>memchr(word, b" ", size - self.used)
                if not space or size - (space + 1 - &data[0]) < vector_bytes:
                    break
                if continues_word(space + 1, &data[0] + size, self.values.shape[1]):
                    self.has_failed = True
                    break
                memcpy(&self.values[self.count, 0], space + 1, vector_bytes)
                self.keep(word, space)
                self.used = space + 1 + vector_bytes - &data[0]
                self.line += 1
