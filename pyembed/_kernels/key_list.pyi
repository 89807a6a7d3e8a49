from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_KEY_BYTES: int
NUM_QUANTILES: int

class KeyList:
    words: NDArray[np.int64]
    text: NDArray[np.uint8] | None
    kind: str
    def __init__(self, words: NDArray[Any], text: NDArray[Any] | None, kind: str) -> None: ...
    def __len__(self) -> int: ...
    def hashes(self) -> NDArray[np.uint64]: ...
    def draw_rows(self, seed: int, quantiles: NDArray[Any], dim: int) -> NDArray[np.float32]: ...
    def to_array(self) -> NDArray[Any]: ...
