"""Measures how many of a row's nearest neighbours are still its nearest after quantising."""

import numpy as np

from .._inputs.arrays import Array
from .._interchange.base import Matrix, spaced
from .._ops.search import top_k
from .._table.table import Table

NEIGHBOURS = 10
_MOST_QUERIES, _LEAST_QUERIES = 200, 16
# Of the source, by all the queries together. Searching must not slow the import of word files.
_SEARCHED_BYTES, _SEARCHED_STREAM_BYTES = 1 << 35, 1 << 31
_HELD_VALUES = 1 << 22
_MOST_RESULTS = 16  # of blocks, before they are merged


def _nearest(queries: Array, own: Array, rows: Array | Table, start: int) -> tuple[Array, Array]:
    """`own` has the queries' row numbers, and `start` is that of the first of `rows`."""
    scores, found = top_k(queries, rows, min(NEIGHBOURS + 1, len(rows)), metric="cosine")
    found = found + start
    return np.where(found == own[:, None], -np.inf, scores), found


def _best_of(results: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    scores, rows = map(np.hstack, zip(*results, strict=True))
    order = np.argsort(-scores, kind="stable")[:, :NEIGHBOURS]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)


class Recall:
    """Searches the whole table as it streams by, before and after quantising, by cosine.

    The queries are evenly spaced rows. A source that can only be read in order has them among its
    first rows, which are held until there are enough.
    """

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self._num_seen, self._is_exact = matrix, 0, False
        self._held: list[tuple[Array, Table, int]] = []
        self._queries: tuple[Array, Array] | None = None
        self._found: list[list[tuple[Array, Array]]] = [[], []]  # before and after quantising

    def add(self, values: Array, table: Table) -> None:
        start, self._num_seen = self._num_seen, self._num_seen + len(values)
        self._is_exact = table.format == "fp32"
        if self._is_exact or not len(values):
            return
        is_ready = self._queries is not None or self._matrix.sample is not None
        floats = np.ascontiguousarray(values, np.float32)
        self._held.append((floats if is_ready else floats.copy(), table, start))
        if is_ready or self._num_seen * values.shape[1] >= _HELD_VALUES:
            self._search()

    def _choose_queries(self) -> tuple[Array, Array]:
        matrix = self._matrix
        budget = _SEARCHED_BYTES if matrix.sample else _SEARCHED_STREAM_BYTES
        count = min(max(budget // max(1, matrix.nbytes), _LEAST_QUERIES), _MOST_QUERIES)
        if matrix.sample and matrix.rows:
            # A row that is not finite is refused when its turn comes.
            with np.errstate(over="ignore"):
                queries = np.nan_to_num(matrix.sample(count).astype(np.float32))
            return queries, spaced(matrix.rows, count)
        own = spaced(self._num_seen, count)
        taken = [v[own[(at <= own) & (own < at + len(v))] - at] for v, _, at in self._held]
        return np.concatenate(taken), own

    def _search(self) -> None:
        self._queries = self._queries or self._choose_queries()
        for values, table, start in self._held:
            sides: list[Array | Table] = [values, table]
            for found, rows in zip(self._found, sides, strict=True):
                found.append(_nearest(*self._queries, rows, start))
                if len(found) > _MOST_RESULTS:
                    found[:] = [_best_of(found)]
        self._held.clear()

    def recall(self) -> float | None:
        """None if there are too few rows to choose among."""
        if self._num_seen <= NEIGHBOURS + 1:
            return None
        if self._is_exact:
            return 1.0
        self._search()
        (_, true), (_, found) = map(_best_of, self._found)
        return float((true[:, :, None] == found[:, None]).any(2).mean())
