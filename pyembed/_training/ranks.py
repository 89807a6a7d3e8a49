"""What an optimiser needs of a lookup whose tables are spread over several processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._batched.batch import TableBatch
from .._batched.features import HasFeatures, Name

Result = TypeVar("Result")


class Sharded(HasFeatures, ABC):
    _local: TableBatch | None  # this rank's share, if it has one

    @abstractmethod
    def _formats(self) -> dict[Name, str]:
        """Of every table in its file, in order."""

    @abstractmethod
    def _first_row(self, table: Name) -> int:
        """Where this rank's share of a table starts."""

    @abstractmethod
    def _collect_gradients(self, clip: float, *arguments: Any) -> list[Sequence[Any]]:
        """Takes `Optimizer.step`'s arguments on every rank. Returns, for each rank's batch,
        `_local` and the arguments that this rank's share of it gives."""

    @abstractmethod
    def _everywhere(self, attempt: Callable[[], Result]) -> Result:
        """Every rank makes its attempt. If one raises, all do."""
