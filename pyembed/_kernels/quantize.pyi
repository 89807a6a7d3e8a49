from typing import Any

from numpy.typing import NDArray

from .buffers import Rows

def encode(
    matrix: NDArray[Any], target: Rows, method: str, measures: bool = False
) -> tuple[float, float] | None: ...
def encode_if_plain(values: object, like: Rows, method: str) -> NDArray[Any] | None: ...
