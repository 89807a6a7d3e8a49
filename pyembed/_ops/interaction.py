"""The pairwise dot products that ranking models such as DLRM take of their features."""

from typing import Any

from numpy.typing import ArrayLike

from .._inputs.arrays import FLOAT32, Array, as_out, as_reals, result_dtype
from .._kernels import interaction as native


def interact(
    dense: ArrayLike, pooled: ArrayLike, *, dtype: Any = None, out: Array | None = None
) -> Array:
    """For each sample, its dense vector and then the dot product of each pair of its features.

    Feature 0 is the dense vector, and the pairs come in the order of TorchRec's `InteractionArch`:
    (0, 1), (0, 2) ... (1, 2) ... With F pooled features of width D, a row of the result has
    `D + F * (F + 1) // 2` values. The arithmetic is float32, whatever the inputs are.

    Args:
        dense: Of shape (batch, D).
        pooled: Of shape (batch, F * D), as a `TableBatch` gives it, or (batch, F, D).
        dtype: float32, float16 or bfloat16. By default it is that of `out`, or else float32.
        out: An array to fill and return.
    """
    out = as_out(out, dense, pooled)
    dtype = result_dtype(dtype, out) or FLOAT32
    return native.forward(as_reals(dense, "dense"), as_reals(pooled, "pooled"), dtype, out)


def interact_backward(
    grad_output: ArrayLike, dense: ArrayLike, pooled: ArrayLike, *, dtype: Any = None
) -> tuple[Array, Array]:
    """The gradients of `dense` and of `pooled`, given that of `interact`'s result.

    Each has the shape of its argument, so the second is ready for `Optimizer.step`. They are
    float32, unless `dtype` is float16 or bfloat16.
    """
    dtype = result_dtype(dtype, None) or FLOAT32
    gradient = as_reals(grad_output, "grad_output")
    return native.backward(
        gradient, as_reals(dense, "dense"), as_reals(pooled, "pooled"), dtype, dtype
    )
