"""Turns float matrices into tables."""

from numpy.typing import ArrayLike

from .._inputs.arrays import as_array, as_choice, is_float
from .._table.encoding import quantize_rows
from .._table.formats import row_format
from .._table.table import Table

METHODS = ("minmax", "mse")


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
