from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .buffers import Rows

_Array: TypeAlias = NDArray[Any]

DEGREE: int
LEVELS: int
LEVEL_BITS: int
NO_NODE: int
MAX_RECORD_BYTES: int
MAX_NODES: int
MAX_BEAM: int
MAX_ENTRIES: int
MAX_SEEDS: int
TERMS_BYTES: int

class Graph:
    frame: Any
    records: _Array
    edges: tuple[_Array, ...]
    def __init__(self, frame: Any, records: _Array, edges: tuple[_Array, ...]) -> None: ...
    def enter_at(self, top: int, entries: _Array, seeds: ArrayLike = ()) -> None: ...
    @property
    def is_writable(self) -> bool: ...
    def encode(
        self, nodes: ArrayLike, rows: _Array, biases: _Array | None, drift: _Array
    ) -> None: ...
    def link(self, nodes: ArrayLike, level: int, beam: int) -> NDArray[np.uint64]: ...
    def unlink(self, nodes: ArrayLike, level: int) -> NDArray[np.uint64]: ...
    def accept(self, offers: ArrayLike, level: int) -> None: ...
    def propose(
        self,
        queries: _Array,
        k: int,
        beam: int,
        budget: int,
        hidden: _Array | None = None,
        table: Rows | _Array | None = None,
        allowed: _Array | None = None,
        excluded: _Array | None = None,
        excluded_offsets: _Array | None = None,
        deepest: int = ...,
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...

def rows_on(level: int, count: int) -> int: ...
