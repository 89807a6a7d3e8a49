"""Reads Arrow list columns as ids and offsets. pyarrow is imported by whoever made them."""

import sys
from typing import Any

import numpy as np

from .._kernels import jagged
from .arrays import INT64, Array


def is_list_column(value: Any) -> bool:
    pa = sys.modules.get("pyarrow")
    return (
        pa is not None
        and isinstance(value, pa.Array | pa.ChunkedArray)
        and hasattr(value.type, "value_field")
    )


def flatten(column: Any, name: str) -> tuple[Array, Array]:
    """The values of all the lists, and closed offsets into them. A null list is empty."""
    import pyarrow.compute as pc

    values = pc.list_flatten(column)
    offsets = jagged.cumsum(np.asarray(pc.list_value_length(column).fill_null(0)), INT64, None)
    if values.null_count:
        position = pc.index(values.is_null(), True).as_py()
        row = np.searchsorted(offsets, position, "right") - 1
        raise ValueError(f"{name}[{row}] holds a null; only a whole list may be null")
    return np.asarray(values) if len(values) else np.empty(0, INT64), offsets


def flatten_bags(column: Any, weights: Any) -> tuple[Array, Array, Any]:
    """Ids, closed offsets and flat weights."""
    ids, offsets = flatten(column, "input")
    if is_list_column(weights):
        weights, weight_offsets = flatten(weights, "per_sample_weights")
        if len(weight_offsets) != len(offsets):
            raise ValueError(
                f"per_sample_weights has {len(weight_offsets) - 1} lists, "
                f"but input has {len(offsets) - 1}"
            )
        for row in np.flatnonzero(weight_offsets != offsets)[:1] - 1:
            raise ValueError(f"per_sample_weights[{row}] and input[{row}] differ in length")
    return ids, offsets, weights
