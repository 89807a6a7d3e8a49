"""Helpers for jagged data: flat values, divided into segments by lengths or offsets."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._inputs.arrays import (
    INT64,
    Array,
    DType,
    as_array,
    as_dtype,
    as_int,
    as_integer_vector,
    as_integers,
    as_out,
    is_float,
)
from .._inputs.errors import Indices, Lengths, Offsets, Segments, explain
from .._inputs.nulls import refuse_nulls
from .._kernels import jagged
from .._kernels.runtime import KernelFault

_INT32 = np.dtype(np.int32)


def as_items(values: Any, name: str, rank: int = 1) -> Array:
    """Numbers that are moved but never read; the axes past `rank` belong to each item."""
    array = as_array(values, name)
    if not array.size and isinstance(values, list | tuple):
        array = array.astype(np.int64)
    if array.dtype.kind not in "iufbc" and array.dtype.type.__module__ != "ml_dtypes":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}")
    if array.ndim < rank:
        raise ValueError(f"{name} needs {rank} or more dimensions, not shape {array.shape}")
    return array


def running_total(lengths: Array, name: str, dtype: DType, out: Array | None = None) -> Array:
    try:
        return jagged.cumsum(lengths, dtype, out)
    except KernelFault as fault:
        raise explain(fault, length=Lengths(lengths, name, dtype)) from None


def closed_offsets(lengths: Array, name: str, count: int, of: str) -> Array:
    """Offsets for lengths that must cover exactly `count` entries."""
    offsets = running_total(lengths, name, INT64)
    if offsets[-1] != count:
        raise ValueError(f"{name} add up to {offsets[-1]}, but {of} has {count} entries")
    return offsets


def as_item_weights(weights: Any, values: Array) -> Array | None:
    if weights is None:
        return None
    array = as_items(weights, "weights")
    refuse_nulls(weights, array, "weights", pandas_nan=True)
    if len(array) != len(values):
        raise ValueError(f"weights has {len(array)} entries, but values has {len(values)}")
    return array


def lengths_to_offsets(lengths: ArrayLike, *, dtype: Any = None, out: Array | None = None) -> Array:
    """Return the running total of 1-D `lengths`. It starts at 0, so it is one entry longer.

    `dtype` is int32 or int64. By default, int32 lengths give int32 and others give int64.

    Raises:
        ValueError: A length is negative, or the total overflows.

    Example:
        >>> pe.lengths_to_offsets([2, 0, 3]).tolist()
        [0, 2, 2, 5]
    """
    sizes, out = as_integer_vector(lengths, "lengths"), as_out(out, lengths)
    if dtype is not None:
        name, chosen = "dtype", as_dtype(dtype)
    elif out is not None:
        name, chosen = "out", out.dtype
    else:
        name, chosen = "", sizes.dtype if sizes.dtype == _INT32 else INT64
    if chosen != _INT32 and chosen != INT64:
        raise TypeError(f"{name} must be int32 or int64, not {chosen}")
    return running_total(sizes, "lengths", chosen, out)


def permute_features(
    permute: ArrayLike, lengths: ArrayLike, values: ArrayLike, weights: ArrayLike | None = None
) -> tuple[Array, Array, Array | None]:
    """Select features, in any order and with repeats, as FBGEMM's `permute_2D_sparse_data` does.

    `lengths` has the shape (features, batch size). Returns the new lengths, values and weights.

    Example:
        >>> lengths, values, _ = pe.permute_features([1, 0], [[1], [2]], [7, 8, 9])
        >>> lengths.tolist(), values.tolist()
        ([[2], [1]], [8, 9, 7])
    """
    order, sizes = as_integers(permute, "permute", IndexError), as_integers(lengths, "lengths")
    if order.ndim != 1 or sizes.ndim != 2:
        raise ValueError(
            f"permute and lengths must have 1 and 2 dimensions, not {order.ndim} and {sizes.ndim}"
        )
    items = as_items(values, "values")
    item_weights = as_item_weights(weights, items)
    order, offsets = order.copy(), closed_offsets(sizes, "lengths", len(items), "values")
    try:
        moved = jagged.take_features(items, offsets, order, *sizes.shape)
    except KernelFault as fault:
        features = Indices(order, "permute", len(sizes), f"{len(sizes)} features")
        raise explain(fault, features) from None
    if item_weights is not None:
        item_weights = jagged.take_features(item_weights, offsets, order, *sizes.shape)
    return sizes.take(order.astype(np.intp, copy=False), 0), moved, item_weights


def _as_padding(value: Any, dtype: DType) -> bytes:
    given = as_items(value, "padding_value", 0)
    if given.ndim or (given.dtype.kind == "c" and dtype.kind != "c"):
        raise TypeError(f"padding_value must be one number that {dtype} can hold")
    with np.errstate(all="ignore"):
        stored = given.astype(dtype)
    may_round = is_float(dtype) or dtype.kind in "cV"
    if np.isfinite(stored) != np.isfinite(given) if may_round else stored.item() != given.item():
        raise ValueError(f"padding_value={value!r} does not fit {dtype}")
    return stored.tobytes()


def _longest_segment(offsets: Array, num_items: int) -> int:
    """0 for offsets that the kernel will refuse, so that they ask for no memory."""
    lengths = np.diff(offsets.astype(INT64))
    return int(lengths.max(initial=0)) if np.abs(lengths).sum(dtype=float) == num_items else 0


def jagged_to_padded(
    values: ArrayLike,
    offsets: ArrayLike,
    max_length: int | None = None,
    padding_value: complex = 0,
    *,
    out: Array | None = None,
) -> Array:
    """Give each segment of `values` a row, padded or cut to `max_length`.

    `offsets` runs from 0 to `len(values)`, and `max_length` defaults to the longest segment. The
    result has the shape `(segments, max_length) + values.shape[1:]`.

    Example:
        >>> pe.jagged_to_padded([7, 8, 9], [0, 1, 3]).tolist()
        [[7, 0], [8, 9]]
    """
    items, starts = as_items(values, "values"), as_integer_vector(offsets, "offsets")
    if max_length is None:
        max_length = _longest_segment(starts, len(items))
    max_length = as_int(max_length, "max_length")
    if not 0 <= max_length < 2**63:
        raise ValueError(f"max_length={max_length} is not a length")
    padding = _as_padding(padding_value, items.dtype)
    try:
        return jagged.pad(items, starts, max_length, padding, as_out(out, offsets))
    except KernelFault as fault:
        raise explain(fault, offsets=Offsets(starts, "offsets", len(items), "values")) from None


def padded_to_jagged(padded: ArrayLike, offsets: ArrayLike, *, out: Array | None = None) -> Array:
    """Join the leading part of each row of `padded`. It is the reverse of `jagged_to_padded`.

    Raises:
        ValueError: A segment is longer than its row.

    Example:
        >>> pe.padded_to_jagged([[7, 0], [8, 9]], [0, 1, 3]).tolist()
        [7, 8, 9]
    """
    rows, starts = as_items(padded, "padded", 2), as_integer_vector(offsets, "offsets")
    try:
        return jagged.unpad(rows, starts, as_out(out, offsets))
    except KernelFault as fault:
        rule = (
            f"asks for {{length}} items from row {{position}} of padded, which has {rows.shape[1]}"
        )
        bounds = Offsets(starts, "offsets", rows.shape[0] * rows.shape[1], "padded")
        raise explain(fault, offsets=bounds, length=Segments(starts, "offsets", rule)) from None
