"""Stand-ins for torch's Embedding and EmbeddingBag, float and quantised."""

from typing import Any

import torch
from torch import Tensor
from torch._jit_internal import is_scripting

from .._inputs.arrays import as_choice, as_flag
from .._ops.lookup import MODES
from . import _fused, _gradients, _peers  # noqa: F401 (_gradients registers the operators)
from ._lookups import look_up, pool
from ._rows import StoredRows
from ._tensors import is_compiling_only, is_eager, needs_gradient, to_tensor, uncompiled
from ._views import describe


def _is_nested(input: Any) -> bool:
    return isinstance(input, Tensor) and input.is_nested


class _OneTable(StoredRows):
    """The way from a call to the kernels, an operator or autograd. Mode "none" does not pool."""

    def _run(
        self, input: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str, closed: bool
    ) -> Tensor:
        if not is_scripting():
            if is_eager(input) and not (self._is_trainable and self._gives_gradients(weights)):
                return self._run_eagerly(input, offsets, weights, mode, closed)
            if _is_nested(input):
                return self._run_nested(input, weights, mode)
            if self._is_trainable and self._is_outside_graphs(input):
                run = uncompiled(self._run) if is_compiling_only() else self._run_fused
                return run(input, offsets, weights, mode, closed)
        (rows, format, dtype), padding = self._operands(), self.padding_idx
        if self._is_trainable:
            style = self.scale_grad_by_freq, self.sparse
            result: Tensor = torch.ops.pyembed.differentiable_lookup(
                input, rows, format, dtype, offsets, weights, mode, closed, padding, *style
            )
        elif mode == "none":
            result = torch.ops.pyembed.embedding(input, rows, format, dtype)
        else:
            result = torch.ops.pyembed.embedding_bag(
                input, rows, format, dtype, offsets, weights, mode, closed, padding
            )
        return result

    def _gives_gradients(self, weights: Any) -> bool:
        return torch.is_grad_enabled() and (self._rows().requires_grad or needs_gradient(weights))

    def _is_outside_graphs(self, input: Any) -> bool:
        """No graph can hold a fused step, and no compiled one a sparse gradient."""
        is_fused = self.fused_optimizer is not None
        if not ((is_fused or self.sparse) and self._gives_gradients(None)):
            return False
        if is_compiling_only():
            return True
        if is_fused and not is_eager(input):
            _fused.refuse_tracer(self)
            return False
        return is_fused

    def _run_eagerly(
        self, input: Any, offsets: Any, weights: Any, mode: str, closed: bool
    ) -> Tensor:
        rows, dtype = self._current_view().rows, self._asked_dtype()
        if mode == "none":
            return look_up(input, rows, dtype)
        return pool(input, rows, dtype, offsets, weights, mode, closed, self.padding_idx)

    def _run_fused(self, *arguments: Any) -> Tensor:
        with torch.no_grad():
            result = self._run_eagerly(*arguments)
        return _fused.record_one_table(result, self, *arguments)

    def _run_nested(self, input: Any, weights: Any, mode: str) -> Tensor:
        if mode != "none":
            return self._run(*_flat_bags(input, weights), mode, True)
        values = self._run(input.values(), None, None, mode, False)
        return torch.nested.nested_tensor_from_jagged(values, input.offsets(), input.lengths())

    def __prepare_scriptable__(self) -> Any:
        if self.fused_optimizer is not None:
            _fused.refuse_tracer(self)
        return self


class Embedding(_OneTable, torch.nn.Embedding):
    """`torch.nn.Embedding` over a `Table`, a Parameter, a tensor or an array, without a copy.

    `dtype` is that of the result: by default the weight's, or float32 for a `Table`.
    """

    def __init__(
        self, weight: Any, *, padding_idx: int | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(weight, padding_idx, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input, None, None, "none", False)


class EmbeddingBag(_OneTable, torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`. `weight` and `dtype` are as in `Embedding`."""

    def __init__(
        self,
        weight: Any,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, padding_idx, dtype)
        self.mode = as_choice(mode, "mode", MODES)
        self.include_last_offset = as_flag(include_last_offset, "include_last_offset")

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._run(input, offsets, per_sample_weights, self.mode, self.include_last_offset)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _flat_bags(input: Any, weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    if input.dim() != 2 or input.lengths() is not None:
        raise ValueError("a nested input must have 2 dimensions and be contiguous")
    if weights is not None and not (weights.is_nested and weights.shape == input.shape):
        raise ValueError("per_sample_weights must be nested as input is")
    return input.values(), input.offsets(), None if weights is None else weights.values()


class _FromTorchAo(StoredRows):
    """Loads the state dict of the torch.ao module that it replaced, too."""

    def _adapt_state(self, state: dict[str, Any], prefix: str) -> None:
        if (weight := state.pop(prefix + "_packed_params._packed_weight", None)) is not None:
            state.pop(prefix + "_packed_params.dtype", None)
            table = _peers.table_of_quantized_weight(weight)
            state[prefix + "packed"] = to_tensor(table.packed)
            state[prefix + "row_format"] = torch.tensor(describe(table))
        super()._adapt_state(state, prefix)


def _either(indices: Tensor | None, input: Tensor | None) -> Tensor:
    """torch.ao's name for the ids, or that of the float modules."""
    if indices is not None:
        return indices
    if input is None:
        raise TypeError("forward() is missing its argument 'indices'")
    return input


class QuantizedEmbedding(_FromTorchAo, Embedding):
    """`Embedding` with the arguments of `torch.ao.nn.quantized.Embedding`."""

    def forward(self, indices: Tensor | None = None, input: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self._run(_either(indices, input), None, None, "none", False)


class QuantizedEmbeddingBag(_FromTorchAo, EmbeddingBag):
    """`EmbeddingBag` with the arguments of `torch.ao.nn.quantized.EmbeddingBag`.

    As there, `compressed_indices_mapping` counts only if `pruned_weights` is set.
    """

    pruned_weights = False

    def forward(  # type: ignore[override]
        self,
        indices: Tensor | None = None,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        compressed_indices_mapping: Tensor | None = None,
        input: Tensor | None = None,
    ) -> Tensor:
        ids, weights = _either(indices, input), per_sample_weights
        if self.pruned_weights:
            ids, weights = _remap(ids, weights, compressed_indices_mapping)
        return self._run(ids, offsets, weights, self.mode, self.include_last_offset)


def _remap(
    ids: Tensor, weights: Tensor | None, mapping: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A pruned entry becomes row 0 with a weight of 0; packed rows are finite."""
    if mapping is None:
        return ids, weights
    if isinstance(mapping, Tensor) and mapping.numel() == 1:  # torch's sign for "not pruned"
        return ids, weights
    rows = mapping.index_select(0, ids.reshape(-1)).view(ids.shape)
    kept = rows != -1
    return rows * kept, kept.float() if weights is None else torch.where(kept, weights, 0.0)
