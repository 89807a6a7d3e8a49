"""Tells keys by their names, and gathers them into a vocabulary."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .._inputs.arrays import Array
from .._store.vocabulary import Vocabulary
from .base import Request

_KEY_NAMES = [  # the likelier first
    re.compile(r"_?(id|key|word|token|uuid)s?|vocab(ulary)?|index_to_key", re.IGNORECASE),
    re.compile(r".*((?i:[_ .-](uu)?id|_key)|[a-z]I[dD])s?", re.DOTALL),
]
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_KEYS_PER_STEP = 1 << 16


def is_named_like_key(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in _KEY_NAMES)


def likeliest_keys(names: Iterable[str], indexes: Iterable[str] = ()) -> list[str]:
    """Those that are most like keys. `indexes` are known to be keys, whatever their names."""
    names, known = list(names), set(indexes)
    if names[:2] == ["key", "embedding"]:  # as `export` writes them, before any columns
        return ["key"]
    found = [name for name in names if name in known or _KEY_NAMES[0].fullmatch(name)]
    return found or list(filter(_KEY_NAMES[1].fullmatch, names))


class Keys:
    """Of a repeated key, the first row is kept. A source may be read more than once.

    `is_guess` says that the user did not name the keys, so that no row may be lost to them.
    `are_spelt` says that the source has only text, so that integers look like strings.
    """

    def __init__(
        self, source: Path, name: str, request: Request, is_guess: bool, are_spelt: bool = False
    ) -> None:
        self._source, self._name, self._request = source, name, request
        self._is_guess, self._are_spelt = is_guess, are_spelt
        self._vocabulary = Vocabulary()
        self.restart()

    def restart(self) -> None:
        self._num_kept, self._num_repeats, self._first_repeat = 0, 0, ""

    def add(self, keys: Any, unit: str, numbers: Array) -> Array | slice:
        """Picks the keys that are new. `numbers` of `unit` say where each is."""
        try:
            rows = self._vocabulary.extend(keys)
        except TypeError as error:
            raise ValueError(f"{self._source}, in {self._name!r}: {error}") from None
        is_new: Array = rows > np.maximum.accumulate(np.r_[self._num_kept - 1, rows])[:-1]
        count = int(is_new.sum())
        self._num_kept += count
        if count == len(rows):
            return slice(None)
        if not self._num_repeats:
            at = np.argmin(is_new)
            (key,) = self._vocabulary.keys([rows[at]]).tolist()
            self._first_repeat = f"{key!r:.80} in {unit} {numbers[at]}"
        if self._is_guess:
            raise ValueError(
                f"{self._source} has {self._name!r}, which looks like the keys but repeats "
                f"{self._first_repeat}; give --key {self._name!r} to keep the first row of each "
                f"key, or --ignore {self._name!r} to keep every row"
            )
        self._num_repeats += len(rows) - count
        return is_new

    def finish(self) -> Vocabulary:
        if self._num_repeats:
            self._request.warn(
                f"{self._source} has repeated keys, such as {self._first_repeat}; each keeps its "
                f"first vector, and the repeats ({self._num_repeats:,}) are left out"
            )
        wanted = self._request.key_type or ("int" if self._are_spelt else None)
        if wanted is None or not len(self._vocabulary):
            return self._vocabulary
        if isinstance(self._vocabulary.keys([0])[0], str) != (wanted == "int"):
            return self._vocabulary
        try:
            return self._converted(wanted == "int")
        except ValueError as error:
            if self._request.key_type:
                raise ValueError(f"{self._source} has {error}; leave out --key-type") from None
            return self._vocabulary

    def _converted(self, to_integers: bool) -> Vocabulary:
        converted, count = Vocabulary(), len(self._vocabulary)
        for start in range(0, count, _KEYS_PER_STEP):
            rows = np.arange(start, min(start + _KEYS_PER_STEP, count))
            keys = self._vocabulary.keys(rows).tolist()
            for key in keys if to_integers else ():
                if not _INTEGER.fullmatch(key):  # "007" must not become 7
                    raise ValueError(f"the key {key!r:.80}, which is no plain integer")
            try:
                converted.extend(list(map(int if to_integers else str, keys)))
            except (ValueError, TypeError, OverflowError):
                raise ValueError("keys that do not all fit in 64 bits") from None
        return converted
