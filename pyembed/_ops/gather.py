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
    """`out[i, j] = input[index[i, j], j]` for `dim=0`, and so on, as `torch.gather` does.

    `index` has the rank of `input` and gives the result its shape. It is not broadcast, and a
    negative index is an error.
    """
    return _gather(input, dim, index, False, out)


def index_select(
    input: ArrayLike, dim: int, index: ArrayLike, *, out: Array | None = None
) -> Array:
    """The slices of `input` at 1-D `index` along `dim`, as `torch.index_select` does."""
    return _gather(input, dim, index, True, out)
