"""Encodes rows in a stored format, and says why one cannot be."""

import numpy as np

from .._inputs.arrays import FLOAT32, UINT8, Array
from .._kernels.buffers import allocate, contiguous
from .._kernels.quantize import encode
from .._kernels.runtime import KernelFault
from .formats import FORMAT_OF_DTYPE, RowFormat
from .table import Table

_VALUES_PER_STEP = 1 << 20


def _why_unstorable(row: Array, format: RowFormat) -> str:
    values = row.astype(np.longdouble if row.itemsize > 8 else np.float64)
    for column in np.flatnonzero(~np.isfinite(values))[:1]:
        return f"it holds {values[column]} in column {column}"
    if format.params_bytes:
        limit = f"the float{4 * format.params_bytes} scale and bias of {format.name}"
    else:
        limit = format.name
    return f"its values, from {values.min():g} to {values.max():g}, are too large for {limit}"


def _is_read_in_place(matrix: Array) -> bool:
    return (
        matrix.dtype.isnative
        and matrix.dtype.type.__name__ in FORMAT_OF_DTYPE
        and (matrix.shape[1] == 1 or matrix.strides[1] == matrix.itemsize)
    )


def quantize_rows(
    matrix: Array | Table, format: RowFormat, method: str, first_row: int = 0, name: str = "matrix"
) -> Table:
    """`first_row` numbers the rows in errors, when `matrix` is a part of a larger one."""
    count, dim = matrix.shape
    packed = allocate((count, format.row_bytes(dim)), UINT8)
    in_place = not isinstance(matrix, Table) and _is_read_in_place(matrix)
    step = max(1, count if in_place else _VALUES_PER_STEP // dim)
    for start in range(0, count, step):
        part = matrix[start : min(start + step, count)]
        values = part.dequantize() if isinstance(part, Table) else part
        with np.errstate(over="ignore", invalid="ignore"):  # the kernel finds such rows
            floats = values if in_place else contiguous(values, FLOAT32)
        try:
            encode(floats, format.describe(packed[start : start + step], dim), method == "mse")
        except KernelFault as fault:
            row = first_row + start + fault.position
            cause = _why_unstorable(values[fault.position], format)
            raise ValueError(f"row {row} of {name} cannot be stored: {cause}") from None
    return Table._wrap(packed, format, dim)
