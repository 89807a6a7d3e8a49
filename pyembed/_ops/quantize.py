"""Turns float matrices into tables."""

from typing import TYPE_CHECKING, TypedDict, overload

from numpy.typing import ArrayLike

from .._inputs.arrays import as_array, as_choice, is_float
from .._store.collection import Collection
from .._store.unverified import inherit
from .._table.encoding import quantize_fitted_fp8, quantize_rows
from .._table.formats import METHODS, USUAL_BIAS, row_format
from .._table.table import Table

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(TypedDict, total=False):
    layout: str
    method: str
    exponent_bits: int
    exponent_bias: int | None


@overload
def quantize(matrix: Table, format: str, **options: "Unpack[_Options]") -> Table: ...
@overload
def quantize(matrix: Collection, format: str, **options: "Unpack[_Options]") -> Collection: ...
@overload
def quantize(matrix: ArrayLike, format: str, **options: "Unpack[_Options]") -> Table: ...
def quantize(
    matrix: Collection | Table | ArrayLike,
    format: str,
    *,
    layout: str = "torch",
    method: str = "auto",
    exponent_bits: int = 4,
    exponent_bias: int | None = None,
) -> Collection | Table:
    """Store a float matrix in a smaller format, and return it as a `Table`.

    Args:
        matrix: The values, of any width. float64 is rounded to float32 first. A `Table` is
            decoded a few rows at a time, and its rounding errors stay. A `Collection` gives a
            new `Collection`.
        format: "fp32", "fp16", "bf16", "fp8", "int8", "int4" or "int2".
        layout: "torch" puts each row's scale and bias last, as PyTorch does. "tbe" puts them
            first, as FBGEMM's table-batched modules do.
        method: How an integer row gets its scale and bias. "minmax" spans the row's range, and
            gives exactly the bytes of PyTorch and FBGEMM. "mse" searches for the least squared
            error, and is never worse. "auto" is "mse" at 2 bits, and otherwise "minmax" except
            for rows that it would ruin. The table remembers the method for later writes.
        exponent_bits: The size of an fp8 exponent, from 1 to 7.
        exponent_bias: Its bias, from 0 to 119, and at least 2 with 7 bits. The default is 7 if
            that suits the values, and is otherwise chosen from them.

    Raises:
        ValueError: A row holds NaN, an infinity or values too large for the format.

    Example:
        >>> table = pe.quantize(np.ones((1000, 64)), "int4")
        >>> table.shape, table.nbytes
        ((1000, 64), 36000)
    """
    bias = USUAL_BIAS if exponent_bias is None else exponent_bias
    kind = row_format(format, layout, exponent_bits, bias)
    method = as_choice(method, "method", METHODS)
    fits_bias = kind.name == "fp8" and exponent_bias is None
    encode = quantize_fitted_fp8 if fits_bias else quantize_rows
    if isinstance(matrix, Collection):
        items, state = object.__new__(Collection), matrix.__getstate__()
        items.__setstate__(state | {"rows": encode(state["rows"], kind, method)})
        inherit(items, [matrix])
        return items
    if isinstance(matrix, Table):
        return encode(matrix._like(matrix.packed) if matrix._changes else matrix, kind, method)
    values = as_array(matrix, "matrix")
    is_written_out = isinstance(matrix, list | tuple) and values.dtype.kind in "iu"
    if not is_float(values.dtype) and not is_written_out:
        raise TypeError(
            f"matrix must hold floats, not {values.dtype}; Table.from_packed wraps packed rows"
        )
    if values.ndim != 2 or not values.shape[1]:
        raise ValueError(f"matrix must have 2 dimensions and a column, not shape {values.shape}")
    return encode(values, kind, method)
