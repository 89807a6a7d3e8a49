"""Reads PyTorch checkpoints, without running any code from them."""

import functools
import pickle
import re
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .._files.container import dtype_named
from .._inputs.arrays import Array
from .base import Tensor, first_line, need, reading, stem_of
from .mapped import map_path


def _load(torch: Any, path: Path) -> Any:
    # Mapping takes a name, and torch gives a name with that suffix to another reader.
    can_map = zipfile.is_zipfile(path) and path.suffix != ".safetensors"
    with reading(path, "a PyTorch checkpoint"), path.open("rb") as file:
        try:
            return torch.load(path if can_map else file, "cpu", weights_only=True, mmap=can_map)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if "weights_only" not in str(error):
                raise
            # torch's own message advises a full unpickle.
            found = re.search(r"GLOBAL (\S+)|(TorchScript)", str(error))
            cause = f"it holds {found[found.lastindex or 0]}" if found else first_line(error)
            raise ValueError(
                f"{cause.partition('. ')[0]}, and only tensors are safe to load; "
                "save the model's state_dict() alone"
            ) from None


def _as_keys(value: Any) -> Tensor | None:
    """A list of words or ids, or a dict between them and rows, as a training script saves them."""
    orders = [value] if isinstance(value, list | tuple) else []
    if isinstance(value, Mapping) and all(type(each) in (str, int) for each in value.values()):
        ways = value, {row: key for key, row in value.items()}
        orders = [[way.get(row) for row in range(len(value))] for way in ways]
    if not (orders := [keys for keys in orders if set(map(type, keys)) in ({str}, {int})]):
        return None
    keys, kind = orders[0], type(orders[0][0]).__name__
    is_plain = kind == "int" and max(map(abs, keys)) < 2**63
    read = functools.partial(np.array, keys, np.int64 if is_plain else object)
    dtype = kind if keys == orders[-1] else "a dict that may lead from rows or to them"
    return Tensor(dtype, (len(keys),), 8 * len(keys), read)


def _tensors_in(torch: Any, stored: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """With the keys that lead to each: trainers nest the model's state among other things."""
    pending: list[tuple[tuple[Any, ...], Any]] = [((), stored)]
    seen = set()
    while pending:
        keys, value = pending.pop()
        if isinstance(value, torch.Tensor):
            yield keys, value
        elif keys and (listed := _as_keys(value)) is not None:
            yield keys, listed
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            pending += reversed([((*keys, key), item) for key, item in items])


def _as_array(torch: Any, path: Path, tensor: Any, dtype: str) -> Array:
    with reading(path, "a PyTorch checkpoint"):
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().resolve_neg()
        bits = plain.view(getattr(torch, f"int{8 * plain.element_size()}"))  # NumPy lacks some
        array: Array = bits.numpy().view(dtype_named(dtype))
        return array


def _describe(torch: Any, path: Path, tensor: Any) -> Tensor:
    dtype, storage = str(tensor.dtype).removeprefix("torch."), None
    if tensor.is_quantized:
        dtype = "float32"
    elif tensor.is_meta or tensor.layout != torch.strided:
        dtype = f"{'meta' if tensor.is_meta else 'sparse'} {dtype}"
    else:
        storage = tensor.data_ptr(), tensor.shape, tensor.stride(), dtype
    read = functools.partial(_as_array, torch, path, tensor, dtype)
    return Tensor(dtype, tuple(tensor.shape), tensor.numel() * tensor.element_size(), read, storage)


def _members(path: Path) -> dict[int, int]:
    """From where each member of the archive that is stored plainly starts, to its size."""
    found = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for member in archive.infolist():
            if member.filename.endswith("/byteorder") and archive.read(member) != b"little":
                return {}
            file.seek(member.header_offset + 26)
            start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            found[start] = 0 if member.compress_type else member.file_size
    return found


def _in_place(path: Path, members: dict[int, int], tensor: Any) -> Tensor:
    storage, size = tensor.untyped_storage(), tensor.element_size()
    start, dtype = storage._checkpoint_offset, str(tensor.dtype).removeprefix("torch.")
    if members[start] != storage.nbytes() or tensor.is_neg():
        raise ValueError("the file does not hold the tensor's values as they are")
    shape, strides = tuple(tensor.shape), tuple(size * step for step in tensor.stride())
    skipped = size * tensor.storage_offset()

    def read() -> Array:
        with reading(path, "a PyTorch checkpoint"):
            data = map_path(path)[start : start + members[start]]
            return np.ndarray(shape, dtype_named(dtype), data, skipped, strides)

    identity = start + skipped, shape, strides, dtype
    return Tensor(dtype, shape, tensor.numel() * size, read, identity)


def read_torch(path: Path) -> dict[str, Tensor]:
    torch = need("torch", "torch", f"{path} is a PyTorch checkpoint")
    if torch.__version__ < "2.6":
        raise ValueError(f"before version 2.6, torch can run code from {path}; upgrade it")
    # torch's own mapping is writable, so the system refuses one that is larger than memory.
    # On the meta device it only says where the values are, but not for every kind of tensor.
    with suppress(Exception), path.open("rb") as file:
        describe = functools.partial(_in_place, path, _members(path))
        return _named(torch, path, torch.load(file, "meta", weights_only=True), describe)
    return _named(torch, path, _load(torch, path), functools.partial(_describe, torch, path))


def _named(
    torch: Any, path: Path, stored: Any, describe: Callable[[Any], Tensor]
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for keys, tensor in _tensors_in(torch, stored):
        name = ".".join(map(str, keys)) if keys else stem_of(path)
        if name in tensors:
            raise ValueError(f"{path} holds two tensors named {name!r}")
        if isinstance(tensor, Tensor):
            tensors[name] = tensor
        elif not tensor.is_nested:
            tensors[name] = describe(tensor)
    return tensors
