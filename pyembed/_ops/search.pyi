from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._inputs.arrays import Array
from .._table.table import AnyTable

METRICS: tuple[str, ...]

class Search:
    def __init__(self, queries: Any, table: Any, stored: Any, metric: str, bias: Any) -> None: ...

def score(
    queries: ArrayLike,
    table: AnyTable | ArrayLike,
    rows: Any = None,
    *,
    metric: str = "dot",
    bias: ArrayLike | str | None = None,
    out: Array | None = None,
) -> NDArray[np.float32]: ...
def top_k(
    queries: ArrayLike,
    table: AnyTable | ArrayLike,
    k: int,
    *,
    metric: str = "dot",
    rows: Any = None,
    exclude: Any = None,
    bias: ArrayLike | str | None = None,
    where: Any = None,
) -> tuple[NDArray[np.float32], Array]: ...
def within(
    queries: ArrayLike,
    table: AnyTable | ArrayLike,
    threshold: ArrayLike,
    *,
    metric: str = "dot",
    rows: Any = None,
    exclude: Any = None,
    bias: ArrayLike | str | None = None,
    where: Any = None,
) -> tuple[NDArray[np.int64], Array, NDArray[np.float32]]: ...
