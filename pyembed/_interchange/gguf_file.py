"""Reads GGUF files, as llama.cpp writes them."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from .._inputs.arrays import Array
from .base import Tensor, need, reading
from .mapped import release_pages


class _Dequantized(NamedTuple):
    gguf: Any
    path: Path
    tensor: Any

    def __getitem__(self, rows: Any) -> Array:  # type: ignore[override]
        release_pages(self.tensor.data)
        with reading(self.path, "GGUF"):
            blocks = self.tensor.data[rows]
            values: Array = self.gguf.dequantize(blocks, self.tensor.tensor_type)
            return values


def _describe(gguf: Any, path: Path, tensor: Any) -> Tensor:
    shape = tuple(map(int, reversed(tensor.shape)))
    if tensor.data.dtype.name == "uint8":  # blocks of codes with their scales, or bfloat16
        read = functools.partial(_Dequantized, gguf, path, tensor)
        return Tensor("float32", shape, int(tensor.n_bytes), read)
    return Tensor(tensor.data.dtype.name, shape, int(tensor.n_bytes), lambda: tensor.data)


def read_gguf(path: Path) -> dict[str, Tensor]:
    gguf = need("gguf", "gguf", f"{path} is a GGUF file")
    with reading(path, "GGUF"):
        reader = gguf.GGUFReader(path)
        if reader.byte_order != "I":
            raise ValueError("it is big-endian; convert it with gguf-convert-endian")
        return {tensor.name: _describe(gguf, path, tensor) for tensor in reader.tensors}
