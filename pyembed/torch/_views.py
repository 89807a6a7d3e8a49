"""Sees tensors as tables, and keeps such views for as long as they are true.

A `row_format` is empty for a float matrix. For packed rows it holds what `describe` gives.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from .._inputs.arrays import Array, as_array
from .._inputs.tensors import Anchor
from .._table.formats import FORMATS, LAYOUTS
from .._table.table import Table


def describe(table: Any) -> tuple[int, ...]:
    # Saved state dicts hold these numbers, so FORMATS and LAYOUTS may only grow at the end.
    format, layout = FORMATS.index(table.format), LAYOUTS.index(table.layout)
    return table.shape[1], format, layout, table.exponent_bits, table.exponent_bias


def view_rows(stored: torch.Tensor | Array, row_format: Sequence[int], method: str = "auto") -> Any:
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
        method=method,
    )


def address_of(tensor: torch.Tensor) -> int | None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.data_ptr() if is_plain and tensor.numel() else None


def identity_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors on the same values, as two Parameters made from one tensor are."""
    return address_of(tensor) or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


class _Notes(dict[Any, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # they are of this tensor's memory, which no copy has


def notes_on(tensor: torch.Tensor) -> dict[Any, Any]:
    """What was built over a tensor, since a graph hands its operator no more than that. A weak
    dictionary would stop torch from swapping the tensor in a load."""
    notes = vars(tensor).get("_pyembed")
    if type(notes) is not _Notes:
        notes = vars(tensor)["_pyembed"] = _Notes()
    return notes


def rows_of(tensor: torch.Tensor, row_format: Sequence[int]) -> Any:
    """The matrix or the Table that `tensor` holds, or the changing one that is behind it."""
    if not row_format:
        return as_array(tensor, "weight")
    notes, key = notes_on(tensor), tuple(row_format)
    if "store" in notes:
        return notes["store"]
    anchor, table = notes.get(key, (None, None))
    if anchor is None or not anchor.holds((tensor,)):
        anchor = Anchor([tensor])
        # Over an array, since a Table over a tensor would check its place once more.
        table = view_rows(as_array(anchor.tensors[0], "packed"), row_format)
        notes[key] = anchor, table
    return table
