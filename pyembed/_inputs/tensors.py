"""Views torch tensors as arrays, without importing torch."""

import sys
from typing import Any


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def mark_written(tensor: Any) -> None:
    """So that autograd refuses a backward pass that saved the tensor's earlier values."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


class Anchor:
    """Notices when torch frees memory that we view, as it does when it shares a tensor."""

    __slots__ = ("_address", "_name", "tensor")

    def __init__(self, tensor: Any, name: str) -> None:
        self.tensor, self._address, self._name = tensor.detach(), tensor.data_ptr(), name

    def holds(self, tensor: Any) -> bool:
        """Whether the memory that we view is still where `tensor` has its values."""
        return tensor.data_ptr() == self._address  # type: ignore[no-any-return]

    def check(self) -> None:
        if not self.holds(self.tensor):
            raise ValueError(
                f"torch has moved the tensor given as {self._name}, as share_memory_ and sending "
                "it to another process do; share it first, or wrap it again"
            )
