"""Views torch tensors as arrays, without importing torch."""

import sys
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def mark_written(tensor: Any) -> None:
    """So that autograd refuses a backward pass that saved the tensor's earlier values."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


class Anchor:
    """Keeps the memory of some tensors alive, and notices when torch moves it or them."""

    __slots__ = ("_measures", "_name", "_places", "tensors")

    def __init__(self, tensors: Iterable[Any], name: str = "a table") -> None:
        # `data` holds the GIL, unlike detach(), so no load can swap the memory meanwhile.
        self.tensors, self._name = [tensor.data for tensor in tensors], name
        kind = sys.modules["torch"].Tensor
        self._measures = [kind.data_ptr]
        if any(tensor.element_size() > 1 for tensor in self.tensors):  # packed rows keep a shape
            self._measures += attrgetter("nbytes"), kind.stride
        self._places = [list(map(measure, self.tensors)) for measure in self._measures]

    def holds(self, tensors: Sequence[Any]) -> bool:
        """False once to(), share_memory(), a load or a resize has given one other memory."""
        for measure, places in zip(self._measures, self._places):  # noqa: B905 (it costs time)
            if list(map(measure, tensors)) != places:
                return False
        return True

    def check(self) -> None:
        """That torch has not freed the memory, as it does when it shares a tensor."""
        if list(map(self._measures[0], self.tensors)) != self._places[0]:
            raise ValueError(
                f"torch has moved the tensor given as {self._name}, as share_memory_ and sending "
                "it to another process do; share it first, or wrap it again"
            )
