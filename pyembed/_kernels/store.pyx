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


cdef str decoded(n.pe_string key):
    return PyUnicode_DecodeUTF8(<const char *>key.bytes, key.length, "surrogatepass")


cdef inline n.pe_view *view_of(Snapshot snapshot) except NULL:
    if not snapshot.view:
        raise TypeError("a Snapshot comes from Store.pin")
    return <n.pe_view *>snapshot.view


cdef Snapshot opened(Snapshot snapshot, Store store):
    cdef n.pe_view *view = <n.pe_view *>snapshot.view
    snapshot.store, snapshot.keys, snapshot.num_slots = store, &view.keys, view.num_slots
    snapshot.has_keys, snapshot.rows = store.native.has_keys, store.like
    snapshot.rows.data, snapshot.rows.stride = view.generation.fields[0], store.native.widths[0]
    snapshot.rows.count = view.keys.num_ids + snapshot.has_keys  # the last is the padding key's
    snapshot.rows.slots = &view.keys.slots
    return snapshot


cpdef list pin_all(list sources):
    """A snapshot of each Store, all of one moment. A Snapshot stands for itself."""
    cdef Py_ssize_t at, count = len(sources)
    cdef n.pe_store *few[2 * 16]
    snapshots = [each if type(each) is Snapshot else Snapshot.__new__(Snapshot) for each in sources]
    held = [] if count > 16 else None
    cdef n.pe_store **stores = few
    if count > 16:
        stores = <n.pe_store **>scratch(held, 2 * count, sizeof(void *))
    views = <n.pe_view **>stores + count
    for at in range(count):
        stores[at] = NULL if type(sources[at]) is Snapshot else &(<Store?>sources[at]).native
    n.pe_pin(stores, count, views)
    for at in range(count):
        if stores[at]:
            (<Snapshot>snapshots[at]).view = views[at]
            opened(<Snapshot>snapshots[at], <Store>sources[at])
    return snapshots


def pin_with_states(list sources not None, list states not None):
    """`pin_all` for distinct Stores. Each of `states` is one of them and a RowState, which is
    cleared where ids have changed hands up to that moment."""
    cdef Py_ssize_t at, count = len(sources), num_states = len(states)
    if len(set(sources)) != count or not {store for store, _ in states} <= set(sources):
        raise ValueError("the stores must be distinct, and include those of the states")
    snapshots, held = [Snapshot.__new__(Snapshot) for _ in sources], []
    stores = <n.pe_store **>scratch(held, 2 * count + num_states, sizeof(void *))
    views, owners = <n.pe_view **>stores + count, stores + 2 * count
    tickets = <n.pe_ticket *>scratch(held, count, sizeof(n.pe_ticket))
    natives = <n.pe_row_state *>scratch(held, num_states, sizeof(n.pe_row_state))
    for at in range(count):
        stores[at] = &(<Store?>sources[at]).native
    for at in range(num_states):
        owners[at], natives[at] = &(<Store?>states[at][0]).native, (<RowState?>states[at][1]).native
    with nogil:
        n.pe_pin_with_states(stores, count, views, tickets, owners, natives, num_states)
    for at in range(count):
        (<Snapshot>snapshots[at]).view = views[at]
        opened(<Snapshot>snapshots[at], <Store>sources[at])
    return snapshots


