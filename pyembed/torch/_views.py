"""Crosses between tensors and arrays or tables without copies, and keeps views while they are true.

A `row_format` is empty for a float matrix. For packed rows it holds what `describe` gives.
"""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._inputs.arrays import Array, as_array
from .._inputs.tensors import Anchor
from .._store.mapping import pages_of
from .._table.formats import FORMATS, LAYOUTS
from .._table.table import Table


def to_tensor(array: Array) -> torch.Tensor:
    try:
        return torch.from_numpy(array)
    except TypeError:  # bfloat16, which torch does not take from NumPy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def borrow(array: Array) -> torch.Tensor:
    """`to_tensor` for a caller's array. torch has no read-only tensors, so one is copied unless a
    write would be harmless: in memory that NumPy allocated, or in a private mapping of ours."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (array.flags.writeable or owner is None or pages_of(array)):
        array = np.array(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return to_tensor(array)


def sparse_rows(rows: Array, values: torch.Tensor, shape: Any, **known: Any) -> torch.Tensor:
    indices = to_tensor(rows[None])
    if not len(rows):  # adding to it resizes these, which torch cannot do to an array's memory
        indices, values = indices.clone(), values.clone()
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, **known)


def describe(table: Any) -> tuple[int, ...]:
    # Saved state dicts hold these numbers, so FORMATS and LAYOUTS may only grow at the end.
    format, layout = FORMATS.index(table.format), LAYOUTS.index(table.layout)
    return table.shape[1], format, layout, table.exponent_bits, table.exponent_bias


def view_rows(stored: torch.Tensor | Array, row_format: Sequence[int], method: str = "auto") -> Any:
    if not row_format:
        return as_array(stored, "weight")
    dim, format, layout, bits, bias = row_format
    options: Any = {"layout": LAYOUTS[layout], "exponent_bits": bits, "exponent_bias": bias}
    return Table.from_packed(stored, FORMATS[format], dim=dim, method=method, **options)


def address_of(tensor: torch.Tensor) -> int | None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.data_ptr() if is_plain and tensor.numel() else None


def identity_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors on the same values, as two Parameters made from one tensor are."""
    return address_of(tensor) or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


class _Notes(dict[Any, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # they view memory that no copy has


def notes_on(owner: object) -> dict[Any, Any]:
    """What was built over a tensor, or for a module or an optimiser. A graph hands its operator no
    more than a tensor, and a weak dictionary would stop torch from swapping that in a load."""
    notes = vars(owner).get("_pyembed")
    if type(notes) is not _Notes:
        notes = vars(owner)["_pyembed"] = _Notes()
    return notes


def kept(notes: dict[Any, Any], key: Any, tensors: Any, build: Any, settings: Any = None) -> Any:
    """What `build` makes over `tensors`. It is made anew when they move, or `settings` change."""
    anchor, built, former = notes.get(key, (None, None, None))
    if anchor is None or former != settings or not anchor.holds(tensors):
        _, built, _ = notes[key] = Anchor(tensors), build(), settings
    return built


def rows_of(tensor: torch.Tensor, row_format: Sequence[int]) -> Any:
    """The matrix or the Table that `tensor` holds, or the changing one that is behind it."""
    if not row_format:
        return as_array(tensor, "weight")
    notes, key = notes_on(tensor), tuple(row_format)
    if "store" in notes:
        return notes["store"]
    # Over an array, since a Table over a tensor would check its place once more.
    return kept(notes, key, (tensor,), lambda: view_rows(as_array(tensor.data, "packed"), key))
