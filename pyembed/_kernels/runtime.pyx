"""The one extension that links the C kernels: it holds the variant, tuning and thread pool."""

from . cimport contract as c


cdef extern from "runtime/cpu.h":
    enum:
        PE_NUM_MICROARCHITECTURES

    ctypedef struct pe_tuning_record:
        const char *name
        pe_tuning tuning

    const pe_kernels *pe_variant(int rank)
    bint pe_can_run(const pe_kernels *variant)
    int pe_this_microarchitecture()
    const pe_tuning_record *pe_tuning_for(int kind)
    bint pe_is_safe_tuning(const pe_tuning *tuning)

cdef extern from "runtime/thread_pool.h" nogil:
    enum:
        PE_MAX_THREADS
    void pe_set_num_threads(int count)
    int pe_get_num_threads()
    bint pe_openmp_may_bind()
    void pe_add_process_core(int core)
    pe_outcome pe_run(pe_kernel *kernel, const void *job, double cost)

cdef extern from *:
    const char *COMPILER_VERSION "__VERSION__"

MAX_THREADS = PE_MAX_THREADS
MICROARCHITECTURE = pe_tuning_for(pe_this_microarchitecture()).name.decode()
COMPILER = COMPILER_VERSION.decode()


cdef dict FAULTS = {
    c.PE_BAD_INDEX: "index", c.PE_MISSING_ID: "missing id", c.PE_BAD_OFFSET: "offset",
    c.PE_BAD_LENGTH: "length", c.PE_BAD_ROW: "row",
}


class KernelFault(ValueError):
    """What a kernel refused, and where. `_inputs.errors.explain` words it for the user."""

    def __init__(self, kind, position):
        super().__init__(kind, position)
        self.kind, self.position = kind, position


cdef dict ranks = {}
while pe_variant(len(ranks)):
    ranks[pe_variant(len(ranks)).isa.decode()] = len(ranks)

cdef const pe_kernels *active = pe_variant(ranks["scalar"])
cdef pe_tuning tuning = pe_tuning_for(pe_this_microarchitecture()).tuning


def built_isas():
    return tuple(ranks)


def can_run(str isa):
    return isa in ranks and pe_can_run(pe_variant(ranks[isa]))


def activate(str isa):
    global active
    if not can_run(isa):
        raise ValueError(f"this processor cannot run {isa!r}")
    active = pe_variant(ranks[isa])


def active_isa():
    return active.isa.decode()


def tuning_records():
    """The built-in records, by microarchitecture."""
    return {
        pe_tuning_for(kind).name.decode(): pe_tuning_for(kind).tuning
        for kind in range(<int>PE_NUM_MICROARCHITECTURES)
    }


def get_tuning():
    return tuning


def set_tuning(pe_tuning fields):
    global tuning
    if not pe_is_safe_tuning(&fields):
        raise ValueError("a prefetch distance is negative, or further than the kernels look ahead")
    tuning = fields


def set_num_threads(int count):
    pe_set_num_threads(max(1, min(count, <int>PE_MAX_THREADS)))


def get_num_threads():
    return pe_get_num_threads()


def openmp_may_bind():
    return pe_openmp_may_bind()


def add_process_core(int core):
    pe_add_process_core(core)


cdef const pe_kernels *active_kernels() noexcept nogil:
    return active


cdef const pe_tuning *active_tuning() noexcept nogil:
    return &tuning


cdef int check(pe_outcome outcome) except -1:
    if outcome.status == c.PE_NO_MEMORY:
        raise MemoryError("no memory for a kernel's scratch space")
    if outcome.status:
        raise KernelFault(FAULTS[outcome.status], outcome.position)
    return 0


cdef pe_outcome run_without_gil(pe_kernel *kernel, const void *job, double cost) noexcept nogil:
    return pe_run(kernel, job, cost)


cdef int run(pe_kernel *kernel, const void *job, double cost) except -1:
    cdef pe_outcome outcome
    with nogil:
        outcome = pe_run(kernel, job, cost)
    return check(outcome)
