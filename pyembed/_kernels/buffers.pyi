from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

PHYSICAL_MEMORY: int

class ResultTooLarge(MemoryError, ValueError): ...

class Rows:
    array: NDArray[np.uint8]
    def __init__(
        self,
        array: NDArray[Any],
        kernel_format: str,
        dim: int,
        params_first: bool,
        exponent_bits: int,
        exponent_bias: int,
    ) -> None: ...

def limit_memory_by(limit: Callable[[], int]) -> None: ...
def refuse_too_large(what: str, size: float) -> None: ...
def format_sizes(kernel_format: str) -> tuple[int, int]: ...
def refuse_overlap(out: NDArray[Any], inputs: Iterable[object]) -> int: ...
def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]: ...
def contiguous(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]: ...
