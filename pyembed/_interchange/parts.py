"""Finds the files that together hold one table, and puts them in the order of their numbers."""

import bisect
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._inputs.arrays import Array
from .base import Tensor, listed
from .mapped import release_pages

# Their folders hold deleted rows too, and only a log says which.
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def in_number_order(paths: Iterable[Path]) -> list[Path]:
    def key(path: Path) -> list[Any]:
        pieces = re.split(r"([0-9]+)", str(path))
        return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]

    return sorted(sorted(paths), key=key)


def all_parts(path: Path) -> list[Path]:
    """All the files of which this is one, as `model-00002-of-00003.gguf` is. None may be absent."""
    if not (match := re.fullmatch(r"(.*-)([0-9]{5})(-of-([0-9]{5})\.[\w.]+)", path.name)):
        return [path]
    named = [path.with_name(f"{match[1]}{n:05}{match[3]}") for n in range(int(match[4]) + 1)]
    parts = named[:-1] if named[0].exists() and not named[-1].exists() else named[1:]
    for part in parts:
        if not part.exists():
            raise ValueError(f"{path} is one of {len(parts)} parts, and {part.name} is missing")
    return parts if path in parts else [path]


def check_complete(paths: Sequence[Path]) -> None:
    checked: set[Path] = set()
    for path in paths:
        if path not in checked:
            checked.update(all_parts(path))


def _refuse_logged(folder: Path) -> None:
    for pattern, kind in _LOGS.items():
        if any(folder.glob(pattern)):
            raise ValueError(
                f"{folder} is a table of {kind}, whose files include rows that have been deleted; "
                "write its current rows as plain Parquet"
            )


def _raise(error: OSError) -> None:
    raise error


def files_under(folder: Path) -> list[Path]:
    """As pyarrow.dataset and Spark find them: at any depth, but for `_SUCCESS` and its like."""
    above = folder.resolve()
    while "=" in above.name or above.name == "data":  # a partition of a larger table
        _refuse_logged(above := above.parent)
    found, seen = [], set()
    for parent, children, names in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            children.clear()
            continue
        seen.add(real)
        _refuse_logged(Path(parent))
        children[:] = sorted(name for name in children if name[0] not in "._" or "=" in name)
        found += [Path(parent, name) for name in names if name[0] not in "._"]
    return in_number_order(found)


def are_parts(paths: Iterable[Path]) -> bool:
    """Whether their names differ only in numbers."""
    return len({re.sub(r"[0-9]+", "0", _UUID.sub("", path.name)) for path in paths}) == 1


class _Stack:
    """The rows of several tensors, one after another."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._starts = [0, *itertools.accumulate(tensor.shape[0] for tensor in tensors)]
        self._open: tuple[int, Any] = -1, None

    def __getitem__(self, rows: Any) -> Array:
        if not isinstance(rows, slice):
            whole: Array = np.concatenate([tensor.read()[...] for tensor in self._tensors])[rows]
            return whole
        (start, stop, _), pieces = rows.indices(self._starts[-1]), []
        while start < stop:
            at = bisect.bisect(self._starts, start) - 1
            if self._open[0] != at:
                self._open = at, self._tensors[at].read()
            release_pages(stored := self._open[1])
            first, end = self._starts[at], min(stop, self._starts[at + 1])
            pieces.append(np.array(stored[start - first : end - first]))
            start = end
        return np.concatenate(pieces)


def stacked(parts: dict[Path, dict[str, Tensor]]) -> dict[str, Tensor]:
    (first_path, first), *_ = parts.items()
    for path, tensors in parts.items():
        if set(tensors) != set(first):
            raise ValueError(
                f"{path} holds {listed(tensors)}, but {first_path} holds {listed(first)}"
            )
        for name, (dtype, shape, *_) in tensors.items():
            is_like = dtype.startswith("float") and first[name].dtype.startswith("float")
            is_like = is_like or dtype == first[name].dtype
            if not (is_like and shape and shape[1:] == first[name].shape[1:]):
                raise ValueError(
                    f"{path} holds {dtype} of shape {shape}, which cannot follow the "
                    f"{first[name].dtype} of shape {first[name].shape} in {first_path}"
                )

    def stack(tensors: list[Tensor]) -> Tensor:
        shape = sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:]
        nbytes = sum(tensor.nbytes for tensor in tensors)
        return Tensor(tensors[0].dtype, shape, nbytes, lambda: _Stack(tensors))

    return {name: stack([tensors[name] for tensors in parts.values()]) for name in first}
