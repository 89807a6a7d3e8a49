# cython: binding=True
"""Scoring and exact search. They are compiled, as lookups are, to keep small calls short."""

cimport cython
cimport numpy as cnp

from .._inputs.arrays cimport as_choice, as_int, as_reals, view_of_out
from .._inputs.bags cimport Bags, read_bags
from .._kernels cimport search
from .._kernels.store cimport Snapshot, is_keyed
from .._store.live_keys cimport find_ids, ids_in_bags, like_keys

import numpy as np

from .._inputs.errors import describe_item
from .._inputs.nulls import NO_ROW
from .._kernels.runtime import KernelFault
from .._runtime.memory import memory_limit
from .._store.columns import by_slot
from .._store.keys import without_fillers
from .._table.table import as_rows, row_numbers
from .filters import allowed_rows

cnp.import_array()

cdef dict KERNEL_METRICS = {"dot": search.PE_DOT, "cosine": search.PE_COSINE, "l2": search.PE_L2}
METRICS = tuple(KERNEL_METRICS)
cdef Bags NO_BAGS = Bags.__new__(Bags)
BYTES_A_MATCH = 64  # as it is found, sorted and returned, and as much again left free


cdef search.pe_metric as_metric(metric) except *:
    return KERNEL_METRICS[as_choice(metric, "metric", KERNEL_METRICS)]


cdef Bags read_rows(value, str name, bint any_order, table):
    if value is None:
        return NO_BAGS
    if is_keyed(table) and any_order:
        value = without_fillers(value)
    bags = read_bags(
        value, None, None, None, None, False, name, "weights", is_keyed(table), True, False,
        any_order,
    )
    return bags if bags.offsets is None else bags.flat()


cdef cnp.ndarray candidates_in(table, Bags bags):
    """As the kernels take them: in a table that changes, slots."""
    if bags.indices is None or type(table) is not Snapshot:
        return bags.indices
    if is_keyed(table):
        return (<Snapshot>table).slots_of(ids_in_bags(table, bags, None, True), -1)
    slots = (<Snapshot>table).slots_of(bags.indices, -1)
    return slots.view(np.uint64) if bags.indices.dtype.kind == "u" else slots  # has no NO_ROW


cdef bint is_like_a_result(keys) except -1:
    """An array of single keys among which None may fill, and not one whose items are bags."""
    if type(keys) is not np.ndarray or keys.dtype.kind not in "OUT" or not 1 <= keys.ndim <= 2:
        return False
    kinds = set(map(type, keys)) if keys.ndim == 1 and keys.dtype.kind == "O" else ()
    return keys.ndim == 2 or type(None) in kinds and kinds <= {type(None), str, int}


cdef cnp.ndarray slots_of_result(Snapshot table, keys):
    """In the shape of the keys, with NO_ROW for None."""
    slots, is_key = np.full(keys.shape, NO_ROW), np.not_equal(keys.astype(object), None)
    slots[is_key] = candidates_in(table, read_rows(keys[is_key].tolist(), "rows", False, table))
    return slots


cdef cnp.ndarray read_bias(bias, table, rows):
    if bias is None:
        return None
    return as_reals(by_slot(rows, table.columns, bias, "bias") if is_keyed(rows) else bias, "bias")


cdef bad_query(cnp.ndarray queries, number):
    query = np.atleast_2d(queries)[number]
    with np.errstate(over="ignore", invalid="ignore"):
        is_finite = np.isfinite(query.astype(np.float32))
    if is_finite.all():
        return ValueError("queries changed while the call was reading it")
    item = describe_item(queries, "queries", number * len(query) + is_finite.argmin())
    return ValueError(f"{item}, but a query must be finite in float32")


cdef explain(fault, cnp.ndarray queries, table, Bags candidates, Bags excluded):
    if fault.kind == "row":
        return bad_query(queries, fault.position)
    bags = excluded if fault.kind == "excluded" else candidates
    allowed = row_numbers(bags.indices, bags.name, table)
    return bags.explain(fault, allowed.limit, allowed.what)


