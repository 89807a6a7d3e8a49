"""Stand-ins for torch's Embedding and EmbeddingBag, float and quantised."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, embedding
from torch._jit_internal import is_scripting
from torch.compiler import is_compiling
from torch.fx import _symbolic_trace as fx
from torch.nn import functional

from .._inputs.arrays import as_choice, as_flag
from .._ops.lookup import MODES
from ._gradients import Lookup
from ._lookups import look_up
from ._rows import StoredRows
from ._tracers import gives_sparse_gradient, is_eager, needs_gradient, refuse_tangents, uncompiled
from ._views import rows_of

# In bytes. Our kernels repay their call from _FEW_IDS on, but only by fetching rows from memory.
_FEW_IDS, _SOME_IDS, _CACHED_TABLE = 4 << 10, 32 << 10, 8 << 20


class _OneTable(StoredRows):
    """The way from a call to the kernels, an operator or autograd. Mode "none" does not pool."""

    def _run(
        self, input: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str, closed: bool
    ) -> Tensor:
        if not is_scripting():
            if is_eager(input):
                return self._run_eagerly(input, offsets, weights, mode, closed, self.padding_idx)
            run = self._detour(input, weights, mode)
            if run is not None:
                return run(input, offsets, weights, mode, closed)
        (rows, format, dtype), padding = self._operands(), self.padding_idx
        style = self.scale_grad_by_freq, self.sparse
        if mode == "none" and len(format) == 0:  # which a compiler can fuse with its neighbours
            found = embedding(rows, input, -1 if padding is None else padding, *style)
            return found if self._result_like is None else found.to(dtype)
        if mode == "none":
            result: Tensor = torch.ops.pyembed.embedding(input, rows, format, dtype)
        elif len(format) > 0 and weights is None:
            result = torch.ops.pyembed.embedding_bag(
                input, rows, format, dtype, offsets, weights, mode, closed, padding
            )
        else:
            result = torch.ops.pyembed.differentiable_lookup(
                input, rows, format, dtype, offsets, weights, mode, closed, padding, *style
            )
        return result

    def _detour(self, input: Any, weights: Any, mode: str) -> Callable[..., Tensor] | None:
        """What to run in place of an operator, if anything."""
        if isinstance(input, Tensor) and input.is_nested:
            return self._run_nested
        is_store = "store" in self._modules
        if self.store.leaves_the_graph() if is_store else gives_sparse_gradient([self]):
            return uncompiled(self._run)
        if mode != "none" and not is_compiling():
            if not self._row_format and torch._C._are_functorch_transforms_active():
                return self._run_in_torch
            refuse_tangents([self], weights)
        return None

    def _run_eagerly(self, input: Any, *bags: Any) -> Tensor:
        """`bags` are as `BAGS` in `_ops`."""
        rows, format, dtype = self._rows(), self._row_format, self._asked_dtype()
        if "store" in self._modules:
            if (result := self.store.run(input, *bags)) is not None:
                return result.to(dtype)
        elif torch.is_grad_enabled() and (rows.requires_grad or needs_gradient(bags[1])):
            style = self.scale_grad_by_freq, self.sparse
            return Lookup.apply(input, rows, format, dtype, *bags, *style)  # type: ignore[no-any-return,no-untyped-call]
        return look_up(input, rows_of(rows, format), dtype, *bags)

    def _run_in_torch(self, input: Any, offsets: Any, weights: Any, mode: str, closed: bool) -> Any:
        """For torch.func, which cannot see through our gradients."""
        style = None, 2, self.scale_grad_by_freq, mode, self.sparse, weights, closed
        pooled = functional.embedding_bag(input, self.weight, offsets, *style, self.padding_idx)
        return pooled.to(self._asked_dtype())

    def _run_nested(self, input: Any, offsets: Any, weights: Any, mode: str, _: bool) -> Tensor:
        if mode == "none":
            values = self._run(input.values(), None, None, mode, False)
            return torch.nested.nested_tensor_from_jagged(values, input.offsets(), input.lengths())
        if input.dim() != 2 or input.lengths() is not None:
            raise ValueError("a nested input must have 2 dimensions and be contiguous")
        if weights is not None and not (weights.is_nested and weights.shape == input.shape):
            raise ValueError("per_sample_weights must be nested as input is")
        weights = None if weights is None else weights.values()
        return self._run(input.values(), input.offsets(), weights, mode, True)


def _left_to_torch(module: Any, input: Any) -> Tensor | None:
    """torch's own lookup, where a compiler fuses it or it costs less than a call to ours."""
    weight, padding = module._parameters.get("weight"), module.padding_idx
    if weight is None or module._buffers["_result_like"] is not None:
        return None
    style = -1 if padding is None else padding, module.scale_grad_by_freq, module.sparse
    if is_compiling():  # naming torch or Tensor here would add a slow guard to every call
        return None if module.sparse or input.is_nested else embedding(weight, input, *style)
    if type(input) is not Tensor or fx._is_fx_tracing_flag:  # fx would make the rows a constant
        return None
    if (size := input.nbytes) >= _FEW_IDS and (
        size >= _SOME_IDS or (weight.nbytes > _CACHED_TABLE and not torch.is_grad_enabled())
    ):
        return None
    try:
        return embedding(weight, input, *style)
    except (IndexError, RuntimeError):  # ours takes more types of id, and names a bad one
        return None