@cython.no_gc
@cython.final
cdef class Snapshot(Rows):
    """One version of a Store, which stays whole for as long as this lives.

    Kernels take it as Rows whose numbers are ids. In a table without keys, an id is a row's number.
    """

    def __init__(self):
        raise TypeError("a Snapshot comes from Store.pin")

    def __dealloc__(self):
        if self.view and not (<n.pe_view *>self.view).is_slice:
            n.pe_unpin(<n.pe_view *>self.view)

    def pin(self):
        return self

    def sliced(self, rows):
        """The rows in a `range`, of a table without keys."""
        cdef n.pe_view *whole = view_of(self)
        if self.has_keys or not all([0 <= row < whole.count for row in (*rows[:1], *rows[-1:])]):
            raise IndexError("the slice lies outside the table")
        cdef Snapshot part = Snapshot.__new__(Snapshot)
        part.held = [self]
        view = <n.pe_view *>scratch(part.held, 1, sizeof(n.pe_view))
        memcpy(view, whole, n.PE_SHARED_VIEW_BYTES)
        n.pe_slice(view, rows[0] if rows else 0, rows.step if len(rows) > 1 else 1, len(rows))
        part.view = view
        return opened(part, self.store)

    def __len__(self):
        return view_of(self).count

    @property
    def num_ids(self):
        return view_of(self).keys.num_ids

    @property
    def version(self):
        return view_of(self).version

    @property
    def writes(self):
        return view_of(self).writes

    @property
    def resets(self):
        """How often it has taken all its rows from another table, and with them another version."""
        return view_of(self).resets

    @property
    def kind(self):
        return KEY_KINDS[view_of(self).kind]

    @property
    def history(self):
        """Its family; the name, first version and time of each branch; and the last two fields."""
        cdef n.pe_history *history = &view_of(self).history
        branches = [
            (each.name, each.first_version, each.began) for each in history.branches[:history.count]
        ]
        return history.family, branches, history.changed_at, history.follows

    def field(self, unsigned short number):
        """A read-only byte matrix with a row for each slot, filled or not."""
        cdef n.pe_view *view = view_of(self)
        cdef cnp.npy_intp[2] shape = [self.num_slots, self.store.widths[<object>number]]
        cdef cnp.ndarray field = cnp.PyArray_SimpleNewFromData(
            2, shape, cnp.NPY_UINT8, view.generation.fields[number]
        )
        cnp.PyArray_CLEARFLAGS(field, cnp.NPY_ARRAY_WRITEABLE)
        cnp.set_array_base(field, self)
        return field

    def filled_slots(self):
        """A bit for each slot that holds a row, the lowest first, in whole words of 8 bytes."""
        cdef n.pe_view *view = view_of(self)
        cdef cnp.ndarray bits = allocate(((self.num_slots + 63) // 64 * 8,), UINT8)
        with nogil:
            n.pe_filled_slots(view, <uint64_t *>bits.data)
        return bits

    def ids(self, cnp.ndarray passing=None):
        """Those that have rows, in order. `passing` is like `filled_slots`, and keeps only some."""
        cdef n.pe_view *view = view_of(self)
        cdef cnp.ndarray ids = allocate((view.count + 1,), INT64)
        cdef int64_t count
        if passing is None:
            with nogil:
                count = n.pe_list_ids(view, <int64_t *>ids.data)
            return ids[:count]
        cdef cnp.ndarray words = cnp.PyArray_FROM_OTF(
            passing.view(np.uint64), cnp.NPY_UINT64, cnp.NPY_ARRAY_IN_ARRAY
        )
        if 64 * cnp.PyArray_SIZE(words) < view.num_slots:
            raise ValueError("passing must have a bit for each slot")
        held = []
        marks = <uint64_t *>scratch(held, view.keys.num_ids // 64 + 1, sizeof(uint64_t))
        with nogil:
            count = n.pe_list_passing(view, <uint64_t *>words.data, marks, <int64_t *>ids.data)
        return ids[:count]

    cpdef cnp.ndarray slots_of(self, ids, int64_t absent):
        """A new array like `ids`, with `absent` for each that has no row."""
        cdef n.pe_view *view = view_of(self)
        cdef cnp.ndarray slots = cnp.PyArray_FROM_OTF(
            ids, cnp.NPY_INT64,
            cnp.NPY_ARRAY_CARRAY | cnp.NPY_ARRAY_FORCECAST | cnp.NPY_ARRAY_ENSURECOPY,
        )
        cdef int64_t count = cnp.PyArray_SIZE(slots)
        with nogil:
            n.pe_find_slots(view, <int64_t *>slots.data, count, absent)
        return slots

    def written_since(self, int64_t version):
        """The ids of the rows written after a version, in no order."""
        cdef n.pe_view *view = view_of(self)
        cdef int64_t count = 0
        cdef cnp.ndarray ids = None
        while ids is None or count > len(ids):
            ids = allocate((count + 1024,), INT64)
            with nogil:
                count = n.pe_written_since(view, version, <int64_t *>ids.data, ids.shape[0])
        return ids[:count]

    def vacated_since(self, int64_t writes):
        """Ids without rows: all that lost theirs after so many `writes`, and some others."""
        cdef n.pe_view *view = view_of(self)
        cdef int64_t count = 0
        cdef cnp.ndarray ids = None
        while ids is None or count > len(ids):  # a later write can add to the others
            ids = allocate((2 * count + 64,), INT64)
            with nogil:
                count = n.pe_vacated_since(view, writes, <int64_t *>ids.data, ids.shape[0])
        return ids[:count]

    cdef cnp.ndarray checked(self, ids):
        cdef cnp.ndarray own = np.array(ids, INT64).ravel()
        if not self.has_keys or self.slots_of(own, -1).min(initial=0) < 0:
            raise IndexError("an id has no key")
        return own

    def keys_of(self, ids):
        cdef cnp.ndarray own = self.checked(ids)
        cdef int64_t *words = <int64_t *>own.data
        cdef int64_t at, count = own.shape[0]
        with nogil:
            for at in range(count):
                words[at] = self.keys.words[words[at]]
        if not self.keys.has_strings:
            return KeyList(own, None, self.kind)
        cdef cnp.ndarray offsets = np.concatenate([[0], (own & MAX_KEY_BYTES).cumsum()])
        cdef cnp.ndarray text = allocate((offsets[count],), UINT8)
        cdef const int64_t *starts = <int64_t *>offsets.data
        with nogil:
            for at in range(count):
                memcpy(
                    text.data + starts[at], n.string_in(self.keys.text, words[at]).bytes,
                    starts[at + 1] - starts[at],
                )
        return KeyList(offsets, text, "strings")

    def keys_at(self, cnp.ndarray ids not None):
        """An array like these ids. A negative one gives itself among int64 keys, else None."""
        cdef cnp.ndarray keys = np.array(ids, INT64, order="C")
        cdef int64_t *words = <int64_t *>keys.data
        cdef int64_t at
        cdef bint has_gaps = False
        strings = []
        for at in range(cnp.PyArray_SIZE(keys)):
            has_gaps |= words[at] < 0
            if words[at] >= 0:
                if not self.has_keys or not n.pe_has_row(view_of(self), words[at]):
                    raise IndexError("an id has no key")
                words[at] = self.keys.words[words[at]]
                if self.keys.has_strings:
                    strings.append(decoded(n.string_in(self.keys.text, words[at])))
            elif self.keys.has_strings:
                strings.append(None)
        if self.keys.has_strings:
            return np.fromiter(strings, object, len(strings)).reshape(shape_of(keys))
        if self.kind != "unsigned":
            return keys
        return np.where(ids < 0, None, keys.view(np.uint64)) if has_gaps else keys.view(np.uint64)

    def ages_of(self, ids):
        """For a table with a capacity: how many writes and admissions ago each was last used."""
        cdef cnp.ndarray own = self.checked(ids), ages = np.zeros(len(own), np.uint32)
        cdef n.pe_store *store = &(<Store>self.store).native
        if store.capacity:
            n.pe_find_ages(
                store, view_of(self), <int64_t *>own.data, len(own), <uint32_t *>ages.data
            )
        return ages


cdef class RowState:
    """An optimiser's float32 arrays, with a row for each id, and whose rows those are."""

    cdef n.pe_row_state native
    cdef int64_t writes_seen
    cdef readonly tuple arrays
    cdef readonly cnp.ndarray tenancies

    def __cinit__(self, arrays, cnp.ndarray tenancies):
        cdef cnp.ndarray array
        self.arrays, self.tenancies, self.writes_seen = tuple(arrays), tenancies, -1
        self.native.writes_seen = &self.writes_seen
        for at, array in enumerate(self.arrays):
            fits = at < 2 and array.ndim and shape_of(array) == shape_of(self.arrays[0])
            if not (fits and cnp.PyArray_ISCARRAY(array) and array.dtype == np.float32):
                raise ValueError("an optimiser's state must be writable, contiguous float32")
            self.native.arrays[at], self.native.count = <float *>array.data, len(array)
            self.native.width = array[:1].size
        if tenancies is not None:
            fits = shape_of(tenancies) == (self.native.count,) and tenancies.dtype == np.uint32
            if not (fits and cnp.PyArray_ISCARRAY(tenancies)):
                raise ValueError("there must be a tenancy for each row of the state")
            self.native.tenancies = <uint32_t *>tenancies.data


cdef int step_together(
    list snapshots, list states, const SteppedKeys *tables, updater *update, void *context
) except -1:
    """The snapshots, if any, are of distinct stores. A fork waits for `update` in any case."""
    cdef Py_ssize_t at, count = len(snapshots)
    cdef n.pe_store_status status
    held = []
    stores = <n.pe_store **>scratch(held, count, sizeof(void *))
    stepped = <n.pe_stepped *>scratch(held, count, sizeof(n.pe_stepped))
    tickets = <n.pe_ticket *>scratch(held, count, sizeof(n.pe_ticket))
    if len({each.store for each in snapshots}) != count:
        raise ValueError("a step names a table twice")
    for at in range(count):
        stores[at] = &(<Store?>snapshots[at].store).native
        stepped[at] = n.pe_stepped(
            view_of(snapshots[at]), (<RowState?>states[at]).native, tables[at].keys,
            tables[at].num_keys, tables[at].low_bits, tables[at].moves, tables[at].rows,
        )
    with nogil:
        status = n.pe_step(stores, stepped, count, tickets, update, context)
    return check(status)


cdef class Turns:
    """Lets threads run Python code one at a time, in the order in which they come."""

    cdef n.pe_queue queue


cdef dict turns_held = {}  # by thread
os.register_at_fork(after_in_child=turns_held.clear)


def in_turn(turns, work, bint may_nest=False):
    """Returns `work()`. It is compiled, so Ctrl-C cannot come between a turn and its end.

    With `may_nest`, a thread that has these turns already goes straight on.
    """
    thread, wanted, held = PyThread_get_thread_ident(), frozenset(turns), []
    cdef Py_ssize_t count = len(wanted)
    if not count or (may_nest and wanted <= turns_held.get(thread, frozenset())):
        return work()
    if thread in turns_held:
        raise RuntimeError(
            "this thread is in the middle of a step or a save of an optimiser; "
            "in a signal handler, set a flag and act on it afterwards"
        )
    tickets = <n.pe_ticket *>scratch(held, count, sizeof(n.pe_ticket))
    for at, each in enumerate(wanted):
        tickets[at].queue = &(<Turns?>each).queue
    with nogil:
        n.pe_start_turn(tickets, count, False)
    try:
        turns_held[thread] = wanted
        return work()
    finally:
        turns_held.pop(thread, None)
        n.pe_end_turn(tickets, count, False)
