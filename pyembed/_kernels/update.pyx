"""Backward passes: sparse gradients, the gradient of sample weights, and optimisers' steps."""

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from . cimport contract as c
from .buffers cimport allocate, describe_rows, open_result, shape_of, type_of
from .bag cimport Features, batch_size
from .ids cimport PE_MAX
from .runtime cimport active_kernels, active_tuning, check, run_without_gil
from .store cimport Snapshot, SteppedKeys, step_together

import numpy as np

from .runtime import KernelFault, get_num_threads

cnp.import_array()

cdef cnp.dtype BYTE = np.dtype(np.uint8), INT64 = np.dtype(np.int64)
cdef cnp.dtype FLOAT32 = np.dtype(np.float32)
cdef dict METHODS = {
    "sgd": PE_SGD, "adagrad": PE_ADAGRAD, "rowwise_adagrad": PE_ROWWISE_ADAGRAD, "adam": PE_ADAM,
}


class BackwardFault(KernelFault):
    """`number` is that of the call with the fault or, for the kind "row", that of the table.

    The kind "gradient" says that some call's gradient is not finite.
    """

    def __init__(self, kind, position, number):
        super().__init__(kind, position)
        self.number = number


cdef int check_in(int64_t number, c.pe_outcome outcome) except -1:
    try:
        return check(outcome)
    except KernelFault as fault:
        raise BackwardFault(fault.kind, fault.position, number) from None


