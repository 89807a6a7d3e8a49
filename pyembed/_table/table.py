"""Table: packed rows together with their format."""

from collections.abc import Sized
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._inputs.arrays import FLOAT32, UINT8, Array, DType, as_array, as_choice, as_int, as_integers
from .._inputs.errors import Indices, explain
from .._inputs.tensors import Anchor, is_tensor
from .._kernels import bag
from .._kernels.buffers import Rows, allocate
from .._kernels.runtime import KernelFault
from .formats import FORMAT_OF_DTYPE, METHODS, RowFormat, row_format

_ROWS_PER_STEP = 1 << 16
_JOINED_VALUES = 512
_LEAST_ALIGNMENT = 4  # to which anyone pads rows
_Kind = TypeVar("_Kind", bound="Table")


class AnyTable:
    """What every op takes beside a matrix: rows of one format and width, by number or by key."""

    __slots__ = ("__weakref__", "_anchor", "_dim", "_format", "_method")
    _anchor: Anchor | None  # if the rows are a tensor's
    _dim: int
    _format: RowFormat
    _method: str
    _changes = False  # whether `_live_rows` can give other rows each time

    def _take_encoding_of(self, other: "AnyTable") -> None:
        self._format, self._dim, self._method = other._format, other._dim, other._method
        self._anchor = None

    def _like(self, packed: Array, anchor: Anchor | None = None) -> "Table":
        """Other rows of our kind."""
        return Table._wrap(packed, self._format, self._dim, anchor, self._method)

    def _live_rows(self) -> Rows:
        """The rows as they are now, which stay so while the result is held."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._live_rows())

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and of values in each."""
        return len(self), self._dim

    @property
    def format(self) -> str:
        """How the values are stored, such as "int4"."""
        return self._format.name

    @property
    def layout(self) -> str:
        """Where a row's scale and bias lie: "torch" or "tbe"."""
        return self._format.layout

    @property
    def method(self) -> str:
        """How `quantize` encoded the rows, and how a write encodes new ones."""
        return self._method

    @property
    def exponent_bits(self) -> int:
        """The size of an fp8 exponent."""
        return self._format.exponent_bits

    @property
    def exponent_bias(self) -> int:
        """The bias of an fp8 exponent."""
        return self._format.exponent_bias


