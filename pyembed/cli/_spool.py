"""Quantises matrices into a temporary file, so that a table need not fit in memory."""

import math
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from .._args.arrays import Array
from .._files.format import Entry
from .._files.replacing import saving_to
from .._files.saving import BYTES_PER_STEP, UNSUMMED, Streamed
from .._files.sources import Matrix
from .._ops.quantize import quantize_rows
from .._table.formats import RowFormat
from .._table.table import Table

_VALUES_PER_STEP = 1 << 21
_SAMPLED_ROWS = 32  # of each step, to see what mse would gain


class Outcome(NamedTuple):
    table: Streamed
    entry: Entry
    error: float
    error_under_mse: float  # an estimate


def _sum_of_squares(values: Array) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))


def _squared_error(table: Table, values: Array) -> float:
    return _sum_of_squares(table.dequantize() - values)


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
        total = error = sample_error = sample_error_under_mse = 0.0
        for values, source_bytes in matrix.blocks(_VALUES_PER_STEP):
            part = quantize_rows(values, format, self.method, first_row=rows)
            with saving_to(self.dest):
                self.file.write(part.packed.reshape(-1).data)
                self.file.flush()
            rows, dim = rows + len(values), values.shape[1]
            values = values if values.itemsize == 8 else values.astype(np.float32, copy=False)
            total += _sum_of_squares(values)
            error += _squared_error(part, values)
            if self.method != "mse" and format.params_bytes:
                sample = values[:: max(1, len(values) // _SAMPLED_ROWS)]
                sample_error += _squared_error(quantize_rows(sample, format, self.method), sample)
                sample_error_under_mse += _squared_error(
                    quantize_rows(sample, format, "mse"), sample
                )
            self.advance(source_bytes)
        entry = Entry(format, rows, dim, format.row_bytes(dim), UNSUMMED)
        table = Streamed(entry, self._pieces(start, start + entry.nbytes))
        relative = math.sqrt(error / total) if total else 0.0
        gain = math.sqrt(sample_error_under_mse / sample_error) if sample_error else 1.0
        return Outcome(table, entry, relative, relative * gain)
