"""The lookups as registered operators, so that torch's compiler and tracers see them whole.

Saved traces and exported programs name these operators: never change a schema, add an operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._lookups import BatchedLookup, Plan, look_up, pool
from ._tensors import refuse_gradients
from ._views import View

# For a graph's table, or the first of its tables: what has been built over it, by its settings.
_BUILT: Any = WeakIdKeyDictionary()
_FORMAT_LENGTH = 5


def rows_of(weight: Tensor, row_format: Sequence[int]) -> Any:
    built, key = _BUILT.setdefault(weight, {}), tuple(row_format)
    view = built.get(key)
    if view is None or not view.shows(weight):
        view = built[key] = View(weight, row_format)
    return view.rows


def _split_formats(row_formats: Sequence[int], count: int) -> list[Sequence[int]]:
    """`row_formats` joins those of the tables, with zeros for a float matrix."""
    parts = [row_formats[_FORMAT_LENGTH * n : _FORMAT_LENGTH * (n + 1)] for n in range(count)]
    return [part if any(part) else () for part in parts]


def _batched(tensors: list[Tensor], row_formats: Sequence[int], plan: str) -> BatchedLookup:
    built, key = _BUILT.setdefault(tensors[0], {}), (plan, *row_formats)
    lookup: BatchedLookup | None = built.get(key)
    if lookup is None or not lookup.views.show(tensors):
        views = list(map(View, tensors, _split_formats(row_formats, len(tensors))))
        lookup = built[key] = BatchedLookup(Plan.from_json(plan), views)
    return lookup


def _width(weight: Tensor, row_format: Sequence[int]) -> int:
    return row_format[0] if row_format else weight.shape[1]


def embedding(input: Tensor, weight: Tensor, row_format: list[int], dtype: Any) -> Tensor:
    return look_up(input, rows_of(weight, row_format), dtype)


def fake_embedding(input: Tensor, weight: Tensor, row_format: list[int], dtype: Any) -> Tensor:
    return weight.new_empty((*input.shape, _width(weight, row_format)), dtype=dtype)


def embedding_bag(input: Tensor, weight: Tensor, row_format: list[int], *rest: Any) -> Tensor:
    return pool(input, rows_of(weight, row_format), *rest)


def fake_embedding_bag(
    input: Tensor,
    weight: Tensor,
    row_format: list[int],
    dtype: torch.dtype,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Tensor:
    refuse_gradients(weights)
    bags = input.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)
    return weight.new_empty((bags, _width(weight, row_format)), dtype=dtype)


def _fake_result(tensors: list[Tensor], row_formats: list[int], plan: Plan, rows: int) -> Tensor:
    formats = _split_formats(row_formats, len(tensors))
    widths = [_width(tensors[table], formats[table]) for table in plan.feature_tables]
    width = widths[0] if "none" in plan.pooling else sum(widths)
    return tensors[0].new_empty((rows, width), dtype=getattr(torch, plan.dtype))


def _table_batch(tensors: list[Tensor], row_formats: list[int], plan: str, *bags: Any) -> Tensor:
    return _batched(tensors, row_formats, plan)(*bags)


def _fake_table_batch(
    tensors: list[Tensor],
    row_formats: list[int],
    plan: str,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
) -> Tensor:
    refuse_gradients(weights)
    read = Plan.from_json(plan)
    bags = (offsets.shape[0] - 1) // len(read.feature_tables)
    return _fake_result(
        tensors, row_formats, read, indices.shape[0] if "none" in read.pooling else bags
    )


def _pool_features(tensors: list[Tensor], row_formats: list[int], plan: str, *rest: Any) -> Tensor:
    return _batched(tensors, row_formats, plan).pool_uneven_features(*rest)


def _fake_pool_features(
    tensors: list[Tensor],
    row_formats: list[int],
    plan: str,
    keys: list[str],
    ids: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    strides: list[int],
    inverse_indices: Tensor,
) -> Tensor:
    refuse_gradients(weights)
    read = Plan.from_json(plan)
    for missing in set(read.keys) - set(keys):
        raise ValueError(f"features has no key {missing!r}")
    is_picked = inverse_indices.dim() == 2
    batch = inverse_indices.shape[1] if is_picked else strides[keys.index(read.keys[0])]
    return _fake_result(tensors, row_formats, read, batch)


def register(
    name: str, arguments: str, real: Any, fake: Any, is_differentiable: bool = False
) -> None:
    name = f"pyembed::{name}"
    torch.library.define(name, f"({arguments}) -> Tensor")
    torch.library.impl(name, "cpu", real)
    if not is_differentiable:  # even if the table is a Parameter that asks for a gradient
        torch.library.impl(name, "Autograd", torch.library.fallthrough_kernel)
    torch.library.register_fake(name, fake)


ROWS = "Tensor input, Tensor weight, int[] row_format, ScalarType dtype"
BAGS = "Tensor? offsets, Tensor? weights, str mode, bool include_last_offset, int? padding_idx"
_TABLES = "Tensor[] tensors, int[] row_formats, str plan"
_BATCH = "Tensor indices, Tensor offsets, Tensor? weights"
_FEATURES = "str[] keys, Tensor ids, Tensor lengths, Tensor? weights"
_STRIDES = "SymInt[] strides, Tensor inverse_indices"

register("embedding", ROWS, embedding, fake_embedding)
register("embedding_bag", f"{ROWS}, {BAGS}", embedding_bag, fake_embedding_bag)
register("table_batch", f"{_TABLES}, {_BATCH}", _table_batch, _fake_table_batch)
register(
    "pool_features", f"{_TABLES}, {_FEATURES}, {_STRIDES}", _pool_features, _fake_pool_features
)
