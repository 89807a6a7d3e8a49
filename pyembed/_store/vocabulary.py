"""Vocabulary: takes raw ids or words to row numbers."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._inputs.arrays import Array, as_array, as_int, as_integers
from .._inputs.column import Content, place_of
from .._inputs.errors import Indices
from .._inputs.libraries import read_column
from .._inputs.lists import flatten
from .._inputs.nulls import is_frame
from .._inputs.strings import Strings, between_offsets
from .._kernels.runtime import KernelFault
from .key_index import Extender, KeyIndex, first_absent

_KEYS = Content.KEYS


class Keys:
    """Flat keys, and how the caller arranged them: in a shape, or in lists between offsets."""

    __slots__ = ("offsets", "shape", "values")

    def __init__(
        self, values: Array | Strings, shape: tuple[int, ...], offsets: Array | None = None
    ) -> None:
        self.values, self.shape, self.offsets = values, shape, offsets

    def arrange(self, flat: Array) -> Any:
        """One result for each key, arranged as the keys were. Lists give a list of arrays."""
        if self.offsets is None:
            return flat if len(self.shape) == 1 else flat.reshape(self.shape)[()]
        return [flat[begin:end] for begin, end in itertools.pairwise(self.offsets.tolist())]

    def describe(self, position: int) -> str:
        key = self.values[position]
        place = place_of("keys", self.offsets, position) if self.shape else "keys"
        if len(self.shape) > 1:
            place = f"keys[{', '.join(map(str, np.unravel_index(position, self.shape)))}]"
        return f"{place} = {key if isinstance(key, str) else int(key)!r:.80}"


def read_keys(keys: Any) -> Keys:
    if type(keys) is not list:
        if isinstance(keys, (str, int, np.generic)):
            return Keys(read_keys([keys]).values, ())
        if keys.ndim != 1 if isinstance(keys, np.ndarray) else is_frame(keys):
            array = as_array(keys, "keys")
            if array.dtype.kind in "OUT":
                return Keys(read_keys(array.ravel()).values, array.shape)
    column = flatten(keys, "keys", _KEYS) if type(keys) is list else None
    if column is not None and column.offsets is None and column.faults is None:
        return Keys(column.values, (len(column.values),))
    if column is None or column.has_sets:
        column = read_column(keys, "keys", _KEYS)
    column.check("keys", _KEYS)
    values, offsets = column.values, column.offsets
    if offsets is not None and (offsets[1:] < offsets[:-1]).any():
        raise ValueError("keys is damaged: the offsets of its lists fall")
    if isinstance(values, Strings):
        return Keys(values, (len(values),), offsets)
    return Keys(as_integers(values, "keys").ravel(), values.shape, offsets)


class Vocabulary:
    """A hash table from keys to the row numbers of a `Table`: key `i` is row `i`.

    It works as a `TableBatch`'s `index_remapping`. `len`, `in` and iteration work on its keys.

    Args:
        keys: Distinct 64-bit integers or strings, as a list or a NumPy, pandas, Polars or Arrow
            column. They are copied.

    Raises:
        TypeError: `keys` is a set, which has no order.
        ValueError: A key is repeated.

    Example:
        >>> words = pe.Vocabulary(["cat", "dog"])
        >>> words.extend(["eel", "cat"]).tolist(), words.keys([2, 1]).tolist()
        ([2, 0], ['eel', 'dog'])
    """

    __slots__ = ("__weakref__", "_extenders", "_index")

    def __init__(self, keys: Any = ()) -> None:
        if isinstance(keys, Mapping):
            raise TypeError(
                "keys must be in the order of their rows; for a mapping from keys to rows, "
                "pass sorted(mapping, key=mapping.get)"
            )
        read = read_keys(keys)
        if len(read.shape) != 1 or read.offsets is not None:
            form = f"shape {read.shape}" if read.offsets is None else "lists"
            raise ValueError(f"keys must have 1 dimension, not {form}")
        self._start(KeyIndex(read.values))
        self._index.refuse_no_row()

    def _start(self, index: KeyIndex) -> None:
        self._index = index  # replaced whole, so a reader takes it once and needs no lock
        self._extenders: dict[int, Extender] = {}  # by process: a fork may copy a held lock

    def rows(self, keys: Any, default: int | None = None) -> Any:
        """The int64 row of each key. One that is not here is a KeyError, unless `default` is given.

        An array or a flat list gives an array of its shape. Lists of keys, even or not, give a
        list of arrays, which other functions take as bags.
        """
        absent = -1
        if default is not None and not -(2**63) <= (absent := as_int(default, "default")) < 2**63:
            raise ValueError(f"default={absent} does not fit in int64")
        read, rows = None, None
        if type(keys) is np.ndarray and keys.ndim == 1 and keys.dtype.kind in "iu":
            rows = self._index.find(as_integers(keys, "keys"), "keys", absent)
        elif type(keys) is list:
            rows = self._index.find_strs(keys, absent)
        if rows is None:
            read = read_keys(keys)
            rows = self._index.find(read.values, "keys", absent)
        if default is None and (position := first_absent(rows)) >= 0:
            key = (read or read_keys(keys)).describe(position)
            raise KeyError(f"{key} is not in the vocabulary; default= gives unknown keys a row")
        return rows if read is None else read.arrange(rows)

    def keys(self, rows: ArrayLike | None = None) -> Array:
        """The key of each row, or of all rows, as an array of integers or of `str` objects.

        The key of `NO_ROW` is `NO_ROW` among int64 keys. Among others it is None, in an array of
        objects.
        """
        index = self._index
        numbers = np.arange(len(index)) if rows is None else as_integers(rows, "rows", IndexError)
        try:
            return index.keys_at(numbers)[()]
        except KernelFault as fault:
            what = f"a vocabulary of {len(index)} keys"
            raise Indices(numbers, "rows", len(index), what).error(fault.position) from None

    def extend(self, keys: Any) -> Any:
        """Add the unseen keys, in order of first appearance. Returns `rows(keys)`.

        Readers see all of the new keys or none, and an error changes nothing.
        """
        if type(keys) is list and (rows := self._index.find_strs(keys, -1)) is not None:
            unseen = np.flatnonzero(rows < 0)
            if len(unseen) < len(rows) // 2 + 1:  # finding needs no copy of the text; adding does
                rows[unseen] = self._add(read_keys([keys[at] for at in unseen.tolist()]))
                return rows
        return self._add(read_keys(keys))

    def _add(self, keys: Keys) -> Any:
        process = os.getpid()
        extender = self._extenders.get(process) or self._extenders.setdefault(process, Extender())
        return keys.arrange(extender.extend(self, keys.values))

    @property
    def nbytes(self) -> int:
        """The bytes that it takes, which are at most 32 for each key beyond its text."""
        return self._index.nbytes

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[Any]:
        keys: list[Any] = self.keys().tolist()
        return iter(keys)

    def __contains__(self, key: object) -> bool:
        index = self._index
        if not isinstance(key, str if index.has_strings else int | np.integer):
            return False
        column = flatten([key], "key", _KEYS)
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
