from collections.abc import Callable
from threading import Lock
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._inputs.arrays import Array
from .._kernels.buffers import Rows
from .._kernels.graph import Graph
from .._ops.search import Search

_Result = TypeVar("_Result")

def widest_beam(graph: Graph, stored: Rows | Array) -> int: ...
def top_k(
    search: Search,
    graph: Graph | None,
    k: int,
    beam: int,
    is_by_hand: bool,
    exclude: Any,
    where: Any,
) -> tuple[NDArray[np.float32], Array]: ...
def trial(
    search: Search, graph: Graph, k: int, beam: int, hidden: Array | None
) -> tuple[NDArray[np.float32], Array]: ...
def best_among(search: Search, k: int, ids: Array) -> tuple[Array, Array]: ...
def under(lock: Lock, timeout: float, work: Callable[[], _Result]) -> _Result | None: ...
