# cython: boundscheck=False, wraparound=False
"""Splits the text and binary records of word-vector files into words and floats."""

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memchr, memcpy

from .decimals cimport cursor, read_number

cdef enum:
    LONGEST_REST = 128  # of a binary word, after a space
    ODD = 16  # wildness that few ordinary vectors have
    TAME = 24  # and that hardly any exceed


cdef inline bint is_blank(uint8_t byte) noexcept nogil:
    return byte == b" " or byte == b"\t" or byte == b"\r"


cdef bint read_vector(cursor at, cursor end, float *values, int64_t dim) noexcept nogil:
    cdef int64_t column
    for column in range(dim):
        while at < end and is_blank(at[0]):
            at += 1
        if at == end:
            return False
        at = read_number(at, end, values + column)
        if not at or (at < end and not is_blank(at[0])):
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
