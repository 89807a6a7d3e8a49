"""Sees tensors as tables, and keeps such views for as long as they are true.

A `row_format` is empty for a float matrix. For packed rows it holds what `describe` gives.
"""

from collections.abc import Sequence

import torch

from .._args.arrays import Array, as_array
from .._args.tensors import Anchor
from .._table.formats import FORMATS, LAYOUTS
from .._table.table import Table


def describe(table: Table) -> tuple[int, ...]:
    # Saved state dicts hold these numbers, so FORMATS and LAYOUTS may only grow at the end.
    format, layout = FORMATS.index(table.format), LAYOUTS.index(table.layout)
    return table.shape[1], format, layout, table.exponent_bits, table.exponent_bias


def view_rows(stored: torch.Tensor, row_format: Sequence[int]) -> Table | Array:
    if not row_format:
        return as_array(stored, "weight")
    dim, format, layout, bits, bias = row_format
    return Table.from_packed(
        stored,
        FORMATS[format],
        dim=dim,
        layout=LAYOUTS[layout],
        exponent_bits=bits,
        exponent_bias=bias,
    )


class View:
    """A tensor as `rows` for the kernels. It keeps that memory alive, but not the tensor."""

    __slots__ = ("_anchor", "_layout", "rows")

    def __init__(
        self, tensor: torch.Tensor, row_format: Sequence[int] = (), rows: Table | None = None
    ) -> None:
        """`rows` is the Table that `tensor` was made from, if there is one."""
        alias = tensor.data  # holds the GIL, unlike detach(), so no load can swap it meanwhile
        self._anchor = Anchor(alias, "weight")
        self._layout = alias.shape, alias.stride(), alias.dtype
        self.rows = view_rows(alias, row_format) if rows is None else rows

    def shows(self, tensor: torch.Tensor) -> bool:
        """False once to(), share_memory(), a load or a resize has given `tensor` other memory."""
        layout = tensor.shape, tensor.stride(), tensor.dtype
        return self._anchor.holds(tensor) and layout == self._layout
