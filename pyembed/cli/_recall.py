"""Estimates how many of a row's nearest neighbours are still its nearest after quantising."""

import numpy as np

from .._inputs.arrays import Array
from .._ops.search import top_k
from .._table.formats import RowFormat
from .._table.table import Table

NEIGHBOURS = 10
_QUERIES = 200
_MOST_VALUES = 1 << 22
_LEAST_ROWS = 64  # however wide they are


class RecallSample:
    """Evenly spaced rows of a table that streams by, before and after quantising."""

    def __init__(self, format: RowFormat) -> None:
        self._format = format
        self._parts: list[tuple[Array, Array, Array]] = []  # numbers, values and packed rows
        self._num_seen, self._spacing = 0, 1

    def add(self, values: Array, table: Table) -> None:
        numbers = np.arange(self._num_seen, self._num_seen + len(values))
        self._num_seen += len(values)
        spacing = self._spacing
        while self._num_seen > self._spacing * max(_MOST_VALUES // table.shape[1], _LEAST_ROWS):
            self._spacing *= 2
        if self._spacing > spacing:
            self._parts = [self._thin(*part) for part in self._parts]
        self._parts.append(self._thin(numbers, values, table.packed))

    def _thin(self, numbers: Array, values: Array, packed: Array) -> tuple[Array, Array, Array]:
        is_kept = numbers % self._spacing == 0
        return numbers[is_kept], values[is_kept].astype(np.float32, copy=False), packed[is_kept]

    def recall(self) -> float | None:
        """By cosine, within the sample. None if there are too few rows to choose among."""
        if self._num_seen <= NEIGHBOURS + 1:
            return None
        _, values, packed = map(np.concatenate, zip(*self._parts, strict=True))
        name, layout, *_ = self._format
        table = Table.from_packed(packed, name, dim=values.shape[1], layout=layout)
        return recall_at_ten(values, table, _QUERIES)


def recall_at_ten(values: Array, table: Table, num_queries: int) -> float:
    """The queries are evenly spaced rows of `values`. A row is not its own neighbour."""
    own = np.linspace(0, len(values) - 1, min(num_queries, len(values))).astype(np.int64)
    true, found = (
        top_k(values[own], rows, NEIGHBOURS, metric="cosine", exclude=own[:, None])[1]
        for rows in (values, table)
    )
    return float((true[:, :, None] == found[:, None]).any(2).mean())
