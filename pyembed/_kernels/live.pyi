from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from .buffers import Rows

class RowLock: ...

class LiveRows(Rows):
    locks: tuple[RowLock]

def locks_of_all(tables: Iterable[object]) -> tuple[RowLock, ...] | None: ...
def update_rows(table: LiveRows, rows: NDArray[Any], values: Rows) -> None: ...