cdef void *hold(list held, int64_t count, int64_t size) except NULL:
    """Memory that lasts as long as the list."""
    cdef cnp.ndarray memory = allocate((count + 1, (size + 7) // 8), INT64)
    held.append(memory)
    return memory.data


cdef (uintptr_t, uintptr_t) extent(
    const uint8_t *data, int64_t count, int64_t stride, int64_t row_bytes
) noexcept:
    cdef uintptr_t first = <uintptr_t>data, last = first + max(count - 1, 0) * stride
    return min(first, last), max(first, last) + row_bytes


cdef tuple identity_of(const c.pe_rows *rows):
    return <uintptr_t>rows.data, rows.count, rows.stride, rows.dim, <int>rows.format


cdef class PlannedCall:
    """A lookup whose offsets are checked. `shape` is that of its result."""

    cdef int plan(
        self, const pe_lookup *lookup, int64_t batch, bint pooled, held
    ) except -1:
        """`held` keeps alive what the lookup points to, but for its features, which are copied."""
        cdef int64_t f, count = lookup.num_features, width = 0
        self.held, self.call.lookup = [held], lookup[0]
        features = <pe_feature *>hold(self.held, 2 * count, sizeof(pe_feature))
        memcpy(features, lookup.features, count * sizeof(pe_feature))
        self.call.lookup.features = features
        self.call.routes = <pe_route *>hold(self.held, count, sizeof(pe_route))
        segments = <pe_segment *>hold(self.held, count, sizeof(pe_segment))
        starts = <int64_t *>hold(self.held, batch * count if lookup.offsets.data else 0, 8)
        check(plan_call(&self.call, batch, pooled, features + count, segments, starts))
        for f in range(count):
            width = max(width, features[count + f].column + features[f].rows.dim)
        self.shape = (batch if pooled else lookup.input.ids.count, width)
        return 0

    def set_gradient(self, cnp.ndarray gradient not None):
        """float32, or float64 for one such table. The values of a row must be adjacent."""
        cdef c.pe_rows rows
        describe_rows(gradient, "grad_output", &rows)
        cdef bint may_be_wide = (
            self.call.lookup.num_features == 1 and self.call.features.rows.format == c.PE_ROW_F64
        )
        cdef bint has_type = gradient.itemsize == 4 or (gradient.itemsize == 8 and may_be_wide)
        if shape_of(gradient) != self.shape or not has_type:
            raise ValueError("the gradient does not fit the lookup")
        self.gradient, self.call.gradient = gradient, rows.data
        self.call.gradient_rows, self.call.gradient_columns = rows.count, rows.dim
        self.call.gradient_stride = rows.stride


def plan_batch(
    Features features not None, cnp.ndarray ids not None, cnp.ndarray offsets not None,
    cnp.ndarray weights, bint pooled,
):
    cdef pe_lookup lookup
    cdef PlannedCall planned = PlannedCall()
    features.start(&lookup, ids, offsets, weights)
    cdef int64_t batch = batch_size(lookup.offsets.count, lookup.num_features)
    planned.plan(&lookup, batch, pooled, (features, ids, offsets, weights))
    return planned


cdef class Workspace:
    """Scratch memory that one pass leaves to the next, since fresh pages are slow to touch.

    It counts the steps too, so that neither a signal nor a fork can part one from its count.
    """

    cdef cnp.ndarray memory
    cdef public uint64_t steps

    cdef void *provide(self, double size) except NULL:
        if self.memory is None or not size <= self.memory.shape[0] <= 4 * size + (1 << 20):
            self.memory = None
            self.memory = allocate((int(size * 1.125),), BYTE)
        return self.memory.data


cdef struct Step:
    const pe_backward *job
    pe_runner on
    uint64_t *count


cdef void update_and_count(void *untyped) noexcept nogil:
    """It cannot fail: this thread has had its scratch memory since routing."""
    cdef Step *step = <Step *>untyped
    update_rows(step.job, step.on)
    step.count[0] += 1


cdef class Pass:
    """Takes the gradients of some calls to the rows of `tables`, which are Rows or matrices.

    A feature belongs to the first of them that is the same memory, or to none.
    """

    cdef pe_backward job
    cdef pe_runner on
    cdef list held, tables, states
    cdef Workspace workspace
    cdef cnp.dtype dtype

    def __cinit__(self, list calls not None, list tables not None):
        cdef PlannedCall planned
        cdef int64_t number, f
        self.held, self.tables, self.dtype = list(calls), list(tables), FLOAT32
        self.on = pe_runner(kernels=active_kernels(), run=run_without_gil)
        self.job.num_calls, self.job.num_targets = len(calls), len(tables)
        self.job.calls = <pe_call *>hold(self.held, len(calls), sizeof(pe_call))
        self.job.targets = <pe_target *>hold(self.held, len(tables), sizeof(pe_target))
        memset(self.job.targets, 0, len(tables) * sizeof(pe_target))
        numbers = {}
        for number in range(self.job.num_targets):
            describe_rows(tables[number], "a table", &self.job.targets[number].rows)
            numbers.setdefault(identity_of(&self.job.targets[number].rows), number)
        for number, planned in enumerate(calls):
            if planned is None or planned.gradient is None:
                raise ValueError("a call has no gradient")
            if planned.gradient.itemsize == 8:
                if len(calls) > 1:
                    raise ValueError("a float64 gradient must be the only one")
                self.dtype = planned.gradient.descr
            self.job.calls[number] = planned.call
            for f in range(planned.call.lookup.num_features):
                rows = identity_of(&planned.call.features[f].rows)
                planned.call.routes[f].target = numbers.get(rows, -1)
        self.job.type = type_of(self.dtype, "grad_output")
        self.job.rule.method, self.job.rule.clip = PE_EMIT, INFINITY
        self.job.tuning, self.job.num_threads = active_tuning(), get_num_threads()

    cdef int route(self, Workspace workspace) except -1:
        cdef c.pe_outcome outcome
        cdef int64_t failed = 0
        lay_out(&self.job, workspace.provide(lay_out(&self.job, NULL)))
        self.held.append(workspace.memory)
        if not keys_fit(&self.job):
            raise ValueError("a table's rows times the batch's ids must stay below 2**62")
        with nogil:
            outcome = route_calls(&self.job, self.on, &failed)
        return check_in(failed, outcome)

    cdef int group(self) except -1:
        cdef c.pe_outcome outcome
        with nogil:
            outcome = group_by_row(&self.job, self.on)
            if not outcome.status and self.job.rule.method == PE_EMIT:
                count_distinct(&self.job)
        return check(outcome)

    def sparse_gradients(self):
        """For each table, its distinct rows in order and their sums."""
        cdef cnp.ndarray numbers, sums
        cdef pe_target *target
        self.route(Workspace())
        self.group()
        results = []
        for number in range(self.job.num_targets):
            target = &self.job.targets[number]
            numbers = allocate((target.num_distinct,), INT64)
            shape = target.num_distinct, target.rows.dim
            sums = open_result(None, shape, self.dtype, None, False)
            target.numbers, target.sums = <int64_t *>numbers.data, <uint8_t *>sums.data
            results.append((numbers, sums))
        cdef c.pe_outcome outcome
        with nogil:
            outcome = update_rows(&self.job, self.on)
        check(outcome)
        return results

    def weights_gradient(self):
        """For a pass with one call and no tables: a number for each id."""
        cdef pe_call *call = self.job.calls
        if self.job.num_calls != 1 or self.job.num_targets:
            raise ValueError("the weights' gradient is of one call, for no table")
        for f in range(call.lookup.num_features):
            if call.features[f].pooling == PE_MAX:
                raise ValueError("max pooling has no weights to take a gradient")
        cdef cnp.ndarray result = allocate((call.lookup.input.ids.count,), self.dtype)
        call.weights_gradient = <uint8_t *>result.data
        self.route(Workspace())
        return result

    def prepare_step(self, str method, rule, list states, Workspace workspace not None):
        """Does all that can fail, and changes nothing. The caller answers for the tables being
        writable and disjoint. `states` has a RowState for each."""
        cdef int64_t number, failed = 0
        cdef c.pe_outcome outcome
        if self.job.type != c.PE_F32:
            raise TypeError("an optimiser takes float32 gradients")
        self.job.rule = pe_rule(
            method=METHODS[method], rate=rule.rate, eps=rule.eps, keep=rule.keep, l2=rule.l2,
            clip=rule.clip, forget=rule.forget, stochastic=rule.stochastic,
        )
        self.states = list(states)
        for number in range(self.job.num_targets):
            self.prepare_target(&self.job.targets[number], self.states[number].arrays)
            self.job.targets[number].noise = mix(mix(mix(rule.seed) + <uint64_t>rule.step) + number)
        self.route(workspace)
        if not is_gradient_finite(&self.job):
            raise BackwardFault("gradient", 0, 0)
        self.group()
        with nogil:
            outcome = check_sums(&self.job, self.on, &failed)
        check_in(failed, outcome)
        self.workspace = workspace

    def take_step(self):
        cdef Workspace workspace = self.workspace
        cdef pe_target *target
        if workspace is None:
            raise ValueError("the step is not prepared")
        self.workspace = None
        live = [at for at, table in enumerate(self.tables) if type(table) is Snapshot]
        stepped = <SteppedKeys *>hold(self.held, len(live), sizeof(SteppedKeys))
        for place, at in enumerate(live):
            target = &self.job.targets[<int64_t>at]
            target.moves = target.spare
            stepped[<int64_t>place] = SteppedKeys(
                target.keys, &target.num_keys, self.job.source_bits, target.spare, &target.rows.data
            )
        cdef Step step = Step(&self.job, self.on, &workspace.steps)
        snapshots, states = [self.tables[at] for at in live], [self.states[at] for at in live]
        step_together(snapshots, states, stepped, update_and_count, &step)

    cdef int prepare_target(self, pe_target *target, state) except -1:
        cdef cnp.ndarray array
        cdef pe_method method = self.job.rule.method
        cdef const c.pe_rows *rows = &target.rows
        cdef int64_t at, width = 1 if method == PE_ROWWISE_ADAGRAD else rows.dim
        if c.PE_FORMATS[<int>rows.format].stored_type < c.PE_F32 or not rows.dim:
            raise TypeError("an optimiser takes fp32, fp16 and bf16 tables with a column")
        self.copy_gradients_in(extent(rows.data, rows.count, rows.stride, rows.row_bytes))
        for at in range(0 if method == PE_SGD else 2 if method == PE_ADAM else 1):
            array = state[at]
            if array is None or not (
                cnp.PyArray_ISCARRAY(array) and array.descr.type_num == cnp.NPY_FLOAT32
                and cnp.PyArray_SIZE(array) >= rows.count * width
            ):
                raise ValueError("an optimiser's state must be writable float32, for every row")
            target.state[at] = <float *>array.data
            self.copy_gradients_in(extent(<uint8_t *>array.data, rows.count, 4 * width, 4 * width))
        return 0

    cdef void copy_gradients_in(self, (uintptr_t, uintptr_t) written) noexcept:
        cdef pe_call *call
        for number in range(self.job.num_calls):
            call = &self.job.calls[number]
            low, high = extent(
                call.gradient, call.gradient_rows, call.gradient_stride, 4 * call.gradient_columns
            )
            call.copy_gradient |= low < written[1] and written[0] < high


cdef uint64_t mix(uint64_t value) noexcept:
    """SplitMix64."""
    value += 0x9e3779b97f4a7c15ULL
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9ULL
    value = (value ^ value >> 27) * 0x94d049bb133111ebULL
    return value ^ value >> 31
