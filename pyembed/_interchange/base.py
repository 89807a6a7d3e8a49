"""What readers give, and what they are asked for."""

import importlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from .._inputs.arrays import Array


class Tensor(NamedTuple):
    """A tensor as a checkpoint stores it."""

    dtype: str  # NumPy's name for it, where there is one
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], Any]  # gives something that yields arrays when it is indexed by rows
    storage: object = None  # equal for tied tensors


# Opening a tensor may download its shard.
Tensors: TypeAlias = dict[str, Callable[[], Tensor]]


def opened(tensors: dict[str, Tensor]) -> Tensors:
    return {name: lambda tensor=tensor: tensor for name, tensor in tensors.items()}  # type: ignore[misc]


@dataclass
class Checkpoint:
    """Named tensors, of which some may be tables."""

    tensors: Tensors
    beside: Tensors = field(default_factory=dict)  # not on offer, but they may belong to a table
    adapted: Sequence[str] = ()  # the tensors of an adapter that is loaded on top
    has_plain_integers: bool = False  # which model2vec uses as they are, without a scale


@dataclass(eq=False)
class Matrix:
    """A table's values, decoded, to be read once from first row to last."""

    nbytes: int  # in the source
    # From a number of values to about so many at a time, each with the source's bytes that they
    # took. There is at least one block. One may be used while the next is being read.
    blocks: Callable[[int], Iterator[tuple[Array, int]]]
    keys: dict[str, Any] = field(default_factory=dict)  # by name; whole once `blocks` has ended


class Request(NamedTuple):
    names: Sequence[str]  # of the matrices to take; by default, the obvious ones
    also: Sequence[str]  # names to take with the obvious ones, where they exist
    ignored: Collection[str]  # tensors to treat as absent
    key: str | None  # the column that holds the keys
    encoding: str  # of words, with an error handler after a colon if there is one
    tell: Callable[[str], None]  # of each choice that was made for the user
    warn: Callable[[str], None]


class ChoiceNeeded(ValueError):
    def __init__(self, message: str, choices: Sequence[str]) -> None:
        super().__init__(message)
        self.choices = choices


def stem_of(path: Path) -> str:
    """The name for the only table in a file."""
    return os.fsencode(path.stem).decode(errors="replace")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Other makers' libraries raise errors of any class at a damaged file."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{path} cannot be read as {what}: {first_line(error)}") from None


def need(module: str, extra: str, reason: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ValueError(
            f"{reason}, which needs {package}: run `pip install {package}`, "
            f"or install pyembed-kernels with its `{extra}` extra"
        ) from None
