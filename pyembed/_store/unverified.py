"""Follows what `load(verify=False)` gave, so that `save` never gives damage a fresh checksum.

A load that checks leaves nothing here.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .._inputs.arrays import Array
from .._table.table import Table

# Says what is damaged in the file that some bytes came from, or returns None.
Doubt = Callable[[], str | None]

_inherited: "weakref.WeakKeyDictionary[Any, set[Doubt]]" = weakref.WeakKeyDictionary()


class _Doubted:
    """The base of an array, and so of all its views."""

    def __init__(self, base: Array, doubts: set[Doubt]) -> None:
        self.__array_interface__, self.base, self.doubts = base.__array_interface__, base, doubts


def bases_of(array: Any) -> Iterator[Any]:
    while (array := getattr(array, "base", None)) is not None:
        yield array


def doubted(data: Array, doubts: set[Doubt]) -> Array:
    return np.asarray(_Doubted(data, doubts)) if doubts else data


def doubts_of(value: Any) -> set[Doubt]:
    """For an array, a table or an object that `inherit` may have been given."""
    if type(value) is Table:
        value = value.packed
    if isinstance(value, np.ndarray):
        return next((each.doubts for each in bases_of(value) if type(each) is _Doubted), set())
    return _inherited.get(value, set())


def inherit(heir: object, sources: Iterable[Any]) -> None:
    """For an object that is made of `sources`, and may copy them, now or when it grows."""
    if doubts := doubts_of(heir).union(*map(doubts_of, sources)):
        _inherited[heir] = doubts
