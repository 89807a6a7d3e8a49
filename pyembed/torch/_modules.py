"""Stand-ins for torch's Embedding and EmbeddingBag, float and quantised."""

from typing import Any

import torch
from torch import Tensor
from torch._jit_internal import is_scripting

from .._args.arrays import as_choice, as_flag
from .._ops.lookup import MODES
from . import _ops, _peers  # noqa: F401 (_ops registers the operators)
from ._lookups import look_up, pool
from ._rows import StoredRows
from ._tensors import is_eager, to_tensor
from ._views import describe


def _is_nested(input: Any) -> bool:
    return isinstance(input, Tensor) and input.is_nested


class Embedding(StoredRows, torch.nn.Embedding):
    """`torch.nn.Embedding` over a `Table`, a Parameter, a tensor or an array, without a copy.

    `dtype` is that of the result: by default the weight's, or float32 for a `Table`.
    """

    def __init__(
        self, weight: Any, *, padding_idx: int | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(weight, padding_idx, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(input)

    def _look_up(self, input: Tensor) -> Tensor:
        if not is_scripting():
            if is_eager(input):
                return look_up(input, self._current_view().rows, self._asked_dtype())
            if _is_nested(input):
                nested: Any = input
                values = self._look_up(nested.values())
                return torch.nested.nested_tensor_from_jagged(
                    values, nested.offsets(), nested.lengths()
                )
        rows, row_format, dtype = self._operands()
        result: Tensor = torch.ops.pyembed.embedding(input, rows, row_format, dtype)
        return result


class EmbeddingBag(StoredRows, torch.nn.EmbeddingBag):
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
        return self._pool(input, offsets, per_sample_weights, self.include_last_offset)

    def _pool(
        self, input: Tensor, offsets: Tensor | None, weights: Tensor | None, closed: bool
    ) -> Tensor:
        mode, padding = self.mode, self.padding_idx
        if not is_scripting():
            if is_eager(input):
                table, asked = self._current_view().rows, self._asked_dtype()
                return pool(input, table, asked, offsets, weights, mode, closed, padding)
            if _is_nested(input):
                return self._pool(*_flat_bags(input, weights), True)
        rows, row_format, dtype = self._operands()
        result: Tensor = torch.ops.pyembed.embedding_bag(
            input, rows, row_format, dtype, offsets, weights, mode, closed, padding
        )
        return result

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
        return self._look_up(_either(indices, input))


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
        return self._pool(ids, offsets, weights, self.include_last_offset)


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
