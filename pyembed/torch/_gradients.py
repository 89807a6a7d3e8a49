"""The gradients of lookups, for eager calls and for the operators in a graph.

In a lookup of one table, the mode "none" is that of an Embedding.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.library import register_autograd

from .._inputs.arrays import Array, as_array
from .._training import backward
from ._lookups import BatchedLookup, Plan, even_lengths
from ._ops import BAGS, FEATURES, ROWS, TABLES, batched, fake_one_table, one_table, register
from ._tracers import is_eager, needs_gradient
from ._views import notes_on, rows_of, sparse_rows, to_tensor

_BAG_KEYWORDS = "per_sample_weights", "mode", "include_last_offset", "padding_idx"
_WIDE = 256  # values in a row, from which torch adds rows into a dense gradient as fast as we do


class _Final(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that no second derivative can count it as zero."""

    @staticmethod
    def forward(ctx: Any, gradient: list[Tensor], *sources: Any) -> Tensor:
        return gradient.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise NotImplementedError("a pooled or batched lookup has no second derivative")


def _final(found: Sequence[Any], *sources: Any) -> list[Any]:
    if not torch.is_grad_enabled():
        return list(found)
    return [None if each is None else _Final.apply([each], *sources) for each in found]  # type: ignore[no-untyped-call]


def _as_tensors(*given: Any) -> list[Any]:
    return [x if x is None or isinstance(x, Tensor) else torch.as_tensor(x) for x in given]


def _as_gradient(rows: Array, sums: Array, table: Tensor, sparse: bool) -> Tensor:
    if sparse:
        values = to_tensor(sums).to(dtype=table.dtype)
        return sparse_rows(rows, values, table.shape, is_coalesced=True)
    dense = table.new_zeros(table.shape)
    with np.errstate(over="ignore"):  # loss scaling looks for infinities
        as_array(dense, "gradient")[rows] = sums
    return dense


def _table_gradient(
    gradient: Tensor, input: Tensor, weight: Tensor, offsets: Tensor | None, *rest: Any
) -> Tensor:
    *bags, scale_grad_by_freq, sparse = rest
    options = dict(zip(_BAG_KEYWORDS, bags, strict=True))
    ids, values = as_array(input, "input"), as_array(gradient, "gradient")
    if options["mode"] == "none":
        options["mode"] = "sum"
        ids, values = ids.reshape(-1, 1), values.reshape(ids.size, weight.shape[1])
    rows, sums = backward.embedding_bag_backward(values, ids, weight, offsets, **options)
    if scale_grad_by_freq:
        used, counts = np.unique(ids, return_counts=True)
        sums /= counts[np.searchsorted(used, rows), None]
    return _as_gradient(rows, sums, weight, sparse)


