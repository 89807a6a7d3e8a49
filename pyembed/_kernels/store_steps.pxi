# What an optimiser needs of a Store: its state, its steps and its turns. This is part of store.pyx.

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
