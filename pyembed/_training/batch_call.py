"""Reads a table-batched call and the gradient of its result, for a backward pass."""

from typing import Any

import numpy as np

from .._batched.batch import TableBatch
from .._inputs.arrays import FLOAT32, Array, DType, as_reals
from .._inputs.errors import describe_item
from .._kernels.buffers import contiguous
from .._kernels.runtime import KernelFault
from .._kernels.store import Snapshot, Store
from .._kernels.update import plan_batch


def read_gradient(grad_output: Any, shape: tuple[int, ...], dtype: DType = FLOAT32) -> Array:
    """In place, if it has this dtype and the values of a row are adjacent."""
    gradient = as_reals(grad_output, "grad_output")
    if gradient.shape != shape:
        raise ValueError(
            f"grad_output has shape {gradient.shape}, but the lookup's result has shape {shape}"
        )
    if gradient.dtype == dtype and gradient.strides[1] == dtype.itemsize:
        return gradient
    with np.errstate(over="ignore"):
        return contiguous(gradient, dtype)


def refuse_not_finite(values: Array, name: str) -> None:
    if (found := np.flatnonzero(~np.isfinite(values))).size:
        item = describe_item(values, name, int(found[0]))
        raise ValueError(f"{item} is not a finite float32; nothing was changed") from None


class BatchCall:
    def __init__(
        self,
        lookup: TableBatch,
        grad_output: Any,
        indices: Any,
        offsets: Any = None,
        per_sample_weights: Any = None,
        lengths: Any = None,
        pinned: dict[Store, Snapshot] | None = None,
    ) -> None:
        self._lookup = lookup
        self._call = call = lookup._reader.read(
            indices, offsets, per_sample_weights, lengths, True, pinned
        )
        for anchor in lookup._anchors:
            anchor.check()
        try:
            self.planned = plan_batch(
                call.features, call.ids, call.offsets, call.weights, lookup._pooled
            )
        except KernelFault as fault:
            raise self.explain(fault) from None
        self.gradient = read_gradient(grad_output, self.planned.shape)
        self.planned.set_gradient(self.gradient)

    def explain(self, fault: KernelFault) -> Exception:
        return self._lookup._explain(fault, self._call)

    def refuse_not_finite(self) -> None:
        refuse_not_finite(self.gradient, "grad_output")
        if self._call.weights is not None:
            refuse_not_finite(self._call.weights, "per_sample_weights")
