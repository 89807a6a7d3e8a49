"""The lookups as custom operators, so that torch.compile and tracing see them whole.

`row_format` is empty for a float weight. For packed rows it holds what `describe` gives.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .._args.arrays import Array, as_array
from .._ops.lookup import embedding, embedding_bag
from .._table.formats import FORMATS, LAYOUTS
from .._table.table import Table
from ._tensors import to_tensor


def describe(table: Table) -> tuple[int, ...]:
    # Saved state dicts hold these numbers, so FORMATS and LAYOUTS may only grow at the end.
    format, layout = FORMATS.index(table.format), LAYOUTS.index(table.layout)
    return table.shape[1], format, layout, table.exponent_bits, table.exponent_bias


def view_rows(weight: torch.Tensor, row_format: Sequence[int]) -> Table | Array:
    if not row_format:
        return as_array(weight, "weight")
    dim, format, layout, bits, bias = row_format
    return Table.from_packed(
        as_array(weight, "weight"),
        FORMATS[format],
        dim=dim,
        layout=LAYOUTS[layout],
        exponent_bits=bits,
        exponent_bias=bias,
    )


def computed_as(dtype: torch.dtype | None, rows: Table | Array) -> torch.dtype | None:
    """Only float64 tables are read as float64; for a double model, others are widened after."""
    is_widened = dtype == torch.float64 and (isinstance(rows, Table) or rows.itemsize < 8)
    return torch.float32 if is_widened else dtype


def _pool(
    input: Any,
    weight: torch.Tensor,
    row_format: Sequence[int],
    dtype: torch.dtype,
    offsets: Any,
    weights: Any,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> torch.Tensor:
    rows = view_rows(weight, row_format)
    pooled = embedding_bag(
        input,
        rows,
        offsets,
        mode=mode,
        per_sample_weights=weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        dtype=computed_as(dtype, rows),
    )
    return to_tensor(pooled).to(dtype)


def _look_up(
    input: Any, weight: torch.Tensor, row_format: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    rows = view_rows(weight, row_format)
    return to_tensor(embedding(input, rows, dtype=computed_as(dtype, rows))).to(dtype)


def _fake_look_up(
    input: torch.Tensor, weight: torch.Tensor, row_format: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    dim = row_format[0] if row_format else weight.shape[1]
    return weight.new_empty((*input.shape, dim), dtype=dtype)


def _fake_pool(
    input: torch.Tensor,
    weight: torch.Tensor,
    row_format: Sequence[int],
    dtype: torch.dtype,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> torch.Tensor:
    bags = input.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)
    return _fake_look_up(input.new_empty(bags), weight, row_format, dtype)


_ROWS = "Tensor input, Tensor weight, int[] row_format, ScalarType dtype"
_BAGS = "Tensor? offsets, Tensor? weights, str mode, bool include_last_offset, int? padding_idx"


def _register(name: str, arguments: str, real: Any, fake: Any) -> None:
    torch.library.define(f"pyembed::{name}", f"({arguments}) -> Tensor")
    torch.library.impl(f"pyembed::{name}", "cpu", real)
    torch.library.register_fake(f"pyembed::{name}", fake)


_register("embedding", _ROWS, _look_up, _fake_look_up)
_register("embedding_bag", f"{_ROWS}, {_BAGS}", _pool, _fake_pool)
