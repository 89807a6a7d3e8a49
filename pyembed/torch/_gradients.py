"""The lookup as an operator that autograd can differentiate, for `trainable=True`.

Its mode "none" is that of an Embedding.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._inputs.arrays import as_array
from .._training.backward import embedding_bag_backward, weights_gradient
from . import _ops
from ._tensors import to_tensor

_NAME = "pyembed::differentiable_lookup"
_BAG_KEYWORDS = "per_sample_weights", "mode", "include_last_offset", "padding_idx"


def _forward(look_up: Any, pool: Any) -> Any:
    def forward(*arguments: Any) -> Tensor:
        *rows, offsets, weights, mode, closed, padding, _, _ = arguments
        weights = None if weights is None else weights.detach()
        result: Tensor = (
            look_up(*rows)
            if mode == "none"
            else pool(*rows, offsets, weights, mode, closed, padding)
        )
        return result

    return forward


def _table_gradient(
    gradient: Tensor, input: Tensor, weight: Tensor, offsets: Tensor | None, *rest: Any
) -> Tensor:
    *bags, scale_grad_by_freq, sparse = rest
    options = dict(zip(_BAG_KEYWORDS, bags, strict=True))
    if options["mode"] == "none":
        options["mode"] = "sum"
        input, gradient = input.reshape(-1, 1), gradient.reshape(-1, weight.shape[1])
    rows, sums = embedding_bag_backward(gradient, input, weight, offsets, **options)
    if scale_grad_by_freq:
        used, counts = np.unique(as_array(input, "input"), return_counts=True)
        sums /= counts[np.searchsorted(used, rows), None]
    indices, values = to_tensor(rows), to_tensor(sums).to(weight.dtype)
    if sparse:
        return torch.sparse_coo_tensor(
            indices[None], values, weight.shape, is_coalesced=True, check_invariants=False
        )
    return weight.new_zeros(weight.shape).index_copy_(0, indices, values)


def _fake_table_gradient(gradient: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return weight.new_empty(weight.shape)


def _weights_gradient(
    gradient: Tensor, input: Tensor, weight: Tensor, row_format: list[int], offsets: Any, *bags: Any
) -> Tensor:
    options = dict(zip(_BAG_KEYWORDS, bags, strict=True))
    found = weights_gradient(gradient, input, _ops.rows_of(weight, row_format), offsets, **options)
    return to_tensor(found).to(options["per_sample_weights"].dtype)


def _fake_weights_gradient(*arguments: Any) -> Tensor:
    weights: Tensor = arguments[5]
    return weights.new_empty(weights.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, ctx.row_format, _, offsets, weights, *ctx.settings = inputs
    # As in torch, the table may change before backward unless that needs its values.
    needs_values = ctx.settings[0] == "max" or (weights is not None and weights.requires_grad)
    ctx.save_for_backward(input, offsets, weights, weight if needs_values else None)
    ctx.weight = weight


@once_differentiable
def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    input, offsets, weights, _ = ctx.saved_tensors
    found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[1]:
        found[1] = torch.ops.pyembed.table_gradient(
            gradient, input, ctx.weight, offsets, weights, *ctx.settings
        )
    if ctx.needs_input_grad[5]:
        found[5] = torch.ops.pyembed.weights_gradient(
            gradient, input, ctx.weight, ctx.row_format, offsets, weights, *ctx.settings[:3]
        )
    return tuple(found)


_STYLE = "bool scale_grad_by_freq, bool sparse"
_GIVEN = "Tensor gradient, Tensor input, Tensor weight"

_ops.register(
    "differentiable_lookup",
    f"{_ops.ROWS}, {_ops.BAGS}, {_STYLE}",
    _forward(_ops.embedding, _ops.embedding_bag),
    _forward(_ops.fake_embedding, _ops.fake_embedding_bag),
    is_differentiable=True,
)
torch.library.register_autograd(_NAME, _backward, setup_context=_remember)
_ops.register(
    "table_gradient", f"{_GIVEN}, {_ops.BAGS}, {_STYLE}", _table_gradient, _fake_table_gradient
)
_ops.register(
    "weights_gradient",
    f"{_GIVEN}, int[] row_format, {_ops.BAGS}",
    _weights_gradient,
    _fake_weights_gradient,
)
