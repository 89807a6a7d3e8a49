from typing import Any

from .._inputs.arrays import Array
from .._kernels.bag import Features
from .._kernels.key_list import KeyList
from .._kernels.store import Snapshot, Store
from .features import Feature, Remapping
from .pinning import Pinner

class Call:
    features: Features
    parts: list[Any]
    ids: Array
    offsets: Array
    weights: Array | None
    candidates: Array | None
    broadcast: bytes
    def describe(self, position: int) -> str: ...
    def arrays(self) -> list[Any]: ...

class CallReader:
    def __init__(
        self,
        features: list[Feature],
        tables: list[Any],
        remappings: list[Remapping],
        paddings: list[KeyList | None],
        pinner: Pinner,
    ) -> None: ...
    def read(
        self,
        indices: Any,
        offsets: Any,
        weights: Any,
        lengths: Any,
        may_pool: bool = True,
        pinned: dict[Store, Snapshot] | None = None,
    ) -> Call: ...
    def read_requests(
        self, lengths: Any, values: Any, candidates: Any, weights: Any, broadcast: Any
    ) -> Call: ...
