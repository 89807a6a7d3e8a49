from typing import Any

import numpy as np
from numpy.typing import NDArray

from .bag import Features
from .buffers import Rows
from .runtime import KernelFault
from .store import RowState

class BackwardFault(KernelFault):
    number: int

class PlannedCall:
    shape: tuple[int, int]
    def set_gradient(self, gradient: NDArray[Any]) -> None: ...

def plan_batch(
    features: Features,
    ids: NDArray[Any],
    offsets: NDArray[Any],
    weights: NDArray[Any] | None,
    pooled: bool,
) -> PlannedCall: ...

class Workspace:
    steps: int

class Pass:
    def __init__(self, calls: list[PlannedCall], tables: list[Rows | NDArray[Any]]) -> None: ...
    def sparse_gradients(self) -> list[tuple[NDArray[np.int64], NDArray[Any]]]: ...
    def weights_gradient(self) -> NDArray[Any]: ...
    def prepare_step(
        self, method: str, rule: Any, states: list[RowState], workspace: Workspace
    ) -> None: ...
    def take_step(self) -> None: ...
