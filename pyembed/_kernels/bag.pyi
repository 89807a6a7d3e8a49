from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .arrays import Rows

_Array: TypeAlias = NDArray[Any]

def pool(
    ids: _Array,
    table: Rows | _Array,
    offsets: _Array | None,
    has_last_offset: bool,
    mode: str,
    weights: _Array | None,
    padding_idx: int | None,
    dtype: np.dtype[Any] | None,
    out: _Array | None,
) -> _Array: ...
def pool_at_once(
    ids: object,
    table: Rows | _Array,
    offsets: object,
    has_last_offset: object,
    mode: object,
    weights: object,
) -> _Array | None: ...
def sequence(
    ids: _Array, name: str, table: Rows | _Array, dtype: np.dtype[Any] | None, out: _Array | None
) -> _Array: ...

class IdMap:
    entries: _Array
    def __init__(self, ids: _Array | None, rows: _Array) -> None: ...

class Features:
    bad_ids: int
    def __init__(
        self,
        tables: list[Rows | _Array],
        names: list[str],
        maps: list[IdMap | None],
        poolings: list[str],
        policy: str,
    ) -> None: ...
    def look_up(
        self,
        ids: _Array,
        offsets: _Array,
        weights: _Array | None,
        pooled: bool,
        dtype: np.dtype[Any],
        out: _Array | None,
    ) -> _Array: ...
