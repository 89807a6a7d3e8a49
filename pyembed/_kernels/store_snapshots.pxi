# The readers of a Store. This is part of store.pyx.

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
