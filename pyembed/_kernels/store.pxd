cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t

from .buffers cimport Rows
from .key_list cimport pe_live_keys


cdef class Snapshot(Rows):
    cdef void *view
    cdef list held  # for a slice: the whole, and the memory of its own view
    cdef const pe_live_keys *keys
    cdef readonly object store
    cdef readonly bint has_keys
    cdef readonly int64_t num_slots

    cdef cnp.ndarray checked(self, ids)
    cpdef cnp.ndarray slots_of(self, ids, int64_t absent)


# A step's sorted keys for one table. src/store/steps.h documents the fields.
cdef struct SteppedKeys:
    uint64_t *keys
    int64_t *num_keys
    int low_bits
    uint64_t *moves
    uint8_t **rows

ctypedef void updater(void *context) noexcept nogil


cdef inline bint is_keyed(table) noexcept:
    return type(table) is Snapshot and (<Snapshot>table).has_keys


cpdef list pin_all(list sources)
cdef int step_together(
    list snapshots, list states, const SteppedKeys *tables, updater *update, void *context
) except -1
