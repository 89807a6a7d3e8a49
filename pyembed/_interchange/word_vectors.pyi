import numpy as np
from numpy.typing import NDArray

class Records:
    line: int
    @property
    def count(self) -> int: ...
    @property
    def used(self) -> int: ...
    @property
    def has_failed(self) -> bool: ...
    def __init__(
        self,
        values: NDArray[np.float32],
        text: NDArray[np.uint8],
        offsets: NDArray[np.int64],
        lines: NDArray[np.int64],
    ) -> None: ...
    def read_text(self, data: memoryview, newline: int, is_last: bool) -> None: ...
    def read_binary(self, data: memoryview) -> None: ...
