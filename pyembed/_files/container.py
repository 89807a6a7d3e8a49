"""The safetensors container: the length of a JSON header, the header, and the tensors' bytes.

The safetensors library cannot view a tensor in place, writes metadata in a different order in each
process, and maps a file to read its header, which kills the process if the file shrinks meanwhile.
"""

import functools
import json
import math
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._inputs.arrays import DType
from .paths import escaped
from .signatures import FileKind, kind_of

CACHE_LINE = 64
_LONGEST_HEADER = 100_000_000  # that safetensors reads
_LENGTH_BYTES = 8
_MOST_DIMENSIONS = 64
_DTYPE_NAMES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
}
DTYPE_CODES = {name: code for code, name in _DTYPE_NAMES.items()}
_FP8_NAMES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_UNREAD_DTYPES = "C64", "F4", "F6_E2M3", "F6_E3M2", "F8_E8M0"  # a checkpoint may have them too


def dtype_name(code: str) -> str:
    """NumPy's name for a safetensors dtype, where it has one."""
    return _DTYPE_NAMES.get(code) or _FP8_NAMES.get(code, code)


def dtype_named(name: str) -> DType:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # slow to import

        return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
    return np.dtype(name)


@functools.cache
def _item_size(dtype: str) -> int:
    return dtype_named(dtype_name(dtype)).itemsize


def _size_of(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * _item_size(dtype)


class Span(NamedTuple):
    """A tensor, and where in the file its bytes are."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class Header(NamedTuple):
    metadata: dict[str, str]
    spans: dict[str, Span]


def open_regular(path: str) -> BinaryIO:
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # opening a pipe would wait for ever
        raise ValueError(f"{path} is not a regular file")
    return open(path, "rb")


def _refusal(path: str, file: BinaryIO, error: Exception) -> ValueError:
    kind = kind_of(file)
    if kind in (FileKind.SAFETENSORS, FileKind.UNKNOWN):
        cause = f"{error} is missing" if isinstance(error, KeyError) else escaped(error)
        return ValueError(f"{path} is truncated, damaged or not safetensors: {cause}")
    return ValueError(
        f"{path} is {kind.value}, not safetensors; `pyembed quantize` makes table files"
    )


def _read_span(name: str, fields: Any, data: int) -> Span:
    is_known = (dtype := fields["dtype"]) in _DTYPE_NAMES or dtype in _FP8_NAMES
    if not is_known and dtype not in _UNREAD_DTYPES:
        raise ValueError(f"{name!r} has the unknown dtype {dtype!r}")
    shape, (start, stop) = tuple(fields["shape"]), fields["data_offsets"]
    if any(type(number) is not int or number < 0 for number in (*shape, start, stop)):
        raise ValueError(f"{name!r} has no proper shape or offsets")
    if len(shape) > _MOST_DIMENSIONS or (is_known and stop - start != _size_of(dtype, shape)):
        raise ValueError(f"the offsets of {name!r} do not fit its shape")
    return Span(dtype, shape, data + start, data + stop)


def _read_header(file: BinaryIO, with_spans: bool) -> Header:
    size, length = (
        os.fstat(file.fileno()).st_size,
        int.from_bytes(file.read(_LENGTH_BYTES), "little"),
    )
    if length > min(_LONGEST_HEADER, size - _LENGTH_BYTES):
        raise ValueError("its header would end after the file does")
    tensors, end = json.loads(file.read(length).decode()), _LENGTH_BYTES + length
    metadata = tensors.pop("__metadata__", None) or {}
    "".join([*tensors, *metadata, *metadata.values()]).encode()  # all must be proper text
    spans = {name: _read_span(name, tensors[name], end) for name in tensors if with_spans}
    if not with_spans:
        end += max([fields["data_offsets"][-1] for fields in tensors.values()], default=0)
    for start, stop, name in sorted((*span[2:], name) for name, span in spans.items()):
        if start != end or stop < start:
            raise ValueError(f"{name!r} does not start where the tensor before it ends")
        end = stop
    if end != size:
        raise ValueError(f"its header describes {end:,} bytes, but it has {size:,}")
    return Header(metadata, spans)


@contextmanager
def open_container(path: str, with_spans: bool = True) -> Iterator[tuple[BinaryIO, Header]]:
    """Without the spans, only the file's length is checked."""
    with open_regular(path) as file:
        try:
            header = _read_header(file, with_spans)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise _refusal(path, file, error) from None
        yield file, header


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def lay_out(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> dict[str, Span]:
    """Places tensors, given by dtype and shape, from byte 0 of the data.

    The format allows no gaps, so sizes with the most factors of two go first: then each tensor
    starts on a multiple of its item, and rows of whole cache lines start on one.
    """
    sizes = {name: _size_of(*tensor) for name, tensor in tensors.items()}
    spans, end = {}, 0
    for name in sorted(sizes, key=lambda name: (-math.gcd(sizes[name], CACHE_LINE), name)):
        spans[name] = Span(*tensors[name], end, end := end + sizes[name])
    return spans


def encode_header(metadata: Mapping[str, str], spans: Mapping[str, Span]) -> bytes:
    """All that comes before the data, which then starts on a cache line."""
    tensors = {
        name: {"dtype": span.dtype, "shape": span.shape, "data_offsets": span[2:]}
        for name, span in spans.items()
    }
    text = compact({"__metadata__": metadata, **tensors}).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % CACHE_LINE)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(
            f"the names, settings and metadata take {len(text):,} bytes, "
            f"but safetensors allows {_LONGEST_HEADER:,}"
        )
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
