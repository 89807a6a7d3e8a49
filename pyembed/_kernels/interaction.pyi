from typing import Any

import numpy as np
from numpy.typing import NDArray

def forward(
    dense: NDArray[Any], pooled: NDArray[Any], dtype: np.dtype[Any], out: NDArray[Any] | None
) -> NDArray[Any]: ...
def backward(
    gradient: NDArray[Any],
    dense: NDArray[Any],
    pooled: NDArray[Any],
    dense_dtype: np.dtype[Any],
    pooled_dtype: np.dtype[Any],
) -> tuple[NDArray[Any], NDArray[Any]]: ...