class Embedding(_OneTable, torch.nn.Embedding):
    """`torch.nn.Embedding` over a table that you already have.

    Args:
        weight: A `Table`, a `Collection`, a Parameter, a tensor or an array. It is not copied,
            unless it is read-only memory that torch could not safely write to, such as that of
            `np.load(mmap_mode="r")`. Over a `Collection`, the module takes raw 64-bit ids, and
            one that has no row adds nothing.
        padding_idx: As in torch. Over a `Collection`, it is an id that is never admitted.
        dtype: That of the result. The default is the weight's, or else float32.
        admission: `std`, `min_count` and `seed`, with which the module passes its ids to
            `Collection.admit` in training mode.

    Example:
        >>> import torch, pyembed.torch
        >>> module = pyembed.torch.Embedding(pe.quantize(np.eye(2), "fp16"))
        >>> module(torch.tensor([1])).tolist()
        [[0.0, 1.0]]
    """

    def __init__(
        self,
        weight: Any,
        *,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
        **admission: Any,
    ) -> None:
        super().__init__(weight, padding_idx, dtype, admission)

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            rows = _left_to_torch(self, input)
            if rows is not None:
                return rows
        return self._run(input, None, None, "none", False)


class EmbeddingBag(_OneTable, torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` over a table that you already have.

    `mode` and `include_last_offset` are as in torch, and the other arguments as in `Embedding`.

    Example:
        >>> import torch, pyembed.torch
        >>> module = pyembed.torch.EmbeddingBag(pe.quantize(np.eye(2), "fp16"))
        >>> module(torch.tensor([[0, 1]])).tolist()
        [[0.5, 0.5]]
    """

    def __init__(
        self,
        weight: Any,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
        **admission: Any,
    ) -> None:
        super().__init__(weight, padding_idx, dtype, admission)
        self.mode = as_choice(mode, "mode", MODES)
        self.include_last_offset = as_flag(include_last_offset, "include_last_offset")

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._run(input, offsets, per_sample_weights, self.mode, self.include_last_offset)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class QuantizedEmbedding(Embedding):
    """`Embedding` with the arguments of `torch.ao.nn.quantized.Embedding`."""

    def forward(self, indices: Tensor) -> Tensor:
        return self._run(indices, None, None, "none", False)


class QuantizedEmbeddingBag(EmbeddingBag):
    """`EmbeddingBag` with the arguments of `torch.ao.nn.quantized.EmbeddingBag`.

    As there, `compressed_indices_mapping` counts only if `pruned_weights` is set.
    """

    pruned_weights = False

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        compressed_indices_mapping: Tensor | None = None,
    ) -> Tensor:
        weights, mapping = per_sample_weights, compressed_indices_mapping
        if self.pruned_weights and mapping is not None:
            indices, weights = _remap(indices, weights, mapping)
        return self._run(indices, offsets, weights, self.mode, self.include_last_offset)


def _remap(ids: Tensor, weights: Tensor | None, mapping: Tensor) -> tuple[Tensor, Tensor | None]:
    """A pruned entry becomes row 0 with a weight of 0; packed rows are finite."""
    if isinstance(mapping, Tensor) and mapping.numel() == 1:  # torch's sign for "not pruned"
        return ids, weights
    rows = mapping.index_select(0, ids.reshape(-1)).view(ids.shape)
    kept = rows != -1
    return rows * kept, kept.float() if weights is None else torch.where(kept, weights, 0.0)
