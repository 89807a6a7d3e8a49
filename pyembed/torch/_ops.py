"""The lookups as registered operators, so that torch's compiler and tracers see them whole.

Saved traces and exported programs name these operators: never change a schema, add an operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._lookups import UNPOOLED, BatchedLookup, Plan, look_up, split_formats
from ._tracers import needs_gradient
from ._views import kept, notes_on, rows_of


def batched(tensors: list[Tensor], row_formats: Sequence[int], plan: str) -> Any:
    notes, key = notes_on(tensors[0]), (plan, *row_formats)
    return kept(notes, key, tensors, lambda: BatchedLookup(tensors, row_formats, plan))


def _width(weight: Tensor, row_format: Sequence[int]) -> int:
    return row_format[0] if row_format else weight.shape[1]


def one_table(input: Tensor, weight: Tensor, row_format: list[int], *rest: Any) -> Tensor:
    """It takes `ROWS`, and `BAGS` if the operator has them."""
    if len(rest) > 2 and needs_gradient(rest[2]) and torch.is_grad_enabled():  # a frozen operator
        raise ValueError("per_sample_weights needs a gradient, which this graph cannot give")
    return look_up(input, rows_of(weight, row_format), *rest[:6])


def fake_one_table(input: Tensor, weight: Tensor, row_format: list[int], *rest: Any) -> Tensor:
    offsets, _, mode, closed, _ = rest[1:6] or UNPOOLED
    bags = input.shape if mode == "none" else input.shape[:1]
    starts = bags if offsets is None else (offsets.shape[0] - int(closed),)
    return weight.new_empty((*starts, _width(weight, row_format)), dtype=rest[0])


def _fake_result(tensors: list[Tensor], row_formats: list[int], plan: Plan, rows: int) -> Tensor:
    formats = split_formats(row_formats, len(tensors))
    widths = [_width(tensors[table], formats[table]) for table in plan.feature_tables]
    width = widths[0] if "none" in plan.pooling else sum(widths)
    return tensors[0].new_empty((rows, width), dtype=getattr(torch, plan.dtype))


def _on_batch(method: Any) -> Any:
    return lambda tensors, formats, plan, *rest: method(batched(tensors, formats, plan), *rest)


def _fake_table_batch(tensors: list[Tensor], formats: list[int], plan: str, *bags: Any) -> Tensor:
    read, (indices, offsets, _) = Plan.from_json(plan), bags
    batch = (offsets.shape[0] - 1) // len(read.feature_tables)
    rows = indices.shape[0] if "none" in read.pooling else batch
    return _fake_result(tensors, formats, read, rows)


def _fake_pool_features(tensors: list[Tensor], formats: list[int], plan: str, *rest: Any) -> Tensor:
    read, (keys, *_, strides, inverse_indices) = Plan.from_json(plan), rest
    for missing in set(read.keys) - set(keys):
        raise ValueError(f"features has no key {missing!r}")
    is_picked = inverse_indices.dim() == 2
    batch = inverse_indices.shape[1] if is_picked else strides[keys.index(read.keys[0])]
    return _fake_result(tensors, formats, read, batch)


def register(name: str, schema: str, real: Any, fake: Any, is_differentiable: bool = False) -> None:
    def shaped(*arguments: Any) -> Any:
        result = fake(*arguments)  # unfilled memory, if an argument is on meta and the table is not
        return result.to("meta") if type(result) is Tensor else result

    name = f"pyembed::{name}"
    torch.library.define(name, schema if "->" in schema else f"({schema}) -> Tensor")
    torch.library.impl(name, "cpu", real)
    if not is_differentiable:  # even if the table is a Parameter that asks for a gradient
        torch.library.impl(name, "Autograd", torch.library.fallthrough_kernel)
    torch.library.register_fake(name, shaped)


ROWS = "Tensor input, Tensor weight, int[] row_format, ScalarType dtype"
BAGS = "Tensor? offsets, Tensor? weights, str mode, bool include_last_offset, int? padding_idx"
TABLES = "Tensor[] tensors, int[] row_formats, str plan"
FEATURES = (
    "str[] keys, Tensor ids, Tensor lengths, Tensor? weights, SymInt[] strides, "
    "Tensor inverse_indices"
)
_BATCH = "Tensor indices, Tensor offsets, Tensor? weights"

register("embedding", ROWS, one_table, fake_one_table)
register("embedding_bag", f"{ROWS}, {BAGS}", one_table, fake_one_table)
_table_batch, _pool_features = map(_on_batch, (BatchedLookup.__call__, BatchedLookup.pool_uneven))
register("table_batch", f"{TABLES}, {_BATCH}", _table_batch, _fake_table_batch, True)
register("pool_features", f"{TABLES}, {FEATURES}", _pool_features, _fake_pool_features, True)
