"""Rows that may be written while they are read, and the locks that every op takes on them."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint8_t, uint64_t

from .contract cimport pe_outcome
from .runtime cimport check, run, run_without_gil

import numpy as np

from .runtime import KernelFault


cdef extern from "runtime/row_lock.h" nogil:
    ctypedef struct pe_row_lock:
        pass

    ctypedef struct pe_row_update:
        uint8_t *table
        const uint8_t *values
        const int64_t *rows
        int64_t count, row_bytes, table_stride, values_stride

    bint pe_try_reading(pe_row_lock *lock, unsigned *ticket)
    void pe_wait_to_read(pe_row_lock *lock, unsigned ticket)
    void pe_stop_reading(pe_row_lock *lock)
    void pe_start_writing(pe_row_lock **locks, int64_t count)
    void pe_stop_writing(pe_row_lock **locks, int64_t count)
    void pe_update_rows(pe_row_lock *lock, const pe_row_update *update)

cnp.import_array()


cdef class RowLock:
    cdef pe_row_lock state


cdef class LiveRows(Rows):
    """`locks` holds the one RowLock that all descriptions of these rows share."""


cpdef tuple locks_of_all(tables):
    """Once each, and in the order that keeps two calls from waiting for each other."""
    locks = {lock for table in tables for lock in locks_of(table) or ()}
    return tuple(sorted(locks, key=id)) or None


cdef void start_reading(tuple locks) noexcept:
    """No Python code may run until stop_reading: it could update the table, and wait for ever."""
    cdef unsigned ticket
    cdef pe_row_lock *lock
    if locks is None:
        return
    for each in locks:
        lock = &(<RowLock>each).state
        if not pe_try_reading(lock, &ticket):
            with nogil:
                pe_wait_to_read(lock, ticket)


cdef void stop_reading(tuple locks) noexcept:
    if locks is None:
        return
    for each in locks:
        pe_stop_reading(&(<RowLock>each).state)


cdef int run_reading(tuple locks, pe_kernel *kernel, const void *job, double cost) except -1:
    cdef pe_outcome outcome
    if locks is None:
        return run(kernel, job, cost)
    start_reading(locks)
    with nogil:
        outcome = run_without_gil(kernel, job, cost)
    stop_reading(locks)
    return check(outcome)


cdef int run_writing(tuple locks, pe_kernel *kernel, const void *job, double cost) except -1:
    """The caller is inside `_store.turns.changing` for these tables."""
    cdef pe_outcome outcome
    if locks is None:
        return run(kernel, job, cost)
    cdef Py_ssize_t count = len(locks)
    states = <pe_row_lock **>PyMem_Malloc(count * sizeof(pe_row_lock *))
    if not states:
        raise MemoryError
    for at in range(count):
        states[at] = &(<RowLock>locks[at]).state
    with nogil:
        pe_start_writing(states, count)
        outcome = run_without_gil(kernel, job, cost)
        pe_stop_writing(states, count)
    PyMem_Free(states)
    return check(outcome)


cdef void drop_superseded(int64_t *rows, int64_t count, int64_t *seen, int bits) noexcept nogil:
    """No reader may see a value that the same update goes on to replace.

    `seen` is a hash set of 2**bits zeros, which holds row numbers plus one.
    """
    cdef uint64_t slot
    cdef int64_t at
    for at in range(count - 1, -1, -1):
        slot = <uint64_t>rows[at] * 0x9e3779b97f4a7c15ULL >> (64 - bits)
        while seen[slot] and seen[slot] != rows[at] + 1:
            slot = (slot + 1) & ((1ULL << bits) - 1)
        if seen[slot]:
            rows[at] = -1
        else:
            seen[slot] = rows[at] + 1


def update_rows(LiveRows table not None, rows, Rows values not None):
    """The caller is inside `_store.turns.changing`. A bad row number changes nothing."""
    cdef cnp.ndarray numbers = np.array(rows, np.int64).ravel()  # private, so its check holds
    cdef pe_row_update update = pe_row_update(
        table=table.rows.data, values=values.rows.data, rows=<const int64_t *>numbers.data,
        count=numbers.shape[0], row_bytes=table.rows.row_bytes, table_stride=table.rows.stride,
        values_stride=values.rows.stride,
    )
    if values.rows.count != update.count or values.rows.row_bytes != update.row_bytes:
        raise ValueError("values do not match rows and the table")
    if not cnp.PyArray_ISWRITEABLE(table.array):
        raise ValueError("the table is read-only")
    cdef pe_row_lock *lock = &(<RowLock?>table.locks[0]).state
    cdef int64_t at = 0
    cdef int bits = (2 * <object>update.count + 1).bit_length()
    cdef cnp.ndarray seen = np.zeros(1LL << bits, np.int64)
    with nogil:
        while at < update.count and 0 <= update.rows[at] < table.rows.count:
            at += 1
        if at == update.count:
            drop_superseded(<int64_t *>update.rows, update.count, <int64_t *>seen.data, bits)
            pe_update_rows(lock, &update)
    if at < update.count:
        raise KernelFault("index", at)
