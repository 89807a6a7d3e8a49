"""What readers give, and what they are asked for."""

import codecs
import importlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from tqdm import tqdm

from .._inputs.arrays import Array

SOURCE_FORMATS = ("csv", "tsv", "jsonl", "words", "fvecs")  # which have no magic numbers
KEY_TYPES = ("int", "str", "stripped")
TABLE_NAME, VOCABULARY_NAME = "vectors", "words"  # where the source gives no names
VECTOR_NAMES = "embedding", "embeddings", "vector"  # a column of text so named must spell vectors
MAX_WIDTH = 65_536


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
    """A table's values, decoded, to be read from first row to last."""

    nbytes: int  # in the source
    # From a number of values to about so many at a time, each with the source's bytes that they
    # took. There is at least one block. One may be used while the next is being read.
    blocks: Callable[[int], Iterator[tuple[Array, int]]]
    # So many evenly spaced rows, if they can be had without reading the rest.
    sample: Callable[[int], Array] | None = None
    rows: int | None = None  # if that is known beforehand


@dataclass
class Source:
    """What a reader found. The keys and the columns are whole once a matrix has been read."""

    matrices: dict[str, Matrix]  # tied ones are one object
    keys: dict[str, Any] = field(default_factory=dict)  # of `Keys`
    columns: dict[str, Array] = field(default_factory=dict)
    # A table file puts its new tables among all else that it holds. The flag asks for a copy of
    # that, which does not depend on the file.
    rebuild: Callable[[dict[str, Any], bool], dict[str, Any]] | None = None
    metadata: dict[str, str] = field(default_factory=dict)


class Request(NamedTuple):
    names: Sequence[str]  # of the matrices to take; by default, the obvious ones
    also: Sequence[str]  # names to take with the obvious ones, where they exist
    ignored: Collection[str]  # tensors and columns to treat as absent
    key: str | None  # the column that holds the keys
    key_type: str | None  # one of KEY_TYPES
    columns: Sequence[str]  # to keep beside the vectors
    source_format: str | None  # one of SOURCE_FORMATS
    header: bool | None  # whether text starts with the names of its columns
    encoding: str  # of text
    errors: str  # the encoding's error handler
    tell: Callable[[str], None]  # of each choice that was made for the user
    warn: Callable[[str], None]


class ChoiceNeeded(ValueError):
    def __init__(self, message: str, choices: Sequence[str]) -> None:
        super().__init__(message)
        self.choices = choices


def stem_of(path: Path) -> str:
    """The name for the only table in a file."""
    return os.fsencode(path.stem).decode(errors="replace")


def listed(names: Iterable[str], most: int = 6) -> str:
    shown = [f"{name!r:.80}" for name in names]
    return " and ".join(shown if len(shown) <= most else [*shown[:2], f"{len(shown) - 2} more"])


def split_encoding(given: str) -> tuple[str, str]:
    """Python's name for it, and its error handler."""
    encoding, _, errors = given.partition(":")
    try:
        codecs.lookup_error(errors := errors or "strict")
        b" ".decode(encoding, "ignore")
    except (LookupError, UnicodeError):
        raise ValueError(
            f"{given!r} is not a known encoding, as utf-8 and cp1252:replace are"
        ) from None
    return codecs.lookup(encoding).name, errors


def spaced(rows: int, count: int) -> Array:
    """At most `count` row numbers, from the first to the last."""
    return np.linspace(0, rows - 1, min(count, rows)).astype(np.int64)


def check_width(width: int, path: Path) -> None:
    if width > MAX_WIDTH:
        raise ValueError(f"{path} has {width:,} values in a vector, but the limit is {MAX_WIDTH:,}")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Other makers' libraries raise errors of any class at a damaged file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{path} cannot be read as {what}: {first_line(error)}") from None


def progress_bar(total: int, unit: str) -> Any:
    """It shows only on a terminal."""
    return tqdm(total=total, unit=unit, unit_scale=True, disable=None, leave=False)


def need(module: str, extra: str, reason: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ValueError(
            f"{reason}, which needs {package}: run `pip install {package}`, "
            f"or install pyembed-kernels with its `{extra}` extra"
        ) from None
