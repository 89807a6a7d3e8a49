from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .buffers import Rows
from .key_list import KeyList

_Array: TypeAlias = NDArray[Any]
_Ids: TypeAlias = NDArray[np.int64]
_History: TypeAlias = tuple[int, Sequence[Sequence[int]], int, bool]
_Result = TypeVar("_Result")

KEY_KINDS: tuple[str, ...]
MAX_ROWS: int
MAX_COLUMNS: int
MAX_MIN_COUNT: int

class Store:
    widths: tuple[int, ...]
    def __init__(
        self,
        like: Rows,
        fields: list[_Array],
        keys: KeyList | None,
        memory_limit: float,
        capacity: int = 0,
        file: tuple[int, int] | None = None,
        version: int = 0,
        history: _History = ...,
        ages: _Array | None = None,
    ) -> None: ...
    def pin(self) -> Snapshot: ...
    def write_rows(self, rows: _Array | None, fields: list[_Array]) -> _Ids: ...
    def write(
        self,
        kind: str,
        keys: KeyList | None = None,
        fields: list[_Array | None] | None = None,
        scope: str = "any",
        removed: KeyList | None = None,
        follows: tuple[bool, _History, int, int] | None = None,
    ) -> tuple[int, KeyList | None]: ...
    def greet(self, keys: KeyList, min_count: int) -> tuple[_Ids, int]: ...
    def removed_since(self, version: int) -> tuple[Snapshot, KeyList, int]: ...

class Snapshot(Rows):
    store: Store
    has_keys: bool
    num_slots: int
    num_ids: int
    version: int
    writes: int
    resets: int
    kind: str
    history: _History
    def pin(self) -> Snapshot: ...
    def sliced(self, rows: range) -> Snapshot: ...
    def field(self, number: int) -> NDArray[np.uint8]: ...
    def filled_slots(self) -> NDArray[np.uint8]: ...
    def ids(self, passing: NDArray[np.uint8] | None = None) -> _Ids: ...
    def slots_of(self, ids: ArrayLike, absent: int) -> _Ids: ...
    def written_since(self, version: int) -> _Ids: ...
    def vacated_since(self, writes: int) -> _Ids: ...
    def keys_of(self, ids: ArrayLike) -> KeyList: ...
    def keys_at(self, ids: _Array) -> _Array: ...
    def ages_of(self, ids: ArrayLike) -> NDArray[np.uint32]: ...

def pin_all(sources: list[Store | Snapshot]) -> list[Snapshot]: ...
def pin_with_states(
    sources: list[Store], states: list[tuple[Store, RowState]]
) -> list[Snapshot]: ...

class RowState:
    arrays: tuple[_Array, ...]
    tenancies: _Array | None
    def __init__(self, arrays: Iterable[_Array], tenancies: _Array | None) -> None: ...

class Turns: ...

def in_turn(
    turns: Iterable[Turns], work: Callable[[], _Result], may_nest: bool = False
) -> _Result: ...
