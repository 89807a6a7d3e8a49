"""How a row is stored."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .._inputs.arrays import UINT8, Array, as_choice, as_int
from .._kernels.buffers import Rows, format_sizes

FORMATS = ("fp32", "fp16", "bf16", "fp8", "int8", "int4", "int2")
LAYOUTS = ("torch", "tbe")
METHODS = ("auto", "minmax", "mse")
FORMAT_OF_DTYPE = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
USUAL_BIAS = 7
_DEFAULT_EXPONENT = (4, USUAL_BIAS)


class RowFormat(NamedTuple):
    name: str
    layout: str
    exponent_bits: int
    exponent_bias: int

    @property
    def _kernel_format(self) -> str:
        return "int8-fp32" if self.name == "int8" and self.layout == "torch" else self.name

    @property
    def bits(self) -> int:
        return format_sizes(self._kernel_format)[0]

    @property
    def params_bytes(self) -> int:
        """The size of a row's scale and bias together."""
        return format_sizes(self._kernel_format)[1]

    @property
    def allowed_biases(self) -> range:
        """With these, every fp8 code is a normal float32 with room to spare."""
        return range(max(0, 2**self.exponent_bits - 126), 120)

    def row_bytes(self, dim: int) -> int:
        bits, params_bytes = format_sizes(self._kernel_format)
        return (dim * bits + 7) // 8 + params_bytes

    def widest_dim(self, row_bytes: int) -> int:
        return (row_bytes - self.params_bytes) * 8 // self.bits

    def check_row_bytes(self, stored: int, dim: int, *, may_be_padded: bool) -> None:
        if dim < 1:
            raise ValueError(f"dim must be at least 1, not {dim}")
        needed = self.row_bytes(dim)
        if needed > stored or (needed < stored and not (may_be_padded and self.layout == "tbe")):
            raise ValueError(
                f"rows are {stored} bytes long, but {self.name} rows with dim={dim} "
                f"take {needed} in the {self.layout} layout"
            )

    def describe(self, packed: Array, dim: int, kind: type[Any] = Rows) -> Any:
        """`kind` is Rows, or a class derived from it."""
        return kind(packed, self._kernel_format, dim, self.layout == "tbe", *self[2:])

    @functools.lru_cache(256)  # noqa: B019 (a format is a small value)
    def no_rows(self, dim: int) -> Any:
        """Rows that only tell a kernel the format."""
        return self.describe(np.empty((0, self.row_bytes(dim)), UINT8), dim)


def row_format(format: Any, layout: Any, exponent_bits: Any, exponent_bias: Any) -> RowFormat:
    name = as_choice(format, "format", FORMATS)
    bits, bias = as_int(exponent_bits, "exponent_bits"), as_int(exponent_bias, "exponent_bias")
    return _checked_format(name, as_choice(layout, "layout", LAYOUTS), bits, bias)


@functools.cache
def _checked_format(name: str, layout: str, bits: int, bias: int) -> RowFormat:
    if name != "fp8" and (bits, bias) != _DEFAULT_EXPONENT:
        raise ValueError(f"exponent_bits and exponent_bias apply to 'fp8', not to {name!r}")
    if not 1 <= bits <= 7:
        raise ValueError(f"exponent_bits must be from 1 to 7, not {bits}")
    kind = RowFormat(name, layout, bits, bias)
    if bias not in (allowed := kind.allowed_biases):
        raise ValueError(f"exponent_bias must be from {allowed[0]} to {allowed[-1]}, not {bias}")
    return kind
