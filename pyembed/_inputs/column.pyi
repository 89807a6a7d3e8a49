from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .strings import Strings

NULL_MARK: int

class Content(IntEnum):
    INTEGERS = 0
    KEYS = 1
    REALS = 2

class Column:
    values: NDArray[Any] | Strings
    offsets: NDArray[Any] | None
    faults: NDArray[np.uint8] | None
    has_sets: bool
    def __init__(
        self,
        values: NDArray[Any] | Strings,
        offsets: NDArray[Any] | None = None,
        nulls: NDArray[np.bool_] | None = None,
    ) -> None: ...
    def __len__(self) -> int: ...
    def check(
        self,
        name: str,
        content: Content,
        too_large: type[Exception] = ...,
        kept: NDArray[np.bool_] | None = None,
    ) -> int: ...
    def as_whole(self) -> Column: ...
    def take(self, positions: NDArray[Any], name: str) -> Column: ...

def gather_lists(
    items: Column, starts: NDArray[Any], lengths: NDArray[Any], name: str
) -> Column: ...
def concatenate(columns: list[Column]) -> Column: ...
def place_of(name: str, offsets: NDArray[Any] | None, position: int) -> str: ...
