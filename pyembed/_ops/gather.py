"""Gather and index_select, by PyTorch's rules."""

from typing import Any

from numpy.typing import ArrayLike

from .._args.arrays import Array, as_array, as_int, as_integers, as_out
from .._args.errors import check_indices
from .._kernels import gather as native
from .._kernels.runtime import KernelFault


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
    what = f"axis {axis} of input, which has size {source.shape[axis]}"
    try:
        result = native.gather(source, axis, positions, selecting, out)
    except KernelFault:
        check_indices(positions, "index", source.shape[axis], what)
        raise
    if not result.size:
        check_indices(positions, "index", source.shape[axis], what)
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