class Table(AnyTable):
    """A matrix of embeddings in a stored format. `quantize`, `load` and `from_packed` make one.

    `table[a:b]` is a view of some of its rows, and `np.asarray(table)` decodes all of them.

    Example:
        >>> table = pe.quantize([[0.0, 15.0], [1.0, 1.0]], "int4")
        >>> table[:1].dequantize().tolist()
        [[0.0, 15.0]]
    """

    __slots__ = ("_rows",)
    _rows: Rows

    def __init__(self) -> None:
        raise TypeError("make a Table with pyembed.quantize, pyembed.load or Table.from_packed")

    @classmethod
    def _wrap(
        cls: type[_Kind],
        packed: Array,
        format: RowFormat,
        dim: int,
        anchor: Anchor | None = None,
        method: str = "auto",
    ) -> _Kind:
        table = object.__new__(cls)
        # A view of our own, so that reshaping the caller's array does not reach it.
        table._rows = format.describe(packed.view(), dim)
        table._format, table._dim, table._anchor, table._method = format, dim, anchor, method
        return table

    def _live_rows(self) -> Rows:
        if self._anchor is not None:
            self._anchor.check()
        return self._rows

    @staticmethod
    def _empty(dim: int, format: Any, layout: Any, method: Any, bits: Any, bias: Any) -> "Table":
        kind = row_format(format, layout, bits, bias)
        packed = np.empty((0, kind.row_bytes(dim)), UINT8)
        return Table._wrap(packed, kind, dim, method=as_choice(method, "method", METHODS))

    @staticmethod
    def from_packed(
        rows: ArrayLike,
        format: str,
        *,
        dim: int | None = None,
        layout: str = "torch",
        method: str = "auto",
        exponent_bits: int = 4,
        exponent_bias: int = 7,
    ) -> "Table":
        """Wrap rows that are already quantised, such as PyTorch's or FBGEMM's, without a copy.

        Args:
            rows: A uint8 matrix of stored rows.
            format: As for `quantize`. So are `layout`, `exponent_bits` and `exponent_bias`.
            dim: The number of values in a row. The default is all that a row can hold. Give it
                if the last byte is partly used. "tbe" rows whose length is a multiple of 4 bytes
                need it, since they may end in padding.
            method: How rows that are written later will be encoded.
        """
        kind = row_format(format, layout, exponent_bits, exponent_bias)
        packed = as_array(rows, "rows")
        if packed.dtype != UINT8:
            raise TypeError(
                f"rows must be uint8, not {packed.dtype}; pyembed.quantize packs a float matrix"
            )
        if packed.ndim != 2:
            raise ValueError(f"rows must have 2 dimensions, not shape {packed.shape}")
        stored = packed.shape[1]
        if dim is None and kind.layout == "tbe" and stored % _LEAST_ALIGNMENT == 0:
            raise ValueError(
                f'dim is required: in the "tbe" layout, rows of {stored} bytes may end in padding'
            )
        width = max(kind.widest_dim(stored), 1) if dim is None else as_int(dim, "dim")
        kind.check_row_bytes(stored, width, may_be_padded=dim is not None)
        anchor = Anchor([rows], "rows") if is_tensor(rows) else None
        return Table._wrap(packed, kind, width, anchor, as_choice(method, "method", METHODS))

    @property
    def packed(self) -> NDArray[np.uint8]:
        """A uint8 view of the stored rows."""
        return self._live_rows().array.view()

    @property
    def nbytes(self) -> int:
        """The bytes that the stored rows take."""
        return self._rows.array.nbytes

    def dequantize(self) -> NDArray[np.float32]:
        """Decode every value to float32."""
        rows = self._live_rows()
        result = allocate((len(rows), self._dim), FLOAT32)
        joined = _JOINED_VALUES // self._dim  # floats share no scale, so rows can be decoded as one
        done = 0
        if (
            1 < joined <= len(result) // 2
            and not self._changes
            and self._holds_only_floats(rows.array)
        ):
            done, width = len(result) // joined * joined, joined * self._dim
            wide = self._format.describe(rows.array[:done].reshape(done // joined, -1), width)
            _decode(wide, 0, result[:done].reshape(-1, width))
        _decode(rows, done, result)
        return result

    def _holds_only_floats(self, packed: Array) -> bool:
        return packed.flags.c_contiguous and 8 * packed.shape[1] == self._dim * self._format.bits

    def take(self, indices: ArrayLike) -> "Table":
        """Copy the rows at 1-D `indices` into a new table, without decoding them."""
        ids = as_integers(indices, "indices", IndexError)
        if ids.ndim != 1:
            raise ValueError(f"indices must have 1 dimension, not shape {ids.shape}")
        return self._like(read_rows(ids, "indices", self._live_rows(), UINT8, None))

    def __getitem__(self, rows: slice) -> "Table":
        """A view of a slice of the rows."""
        return self._like(self.packed[self._as_slice(rows)], self._anchor)

    @staticmethod
    def _as_slice(rows: Any) -> slice:
        if not isinstance(rows, slice):
            raise TypeError(
                f"a Table takes a slice of rows, not {type(rows).__name__}; "
                "Table.take copies rows, and pyembed.embedding decodes them"
            )
        return rows

    __iter__ = None  # or having __getitem__ would make a Table look iterable

    def __len__(self) -> int:
        return len(self._rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Table's values are decoded into a copy; `packed` is a view")
        return np.asarray(self.dequantize(), dtype)

    def __repr__(self) -> str:
        name = "Table" if type(self).__name__.startswith("_") else type(self).__name__
        return f"{name}(shape={self.shape}, format={self.format!r}, layout={self.layout!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Table._restore, (self.packed, self._dim, *self._format, self._method)

    @classmethod
    def _restore(
        cls,
        packed: Array,
        dim: int,
        name: str,
        layout: str,
        bits: int,
        bias: int,
        method: str = "auto",
    ) -> "Table":
        # Stored pickles name this method and give these arguments.
        return Table._wrap(packed, row_format(name, layout, bits, bias), dim, method=method)


def _decode(rows: Rows, first: int, result: Array) -> None:
    for start in range(first, len(result), _ROWS_PER_STEP):
        part = result[start : start + _ROWS_PER_STEP]
        read_rows(np.arange(start, start + len(part)), "rows", rows, FLOAT32, part)


def as_table(table: Any, name: str) -> Table:
    """Views a float matrix as a Table."""
    if isinstance(table, Table):
        return table
    array = as_array(table, name)
    if array.dtype.name not in FORMAT_OF_DTYPE or not array.dtype.isnative:
        raise TypeError(
            f"{name} must be a Table or a float32, float16 or bfloat16 matrix, not {array.dtype}"
        )
    if array.ndim != 2 or not array.shape[1]:
        raise ValueError(f"{name} must have 2 dimensions and a column, not shape {array.shape}")
    if array.size and array.shape[1] > 1 and array.strides[1] != array.itemsize:
        raise ValueError(f"{name} has rows with gaps; copy it once with numpy.ascontiguousarray")
    return Table.from_packed(array.view(UINT8), FORMAT_OF_DTYPE[array.dtype.name])


def as_rows(weight: Any, name: str) -> Rows | Array:
    return weight._live_rows() if isinstance(weight, AnyTable) else as_array(weight, name)


def row_numbers(ids: Array, name: str, rows: Sized, lists: Array | None = None) -> Indices:
    count = len(rows)
    return Indices(ids, name, count, f"a table of {count} rows", lists)


def read_rows(
    ids: Array, name: str, rows: Rows | Array, dtype: DType | None, out: Array | None
) -> Array:
    try:
        return bag.sequence(ids, name, rows, dtype, out)
    except KernelFault as fault:
        raise explain(fault, row_numbers(ids, name, rows)) from None
