"""The lookups from tensors to a tensor. Eager calls and the registered operators share them."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._batched.batch import TableBatch
from .._inputs.arrays import Array, as_array
from .._ops.jagged import permute_features
from .._ops.lookup import embedding, embedding_bag
from .._table.table import AnyTable
from ._tracers import needs_gradient
from ._views import rows_of, to_tensor

_FORMAT_LENGTH = 5
UNPOOLED: tuple[Any, ...] = None, None, "none", False, None  # the `BAGS` of an Embedding


def computed_as(dtype: torch.dtype | None, rows: AnyTable | Array) -> torch.dtype | None:
    """What to ask a kernel for; None is the rows' own. Only float64 tables are read as float64, so
    for a double model others are widened afterwards."""
    if isinstance(rows, AnyTable):
        return None if dtype is torch.float32 or dtype is torch.float64 else dtype
    return torch.float32 if dtype is torch.float64 and rows.itemsize < 8 else dtype


def look_up(input: Any, rows: Any, dtype: torch.dtype | None, *bags: Any) -> Tensor:
    """`bags` are as `BAGS` in `_ops`."""
    offsets, weights, mode, closed, padding = bags or UNPOOLED
    if callable(rows):  # it looks up raw ids
        return rows(input, offsets, weights, mode, closed).to(dtype)  # type: ignore[no-any-return]
    if mode == "none":
        found = embedding(input, rows, dtype=computed_as(dtype, rows))
    else:
        found = embedding_bag(
            input,
            rows,
            offsets,
            mode=mode,
            per_sample_weights=weights,
            include_last_offset=closed,
            padding_idx=padding,
            dtype=computed_as(dtype, rows),
        )
    return to_tensor(found).double() if dtype is torch.float64 else to_tensor(found)


class Plan(NamedTuple):
    """All of a lookup in many tables but the tables. Saved modules and exported programs hold it
    as JSON, so a new field needs a default."""

    tables: list[str]  # their names
    feature_tables: list[int]
    pooling: list[str]  # for each feature
    dtype: str = "float32"
    on_bad_index: str = "raise"
    prunes: bool = False  # whether -1 is a pruned entry, as to FBGEMM, or an error, as to torch
    remapped: Sequence[int] = ()  # the tables that have an index remapping
    keys: Sequence[str] = ()  # of a KeyedJaggedTensor: the one that each feature reads
    sparse: Sequence[int] = ()  # the tables whose gradients are sparse, in a graph

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @staticmethod
    def from_json(text: str) -> "Plan":
        return Plan(**json.loads(text))


def split_formats(row_formats: Sequence[int], count: int) -> list[Sequence[int]]:
    parts = [row_formats[_FORMAT_LENGTH * n : _FORMAT_LENGTH * (n + 1)] for n in range(count)]
    return [part if any(part) else () for part in parts]


def even_lengths(lengths: Tensor, strides: list[int]) -> Tensor:
    """Keys that have fewer bags than others get empty ones."""
    if len(set(strides)) > 1:
        lengths = torch.nn.utils.rnn.pad_sequence(list(torch.split(lengths, strides)), True)
    return lengths.reshape(-1)


class BatchedLookup:
    """A TableBatch over tensors: the tables, and after them the index remappings."""

    def __init__(self, tensors: Sequence[Any], row_formats: Sequence[int], as_json: str) -> None:
        """`row_formats` joins those of the tables, with zeros for a float matrix."""
        self.plan = plan = Plan.from_json(as_json)
        self.rows = rows = list(map(rows_of, tensors, split_formats(row_formats, len(tensors))))
        remapped = [plan.tables[number] for number in plan.remapped]
        is_named = len(set(plan.keys)) == len(plan.feature_tables)
        features = dict(zip(plan.keys, plan.feature_tables, strict=True)) if is_named else None
        self.batch = TableBatch(
            dict(zip(plan.tables, rows, strict=False)),
            feature_table_map=features or plan.feature_tables,
            pooling=plan.pooling,
            dtype=plan.dtype,
            index_remapping=dict(zip(remapped, rows[len(plan.tables) :], strict=True)),
            on_bad_index=plan.on_bad_index,
            on_missing="prune" if plan.prunes else "raise",
        )

    def __call__(self, indices: Any, offsets: Any, weights: Any, lengths: Any = None) -> Tensor:
        return to_tensor(self.batch(indices, offsets, weights, lengths=lengths))

    def select(self, keys: list[str], ids: Any, lengths: Any, weights: Any) -> tuple[Any, Any, Any]:
        """The lengths, ids and weights of our features, out of a KeyedJaggedTensor's."""
        if keys == self.plan.keys:
            return lengths, ids, weights
        position = {key: at for at, key in enumerate(keys)}
        try:
            order = np.array([position[key] for key in self.plan.keys])
        except KeyError as missing:
            raise ValueError(f"features has no key {missing}") from None
        by_key = as_array(lengths, "lengths").reshape(len(keys), -1)
        if not (needs_gradient(weights) and torch.is_grad_enabled()):
            return permute_features(order, by_key, ids, weights)
        lengths, ids, places = permute_features(order, by_key, ids, np.arange(len(weights)))
        return lengths, ids, weights[places]

    def pool_uneven(self, keys: list[str], *features: Any) -> Tensor:
        """It takes `FEATURES` in `_ops`. Each key has its own number of bags, and
        `inverse_indices`, unless it is empty, picks one of them for each feature and sample."""
        ids, lengths, weights, strides, inverse_indices = features
        lengths, ids, weights = self.select(keys, ids, even_lengths(lengths, strides), weights)
        pooled = self(ids, None, weights, lengths)
        counts = [strides[keys.index(key)] for key in self.plan.keys]
        if inverse_indices.dim() == 2:
            parts = zip(counts, self.batch.columns, inverse_indices, strict=True)
            return torch.hstack([pooled[:n, part].index_select(0, at) for n, part, at in parts])
        if len(set(counts)) > 1:
            raise ValueError(f"features has the strides {counts}, but no inverse_indices")
        return pooled[: counts[0]]

    def unpick(self, gradient: Tensor, bags: int, inverse_indices: Any) -> Tensor:
        """From the gradient of `pool_uneven` to that of the `bags` of each feature."""
        if inverse_indices.dim() != 2:
            return torch.nn.functional.pad(gradient, (0, 0, 0, bags - len(gradient)))
        whole = gradient.new_zeros(bags, gradient.shape[1])
        for part, at in zip(self.batch.columns, inverse_indices, strict=True):
            whole[:, part].index_add_(0, at, gradient[:, part])
        return whole
