from typing import Any

from .column import Column, Content

def flatten(items: list[Any] | tuple[Any, ...], name: str, content: Content) -> Column: ...