@cython.final
cdef class Search:
    """The arguments of a search, which are read once, and one version of its table's rows."""

    def __cinit__(self, queries, table, stored, metric, bias):
        self.queries, self.table, self.stored = as_reals(queries, "queries"), table, stored
        self.metric, self.biases = as_metric(metric), read_bias(bias, table, stored)
        self.candidates = self.excluded = NO_BAGS

    cdef int narrow(self, rows, exclude, where) except -1:
        self.candidates = read_rows(rows, "rows", True, self.stored)
        self.excluded = read_rows(exclude, "exclude", True, self.stored)
        skipped = self.excluded.indices
        if skipped is not None and is_keyed(self.stored):
            skipped = like_keys(find_ids(self.stored, skipped, "exclude"), skipped)
            skipped[skipped < 0] = NO_ROW
        self.skipped, self.skipped_offsets = skipped, self.excluded.offsets
        self.candidate_places = candidates_in(self.stored, self.candidates)
        if where is not None:
            self.allowed = allowed_rows(self.table, self.stored, where, self.candidate_places)
        return 0

    cdef cnp.ndarray places(self):
        """The candidates as the kernels take them, or None for all rows that are `allowed`."""
        if self.allowed is None and self.candidates is NO_BAGS and type(self.stored) is Snapshot:
            self.allowed = allowed_rows(self.table, self.stored, None)
        return self.candidate_places

    cdef tuple best(self, k):
        """The scores and the ids."""
        return self.best_of(k, self.places(), self.candidates.offsets)

    cdef tuple best_of(self, k, cnp.ndarray places, cnp.ndarray offsets):
        try:
            return search.top_k(
                self.queries, self.stored, self.metric, self.biases, as_int(k, "k"), places,
                offsets, self.skipped, self.skipped_offsets, self.allowed,
            )
        except KernelFault as fault:
            raise self.error_for(fault) from None

    cdef error_for(self, fault):
        return explain(fault, self.queries, self.stored, self.candidates, self.excluded)

    cdef names_of(self, cnp.ndarray ids):
        return self.stored.keys_at(ids) if is_keyed(self.stored) else ids


def score(queries, table, rows=None, *, metric="dot", bias=None, out=None):
    """Compare queries with the rows of a table.

    Args:
        queries: A matrix with a query in each row, or one vector, whose result has no first axis.
        table: A `Table`, a `Collection` or a float matrix. It is never copied or decoded whole.
        rows: The candidates. The default is every row, or a `Collection`'s `keys()`. 1-D ids
            serve all queries. Otherwise give a bag for each query, in any form that
            `embedding_bag` takes. `NO_ROW` scores -inf, or inf for "l2".
        metric: "dot", "cosine", or "l2" for the squared distance. A zero vector has cosine 0.
        bias: A value for each row, or the name of a `Collection`'s column, to add to the score.
        out: An array to fill and return.

    Returns:
        float32 scores of shape (queries, candidates). If `rows` is a list of lists, a list
        column, a jagged tensor or a sparse matrix, the scores are flat and in its order.

    Raises:
        IndexError: A row number is out of range, as -1 is.
        KeyError: A candidate is not in the `Collection`.
        ValueError: A query holds NaN or an infinity, or has another width than the table.

    Example:
        >>> pe.score([1.0, 2.0], np.float32([[1, 0], [0, 1], [1, 1]]), rows=[2, 0]).tolist()
        [3.0, 1.0]
    """
    cdef cnp.ndarray vectors = as_reals(queries, "queries"), target = None
    stored = as_rows(table, "table")
    cdef cnp.ndarray biases = read_bias(bias, table, stored)
    cdef Bags candidates = NO_BAGS
    if is_keyed(stored) and is_like_a_result(rows):
        ids = slots_of_result(stored, rows)
    else:
        candidates = read_rows(rows, "rows", False, stored)
        ids = candidates_in(stored, candidates)
    if ids is None and type(stored) is Snapshot:
        ids = stored.slots_of(stored.ids(), -1)
    if out is not None:
        target = view_of_out(out, (queries, rows, bias))
    try:
        return search.score(
            vectors, stored, as_metric(metric), biases, ids, candidates.offsets, target
        )
    except KernelFault as fault:
        raise explain(fault, vectors, stored, candidates, None) from None


