from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

def cumsum(lengths: _Array, dtype: np.dtype[Any], out: _Array | None) -> _Array: ...
def reorder(
    pieces: list[_Array],
    source: _Array | None,
    target: _Array | None,
    batch_offsets: _Array,
    shared: bool | list[bool],
    num_candidates: int | None,
    batch: int | None,
    total: int | None,
    out: _Array | None,
) -> _Array: ...
def reorder_at_once(
    source: object,
    pieces: list[Any],
    target: object,
    batch_offsets: object,
    num_candidates: object,
    shared: object,
    total: object,
) -> _Array | None: ...
def reorder_lengths_at_once(
    lengths: object,
    batch_offsets: object,
    num_candidates: object,
    shared: object,
    max_batch_size: object,
) -> _Array | None: ...
def pad(
    values: _Array, offsets: _Array, max_length: int, padding: bytes, out: _Array | None
) -> _Array: ...
def unpad(padded: _Array, offsets: _Array, out: _Array | None) -> _Array: ...
def bucketize(
    ids: _Array,
    offsets: _Array,
    weights: _Array | None,
    splits: Sequence[tuple[int, int, int]],
    num_owners: int,
) -> tuple[_Array, _Array, _Array | None]: ...
