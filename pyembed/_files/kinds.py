"""The kinds of object that a file holds beside tables and arrays. To add one, add it to KINDS."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Kind(NamedTuple):
    """How an object becomes a state, and the reverse. docs/file-format.md specifies each state.

    A state's values are None, bools, numbers, strings, `Table`s, arrays, objects of any kind here,
    and lists and dicts of those. The same object must always give the same state.
    """

    name: str
    type: type
    state_of: Callable[[Any], dict[str, Any]]
    restore: Callable[[dict[str, Any]], Any]  # may raise ValueError, TypeError or LookupError
    writes: bool = False  # to its tables and arrays, which are then read into memory, not mapped


KINDS: list[Kind] = []
