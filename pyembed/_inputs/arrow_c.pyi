from collections.abc import Collection
from typing import Any

from .column import Column

def exports_arrow(value: Any) -> bool: ...
def read_arrow(value: Any, name: str) -> Column: ...
def read_arrow_table(
    value: Any, wanted: Collection[Any] | None, name: str
) -> dict[Any, Column | None] | None: ...
