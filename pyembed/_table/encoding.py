"""Encodes rows in a stored format, and says why one cannot be."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._inputs.arrays import FLOAT32, UINT8, Array, as_array, is_float
from .._kernels.buffers import allocate, contiguous
from .._kernels.quantize import encode, encode_if_plain
from .._kernels.runtime import KernelFault
from .formats import FORMAT_OF_DTYPE, RowFormat
from .table import AnyTable, Table

_VALUES_PER_STEP = 1 << 20


def _why_unstorable(row: Array, format: RowFormat) -> str:
    values = row.astype(np.longdouble if row.itemsize > 8 else np.float64)
    for column in np.flatnonzero(~np.isfinite(values))[:1]:
        return f"it holds {values[column]} in column {column}"
    if format.params_bytes:
        limit = f"the float{4 * format.params_bytes} scale and bias of {format.name}"
    elif format.name == "fp8":
        limit = f"fp8 with exponent_bias={format.exponent_bias}"
    else:
        limit = format.name
    return f"its values, from {values.min():g} to {values.max():g}, are too large for {limit}"


def _is_read_in_place(matrix: Array) -> bool:
    return (
        matrix.dtype.isnative
        and matrix.dtype.type.__name__ in FORMAT_OF_DTYPE
        and (matrix.shape[1] == 1 or matrix.strides[1] == matrix.itemsize)
    )


def _narrowed(values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):  # the kernel finds such rows
        return contiguous(values, FLOAT32)


def _encode(
    matrix: Array | Table, format: RowFormat, method: str, first_row: int, name: str, measures: bool
) -> tuple[Table, list[float]]:
    """With `measures`, the list spans the largest magnitudes of the rows that are not all 0."""
    count, dim = matrix.shape
    table = Table._wrap(allocate((count, format.row_bytes(dim)), UINT8), format, dim, None, method)
    peaks: list[float] = []
    in_place = not isinstance(matrix, Table) and _is_read_in_place(matrix)
    step = max(1, count if in_place else _VALUES_PER_STEP // dim)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        part, target = (matrix, table) if step == count else (matrix[rows], table[rows])
        values = part.dequantize() if isinstance(part, Table) else part
        floats = values if in_place else _narrowed(values)
        try:
            peaks += encode(floats, target._rows, method, measures) or ()
        except KernelFault as fault:
            row = first_row + start + fault.position
            cause = _why_unstorable(values[fault.position], format)
            raise ValueError(f"row {row} of {name} cannot be stored: {cause}") from None
    return table, peaks


def quantize_rows(
    matrix: Array | Table, format: RowFormat, method: str, first_row: int = 0, name: str = "matrix"
) -> Table:
    """`first_row` numbers the rows in errors, when `matrix` is a part of a larger one."""
    dim = matrix.shape[1]
    if (packed := encode_if_plain(matrix, format.no_rows(dim), method)) is not None:
        return Table._wrap(packed, format, dim, None, method)
    return _encode(matrix, format, method, first_row, name, False)[0]


def _greatest_bias(format: RowFormat, value: float) -> int:
    """With a greater exponent bias, `value` would round to more than fp8 holds."""
    fraction, exponent = math.frexp(value)
    rounds_up = fraction >= 1 - 2.0 ** (format.exponent_bits - 9)
    return (1 << format.exponent_bits) - exponent - rounds_up


def _with_bias_for(format: RowFormat, peaks: list[float]) -> RowFormat:
    """The format's bias stays if it serves: other libraries assume the usual one."""
    if not peaks:
        return format
    most = _greatest_bias(format, max(peaks))
    least = 4 - math.frexp(min(peaks))[1]  # the faintest row peaks two octaves above subnormals
    if least <= format.exponent_bias <= most:
        return format
    bias, allowed = min((least + most) // 2, most), format.allowed_biases
    return format._replace(exponent_bias=min(max(bias, allowed[0]), allowed[-1]))


def fit_exponent_bias(format: RowFormat, blocks: Iterable[Array | Table]) -> RowFormat:
    """`format` with the bias that suits the rows in `blocks`. They are read only for fp8."""
    peaks, first_row = list[float](), 0
    for block in blocks if format.name == "fp8" else ():
        peaks += _encode(block, format, "auto", first_row, "matrix", True)[1]
        first_row += len(block)
    return _with_bias_for(format, peaks)


def refuse_faint_rows(table: AnyTable, values: Any, name: str) -> None:
    """For rows that will be most of an fp8 table, whose bias was chosen before they were seen."""
    format, rows = table._format, values
    if format.name != "fp8" or (isinstance(rows, Table) and rows._format == format):
        return
    if not isinstance(rows, Table):
        rows = as_array(rows, name).reshape(-1, table._dim).astype(np.float32, copy=False)
    peaks = _encode(rows, format, "auto", 0, name, True)[1] if len(rows) > len(table) else []
    # A few values may be subnormal by chance, so those count only if they would all be zero.
    least = 2.0 ** (1 - format.exponent_bias) / (1 if len(rows) * table._dim >= 256 else 16)
    if peaks and max(peaks) < least:
        raise ValueError(
            f"the values in {name} reach only {max(peaks):.3g}, so fp8 with "
            f"exponent_bias={format.exponent_bias} would lose much of them; make the table with "
            f"exponent_bias={_with_bias_for(format, peaks).exponent_bias}"
        )


def quantize_fitted_fp8(matrix: Array | Table, format: RowFormat, method: str) -> Table:
    """With the bias that `fit_exponent_bias` gives, in one pass if that is the format's own."""
    table, peaks = _encode(matrix, format, method, 0, "matrix", True)
    fitted = _with_bias_for(format, peaks)
    if not peaks or (
        fitted == format and _greatest_bias(format, max(peaks)) >= format.exponent_bias
    ):
        return table
    del table
    return quantize_rows(matrix, fitted, method)


def encode_like(table: AnyTable, values: Any, name: str = "values") -> Table:
    """Encodes one row, or a matrix of them, just as the rows of `table` were."""
    matrix, dim = as_array(values, name), table._dim
    if not is_float(matrix.dtype) and matrix.dtype.kind not in "iu":
        raise TypeError(f"{name} must be a Table or hold floats, not {matrix.dtype}")
    if matrix.shape == (0,):
        matrix = matrix.reshape(0, dim)
    if matrix.ndim not in (1, 2) or matrix.shape[-1] != dim:
        raise ValueError(f"{name} has shape {matrix.shape}, but a row has {dim} columns")
    return quantize_rows(matrix.reshape(-1, dim), table._format, table._method, 0, name)
