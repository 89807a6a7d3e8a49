from collections.abc import Sized
from typing import Any

from .._inputs.arrays import Array
from .features import Feature, Remapping

class Call:
    ids: Array
    offsets: Array
    weights: Array | None
    candidates: Array | None
    broadcast: bytes
    def describe(self, position: int) -> str: ...
    def arrays(self) -> list[Any]: ...

class CallReader:
    def __init__(
        self, features: list[Feature], tables: list[Sized], remappings: list[Remapping]
    ) -> None: ...
    def read(
        self, indices: Any, offsets: Any, weights: Any, lengths: Any, may_pool: bool = True
    ) -> Call: ...
    def read_requests(
        self, lengths: Any, values: Any, candidates: Any, weights: Any, broadcast: Any
    ) -> Call: ...
