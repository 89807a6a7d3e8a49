"""Turns float matrices into tables."""

import numpy as np
from numpy.typing import ArrayLike

from .._args.arrays import FLOAT32, UINT8, Array, as_array, as_choice, is_float
from .._kernels.arrays import allocate, contiguous
from .._kernels.quantize import encode
from .._kernels.runtime import KernelFault
from .._table.formats import FORMAT_OF_DTYPE, RowFormat, row_format
from .._table.table import Table

METHODS = ("minmax", "mse")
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
    matrix: Array | Table, format: RowFormat, method: str, first_row: int = 0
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
            raise ValueError(f"row {row} of matrix cannot be stored: {cause}") from None
    return Table._wrap(packed, format, dim)


def quantize(
    matrix: Table | ArrayLike,
    format: str,
    *,
    layout: str = "torch",
    method: str = "minmax",
    exponent_bits: int = 4,
    exponent_bias: int = 7,
) -> Table:
    """Store a float matrix as a `Table`, row by row.

    Args:
        matrix: The values, of any width. float64 is rounded to float32 first. A `Table` is
            decoded a few rows at a time, never whole.
        format: "fp32", "fp16", "bf16", "fp8", "int8", "int4" or "int2".
        layout: "torch" puts each row's scale and bias last, "tbe" first.
        method: "minmax" gives the bytes that PyTorch and FBGEMM give. "mse" searches for the
            scale and bias with the least error; it changes nothing for the float formats.
        exponent_bits: For fp8.
        exponent_bias: For fp8.

    Raises:
        ValueError: A row holds NaN, an infinity or values too large for the format.
    """
    kind = row_format(format, layout, exponent_bits, exponent_bias)
    method = as_choice(method, "method", METHODS)
    if isinstance(matrix, Table):
        return quantize_rows(matrix, kind, method)
    values = as_array(matrix, "matrix")
    is_written_out = isinstance(matrix, list | tuple) and values.dtype.kind in "iu"
    if not is_float(values.dtype) and not is_written_out:
        raise TypeError(
            f"matrix must hold floats, not {values.dtype}; Table.from_packed wraps packed rows"
        )
    if values.ndim != 2 or not values.shape[1]:
        raise ValueError(f"matrix must have 2 dimensions and a column, not shape {values.shape}")
    return quantize_rows(values, kind, method)
