"""Tables that change while they are read. src/store/store.h has the rules for threads."""

cimport cython
cimport numpy as cnp
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from . cimport store_native as n
from .buffers cimport Rows, allocate, shape_of
from .contract cimport pe_rows
from .key_list cimport KeyList, copy_of, pe_key_list

import os

import numpy as np

from .key_list import MAX_KEY_BYTES
from .runtime import KernelFault

cnp.import_array()

if not n.pe_watch_forks():
    raise MemoryError

cdef cnp.dtype INT64 = np.dtype(np.int64), UINT8 = np.dtype(np.uint8)
KEY_KINDS = ("none", "small", "signed", "unsigned", "strings")
MAX_ROWS, MAX_COLUMNS, MAX_MIN_COUNT = n.PE_MAX_LIVE_ROWS, n.PE_MAX_FIELDS - 1, n.PE_MAX_MIN_COUNT
NO_HISTORY = 0, (), 0, False
cdef dict SCOPES = {"any": n.PE_ANY_ROWS, "known": n.PE_KNOWN_ROWS, "new": n.PE_NEW_ROWS}
cdef dict FAULTS = {
    n.PE_OTHER_KEY_KIND: "kind", n.PE_UNKNOWN_ROW: "index", n.PE_TWIN_KEYS: "twins",
    n.PE_STORE_MOVED_ON: "moved on",
}


cdef int check(n.pe_store_status status, position=0) except -1:
    if status == n.PE_STORE_NO_MEMORY:
        raise MemoryError("the table would take more memory than this machine can hold")
    if status == n.PE_STORE_FULL:
        raise ValueError(f"a table that changes holds at most {MAX_ROWS:,} rows")
    if status:
        raise KernelFault(FAULTS[status], position)
    return 0


cdef void *scratch(list held, int64_t count, int64_t size) except NULL:
    """Zeros that last as long as the list."""
    cdef cnp.npy_intp words = (count * size + 15) // 8
    cdef cnp.ndarray memory = cnp.PyArray_ZEROS(1, &words, cnp.NPY_INT64, 0)
    held.append(memory)
    return memory.data


cdef n.pe_history history_from(history) except *:
    cdef n.pe_history native
    memset(&native, 0, sizeof(native))
    native.family, branches, native.changed_at, native.follows = history
    if len(branches) > n.PE_MAX_BRANCHES:
        raise ValueError(f"a history has at most {n.PE_MAX_BRANCHES} branches")
    for name, first_version, began in branches:
        native.branches[native.count] = n.pe_branch(name, first_version, began)
        native.count += 1
    return native


