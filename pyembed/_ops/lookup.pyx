# cython: binding=True
"""Lookups in one table. They are compiled because a small one takes less than a Python call."""

cimport numpy as cnp

from .._args.arrays cimport (
    as_array, as_choice, as_flag, as_int, as_integers, as_reals, result_dtype, view_of_out,
)
from .._kernels cimport bag
from .._kernels.ids cimport PE_MAX, PE_MEAN, PE_SUM, pe_pooling

from .._args import arrow
from .._args.errors import Offsets, explain
from .._kernels.runtime import KernelFault
from .._table.table import Table, row_numbers

cnp.import_array()

cdef dict POOLINGS = {"sum": PE_SUM, "mean": PE_MEAN, "max": PE_MAX}
MODES = tuple(POOLINGS)


cdef rows_of(weight):
    if cnp.PyArray_CheckExact(weight):
        return weight
    return weight._live_rows() if isinstance(weight, Table) else as_array(weight, "weight")


cdef cnp.ndarray as_weights(value, str name, pe_pooling pooling):
    if pooling == PE_MAX:
        raise ValueError(f"{name} works with mode 'sum' or 'mean', not 'max'")
    return as_reals(value, name)


def embedding_bag(
    input, weight, offsets=None, *, mode="mean", per_sample_weights=None,
    include_last_offset=False, padding_idx=None, dtype=None, out=None, row_weights=None,
    normalize=False,
):
    """Pool bags of rows, as `torch.nn.functional.embedding_bag` does. Returns (bags, width).

    Args:
        input: Row numbers: 1-D with `offsets`, 2-D with a bag in each row, or an Arrow list column.
        weight: A `Table` or a float matrix. It is never copied.
        offsets: Where each bag starts in `input`, from 0.
        mode: "sum", "mean" or "max". An empty bag gives zeros.
        per_sample_weights: A factor for each index. A mean divides by the count all the same.
        include_last_offset: Whether `offsets` ends with `len(input)`.
        padding_idx: A row that is skipped and not counted.
        dtype: float32, float16 or bfloat16; by default that of `weight`, or float32 for a `Table`.
        out: Where to put the result.
        row_weights: A factor for each row of `weight`, which multiplies `per_sample_weights`.
        normalize: Whether to scale each result to unit length. Zeros stay zeros.
    """
    cdef cnp.ndarray starts = None, weights = None, factors = None, target = None
    rows = rows_of(weight)
    cdef bint is_column = not cnp.PyArray_CheckExact(input) and arrow.is_list_column(input)
    if is_column:
        if offsets is not None:
            raise ValueError("offsets must be None when input is a list column: each list is a bag")
        input, offsets, per_sample_weights = arrow.flatten_bags(input, per_sample_weights)
        include_last_offset = True
    ids = as_integers(input, "input", IndexError)
    if offsets is not None:
        starts = as_integers(offsets, "offsets")
    cdef bint closed = as_flag(include_last_offset, "include_last_offset")
    cdef pe_pooling pooling = POOLINGS[as_choice(mode, "mode", POOLINGS)]
    if per_sample_weights is not None:
        weights = as_weights(per_sample_weights, "per_sample_weights", pooling)
    if row_weights is not None:
        factors = as_weights(row_weights, "row_weights", pooling)
    if padding_idx is not None:
        padding_idx = as_int(padding_idx, "padding_idx")
    if out is not None:
        target = view_of_out(out, (input, offsets, per_sample_weights, row_weights))
    try:
        return bag.pool(
            ids, rows, starts, closed, pooling, weights, padding_idx, factors,
            as_flag(normalize, "normalize"), result_dtype(dtype, target), target,
        )
    except KernelFault as fault:
        indices = row_numbers(ids, "input", rows, starts if is_column else None)
        raise explain(fault, indices, Offsets(starts, "offsets", ids.size, "input")) from None


def embedding(input, weight, *, dtype=None, out=None):
    """Look up rows without pooling. Returns `input.shape + (width,)`.

    The arguments are those of `embedding_bag`. `Table.take` gives the rows undecoded.
    """
    ids, rows = as_integers(input, "input", IndexError), rows_of(weight)
    cdef cnp.ndarray target = None if out is None else view_of_out(out, (input,))
    try:
        return bag.sequence(ids, "input", rows, result_dtype(dtype, target), target)
    except KernelFault as fault:
        raise explain(fault, row_numbers(ids, "input", rows)) from None
