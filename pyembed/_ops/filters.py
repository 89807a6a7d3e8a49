"""Which rows a search may give."""

from typing import Any

import numpy as np

from .._inputs.arrays import UINT8, Array, as_array
from .._kernels.buffers import Rows
from .._kernels.store import Snapshot
from .._store.columns import passing_slots


def read_mask(where: Any, count: int) -> Array:
    if hasattr(where, "items") and not hasattr(where, "dtype"):
        raise TypeError("where must be a bool for each row: only a Collection has columns")
    mask = as_array(where, "where")
    if mask.dtype != bool and mask.size:
        raise TypeError(f"where must hold bools, not {mask.dtype}; rows= takes row numbers")
    if mask.shape != (count,):
        raise ValueError(
            f"where has shape {mask.shape}, but there must be one bool for each of the table's "
            f"{count} rows"
        )
    return mask.astype(bool, copy=False)


def allowed_rows(table: Any, rows: Rows | Array, where: Any, among: Array | None = None) -> Array:
    """A bit for each row or, in a table that changes, for each slot, in whole words of 8 bytes."""
    if isinstance(rows, Snapshot) and (rows.has_keys or where is None):
        return passing_slots(rows, table.columns if rows.has_keys else {}, where, among)
    mask = read_mask(where, len(rows) if isinstance(rows, Rows) or rows.ndim else 0)
    if isinstance(rows, Snapshot):
        slots, mask = rows.slots_of(np.flatnonzero(mask), 0), np.zeros(rows.num_slots, bool)
        mask[slots] = True
    bits = np.zeros(-(-len(mask) // 64) * 8, UINT8)
    bits[: -(-len(mask) // 8)] = np.packbits(mask, bitorder="little")
    return bits
