"""Vocabulary: takes raw ids or words to row numbers."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._inputs.arrays import Array, as_array, as_int, as_integers
from .._inputs.column import Content
from .._inputs.errors import Indices
from .._inputs.libraries import read_column
from .._inputs.lists import flatten
from .._inputs.strings import Strings, between_offsets
from .._kernels.runtime import KernelFault
from .key_index import KeyIndex


def _read_keys(keys: Any) -> tuple[Array | Strings, tuple[int, ...]]:
    """The keys, flat, and their shape."""
    if isinstance(keys, str | int | np.generic):
        return _read_keys([keys])[0], ()
    if isinstance(keys, np.ndarray) and keys.ndim != 1 and keys.dtype.kind not in "iu":
        return _read_keys(as_array(keys, "keys").ravel())[0], keys.shape
    column = read_column(keys, "keys", Content.KEYS)
    column.check("keys", Content.KEYS)
    values, shape = column.values, None
    if column.offsets is not None:
        lengths = np.diff(column.offsets)
        for at in np.flatnonzero(lengths != lengths[:1])[:1]:
            raise ValueError(
                f"keys must be flat or rectangular, but keys[{at}] has {lengths[at]} entries "
                f"and keys[0] has {lengths[0]}"
            )
        shape = len(lengths), int(lengths[:1].sum())
    if isinstance(values, Strings):
        return values, shape or (len(values),)
    return as_integers(values, "keys").ravel(), shape or values.shape


class Vocabulary:
    """Takes keys to row numbers: key `i` is row `i`.

    Many threads may read it while one extends it. It pickles, and works as an `index_remapping`.

    Args:
        keys: Distinct 64-bit integers or strings, as a list or a NumPy, pandas, Polars or Arrow
            column. They are copied.
    """

    __slots__ = ("__weakref__", "_index", "_locks")

    def __init__(self, keys: Any = ()) -> None:
        if isinstance(keys, Mapping):
            raise TypeError(
                "keys must be in the order of their rows; for a mapping from keys to rows, "
                "pass sorted(mapping, key=mapping.get)"
            )
        values, shape = _read_keys(keys)
        if len(shape) != 1:
            raise ValueError(f"keys must have 1 dimension, not shape {shape}")
        self._start(KeyIndex(values))

    def _start(self, index: KeyIndex) -> None:
        self._index = index  # replaced whole, so a reader takes it once and needs no lock
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy a held lock

    def rows(self, keys: Any, default: int = -1) -> NDArray[np.int64]:
        """The row of each key, or `default` for one that is not here, in the shape of `keys`."""
        absent = as_int(default, "default")
        if not -(2**63) <= absent < 2**63:
            raise ValueError(f"default={absent} does not fit in int64")
        if type(keys) is np.ndarray and keys.ndim == 1 and keys.dtype.kind in "iu":
            return self._index.find(as_integers(keys, "keys"), "keys", absent)
        if type(keys) is list and (rows := self._index.find_strs(keys, absent)) is not None:
            return rows
        values, shape = _read_keys(keys)
        return self._index.find(values, "keys", absent).reshape(shape)[()]

    def keys(self, rows: ArrayLike | None = None) -> Array:
        """The key of each row, or of all rows, as an array of integers or of `str` objects."""
        index = self._index
        numbers = np.arange(len(index)) if rows is None else as_integers(rows, "rows", IndexError)
        try:
            return index.keys_at(numbers)[()]
        except KernelFault as fault:
            what = f"a vocabulary of {len(index)} keys"
            raise Indices(numbers, "rows", len(index), what).error(fault.position) from None

    def extend(self, keys: Any) -> NDArray[np.int64]:
        """Add the unseen keys, in order of first appearance. Returns the rows of all `keys`.

        Readers see all of the new keys or none, and an error changes nothing.
        """
        if type(keys) is list and (rows := self._index.find_strs(keys, -1)) is not None:
            unseen = np.flatnonzero(rows < 0)
            if len(unseen) < len(rows) // 2 + 1:  # finding needs no copy of the text; adding does
                rows[unseen] = self._add(*_read_keys([keys[at] for at in unseen.tolist()]))
                return rows
        return self._add(*_read_keys(keys))

    def _add(self, values: Array | Strings, shape: tuple[int, ...]) -> NDArray[np.int64]:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self._index, rows = self._index.extended(values)
        return rows.reshape(shape)[()]

    @property
    def nbytes(self) -> int:
        """The memory that the keys and their hash table take."""
        return self._index.nbytes

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, key: object) -> bool:
        index = self._index
        if not isinstance(key, str if index.has_strings else int | np.integer):
            return False
        column = flatten([key], "key", Content.KEYS)
        return column.faults is None and index.find(column.values, "key", -1).item() >= 0

    def __repr__(self) -> str:
        kind = "strings" if self._index.has_strings else "integers"
        return f"Vocabulary({len(self)} {kind})" if len(self) else "Vocabulary()"

    def __getstate__(self) -> dict[str, Array]:
        words, text = self._index.contents()
        return {"keys": words} if text is None else {"offsets": words, "text": text}

    def __setstate__(self, state: dict[str, Array]) -> None:
        if "keys" in state:
            self._start(KeyIndex(state["keys"]))
        else:
            self._start(KeyIndex(between_offsets(state["text"], state["offsets"], "the pickle")))

    def _to_arrays(self) -> tuple[dict[str, Array], int]:
        """What a table file stores: arrays that will not change, and the hash's seed.

        The same keys give the same bytes, unless they were chosen to collide.
        """
        words, text, buckets, seed = self._index.stored()
        keys = {"keys": words} if text is None else {"offsets": words, "text": text}
        return {**keys, "buckets": buckets}, seed

    @classmethod
    def _from_arrays(cls, arrays: Mapping[str, Array], seed: int) -> "Vocabulary":
        """Reads the arrays in place until `extend` adds a key, and takes no time to open them."""
        if set(arrays) not in ({"keys", "buckets"}, {"offsets", "text", "buckets"}):
            raise ValueError(f"the vocabulary is damaged: its parts are {sorted(arrays)}")
        if type(seed) is not int or not 0 <= seed < 2**64:
            raise ValueError(f"the vocabulary is damaged: its seed is {seed!r:.40}")
        words = arrays["keys" if "keys" in arrays else "offsets"]
        vocabulary = object.__new__(cls)
        vocabulary._start(KeyIndex.restore(words, arrays.get("text"), arrays["buckets"], seed))
        return vocabulary
