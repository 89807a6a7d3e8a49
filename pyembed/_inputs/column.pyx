"""Column: what a Python list, an Arrow array or a data frame's column holds, in one form."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from .._kernels.buffers cimport allocate
from .strings cimport Strings

import numpy as np

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64)
NULL_MARK = <int>NULL_FAULT
cdef dict WANTED = {INTEGERS: "integers", KEYS: "integers or strings", REALS: "real numbers"}


cdef class Column:
    """Single values, or lists of them. A null list is empty.

    A value that cannot be used is only marked, because a mask may yet leave it out.

    Attributes:
        values: An array or Strings. Those of lists are flat.
        offsets: None, or where each list starts in `values`, and then where the last ends.
        faults: None, or a byte for each value: 0 if it is sound, 1 for a null, and from 2 on the
            position in `strangers` of its type's name, of `list`, of OverflowError, or of
            FloatingPointError for a float that may have been rounded.
        has_sets: Whether a list was a set, so that its order means nothing.
    """

    def __init__(self, values, cnp.ndarray offsets=None, cnp.ndarray nulls=None):
        self.values, self.offsets = values, offsets
        self.faults = None if nulls is None or not nulls.any() else nulls.view(np.uint8)

    def __len__(self):
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    cpdef int check(self, str name, Content content, too_large=ValueError, kept=None) except -1:
        """Raises for the first value, of all or of those `kept`, that is not of `content`."""
        faults = None if self.faults is None else self.faults.ravel()
        if kept is not None and faults is not None:
            faults = faults * kept.ravel()
        if faults is not None and faults.any():
            position = (faults != 0).argmax()
            fault = self.faults.flat[position]
            if fault == NULL_FAULT:
                raise ValueError(describe_null(name, self, position))
            stranger = self.strangers[fault]
        else:
            position, stranger = 0, unfit_type(self.values, content)
            if stranger is None or (kept is not None and not kept.any()):
                return 0
        place = place_in(name, self, position)
        if stranger is OverflowError:
            raise too_large(f"{place} is a number that no 64-bit type can hold")
        if stranger is FloatingPointError:
            raise ValueError(
                f"{place} is a float so large that it may have been rounded; keep the column in "
                "an integer type that has nulls, such as Int64"
            )
        if stranger is list:
            raise ValueError(
                f"{name} must have 1 or 2 dimensions, but {place} is a list: it is nested too deep"
            )
        if content == KEYS and stranger in ("int", "str"):
            raise TypeError(f"{name} mixes integers and strings, at {place}")
        raise TypeError(f"{name} must hold {WANTED[content]}, not {stranger}, which is at {place}")

    cpdef Column as_whole(self):
        """Floats as the integers that they were before a null made pandas convert them."""
        if not (cnp.PyArray_Check(self.values) and cnp.PyArray_ISFLOAT(self.values)):
            return self
        floats = self.values
        faults = np.zeros(floats.shape, np.uint8)
        strangers = [None, None, floats.dtype.name, FloatingPointError]
        with np.errstate(invalid="ignore"):
            faults[floats != np.trunc(floats)] = 2
            faults[np.abs(floats) >= 2.0 ** (np.finfo(floats.dtype).nmant + 1)] = 3
            faults[np.isnan(floats)] = NULL_MARK
            integers = floats.astype(INT64)
        if self.faults is not None:
            faults[self.faults != 0] = NULL_MARK
        return new_column(integers, self.offsets, faults if faults.any() else None, strangers)

    cpdef Column take(self, cnp.ndarray positions, str name):
        """The values or the lists at `positions`. Values may be chosen by a mask too."""
        if self.offsets is not None:
            items = new_column(self.values, None, self.faults, self.strangers)
            starts = self.offsets[:-1][positions]
            return gather_lists(items, starts, self.offsets[1:][positions] - starts, name)
        faults = None if self.faults is None else self.faults[positions]
        return new_column(self.values[positions], None, faults, self.strangers)


cdef Column new_column(values, cnp.ndarray offsets, cnp.ndarray faults, list strangers):
    cdef Column column = Column.__new__(Column)
    column.values, column.offsets = values, offsets
    column.faults, column.strangers = faults, strangers
    return column


cdef str unfit_type(values, Content content):
    if type(values) is Strings:
        return "str" if content != KEYS and len(values) else None
    cdef cnp.ndarray array = <cnp.ndarray?>values
    if cnp.PyArray_ISINTEGER(array) or not cnp.PyArray_SIZE(array):
        return None
    if content == REALS and (array.dtype.kind in "bf" or array.dtype.name == "bfloat16"):
        return None
    return str(array.dtype)


cpdef str place_of(str name, cnp.ndarray offsets, position):
    """How the caller would reach the value at a flat position."""
    if offsets is None:
        return f"{name}[{position}]"
    bag = np.searchsorted(offsets, position, "right") - 1
    return f"{name}[{bag}][{int(position) - int(offsets[bag])}]"


cdef str place_in(str name, Column column, position):
    if getattr(column.values, "ndim", 1) < 2:
        return place_of(name, column.offsets, position)
    return f"{name}[{', '.join(map(str, np.unravel_index(position, column.values.shape)))}]"


cdef str describe_null(str name, Column column, position):
    place = place_in(name, column, position)
    if column.offsets is None:
        return f"{name} holds nulls, the first at {place}; fill or remove them first"
    return f"{place.rpartition('[')[0]} holds a null, at {place}; only a whole list may be null"


cpdef Column gather_lists(Column items, starts, lengths, str name):
    """Lists made of ranges of `items`, which may leave gaps, overlap or come in any order."""
    cdef cnp.ndarray firsts = np.array(starts, INT64), sizes = np.array(lengths, INT64)
    if firsts.ndim != 1 or not cnp.PyArray_SAMESHAPE(firsts, sizes):
        raise ValueError(f"{name} is damaged: its offsets and lengths differ in number")
    cdef int64_t count = len(sizes), limit = len(items.values), bag, i, damaged = -1
    cdef cnp.ndarray offsets = allocate((count + 1,), INT64)
    cdef int64_t *first = <int64_t *>firsts.data
    cdef int64_t *size = <int64_t *>sizes.data
    cdef int64_t *offset = <int64_t *>offsets.data
    with nogil:
        offset[0] = 0
        for bag in range(count):
            if size[bag] and not (size[bag] > 0 and 0 <= first[bag] <= limit - size[bag]):
                damaged = bag
                break
            offset[bag + 1] = min(offset[bag] + size[bag], <int64_t>1 << 62)
    if damaged >= 0:
        raise ValueError(f"{name} is damaged: {name}[{damaged}] lies outside its values")
    cdef cnp.ndarray positions = allocate((offset[count],), INT64)
    cdef int64_t *position = <int64_t *>positions.data
    with nogil:
        for bag in range(count):
            for i in range(size[bag]):
                position[offset[bag] + i] = first[bag] + i
    cdef Column lists = items.take(positions, name)
    lists.offsets = offsets
    return lists


cdef cnp.ndarray joined_offsets(list columns):
    cdef Column column
    cdef cnp.ndarray ends
    cdef cnp.ndarray offsets = allocate((1 + sum([len(column) for column in columns]),), INT64)
    cdef int64_t *offset = <int64_t *>offsets.data
    cdef int64_t at, before = 0
    offset[0] = 0
    for column in columns:
        ends = cnp.PyArray_FROM_OTF(column.offsets, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY)
        for at in range(1, ends.shape[0]):
            offset += 1
            offset[0] = before + (<int64_t *>ends.data)[at]
        before += len(column.values)
    return offsets


cpdef Column concatenate(list columns):
    """Joins chunks of one type."""
    if len(columns) == 1:
        return columns[0]
    cdef Column column, joined = new_column(None, None, None, None)
    parts = [column.values for column in columns]
    joined.values = (Strings if type(parts[0]) is Strings else np).concatenate(parts)
    if (<Column>columns[0]).offsets is not None:
        joined.offsets = joined_offsets(columns)
    at = 0
    for column in columns:
        if column.faults is not None:
            if joined.faults is None:
                joined.faults = np.zeros(len(joined.values), np.uint8)
            joined.faults[at:at + len(column.values)] = column.faults
            joined.strangers = joined.strangers or column.strangers
        at += len(column.values)
    return joined
