from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

def end_of_rows(data: bytes, separator: int) -> int: ...
def read_plain_rows(
    data: bytes, separator: int, places: Sequence[int]
) -> tuple[NDArray[np.float32], NDArray[np.int64]] | None: ...
