"""Quantises matrices into a temporary file, so that a table need not fit in memory."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

from .._files.format import Entry
from .._files.replacing import saving_to
from .._files.saving import BYTES_PER_STEP, UNSUMMED, Streamed
from .._inputs.arrays import Array
from .._interchange import Matrix
from .._table.encoding import quantize_rows
from .._table.formats import RowFormat
from .._table.table import Table
from ._recall import RecallSample

_VALUES_PER_STEP = 1 << 21
_SAMPLED_ROWS = 128  # to see what mse would gain
# Measuring the error takes a sixth of the time for binary word vectors, so large ones are sampled.
_FULLY_MEASURED, _ERROR_SPACING = 1 << 23, 7
_Item = TypeVar("_Item")


class Outcome(NamedTuple):
    table: Streamed
    entry: Entry
    error: float
    error_under_mse: float  # an estimate
    recall: float | None


def _sum_of_squares(values: Array) -> float:
    quick = float(np.einsum("ij,ij->i", values, values).sum(dtype=np.float64))
    is_in_range = 1e-20 < quick < math.inf  # for float32, which is several times as fast
    return quick if is_in_range else float(np.einsum("ij,ij->", values, values, dtype=np.float64))


def _squared_error(table: Table, values: Array) -> float:
    decoded = table.dequantize().astype(values.dtype.newbyteorder("="), copy=False)
    return _sum_of_squares(np.subtract(decoded, values, out=decoded))


def _errors_by_method(values: Array, format: RowFormat, rows_so_far: int) -> Array:
    """Estimates the squared errors under minmax and mse, from fewer rows as the table goes on."""
    sample = values[:: max(1, rows_so_far // _SAMPLED_ROWS)]
    errors = [
        _squared_error(quantize_rows(sample, format, each), sample) for each in ("minmax", "mse")
    ]
    return np.multiply(errors, len(values) / len(sample))


def _read_ahead(blocks: Iterator[_Item]) -> Iterator[_Item]:
    """Unpacking and parsing a block takes about as long as quantising one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = reader.submit(next, blocks, None)
            yield block


class Spool(NamedTuple):
    file: BinaryIO
    dest: str  # for errors
    method: str
    advance: Callable[[int], object]

    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        for at in range(start, stop, BYTES_PER_STEP):
            yield os.pread(self.file.fileno(), min(BYTES_PER_STEP, stop - at), at)

    def add(self, matrix: Matrix, format: RowFormat) -> Outcome:
        start, rows, dim = self.file.tell(), 0, 0
        total, error, sampled = 0.0, 0.0, np.zeros(2)
        neighbours = RecallSample(format)
        blocks, is_small = matrix.blocks(_VALUES_PER_STEP), matrix.nbytes < _VALUES_PER_STEP
        for values, source_bytes in blocks if is_small else _read_ahead(blocks):
            part = quantize_rows(values, format, self.method, first_row=rows)
            with saving_to(self.dest):
                self.file.write(part.packed.reshape(-1).data)
                self.file.flush()
            rows, dim = rows + len(values), values.shape[1]
            values = values if values.itemsize == 8 else values.astype(np.float32, copy=False)
            spacing = _ERROR_SPACING if matrix.keys and rows * dim > _FULLY_MEASURED else 1
            total += spacing * _sum_of_squares(values[::spacing])
            error += spacing * _squared_error(part[::spacing], values[::spacing])
            neighbours.add(values, part)
            if self.method != "mse" and format.params_bytes and len(values):
                sampled += _errors_by_method(values, format, rows)
            self.advance(source_bytes)
        entry = Entry(format, rows, dim, format.row_bytes(dim), UNSUMMED)
        table = Streamed(entry, self._pieces(start, start + entry.nbytes))
        relative = math.sqrt(error / total) if total else 0.0
        gain = math.sqrt(sampled[1] / sampled[0]) if sampled[0] else 1.0
        return Outcome(table, entry, relative, relative * gain, neighbours.recall())
