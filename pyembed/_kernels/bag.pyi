from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .buffers import Rows

_Array: TypeAlias = NDArray[Any]

LOOPS: tuple[str, ...]

def start_probe(forced: str | None) -> None: ...
def stop_probe() -> set[str]: ...
def sequence(
    ids: _Array, name: str, table: Rows | _Array, dtype: np.dtype[Any] | None, out: _Array | None
) -> _Array: ...

class RowMap:
    rows: _Array

class Features:
    bad_ids: NDArray[np.int64]
    missing_ids: NDArray[np.int64]
    def __init__(
        self,
        tables: list[Rows | _Array],
        names: list[str],
        maps: list[RowMap | None],
        poolings: list[str],
        paddings: list[int | None],
        on_missing: list[str | int],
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
        candidates: _Array | None = None,
        broadcast: bytes | None = None,
    ) -> _Array: ...
