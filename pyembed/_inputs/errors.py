"""Puts a kernel's fault, a kind and a position, into words that name the user's argument."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from .._kernels.runtime import KernelFault
from .arrays import INT64, Array, DType

_SEARCH_STEP = 1 << 16


def first_outside(values: Array, low: int, stop: int) -> int | None:
    """The flat position of the first value outside [low, stop)."""
    start, limits = 0, np.iinfo(values.dtype)
    # A slice of `flat` would be copied item by item, with the GIL held.
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    parts: Any = np.nditer(values, flags, order="C", buffersize=_SEARCH_STEP)
    for part in parts:
        if low > limits.max or stop <= limits.min:
            return start
        outside = (part < max(low, limits.min)) | (part > min(stop - 1, limits.max))
        if outside.any():
            return start + int(outside.argmax())
        start += part.size
    return None


def describe_item(values: Array, name: str, position: int) -> str:
    where = ", ".join(map(str, np.unravel_index(position, values.shape or (1,))))
    return f"{name}[{where}] = {values.flat[position]}"


def _changed(name: str) -> ValueError:
    return ValueError(f"{name} changed while the call was reading it")


class Indices(NamedTuple):
    """They must be below `limit`, the size of `what`."""

    values: Array
    name: str
    limit: int
    what: str
    lists: Array | None = None  # offsets, if the caller gave the indices as lists
    remark: str = ""

    def describe(self, position: int) -> str:
        values, name = self.values, self.name
        if self.lists is not None:
            row = int(np.searchsorted(self.lists, position, "right")) - 1
            start = int(self.lists[row])
            values, name, position = values[start:], f"{name}[{row}]", position - start
        return describe_item(values, name, position) + self.remark

    def check(self) -> None:
        """For indices that no kernel reads."""
        if (position := first_outside(self.values, 0, self.limit)) is not None:
            raise self.error(position)

    def error(self, position: int) -> Exception:
        if 0 <= int(self.values.flat[position]) < self.limit:
            return _changed(self.name)
        return IndexError(f"{self.describe(position)} is out of range for {self.what}")


class Offsets(NamedTuple):
    """They point into `size` entries of the argument `of`."""

    values: Array
    name: str
    size: int = 2**63 - 1
    of: str = "the values"

    def _cause(self, at: int) -> str | None:
        values, name, size, of = self
        if not values.size:
            return f"{name} is empty, so the entries of {of} are in no bag: it needs the entry 0"
        item = f"{name}[{at}] = {values[at]}"
        if at and values[at] < values[at - 1]:
            return f"{item} is below {name}[{at - 1}] = {values[at - 1]}"
        if not at and values[at]:
            return f"{item}, but it must be 0"
        if int(values[at]) > size:
            return f"{item} is past the {size} entries of {of}"
        if at == values.size - 1 and int(values[at]) < size < 2**63 - 1:
            return f"{item} is the last offset, which leaves out some of the {size} entries of {of}"
        return None

    def error(self, position: int) -> Exception:
        if (cause := self._cause(position)) is None:
            return _changed(self.name)
        if (
            self.values.size
            and self.values.min() >= 0
            and self.values.sum(dtype=float) == self.size
        ):
            cause += (
                f". They add up to {self.size}, so they look like lengths: "
                "pyembed.lengths_to_offsets converts those"
            )
        return ValueError(cause)


class Lengths(NamedTuple):
    """Their running total must fit `dtype`."""

    values: Array
    name: str
    dtype: DType = INT64

    def error(self, position: int) -> Exception:
        if not 0 <= int(self.values.flat[position]) < 2**63:
            return ValueError(f"{describe_item(self.values, self.name, position)} is not a length")
        total = self.values.flat[: position + 1].sum(dtype=object)
        if total <= np.iinfo(self.dtype).max:
            return _changed(self.name)
        advice = "; ask for int64" if self.dtype != INT64 else ""
        return ValueError(
            f"the first {position + 1} {self.name} add up to {total}, "
            f"which overflows {self.dtype}{advice}"
        )


class Segments(NamedTuple):
    """Offsets whose differences break a rule. `fault` tells of one's `length` and `position`."""

    values: Array
    name: str
    fault: str

    def error(self, position: int) -> Exception:
        length = int(self.values[position + 1]) - int(self.values[position])
        cause = self.fault.format(length=length, position=position)
        return ValueError(f"{self.name}[{position}:{position + 2}] {cause}")


class Culprit(Protocol):
    def error(self, position: int) -> Exception: ...


def explain(
    fault: KernelFault,
    indices: Culprit | None = None,
    offsets: Culprit | None = None,
    **others: Culprit,
) -> Exception:
    """The error to raise for a fault in one of these arguments. `others` go by kind of fault."""
    culprit = {"index": indices, "offset": offsets, **others}[fault.kind]
    assert culprit is not None
    return culprit.error(fault.position)


def place_in_batch(position: int, offsets: Array, num_features: int) -> tuple[int, int]:
    """The feature and the sample whose bag holds an id."""
    batch = (offsets.size - 1) // num_features
    feature = int(np.searchsorted(offsets[::batch], position, "right")) - 1
    own_offsets = offsets[feature * batch : (feature + 1) * batch]
    return feature, int(np.searchsorted(own_offsets, position, "right")) - 1
