"""What quantising has cost a table, measured as its blocks go by."""

import math

import numpy as np

from .._inputs.arrays import Array
from .._interchange.base import Matrix
from .._table.table import Table
from ._recall import Recall
from ._report import size

HEADINGS = "table", "shape", "before", "after", "relative error", "recall@10"
# Measuring the error takes a sixth of the time for binary word vectors, so large ones are sampled.
_FULLY_MEASURED, _ERROR_SPACING = 1 << 23, 7


def _sum_of_squares(values: Array) -> float:
    quick = float(np.einsum("ij,ij->i", values, values).sum(dtype=np.float64))
    is_in_range = 1e-20 < quick < math.inf  # for float32, which is several times as fast
    return quick if is_in_range else float(np.einsum("ij,ij->", values, values, dtype=np.float64))


def _squared_error(table: Table, values: Array) -> float:
    decoded = table.dequantize().astype(values.dtype.newbyteorder("="), copy=False)
    return _sum_of_squares(np.subtract(decoded, values, out=decoded))


class Quality:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self._recall = matrix, Recall(matrix)
        self._rows = self._dim = self._nbytes = 0
        self._total = self._error = 0.0

    def add(self, values: Array, table: Table) -> None:
        self._rows, self._dim = self._rows + len(values), values.shape[1]
        self._nbytes += table.nbytes
        values = values if values.itemsize == 8 else values.astype(np.float32, copy=False)
        is_sampled = self._matrix.rows is None and self._rows * self._dim > _FULLY_MEASURED
        spacing = _ERROR_SPACING if is_sampled else 1
        self._total += spacing * _sum_of_squares(values[::spacing])
        self._error += spacing * _squared_error(table[::spacing], values[::spacing])
        self._recall.add(values, table)

    def cells(self) -> list[object]:
        """Under HEADINGS, from the second on."""
        error = math.sqrt(self._error / self._total) if self._total else 0.0
        recall = self._recall.recall()
        return [
            *((self._rows, self._dim), size(self._matrix.nbytes), size(self._nbytes)),
            *(f"{error:.4g}", "-" if recall is None else f"{recall:.3f}"),
        ]
