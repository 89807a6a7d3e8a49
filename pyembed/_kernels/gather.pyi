from typing import Any

from numpy.typing import NDArray

def gather(
    source: NDArray[Any], dim: int, index: NDArray[Any], selecting: bool, out: NDArray[Any] | None
) -> NDArray[Any]: ...
