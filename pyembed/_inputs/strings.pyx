"""Many strings without a Python object for each: where their UTF-8 bytes lie, checked once."""

cimport numpy as cnp
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

from .._kernels.buffers cimport allocate

import numpy as np

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64), UINT8 = np.dtype(np.uint8)
cdef int64_t VIEW_BYTES = 16, INLINE_BYTES = 12

ctypedef fused offset_t:
    int32_t
    int64_t


cdef class Strings:
    """Indexed like a 1-D array. It keeps alive whatever owns the bytes."""

    def __len__(self):
        return self.native.count

    def __getitem__(self, where):
        if isinstance(where, (int, np.integer)):
            return decode(string_at(&self.native, range(self.native.count)[where]))
        if not cnp.PyArray_Check(where) or where.ndim != 1:
            raise TypeError("strings are chosen by an integer or a 1-D array")
        chosen = np.flatnonzero(where) if where.dtype == bool else where
        if self.native.codes == NULL and self.native.count < len(chosen) < 2 ** 31:
            return coded(self, chosen)
        return wrap(self.listed().take(chosen, axis=0), self)

    @staticmethod
    def concatenate(list parts):
        return wrap(np.concatenate([(<Strings?>part).listed() for part in parts]), list(parts))

    def pack(self):
        """A copy of the text, and the offsets of the strings in it."""
        cdef int64_t i, count = self.native.count
        cdef cnp.ndarray listed = self.listed(), offsets = allocate((count + 1,), INT64)
        cdef const pe_string *items = <const pe_string *>listed.data
        cdef int64_t *at = <int64_t *>offsets.data
        with nogil:
            at[0] = 0
            for i in range(count):
                at[i + 1] = at[i] + items[i].length
        cdef cnp.ndarray text = allocate((at[count],), UINT8)
        with nogil:
            for i in range(count):
                memcpy(text.data + at[i], items[i].bytes, items[i].length)
        return text, offsets

    cdef cnp.ndarray listed(self):
        """A pe_string for each, as a row of two integers."""
        if self.items is not None:
            return self.items
        cdef cnp.ndarray items = allocate((self.native.count, 2), INT64)
        cdef int64_t i
        with nogil:
            for i in range(self.native.count):
                (<pe_string *>items.data)[i] = string_at(&self.native, i)
        return items


cdef Strings wrap(cnp.ndarray items, owner):
    cdef Strings strings = Strings.__new__(Strings)
    strings.items, strings.owner = items, owner
    strings.native.items, strings.native.count = <const pe_string *>items.data, items.shape[0]
    return strings


cdef Strings coded(Strings entries, cnp.ndarray chosen):
    """Strings that repeat, as a categorical column's do, so that each need be looked up once."""
    cdef cnp.ndarray codes = chosen.astype(np.int32, casting="same_kind")
    if not 0 <= codes.min() <= codes.max() < entries.native.count:
        raise IndexError(f"a position lies outside {entries.native.count} strings")
    cdef Strings strings = Strings.__new__(Strings)
    strings.native, strings.owner = entries.native, (entries, codes)
    strings.native.codes, strings.native.num_entries = <int32_t *>codes.data, entries.native.count
    strings.native.count = codes.shape[0]
    return strings


cdef str decode(pe_string string):
    return PyUnicode_DecodeUTF8(<const char *>string.bytes, string.length, "surrogatepass")


cdef int64_t count_sound(const offset_t *offsets, int64_t count, int64_t size) noexcept nogil:
    """How many strings lie in a text of `size` bytes before the first that does not."""
    cdef int64_t i
    for i in range(count):
        if not 0 <= offsets[i] <= offsets[i + 1] <= size:
            return i
    return count


