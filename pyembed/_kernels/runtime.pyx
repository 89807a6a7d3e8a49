"""The one extension that links the C kernels: it holds the active variant and the thread pool."""

from .contract cimport PE_BAD_INDEX, PE_BAD_OFFSETS, PE_NO_MEMORY, PE_NUM_CORES


cdef extern from "cpu.h":
    const pe_kernels *pe_variant(int rank)
    bint pe_can_run(const pe_kernels *variant)
    pe_core pe_this_core()

cdef extern from "pool.h" nogil:
    enum:
        PE_MAX_THREADS
    void pe_set_num_threads(int count)
    int pe_get_num_threads()
    pe_status pe_run(pe_kernel *kernel, const void *job, double cost)

cdef extern from *:
    const char *COMPILER_VERSION "__VERSION__"

MAX_THREADS = PE_MAX_THREADS
NUM_CORE_KINDS = <int>PE_NUM_CORES
COMPILER = COMPILER_VERSION.decode()


class KernelRefusal(ValueError):
    """A kernel met a bad index or offset. It does not say which: the caller looks for it."""


cdef dict ranks = {}
while pe_variant(len(ranks)):
    ranks[pe_variant(len(ranks)).isa.decode()] = len(ranks)

cdef const pe_kernels *active = pe_variant(ranks["scalar"])
cdef pe_core core = pe_this_core()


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


def assume_core(int kind):
    """Lets one machine test every way to prefetch. Returns the kind before."""
    global core
    cdef int before = core
    core = <pe_core>kind
    return before


def set_num_threads(int count):
    pe_set_num_threads(max(1, min(count, <int>PE_MAX_THREADS)))


def get_num_threads():
    return pe_get_num_threads()


cdef const pe_kernels *active_kernels() noexcept:
    return active


cdef pe_core active_core() noexcept:
    return core


cdef int check(pe_status status) except -1:
    if status == PE_BAD_INDEX or status == PE_BAD_OFFSETS:
        raise KernelRefusal("an index or an offset changed while the call was reading it")
    if status == PE_NO_MEMORY:
        raise MemoryError("no memory for this thread's scratch space")
    return 0


cdef int run(pe_kernel *kernel, const void *job, double cost) except -1:
    cdef pe_status status
    with nogil:
        status = pe_run(kernel, job, cost)
    return check(status)
