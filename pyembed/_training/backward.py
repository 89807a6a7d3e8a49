"""The gradients of lookups: of their tables' rows, and of their sample weights."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._batched.batch import TableBatch
from .._inputs.arrays import Array, result_dtype
from .._kernels.runtime import KernelFault
from .._kernels.update import Pass
from .._store.collection import Collection
from .batch_call import BatchCall, read_gradient
from .one_table import OneTableCall

SparseGradient = tuple[NDArray[np.int64], Array]


def _before_normalizing(gradient: Array, pooled: Array) -> Array:
    """Only what is at right angles to a row turns it. A row of zeros takes no gradient."""
    wide = pooled.astype(np.float64)
    with np.errstate(all="ignore"):
        largest = np.abs(wide).max(axis=1, keepdims=True, initial=0)
        wide /= largest  # which keeps the squares in range
        length = np.sqrt(np.einsum("ij,ij->i", wide, wide))[:, None]
        wide /= length
        wide *= -np.einsum("ij,ij->i", wide, gradient)[:, None]
        wide += gradient
        wide /= length * largest
        wide[largest[:, 0] == 0] = 0
        return wide.astype(gradient.dtype)


def _read_call(grad_output: Any, *arguments: Any, **options: Any) -> OneTableCall:
    call = OneTableCall(*arguments, **options)
    gradient = read_gradient(grad_output, call.planned.shape, call.dtype)
    if call.unnormalized is not None:
        gradient = _before_normalizing(gradient, call.unnormalized)
    call.planned.set_gradient(gradient)
    return call


def embedding_bag_backward(
    grad_output: ArrayLike,
    input: Any,
    weight: Any,
    offsets: ArrayLike | None = None,
    *,
    mode: str | None = None,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | str | None = None,
    dtype: Any = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    row_weights: ArrayLike | str | None = None,
    normalize: bool = False,
) -> SparseGradient:
    """Turn the gradient of `embedding_bag`'s result into the sparse gradient of `weight`.

    The other arguments are those that `embedding_bag` was given. Under "max", each column's
    gradient goes to the first of the bag's largest values, or to its first NaN. A quantised table
    gets the gradient of its decoded values. An infinity or a NaN in `grad_output` reaches the rows
    of its own bag, as loss scaling expects.

    Returns:
        The distinct rows that the bags hold, in order and without `padding_idx`, and the sum of
        each one's gradients. A `Collection` gives keys, in no order. The sums are float32, or
        float64 for such a matrix.

    Example:
        >>> weight = np.zeros((5, 1), "float32")
        >>> rows, sums = pe.embedding_bag_backward(np.ones((2, 1)), [[4, 1], [4]], weight)
        >>> rows.tolist(), sums.tolist()
        ([1, 4], [[0.5], [1.5]])
    """
    result_dtype(dtype, None)
    call = _read_call(
        grad_output,
        input,
        weight,
        offsets,
        mode=mode,
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        lengths=lengths,
        mask=mask,
        row_weights=row_weights,
        normalize=normalize,
    )
    try:
        rows, sums = Pass([call.planned], [call.rows]).sparse_gradients()[0]
    except KernelFault as fault:
        raise call.explain(fault) from None
    return (call.rows.keys_at(rows) if isinstance(weight, Collection) else rows), sums  # type: ignore[union-attr]


def weights_gradient(grad_output: Any, *arguments: Any, **options: Any) -> Array:
    """The gradient of `embedding_bag`'s `per_sample_weights`, for each index that is in a bag."""
    call = _read_call(grad_output, *arguments, **options)
    try:
        return Pass([call.planned], []).weights_gradient().reshape(call.bags.indices.shape)
    except KernelFault as fault:
        raise call.explain(fault) from None


def batch_backward(
    lookup: TableBatch, tables: dict[int, Any], *arguments: Any
) -> dict[int, SparseGradient]:
    """For each of `tables`, which `lookup` reads. The other arguments are `Optimizer.step`'s."""
    if not tables:
        return {}
    found = Pass([BatchCall(lookup, *arguments).planned], list(tables.values())).sparse_gradients()
    return dict(zip(tables, found, strict=True))


def batch_weights_gradient(lookup: TableBatch, *arguments: Any, **options: Any) -> Array:
    """A number for each id. The other arguments are those of `Optimizer.step`."""
    call = BatchCall(lookup, *arguments, **options)
    try:
        return Pass([call.planned], []).weights_gradient()
    except KernelFault as fault:
        raise call.explain(fault) from None
