"""Gathers a table's keys into a vocabulary. Of a repeated key, the first row is kept."""

from typing import Any

import numpy as np

from .._inputs.arrays import Array
from .._store.vocabulary import Vocabulary


class Keys:
    def __init__(self) -> None:
        self.vocabulary = Vocabulary()
        self.num_repeats = 0
        self._first_repeat = ""

    def add(self, keys: Any, unit: str, numbers: Array) -> Array | None:
        """Which of the keys are new, or None if all are. `numbers` of `unit` say where each is."""
        before = len(self.vocabulary)
        rows = self.vocabulary.extend(keys)
        if len(self.vocabulary) - before == len(rows):
            return None
        is_new: Array = rows > np.maximum.accumulate(np.r_[before - 1, rows[:-1]])
        if not self.num_repeats:
            at = np.argmin(is_new)
            (key,) = self.vocabulary.keys([rows[at]]).tolist()
            self._first_repeat = f"{key!r:.80} in {unit} {numbers[at]}"
        self.num_repeats += len(rows) - int(is_new.sum())
        return is_new

    def describe_repeats(self, path: object) -> str:
        return (
            f"{path} has repeated keys, such as {self._first_repeat}; each keeps its first "
            f"vector, and the repeats ({self.num_repeats:,}) are left out"
        )
