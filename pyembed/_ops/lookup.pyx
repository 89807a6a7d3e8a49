# cython: binding=True
"""Lookups in one table. They are compiled because a small one takes less than a Python call."""

cimport numpy as cnp

from .._inputs.arrays cimport (
    as_array, as_choice, as_flag, as_int, as_integers, as_reals, result_dtype, view_of_out,
)
from .._inputs.bags cimport Bags, read_bags
from .._kernels cimport bag
from .._kernels.ids cimport PE_MAX, PE_MEAN, PE_SUM, pe_pooling
from .._kernels.store cimport is_keyed
from .._store.live_keys cimport ids_in_bags, ids_in_shape, one_key

from .._inputs.errors import explain
from .._kernels.runtime import KernelFault
from .._store.columns import weights_by_id
from .._table.table import AnyTable, row_numbers

cnp.import_array()

cdef dict POOLINGS = {"sum": PE_SUM, "mean": PE_MEAN, "max": PE_MAX}
MODES = tuple(POOLINGS)


cdef rows_of(weight):
    if cnp.PyArray_CheckExact(weight):
        return weight
    return weight._live_rows() if isinstance(weight, AnyTable) else as_array(weight, "weight")


cdef int refuse_under_max(str name, pe_pooling pooling) except -1:
    if pooling == PE_MAX:
        raise ValueError(f"{name} works with mode 'sum' or 'mean', not 'max'")
    return 0


cdef tuple read_lookup(
    pe_lookup *job, pe_feature *feature, input, weight, offsets, mode, per_sample_weights,
    include_last_offset, padding_idx, lengths, mask, row_weights, normalize,
):
    """Fills in all of a job but its segments and its result, from `embedding_bag`'s arguments.

    Returns what the job points into: the Bags, the table's rows and the row weights.
    """
    cdef cnp.ndarray factors = None
    rows = rows_of(weight)
    cdef bint closed = as_flag(include_last_offset, "include_last_offset")
    cdef pe_pooling pooling = PE_MEAN
    if mode is not None:
        pooling = POOLINGS[as_choice(mode, "mode", POOLINGS)]
    cdef Bags bags = read_bags(
        input, offsets, lengths, mask, per_sample_weights, closed, "input", "per_sample_weights",
        is_keyed(rows), False, False, True, pooling == PE_SUM,
    )
    if bags.weights is not None:
        own = "an input that has its own weights"
        refuse_under_max(own if per_sample_weights is None else "per_sample_weights", pooling)
    if row_weights is not None:
        refuse_under_max("row_weights", pooling)
    cdef cnp.ndarray ids
    if is_keyed(rows):
        ids = ids_in_bags(rows, bags, one_key(padding_idx, "padding_idx"))
        padding_idx = None if padding_idx is None else rows.num_ids
        if row_weights is not None:
            bags.weights = weights_by_id(rows, weight.columns, row_weights, ids, bags.weights)
        bags.indices = ids
    elif row_weights is not None:
        factors = as_reals(row_weights, "row_weights")
    if padding_idx is not None:
        padding_idx = as_int(padding_idx, "padding_idx")
    bag.describe_feature(rows, "weight", pooling, feature)
    bag.start_job(job, feature, bags.indices, bags.offsets, bags.weights, "input")
    if bags.offsets is None:
        job.bag_size = bags.width
    feature.padding = bag.padding_row(padding_idx, feature.rows.count)
    job.normalize = as_flag(normalize, "normalize")
    if mode is None and not job.normalize and (bags.weights is not None or factors is not None):
        raise ValueError(
            "with weights, mode must be given: 'sum' adds up the weighted rows, and 'mean' "
            "then divides by their number, not by the sum of the weights"
        )
    if factors is not None:
        bag.describe_row_weights(job, factors)
    return bags, rows, factors


def embedding_bag(
    input, weight, offsets=None, *, mode=None, per_sample_weights=None,
    include_last_offset=False, padding_idx=None, dtype=None, out=None, lengths=None, mask=None,
    row_weights=None, normalize=False,
):
    """Pool each bag of ids into one vector, as `torch.nn.functional.embedding_bag` does.

    Args:
        input: The ids. They may be 1-D with `offsets` or `lengths`, 2-D with a bag in each row,
            lists of lists, a data frame's list column, a jagged tensor or a sparse matrix.
        weight: A `Table`, a `Collection` or a float matrix. It is never copied.
        offsets: Where each bag starts in `input`. They start at 0 and never fall.
        mode: "sum", "mean" or "max". An empty bag gives zeros, and a NaN wins a max. The default
            is "mean", but with weights you must choose, unless `normalize` is set.
        per_sample_weights: A factor for each id, under "sum" or "mean". A mean divides by the
            number of ids, not by the sum of the weights.
        include_last_offset: Whether `offsets` ends with `len(input)`.
        padding_idx: An id that is skipped and not counted. A negative row counts from the end.
        dtype: float32, float16 or bfloat16, or float64 for such a matrix. The default is that of
            a matrix, and otherwise float32.
        out: An array to fill and return.
        lengths: The size of each bag in 1-D `input`, or how much of each row is valid.
        mask: Shaped like `input`, with 1 for each id to keep, as an attention mask has.
        row_weights: A factor for each row, such as its IDF, or the name of a `Collection`'s
            column. It multiplies `per_sample_weights`.
        normalize: Whether to scale each result to unit length. Zeros stay zeros.

    Returns:
        An array of shape (bags, width).

    Raises:
        IndexError: A row number is out of range.
        KeyError: A key is not in the `Collection`. A `TableBatch` can leave such keys out.
        ValueError: The offsets, lengths or weights do not fit the ids.

    Example:
        >>> weight = np.float32([[1], [10], [100]])
        >>> pe.embedding_bag([[0, 1], [], [2]], weight, mode="sum").tolist()
        [[11.0], [0.0], [100.0]]
    """
    cdef pe_lookup job
    cdef pe_feature feature
    cdef cnp.ndarray target = None
    held = read_lookup(
        &job, &feature, input, weight, offsets, mode, per_sample_weights, include_last_offset,
        padding_idx, lengths, mask, row_weights, normalize,
    )
    cdef Bags bags = <Bags>held[0]
    rows, inputs = held[1], None
    if out is not None:
        target = view_of_out(out, (input, offsets, lengths, mask, per_sample_weights, row_weights))
        inputs = (rows, bags.indices, bags.offsets, bags.weights, held[2])
    try:
        return bag.pool(&job, bags.count, rows, result_dtype(dtype, target), target, inputs)
    except KernelFault as fault:
        limit = feature.rows.count
        raise bags.explain(fault, limit, f"a table of {limit} rows") from None


def embedding(input, weight, *, dtype=None, out=None):
    """Look up one vector for each id, without pooling.

    The arguments and the errors are those of `embedding_bag`.

    Returns:
        An array of shape `input.shape + (width,)`.

    Example:
        >>> pe.embedding([2, 0], np.float32([[1], [10], [100]])).tolist()
        [[100.0], [1.0]]
    """
    rows = rows_of(weight)
    ids = ids_in_shape(rows, input) if is_keyed(rows) else as_integers(input, "input", IndexError)
    cdef cnp.ndarray target = None if out is None else view_of_out(out, (input,))
    try:
        return bag.sequence(ids, "input", rows, result_dtype(dtype, target), target)
    except KernelFault as fault:
        raise explain(fault, row_numbers(ids, "input", rows)) from None