cdef class Store:
    """The rows are the first of its fields, and each column another.

    Args:
        like: Rows of its format. Their array gives the first field's width.
        fields: For each, a byte matrix with a row for each of the table's.
        keys: None for a table whose ids are row numbers.
        file: None, or the descriptor and the offset from which to map the rows.
    """

    cdef n.pe_store native
    cdef pe_rows like
    cdef object __weakref__
    cdef readonly tuple widths

    def __cinit__(
        self, Rows like not None, list fields not None, KeyList keys, double memory_limit,
        int64_t capacity=0, file=None, int64_t version=0, history=NO_HISTORY,
        cnp.ndarray ages=None,
    ):
        cdef n.pe_contents contents
        cdef int64_t[2] twins = [0, 0]
        cdef n.pe_store_status status
        memset(&contents, 0, sizeof(contents))
        self.like, self.widths, held = like.rows, tuple([f.shape[1] for f in fields]), []
        if not 0 < len(fields) <= n.PE_MAX_FIELDS or self.widths[0] < self.like.row_bytes:
            raise ValueError("the fields do not fit the format")
        self.native.widths = <int64_t *>calloc(len(fields), sizeof(int64_t))
        if not self.native.widths:
            raise MemoryError
        for at, width in enumerate(self.widths):
            self.native.widths[at] = width
        self.native.num_fields, self.native.has_keys = len(fields), keys is not None
        self.native.capacity, self.native.memory_limit = capacity, memory_limit
        contents.count, contents.version = len(fields[0]), version
        contents.values = self.describe(fields, contents.count, held)
        contents.file, contents.offset = file or (-1, 0)
        if keys is not None:
            if len(keys) != contents.count or (capacity and not len(keys) <= capacity <= MAX_ROWS):
                raise ValueError("the keys do not fit the rows and the capacity")
            contents.keys, contents.kind = keys.native, KEY_KINDS.index(keys.kind)
            contents.seed = int.from_bytes(os.urandom(8), "little")
            contents.history = history_from(history)
        if ages is not None:
            ages = np.array(ages, np.uint32).reshape(contents.count)
            contents.ages = <uint32_t *>ages.data
        with nogil:
            status = n.pe_open_store(&self.native, &contents, twins)
        check(status, twins[0] << 32 | twins[1])

    def __dealloc__(self):
        n.pe_free_store(&self.native)

    cdef n.pe_values *describe(self, list fields, int64_t count, list held) except NULL:
        cdef cnp.ndarray field
        if len(fields) != self.native.num_fields:
            raise ValueError("there must be values, or None, for each field")
        values = <n.pe_values *>scratch(held, len(fields), sizeof(n.pe_values))
        for at, field in enumerate(fields):
            if field is None:
                continue
            fits = shape_of(field) == (count, self.widths[at]) and field.itemsize == 1
            if not (fits and (not count or field.shape[1] < 2 or field.strides[1] == 1)):
                raise ValueError(f"the values of field {at} do not fit it")
            held.append(field)
            values[at] = n.pe_values(<uint8_t *>field.data, field.strides[0])
        return values

    cpdef Snapshot pin(self):
        cdef Snapshot snapshot = Snapshot.__new__(Snapshot)
        cdef n.pe_store *store = &self.native
        n.pe_pin(&store, 1, <n.pe_view **>&snapshot.view)
        return opened(snapshot, self)

    cdef int run(self, n.pe_write *write) except -1:
        cdef n.pe_store_status status
        with nogil:
            status = n.pe_write_store(&self.native, write)
        return check(status, write.position)

    def write_rows(self, rows, list fields not None):
        """For a table without keys. With `rows=None` it appends. Returns the rows' numbers."""
        cdef n.pe_write write
        memset(&write, 0, sizeof(write))
        if self.native.has_keys:
            raise TypeError("this table has keys")
        write.count, held = len(fields[0]), []
        cdef cnp.ndarray ids = allocate((write.count,), INT64)  # private, so that its check holds
        if rows is not None:
            ids[:] = rows
        write.scope = n.PE_NEW_ROWS if rows is None else n.PE_KNOWN_ROWS
        write.ids, write.values = <int64_t *>ids.data, self.describe(fields, write.count, held)
        self.run(&write)
        return ids

    def write(
        self, str kind, KeyList keys=None, list fields=None, str scope="any", KeyList removed=None,
        follows=None,
    ):
        """Removes keys, then writes others. Returns how many it removed, and those it evicted.

        `follows` is for a follower: whether to remove all rows first, the history and the version
        to take, and how many writes it must have had.
        """
        cdef n.pe_write write
        cdef n.pe_history history
        memset(&write, 0, sizeof(write))
        write.kind, write.scope, held = KEY_KINDS.index(kind), SCOPES[scope], []
        for given in keys, removed:
            if given is not None and (given.text is not None) != (kind == "strings"):
                raise TypeError(f"these are no {kind} keys")
        if not self.native.has_keys or (kind == "none" and (keys or removed)):
            raise TypeError("these keys do not fit the table")
        if keys is not None:
            write.keys, write.count = keys.native, keys.native.count
            write.values = self.describe(fields, write.count, held)
        if removed is not None:
            write.removed = removed.native
        if follows is not None:
            write.removes_all, theirs, write.version, write.writes_expected = follows
            history = history_from(theirs)
            write.history = &history
        cdef cnp.ndarray ids = allocate((write.count + write.removed.count + 1,), INT64)
        write.ids = <int64_t *>ids.data
        try:
            self.run(&write)
            if not write.evicted.count:
                return write.num_removed, None
            return write.num_removed, copy_of(&write.evicted, self.pin().kind)
        finally:
            free(write.evicted.words)
            free(write.evicted.text)

    def greet(self, KeyList keys not None, int64_t min_count):
        """The positions of the unseen keys that are due, and how many distinct keys are known."""
        cdef cnp.ndarray ids = allocate((keys.native.count,), INT64)
        cdef n.pe_store_status status
        if not self.native.has_keys or not 0 < min_count <= MAX_MIN_COUNT:
            raise ValueError("min_count is out of range")
        cdef n.pe_arrivals arrivals = n.pe_arrivals(
            keys.native, min_count, <int64_t *>ids.data, 0, 0
        )
        with nogil:
            status = n.pe_greet(&self.native, &arrivals)
        check(status)
        return ids[:arrivals.num_ready], arrivals.num_known

    def removed_since(self, int64_t version):
        """A snapshot, the keys removed between `version` and it, and the least version for which
        that list is whole."""
        cdef Snapshot snapshot = Snapshot.__new__(Snapshot)
        cdef pe_key_list keys
        cdef int64_t horizon
        cdef bint has_memory
        with nogil:
            has_memory = n.pe_removed_since(
                &self.native, version, <n.pe_view **>&snapshot.view, &keys, &horizon
            )
        try:
            check(n.PE_STORED if has_memory else n.PE_STORE_NO_MEMORY)
            return opened(snapshot, self), copy_of(&keys, snapshot.kind), horizon
        finally:
            free(keys.words)
            free(keys.text)


# One module, since they all use the C store's locks, of which there must be one copy.
include "store_snapshots.pxi"
include "store_steps.pxi"