cpdef Strings between_offsets(cnp.ndarray text, cnp.ndarray offsets, str name):
    """`text` is bytes, and `offsets` has one more entry than there are strings."""
    if text.descr.type_num != cnp.NPY_UINT8 or not cnp.PyArray_IS_C_CONTIGUOUS(text):
        raise TypeError(f"the text of {name} must be contiguous bytes")
    if offsets.ndim != 1 or not offsets.shape[0]:
        raise ValueError(f"the offsets of {name} must have 1 dimension and an entry")
    cdef bint narrow = offsets.descr.type_num == cnp.NPY_INT32
    offsets = cnp.PyArray_FROM_OTF(
        offsets, cnp.NPY_INT32 if narrow else cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY
    )
    cdef int64_t sound, size = cnp.PyArray_SIZE(text), count = offsets.shape[0] - 1
    with nogil:
        if narrow:
            sound = count_sound(<int32_t *>offsets.data, count, size)
        else:
            sound = count_sound(<int64_t *>offsets.data, count, size)
    if sound < count:
        raise ValueError(f"{name} is damaged: string {sound} lies outside its text")
    return in_text(text, offsets, count)


cdef Strings in_text(cnp.ndarray text, cnp.ndarray offsets, int64_t count):
    """The first `count` strings, between contiguous offsets that are known to be sound."""
    cdef Strings strings = Strings.__new__(Strings)
    strings.owner = text, offsets
    strings.native = pe_strings(
        count=count, text_bytes=cnp.PyArray_SIZE(text), items=NULL, offsets=offsets.data,
        offsets_are_wide=cnp.PyArray_ITEMSIZE(offsets) == 8, text=<uint8_t *>text.data,
        codes=NULL, num_entries=0,
    )
    return strings


cdef inline int64_t put_utf8(uint32_t code, uint8_t *to) noexcept nogil:
    """Returns the number of bytes, and only counts them if `to` is NULL."""
    cdef int64_t at, size = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    if to:
        for at in range(size - 1, 0, -1):
            to[at], code = 0x80 | (code & 0x3F), code >> 6
        to[0] = code | (0xFF00 >> size if size > 1 else 0)
    return size


def from_unicode(cnp.ndarray array not None, str name):
    """The strings of a NumPy array of kind "U", flat. As in NumPy, trailing NULs are padding."""
    array = np.array(array, array.dtype.newbyteorder("="), order="C")  # private: it is read twice
    cdef int64_t i, at, length, size = 0
    cdef int64_t count = cnp.PyArray_SIZE(array), width = cnp.PyArray_ITEMSIZE(array) // 4
    cdef cnp.ndarray offsets = allocate((count + 1,), INT64), text = None
    cdef const uint32_t *codes
    cdef uint8_t *start = NULL
    for _ in "counting", "writing":
        with nogil:
            size = (<int64_t *>offsets.data)[0] = 0
            for i in range(count):
                codes, length = <const uint32_t *>array.data + i * width, width
                while length and not codes[length - 1]:
                    length -= 1
                for at in range(length):
                    size += put_utf8(codes[at], start + size if start else NULL)
                (<int64_t *>offsets.data)[i + 1] = size
        if text is None:
            text = allocate((size,), UINT8)
            start = <uint8_t *>text.data
    return between_offsets(text, offsets, name)


cdef Strings from_views(
    const uint8_t *views, int64_t count, cnp.ndarray nulls, const void **buffers,
    const int64_t *sizes, int64_t num_buffers, owner, str name,
):
    """Arrow's views hold a length, then the bytes or else a prefix, a buffer and an offset."""
    cdef Strings strings = wrap(allocate((count, 2), INT64), owner)
    cdef pe_string *items = <pe_string *>strings.native.items
    cdef const char *is_null = NULL if nulls is None else nulls.data
    cdef int32_t[4] view
    cdef int64_t i, length, buffer, start, damaged = -1
    with nogil:
        for i in range(count):
            memcpy(view, views + i * VIEW_BYTES, VIEW_BYTES)
            length, buffer, start = 0 if is_null and is_null[i] else view[0], view[2], view[3]
            if 0 <= length <= INLINE_BYTES:
                items[i] = pe_string(views + i * VIEW_BYTES + 4, length)
            elif length > 0 and 0 <= buffer < num_buffers and 0 <= start <= sizes[buffer] - length:
                items[i] = pe_string(<const uint8_t *>buffers[buffer] + start, length)
            else:
                damaged = i
                break
    if damaged >= 0:
        raise ValueError(f"{name} is damaged: string {damaged} lies outside its text")
    return strings
