from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._inputs.arrays import Array
from .._table.table import Table

METRICS: tuple[str, ...]

def score(
    queries: ArrayLike,
    table: Table | ArrayLike,
    rows: Any = None,
    *,
    metric: str = "dot",
    bias: ArrayLike | None = None,
    out: Array | None = None,
) -> NDArray[np.float32]: ...
def top_k(
    queries: ArrayLike,
    table: Table | ArrayLike,
    k: int,
    *,
    metric: str = "dot",
    rows: Any = None,
    exclude: Any = None,
    bias: ArrayLike | None = None,
) -> tuple[NDArray[np.float32], NDArray[np.int64]]: ...
