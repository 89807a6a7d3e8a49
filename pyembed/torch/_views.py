"""Sees tensors as tables, and keeps such views for as long as they are true.

A `row_format` is empty for a float matrix. For packed rows it holds what `describe` gives.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._inputs.arrays import Array, as_array
from .._inputs.tensors import Anchor
from .._table.formats import FORMATS, LAYOUTS
from .._table.table import Table

# The tensors that stand for a LiveTable. A graph hands its operator no more than the tensor.
LIVE_TABLES: Any = WeakIdKeyDictionary()


def describe(table: Table) -> tuple[int, ...]:
    # Saved state dicts hold these numbers, so FORMATS and LAYOUTS may only grow at the end.
    format, layout = FORMATS.index(table.format), LAYOUTS.index(table.layout)
    return table.shape[1], format, layout, table.exponent_bits, table.exponent_bias


def view_rows(stored: torch.Tensor | Array, row_format: Sequence[int]) -> Table | Array:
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


def address_of(tensor: torch.Tensor) -> int | None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.data_ptr() if is_plain and tensor.numel() else None


def identity_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors on the same values, as two Parameters made from one tensor are."""
    return address_of(tensor) or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


class View:
    """A tensor as `rows` for the kernels. It keeps that memory alive, but not the tensor."""

    __slots__ = ("_anchor", "_layout", "batches", "is_given", "rows")

    def __init__(
        self, tensor: torch.Tensor, row_format: Sequence[int] = (), rows: Table | None = None
    ) -> None:
        """`rows` is the Table that `tensor` was made from, if there is one."""
        rows = LIVE_TABLES.get(tensor, rows)
        alias = tensor.data  # holds the GIL, unlike detach(), so no load can swap it meanwhile
        self._anchor = Anchor(alias, "weight")
        self._layout = alias.shape, alias.stride(), alias.dtype
        self.is_given = rows is not None
        self.batches: dict[Any, Any] = {}  # TableBatches over the rows, by their settings
        # Over an array, since callers ask `shows`; a Table over a tensor would check once more.
        self.rows = view_rows(as_array(alias, "weight"), row_format) if rows is None else rows

    def shows(self, tensor: torch.Tensor) -> bool:
        """False once to(), share_memory(), a load or a resize has given `tensor` other memory."""
        layout = tensor.shape, tensor.stride(), tensor.dtype
        return self._anchor.holds(tensor) and layout == self._layout


_ADDRESS, _SIZE, _STRIDES = torch.Tensor.data_ptr, attrgetter("nbytes"), torch.Tensor.stride


class Views:
    """Many views, checked together: a Python call for each would cost more than a small lookup."""

    __slots__ = ("_are_packed", "_places", "_views", "rows")

    def __init__(self, views: list[View]) -> None:
        self._views, self.rows = views, [view.rows for view in views]
        self._are_packed = all(isinstance(rows, Table) for rows in self.rows)
        self._places = self._places_of([view._anchor.tensor for view in views])

    def _places_of(self, tensors: Iterable[Any]) -> list[Any]:
        if self._are_packed:  # these move, but never change their shape
            return list(map(_ADDRESS, tensors))
        tensors = list(tensors)
        return [*map(_ADDRESS, tensors), *map(_SIZE, tensors), *map(_STRIDES, tensors)]

    def show(self, tensors: Iterable[Any]) -> bool:
        return self._places_of(tensors) == self._places