def top_k(queries, table, k, *, metric="dot", rows=None, exclude=None, bias=None, where=None):
    """Find the `k` best rows for each query, exactly.

    `queries`, `table`, `metric`, `rows`, `bias` and the errors are those of `score`. A batch of
    queries is much faster than a call for each.

    Args:
        k: How many rows to find. It may exceed the number of rows.
        exclude: Ids to leave out, in any form that `rows` takes. Either may be a set. Keys that
            a `Collection` lacks are passed over.
        where: A filter. For a `Collection`, it maps columns to a value, a list of values or a
            `slice` as a range without its end, and a row must pass every test. For other tables,
            it is a bool for each row.

    Returns:
        The float32 scores, best first, and their int64 rows or their keys. A tie goes to the
        lower row, and no row comes twice or with a score of NaN. If fewer than `k` rows are
        left, the rest are `NO_ROW`, or None among string and uint64 keys, and score -inf, or inf
        for "l2". You can pass such a result as the `rows` or `exclude` of another search.

    Example:
        >>> table = np.float32([[1, 0], [0, 1], [1, 1]])
        >>> scores, rows = pe.top_k([1.0, 2.0], table, 2, exclude=[2])
        >>> scores.tolist(), rows.tolist()
        ([2.0, 1.0], [1, 0])
    """
    cdef Search request = Search(queries, table, as_rows(table, "table"), metric, bias)
    request.narrow(rows, exclude, where)
    scores, found = request.best(k)
    return scores, request.names_of(found)


def within(
    queries, table, threshold, *, metric="dot", rows=None, exclude=None, bias=None, where=None
):
    """Find every row that scores at least as well as `threshold`, exactly.

    Use it to find duplicates, of which `top_k` misses all but `k`. The other arguments and the
    errors are those of `top_k`.

    Args:
        threshold: The least score or, for "l2", the greatest squared distance: one number, or one
            for each query. It is rounded to float32, as scores are.

    Returns:
        The int64 `offsets`, the int64 rows or the keys, and their float32 scores. Query `i` has
        those from `offsets[i]` to `offsets[i + 1]`, best first, and a tie goes to the lower row.

    Raises:
        ValueError: `threshold` is NaN, or lets through more rows than memory can hold.

    Example:
        >>> table = np.float32([[1, 0], [0, 1], [1, 1]])
        >>> offsets, rows, scores = pe.within([[1.0, 2.0], [0.0, 0.0]], table, 2)
        >>> offsets.tolist(), rows.tolist(), scores.tolist()
        ([0, 2, 2], [2, 1], [3.0, 2.0])
    """
    cdef Search request = Search(queries, table, as_rows(table, "table"), metric, bias)
    request.narrow(rows, exclude, where)
    cdef cnp.ndarray bar = as_reals(threshold, "threshold"), places = request.places()
    if (is_nan := np.isnan(bar)).any():
        item = describe_item(bar, "threshold", is_nan.argmax())
        raise ValueError(f"{item}, which no score can reach")
    try:
        offsets, found, scores = search.within(
            request.queries, request.stored, request.metric, request.biases, bar, places,
            request.candidates.offsets, request.skipped, request.skipped_offsets, request.allowed,
            memory_limit() // BYTES_A_MATCH,
        )
    except KernelFault as fault:
        raise request.error_for(fault) from None
    return offsets, request.names_of(found), scores
