"""Lookups in one table."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._args import arrow
from .._args.arrays import (
    Array,
    as_choice,
    as_flag,
    as_int,
    as_integers,
    as_out,
    as_reals,
    result_dtype,
)
from .._args.errors import check_offsets
from .._kernels import bag
from .._kernels.runtime import KernelRefusal
from .._table.table import Table, as_rows, check_row_numbers, read_rows

MODES = ("sum", "mean", "max")


def embedding_bag(
    input: ArrayLike,
    weight: Table | ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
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
    """
    rows = weight if type(weight) is np.ndarray else as_rows(weight, "weight")
    if padding_idx is None and dtype is None and out is None:
        result = bag.pool_at_once(
            input, rows, offsets, include_last_offset, mode, per_sample_weights
        )
        if result is not None:
            return result
    is_column = type(input) is not np.ndarray and arrow.is_list_column(input)
    if is_column:
        if offsets is not None:
            raise ValueError("offsets must be None when input is a list column: each list is a bag")
        input, offsets, per_sample_weights = arrow.flatten_bags(input, per_sample_weights)
        include_last_offset = True
    ids = as_integers(input, "input", IndexError)
    starts = None if offsets is None else as_integers(offsets, "offsets")
    closed = as_flag(include_last_offset, "include_last_offset")
    mode = as_choice(mode, "mode", MODES)
    weights = None
    if per_sample_weights is not None:
        if mode == "max":
            raise ValueError("per_sample_weights works with mode 'sum' or 'mean', not 'max'")
        weights = as_reals(per_sample_weights, "per_sample_weights")
    if padding_idx is not None:
        padding_idx = as_int(padding_idx, "padding_idx")
    if dtype is not None or out is not None:
        out = as_out(out, input, offsets, per_sample_weights)
        dtype = result_dtype(dtype, out)
    try:
        return bag.pool(ids, rows, starts, closed, mode, weights, padding_idx, dtype, out)
    except KernelRefusal:
        if starts is not None:
            check_offsets(starts, "offsets", ids.size, "input", closed=closed)
        check_row_numbers(ids, "input", rows, starts if is_column else None)
        raise


def embedding(
    input: ArrayLike, weight: Table | ArrayLike, *, dtype: Any = None, out: Array | None = None
) -> Array:
    """Look up rows without pooling. Returns `input.shape + (width,)`.

    The arguments are those of `embedding_bag`. `Table.take` gives the rows undecoded.
    """
    ids, out = as_integers(input, "input", IndexError), as_out(out, input)
    return read_rows(ids, "input", as_rows(weight, "weight"), result_dtype(dtype, out), out)
