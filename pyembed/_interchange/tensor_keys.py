"""Takes the keys and the columns that lie beside a checkpoint's tables."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._inputs.arrays import Array
from .base import Checkpoint, Matrix, Request, Source, Tensor, reading
from .keys import Keys, is_named_like_key, likeliest_keys

_KEYS_PER_STEP = 1 << 16
_KEY_DTYPES = "int", "uint", "str", "bytes"


def _read_keys(path: Path, name: str, tensor: Tensor, request: Request) -> tuple[Keys, Array]:
    """With the rows that are kept."""
    if not tensor.dtype.startswith(_KEY_DTYPES):
        advice = "save them with dtype=str, or " if tensor.dtype == "object" else ""
        raise ValueError(
            f"{path} has {name!r}, which looks like the keys but holds {tensor.dtype}, not "
            f"integers or strings; {advice}give --ignore {name!r}"
        )
    keys, stored = Keys(path, name, request, is_guess=request.key is None), tensor.read()
    is_kept = np.zeros(tensor.shape, bool)
    for start in range(0, len(is_kept), _KEYS_PER_STEP):
        part = np.asarray(stored[start : start + _KEYS_PER_STEP])
        if tensor.dtype == "bytes":
            with reading(path, f"{request.encoding} in {name!r}"):
                part = np.char.decode(part, request.encoding, request.errors)
        if tensor.dtype in ("str", "bytes") and request.key_type == "stripped":
            part = np.char.strip(part.astype(str))
        rows = np.arange(start, start + len(part))
        is_kept[rows[keys.add(part, "row", rows)]] = True
    return keys, is_kept


def _kept_blocks(matrix: Matrix, is_kept: Array, size: int) -> Iterator[tuple[Array, int]]:
    start = 0
    for values, nbytes in matrix.blocks(size):
        yield values[is_kept[start : (start := start + len(values))]], nbytes


def with_keys(
    path: Path, matrices: dict[str, Matrix], checkpoint: Checkpoint, request: Request
) -> Source:
    """Only a tensor with an entry for each row of a table can be either."""
    lengths = {(matrix.rows,) for matrix in matrices.values()}
    offered = [name for name in checkpoint.tensors if name not in request.ignored]
    # Opening a tensor may download its shard, so only those that are named like keys are opened.
    names = [n for n in offered if is_named_like_key(n) or n in (request.key, *request.columns)]
    fitting = {n: each for n in names if (each := checkpoint.tensors[n]()).shape in lengths}
    for option, name in [("--key", request.key), *(("--column", n) for n in request.columns)]:
        if name is not None and name not in fitting:
            raise ValueError(
                f"{option} {name!r} must name an array in {path} with an entry for each row"
            )
    free = {name for name in fitting if name not in request.columns and "position" not in name}
    likely = likeliest_keys(name for name in offered if name in free or name in matrices)
    chosen = [name for name in likely if name in free] if request.key is None else [request.key]
    source = Source(dict(matrices))
    for name in request.columns:
        if not fitting[name].dtype.startswith(("int", "uint", "float", "bool")):
            raise ValueError(
                f"--column {name!r} must hold numbers or bools, not {fitting[name][0]}"
            )
        source.columns[name] = np.array(fitting[name].read()[...])
    for name in chosen:
        source.keys[name], is_kept = _read_keys(path, name, fitting[name], request)
        request.tell(f"Taking the keys from {name}; --key chooses others.")
        if not is_kept.all():
            source.columns = {n: values[is_kept] for n, values in source.columns.items()}
            for table, matrix in matrices.items():
                if matrix.rows == len(is_kept):
                    blocks = functools.partial(_kept_blocks, matrix, is_kept)
                    source.matrices[table] = Matrix(matrix.nbytes, blocks)
    if request.key is None and chosen != ["key"] and (unused := sorted(free - set(chosen))):
        request.warn(f"{unused} are not stored as keys; --key chooses them")
    if not chosen and path.suffix in (".npz", ".pt", ".pth", ".ckpt"):
        arrays = {name: checkpoint.tensors[name]() for name in offered}
        usable = [
            name
            for name, tensor in arrays.items()
            if tensor.shape in lengths and tensor.dtype.startswith((*_KEY_DTYPES, "object"))
        ]
        for name in (n for n in names if n not in fitting and n not in matrices):
            if path.suffix == ".npz" or arrays[name].dtype == "str":  # a model has other ids
                request.warn(f"{name!r} is not stored as keys: its shape is {arrays[name].shape}")
        if usable:
            request.warn(f"no keys are stored; to store some, give --key one of {usable}")
    return source
