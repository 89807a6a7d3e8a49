"""The pairwise dot products that ranking models such as DLRM take of their features."""

from typing import Any

from numpy.typing import ArrayLike

from .._inputs.arrays import FLOAT32, Array, as_out, as_reals, result_dtype
from .._kernels import interaction as native


def interact(
    dense: ArrayLike, pooled: ArrayLike, *, dtype: Any = None, out: Array | None = None
) -> Array:
    """Take the dot product of each pair of a sample's features, as DLRM does.

    Args:
        dense: The dense vectors, of shape (batch, D).
        pooled: F features, of shape (batch, F * D) as a `TableBatch` gives them, or (batch, F, D).
        dtype: float32, float16 or bfloat16. By default it is that of `out`, or else float32. The
            arithmetic is always float32.
        out: An array to fill and return.

    Returns:
        For each sample, its dense vector and then `F * (F + 1) // 2` products. The dense vector
        is feature 0, and the pairs come in TorchRec's order: (0, 1), (0, 2) ... (1, 2) ...

    Raises:
        ValueError: The shapes do not fit each other.

    Example:
        >>> pe.interact(np.float32([[1, 2]]), np.float32([[3, 4, 5, 6]])).tolist()
        [[1.0, 2.0, 11.0, 17.0, 39.0]]
    """
    out = as_out(out, dense, pooled)
    dtype = result_dtype(dtype, out) or FLOAT32
    return native.forward(as_reals(dense, "dense"), as_reals(pooled, "pooled"), dtype, out)


def interact_backward(
    grad_output: ArrayLike, dense: ArrayLike, pooled: ArrayLike, *, dtype: Any = None
) -> tuple[Array, Array]:
    """Turn the gradient of `interact`'s result into the gradients of `dense` and `pooled`.

    Each has the shape of its argument, so the second is ready for `Optimizer.step`. They are
    float32, unless `dtype` is float16 or bfloat16.

    Example:
        >>> dense, pooled = np.float32([[1, 2]]), np.float32([[3, 4, 5, 6]])
        >>> pe.interact_backward(np.ones((1, 5)), dense, pooled)[1].tolist()
        [[6.0, 8.0, 4.0, 6.0]]
    """
    dtype = result_dtype(dtype, None) or FLOAT32
    gradient = as_reals(grad_output, "grad_output")
    return native.backward(
        gradient, as_reals(dense, "dense"), as_reals(pooled, "pooled"), dtype, dtype
    )
