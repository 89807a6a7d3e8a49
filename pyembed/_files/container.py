"""The safetensors container: the length of a JSON header, the header, and the tensors' bytes.

The safetensors library checks what we read. It cannot view a tensor in place, and it writes
metadata in a different order in each process, so finding and writing the bytes is done here.
"""

import json
import math
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from .._inputs.arrays import DType
from .paths import escaped
from .signatures import FileKind, kind_of

CACHE_LINE = 64
_LONGEST_HEADER = 100_000_000  # that safetensors reads
_LENGTH_BYTES = 8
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


def dtype_name(code: str) -> str:
    """NumPy's name for a safetensors dtype, where it has one."""
    return _DTYPE_NAMES.get(code) or _FP8_NAMES.get(code, code)


def dtype_named(name: str) -> DType:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # slow to import

        return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
    return np.dtype(name)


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


def _refusal(path: str, file: BinaryIO, error: SafetensorError) -> ValueError:
    kind = kind_of(file)
    if kind in (FileKind.SAFETENSORS, FileKind.UNKNOWN):
        return ValueError(f"{path} is truncated, damaged or not safetensors: {escaped(error)}")
    return ValueError(
        f"{path} is {kind.value}, not safetensors; `pyembed quantize` makes table files"
    )


def _read_header(file: BinaryIO) -> Header:
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    tensors, data = json.loads(file.read(length)), _LENGTH_BYTES + length
    metadata = tensors.pop("__metadata__", None) or {}
    spans = {
        name: Span(each["dtype"], tuple(each["shape"]), *(data + at for at in each["data_offsets"]))
        for name, each in tensors.items()
    }
    return Header(metadata, spans)


@contextmanager
def open_container(path: str) -> Iterator[tuple[BinaryIO, Header]]:
    while True:
        with open_regular(path) as file:
            try:
                safe_open(path, "numpy")
            except SafetensorError as error:
                raise _refusal(path, file, error) from None
            # The library opens files by name, and a save may have replaced ours meanwhile.
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                continue
            try:
                header = _read_header(file)
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                raise ValueError(f"{path} has an unreadable header: {escaped(error)}") from None
            yield file, header
            return


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def lay_out(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> dict[str, Span]:
    """Places tensors, given by dtype and shape, from byte 0 of the data.

    The format allows no gaps, so sizes with the most factors of two go first: then each tensor
    starts on a multiple of its item, and rows of whole cache lines start on one.
    """
    sizes = {
        name: math.prod(shape) * dtype_named(dtype_name(dtype)).itemsize
        for name, (dtype, shape) in tensors.items()
    }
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
