"""Gather and index_select, by PyTorch's rules."""

import math
from typing import Any

from numpy.typing import ArrayLike

from .._inputs.arrays import Array, as_array, as_int, as_integers, as_out
from .._inputs.errors import Indices, explain
from .._kernels import gather as native
from .._kernels.runtime import KernelFault


def _indices_along(source: Array, axis: int, positions: Array) -> Indices:
    size = source.shape[axis]
    return Indices(positions, "index", size, f"axis {axis} of input, which has size {size}")


def _gather(input: Any, dim: Any, index: Any, selecting: bool, out: Any) -> Array:
    source, positions = as_array(input, "input"), as_integers(index, "index", IndexError)
    axis, rank, out = as_int(dim, "dim"), max(source.ndim, 1), as_out(out, index)
    if not -rank <= axis < rank:
        raise IndexError(f"dim={axis} is out of range for input of shape {source.shape}")
    axis %= rank
    # A scalar stands for one item, and the result is a scalar if the array it is shaped by is.
    if (source if selecting else positions).ndim == 0:
        if positions.size != 1 or (out is not None and out.ndim):
            raise ValueError("the result is a scalar, so it takes one index and a scalar out")
        flat = None if out is None else out[None]
        result = _gather(
            source[None] if selecting else source, axis, positions.reshape(1), selecting, flat
        )
        return result.reshape(()) if out is None else out
    source = source if source.ndim else source[None]
    positions = positions if positions.ndim else positions[None]
    try:
        result = native.gather(source, axis, positions, selecting, out)
    except KernelFault as fault:
        if selecting:  # the kernel counts the items of the result
            fault.position = fault.position // math.prod(source.shape[axis + 1 :]) % positions.size
        raise explain(fault, _indices_along(source, axis, positions)) from None
    if not result.size:
        _indices_along(source, axis, positions).check()
    return result


def gather(input: ArrayLike, dim: int, index: ArrayLike, *, out: Array | None = None) -> Array:
    """Pick single values along an axis, as `torch.gather` does.

    For `dim=0`, the result is `out[i, j] = input[index[i, j], j]`.

    Args:
        input: An array of any rank and strides, whose items take 1, 2, 4, 8 or 16 bytes and are
            not Python objects. It is never copied.
        dim: The axis.
        index: It has the rank of `input`, gives the result its shape, and is not broadcast.
        out: An array to fill and return.

    Raises:
        IndexError: An index is negative or too large.

    Example:
        >>> pe.gather([[0, 1, 2], [3, 4, 5]], 1, [[2, 0]]).tolist()
        [[2, 0]]
    """
    return _gather(input, dim, index, False, out)


def index_select(
    input: ArrayLike, dim: int, index: ArrayLike, *, out: Array | None = None
) -> Array:
    """Pick whole slices along an axis, as `torch.index_select` does.

    `index` is 1-D. The other arguments and the errors are those of `gather`.

    Example:
        >>> pe.index_select([[0, 1, 2], [3, 4, 5]], -1, [2]).tolist()
        [[2], [5]]
    """
    return _gather(input, dim, index, True, out)
