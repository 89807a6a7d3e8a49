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
    names: object,
) -> _Array: ...
def take_features(
    items: _Array, offsets: _Array, order: _Array, num_features: int, batch: int
) -> _Array: ...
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
