# Mirrors src/store/, which documents each field. Its state is static, so only store.pyx takes this.
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from .key_list cimport pe_key_list, pe_live_keys


cdef extern from "store/admission.h" nogil:
    enum:
        PE_MAX_BRANCHES, PE_MAX_FIELDS, PE_MAX_MIN_COUNT
    const int64_t PE_MAX_LIVE_ROWS, PE_SHARED_VIEW_BYTES

    ctypedef enum pe_store_status:
        PE_STORED, PE_STORE_NO_MEMORY, PE_STORE_FULL, PE_OTHER_KEY_KIND, PE_UNKNOWN_ROW
        PE_TWIN_KEYS, PE_STORE_MOVED_ON

    ctypedef enum pe_key_kind:
        pass

    ctypedef enum pe_write_scope:
        PE_ANY_ROWS, PE_KNOWN_ROWS, PE_NEW_ROWS

    ctypedef struct pe_queue:
        pass

    ctypedef struct pe_ticket:
        pe_queue *queue

    ctypedef struct pe_string:
        const uint8_t *bytes
        int64_t length

    ctypedef struct pe_branch:
        uint64_t name
        int64_t first_version, began

    ctypedef struct pe_history:
        uint64_t family
        int64_t count
        pe_branch branches[16]
        int64_t changed_at
        bint follows

    ctypedef struct pe_generation:
        uint8_t **fields

    ctypedef struct pe_view:
        pe_live_keys keys
        pe_generation *generation
        int64_t count, num_slots, version, writes, resets
        pe_key_kind kind
        bint is_slice
        pe_history history

    ctypedef struct pe_store:
        bint has_keys
        int64_t capacity, num_fields
        double memory_limit
        int64_t *widths

    ctypedef struct pe_values:
        const uint8_t *data
        int64_t stride

    ctypedef struct pe_contents:
        int64_t count, offset, version
        const pe_values *values
        int file
        pe_key_list keys
        pe_key_kind kind
        const uint32_t *ages
        uint64_t seed
        pe_history history

    ctypedef struct pe_write:
        bint removes_all
        pe_key_list removed, keys, evicted
        int64_t count, version, writes_expected, num_removed, position
        pe_key_kind kind
        pe_write_scope scope
        const pe_values *values
        int64_t *ids
        const pe_history *history

    ctypedef struct pe_arrivals:
        pe_key_list keys
        int64_t min_count
        int64_t *ids
        int64_t num_ready, num_known

    bint pe_watch_forks()
    void pe_start_turn(pe_ticket *tickets, int64_t count, bint is_write)
    void pe_end_turn(const pe_ticket *tickets, int64_t count, bint is_write)
    pe_store_status pe_open_store(pe_store *store, const pe_contents *contents, int64_t *twins)
    void pe_free_store(pe_store *store)
    void pe_pin(pe_store **stores, int64_t count, pe_view **views)
    void pe_unpin(pe_view *view)
    pe_store_status pe_write_store(pe_store *store, pe_write *write)
    pe_store_status pe_greet(pe_store *store, pe_arrivals *arrivals)
    bint pe_removed_since(
        pe_store *store, int64_t version, pe_view **view, pe_key_list *keys, int64_t *horizon
    )
    pe_string string_in(const uint8_t *text, uint64_t word)


cdef extern from "store/reads.h" nogil:
    void pe_slice(pe_view *view, int64_t first, int64_t step, int64_t count)
    void pe_filled_slots(const pe_view *view, uint64_t *bits)
    bint pe_has_row(const pe_view *view, int64_t id)
    int64_t pe_list_ids(const pe_view *view, int64_t *ids)
    int64_t pe_list_passing(
        const pe_view *view, const uint64_t *passing, uint64_t *marks, int64_t *ids
    )
    void pe_find_slots(const pe_view *view, int64_t *ids, int64_t count, int64_t absent)
    int64_t pe_written_since(const pe_view *view, int64_t version, int64_t *ids, int64_t room)
    int64_t pe_vacated_since(const pe_view *view, int64_t writes, int64_t *ids, int64_t room)
    void pe_find_ages(
        const pe_store *store, const pe_view *view, const int64_t *ids, int64_t count,
        uint32_t *ages,
    )


cdef extern from "store/steps.h" nogil:
    ctypedef struct pe_row_state:
        float *arrays[2]
        int64_t count, width
        uint32_t *tenancies
        int64_t *writes_seen

    ctypedef struct pe_stepped:
        const pe_view *read
        pe_row_state state
        uint64_t *keys
        int64_t *num_keys
        int low_bits
        uint64_t *moves
        uint8_t **rows

    void pe_pin_with_states(
        pe_store **stores, int64_t count, pe_view **views, pe_ticket *tickets, pe_store **owners,
        const pe_row_state *states, int64_t num_states,
    )
    pe_store_status pe_step(
        pe_store **stores, const pe_stepped *tables, int64_t count, pe_ticket *tickets,
        void (*update)(void *) noexcept nogil, void *context,
    )