def _weights_gradient(
    gradient: Tensor, input: Tensor, weight: Tensor, row_format: list[int], offsets: Any, *bags: Any
) -> Tensor:
    options = dict(zip(_BAG_KEYWORDS, bags, strict=True))
    call = gradient, input, rows_of(weight, row_format), offsets
    return to_tensor(backward.weights_gradient(*call, **options)).to(bags[0].dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    input, weight, ctx.row_format, _, offsets, weights, *ctx.settings = inputs
    # As in torch, the table may change before backward unless that needs its values.
    needs_values = ctx.settings[0] == "max" or needs_gradient(weights)
    ctx.save_for_backward(*_as_tensors(input, offsets, weights), weight if needs_values else None)
    ctx.weight = weight


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    input, offsets, weights, values = ctx.saved_tensors
    weight, (mode, _, padding, scales, sparse) = ctx.weight, ctx.settings
    found: list[Any] = [None] * len(ctx.needs_input_grad)
    if mode == "none" and (sparse or weight.shape[1] >= _WIDE or torch.is_grad_enabled()):
        style = len(weight), -1 if padding is None else padding, scales, sparse
        found[1] = torch.ops.aten.embedding_backward(gradient, input.long(), *style)
        return tuple(found)
    ops, is_direct = torch.ops.pyembed, is_eager(gradient) and not is_legacy_batchedtensor(gradient)
    if ctx.needs_input_grad[1]:
        found[1] = (_table_gradient if is_direct else ops.table_gradient)(
            gradient, input, weight, offsets, weights, *ctx.settings
        )
    if ctx.needs_input_grad[5]:
        found[5] = (_weights_gradient if is_direct else ops.weights_gradient)(
            gradient, input, weight, ctx.row_format, offsets, weights, *ctx.settings[:3]
        )
    return tuple(_final(found, gradient, weights, values))


class Lookup(torch.autograd.Function):
    """The operator `differentiable_lookup`, without the cost of the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _remember(ctx, arguments, None)
        return one_table(*arguments)

    backward = staticmethod(_backward)


def _of_batch(lookup: BatchedLookup, tensors: Any, wanted: Any, sparse: Any, *call: Any) -> Any:
    """The gradients of `tensors` and then of the weights, or None for one that is not `wanted`.
    `call` is the gradient of the result, and the bags."""
    found: list[Any] = [None] * len(wanted)
    rows = {n: lookup.rows[n] for n, is_wanted in enumerate(wanted[:-1]) if is_wanted}
    for number, each in backward.batch_backward(lookup.batch, rows, *call).items():
        found[number] = _as_gradient(*each, tensors[number], number in sparse)
    if wanted[-1]:
        found[-1] = to_tensor(backward.batch_weights_gradient(lookup.batch, *call))
    return found


def _values_needed(plan: Plan, tensors: Sequence[Tensor], weights: Any) -> Sequence[Tensor]:
    return tensors if "max" in plan.pooling or needs_gradient(weights) else ()


class BatchLookup(torch.autograd.Function):
    """An eager lookup in a module's many tables. They get gradients, unless it has a `_step`."""

    @staticmethod
    def forward(ctx: Any, module: Any, lookup: BatchedLookup, *arguments: Any) -> Tensor:
        ctx.module, ctx.tensors, result = module, arguments[4:], lookup(*arguments[:4])
        ctx.notes, ctx.sparse = dict(notes_on(module)), module._sparse()  # as they are now
        values = () if module._step else _values_needed(lookup.plan, ctx.tensors, arguments[2])
        ctx.save_for_backward(*_as_tensors(*arguments[:4]), *values)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        module, needed, call = ctx.module, ctx.needs_input_grad, (gradient, *ctx.saved_tensors[:4])
        lookup, step = module._lookup_in(ctx.tensors, ctx.notes), module._step
        wanted = [each and not step for each in needed[6:]] + [needed[4]]
        *found, weights = _of_batch(lookup, ctx.tensors, wanted, ctx.sparse, *call)
        if step:  # after the weights' gradient, which is from the rows that the lookup saw
            step(lookup.batch, *call)
        found[:0] = *[None] * 4, None if weights is None else weights.view(call[3].shape), None
        return tuple(_final(found, gradient, call[3], *ctx.tensors))


def _batch_gradients(
    gradient: Tensor, wanted: list[bool], sparse: list[int], tensors: list[Tensor], *rest: Any
) -> list[Tensor]:
    """Those that are `wanted`, of `tensors` and then of the weights. The other arguments are those
    of `pool_features` or, with no keys and with offsets for the lengths, those of `table_batch`."""
    row_formats, plan, keys, ids, lengths, weights, strides, inverse_indices = rest
    lookup, places = batched(tensors, row_formats, plan), np.arange(len(ids))
    bags = ids, lengths, weights, None
    if keys:
        lengths, ids, places = lookup.select(keys, ids, even_lengths(lengths, strides), places)
        gradient = lookup.unpick(gradient, max(strides), inverse_indices)
        bags = ids, None, None if weights is None else weights[places], lengths
    found = _of_batch(lookup, tensors, wanted, sparse, gradient, *bags)
    if wanted[-1]:
        values = found[-1].to(weights.dtype)
        found[-1] = weights.new_zeros(weights.shape).index_add_(0, to_tensor(places), values)
    return [each for each in found if each is not None]


def _fake_batch_gradients(_: Tensor, wanted: list[bool], *rest: Any) -> list[Tensor]:
    pairs = zip([*rest[1], rest[7]], wanted, strict=True)
    return [like.new_empty(like.shape) for like, is_wanted in pairs if is_wanted]


def _remember_batch(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.tensors, ctx.row_formats, ctx.plan, *rest = inputs
    ctx.keys, *bags, ctx.strides, inverse = rest if len(rest) > 3 else ([], *rest, [], rest[0])
    values = _values_needed(Plan.from_json(ctx.plan), ctx.tensors, bags[2])
    ctx.save_for_backward(*bags, inverse, *values)


def _batch_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    ids, lengths, weights, inverse, *values = ctx.saved_tensors
    at, found = 6 if ctx.keys else 5, list[Any]([None] * len(ctx.needs_input_grad))
    wanted = [*ctx.needs_input_grad[0], ctx.needs_input_grad[at]]
    sparse = Plan.from_json(ctx.plan).sparse if is_eager(gradient) else []
    tables, bags = (ctx.tensors, ctx.row_formats, ctx.plan), (ids, lengths, weights)
    given = torch.ops.pyembed.batch_gradients(
        gradient.detach(), wanted, sparse, *tables, ctx.keys, *bags, ctx.strides, inverse
    )
    gradients = iter(_final(given, gradient, weights, *values))
    found[1] = None if ctx.row_formats else []  # torch takes an empty list for one of tensors
    *found[0], found[at] = (next(gradients) if is_wanted else None for is_wanted in wanted)
    return tuple(found)


def _like(position: int) -> Any:
    return lambda *given: given[position].new_empty(given[position].shape)


_STYLED = f"{BAGS}, bool scale_grad_by_freq, bool sparse"
_GIVEN = "Tensor gradient, Tensor input, Tensor weight"
_BATCH = f"(Tensor gradient, bool[] wanted, int[] sparse, {TABLES}, {FEATURES}) -> Tensor[]"

register("differentiable_lookup", f"{ROWS}, {_STYLED}", one_table, fake_one_table, True)
register("table_gradient", f"{_GIVEN}, {_STYLED}", _table_gradient, _like(2))
register("weights_gradient", f"{_GIVEN}, int[] row_format, {BAGS}", _weights_gradient, _like(5))
register("batch_gradients", _BATCH, _batch_gradients, _fake_batch_gradients)
register_autograd("pyembed::differentiable_lookup", _backward, setup_context=_remember)
for _name in "pyembed::table_batch", "pyembed::pool_features":
    register_autograd(_name, _batch_backward, setup_context=_remember_batch)
