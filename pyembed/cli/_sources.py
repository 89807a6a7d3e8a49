"""Finds the matrices in a checkpoint and reads them a few rows at a time."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from .._args.arrays import Array, bfloat16
from ._report import printable

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_FLOAT_SIZES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
_EMBEDDING_WORDS = {"emb", "embs", "embed", "embeds", "embedding", "embeddings", "wte", "shared"}
# Parts of a transformer that are named like embeddings but are not looked up by token or item.
_NOT_A_TABLE = re.compile(
    r"(^|\.)(position_embeddings?|pos_embed(ding)?|embed_positions|token_type_embeddings"
    r"|\w*(proj|projection|mapping_in)|dense|linear\w*|shared_experts?\.\w+)(\.weight)?$"
)


class Matrix(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    itemsize: int
    values: Any  # sliced by rows

    def rows(self, start: int, count: int) -> Array:
        return np.asarray(self.values[start : min(start + count, self.shape[0])])


# Opening a tensor may download its shard. It gives None for all but float matrices.
Checkpoint = dict[str, Callable[[], Matrix | None]]


def _open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not safetensors ({error}); "
            "the source must be a .safetensors or .npy file, a folder or a model id"
        ) from None


def _matrix_in(path: Path, name: str) -> Matrix | None:
    try:
        tensor = _open_safetensors(path).get_slice(name)
    except SafetensorError:
        raise ValueError(f"the index puts {name!r} in {path}, but it is not there") from None
    shape, itemsize = tuple(tensor.get_shape()), _FLOAT_SIZES.get(tensor.get_dtype())
    bfloat16()  # once it is imported, NumPy knows the name that safetensors asks for
    return (
        Matrix(path, shape, itemsize, tensor) if itemsize and len(shape) == 2 and shape[1] else None
    )


def _from_shards(shard_of: dict[str, Any], fetch: Callable[[Any], Path]) -> Checkpoint:
    def opener(name: str) -> Callable[[], Matrix | None]:
        return lambda: _matrix_in(fetch(shard_of[name]), name)

    return {name: opener(name) for name in shard_of}


def _from_files(paths: Sequence[Path]) -> Checkpoint:
    file_of: dict[str, Path] = {}
    for path in paths:
        for name in _open_safetensors(path).keys():  # noqa: SIM118 (it is not a dict)
            if file_of.setdefault(name, path) != path:
                raise ValueError(f"{name!r} is in both {file_of[name]} and {path}; give one file")
    return _from_shards(file_of, Path)


def _from_index(index: Path, fetch: Callable[[str], Path]) -> Checkpoint:
    try:
        shard_of = dict(json.loads(index.read_bytes())["weight_map"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{index} has no readable weight_map: {error}") from None
    return _from_shards(shard_of, lambda shard: fetch(str(shard)))


def _from_folder(folder: Path) -> Checkpoint:
    if (folder / _INDEX).exists():
        return _from_index(folder / _INDEX, folder.joinpath)
    if (folder / _SINGLE).exists():
        return _from_files([folder / _SINGLE])
    if paths := sorted(folder.glob("[!.]*.safetensors")):
        return _from_files(paths)
    raise ValueError(f"{folder} holds no .safetensors file")


def _from_npy(path: Path) -> Checkpoint:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as a .npy file of numbers: {error}") from None
    if array.ndim != 2 or not array.shape[1] or array.dtype.kind != "f":
        raise ValueError(f"{path} holds {array.dtype} of shape {array.shape}, not a float matrix")
    return {path.stem: lambda: Matrix(path, array.shape, array.itemsize, array)}


def _from_hub(model: str) -> Checkpoint:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ValueError(
            f"there is no file {model}, and a model id needs huggingface_hub: the `hub` extra"
        ) from None

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(model, file))

    try:
        try:
            return _from_files([fetch(_SINGLE)])
        except errors.EntryNotFoundError:
            return _from_index(fetch(_INDEX), fetch)
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"{model} is neither a file nor a model that loads: {reason}") from None


def open_checkpoint(source: str) -> Checkpoint:
    path = Path(source)
    if path.is_dir():
        return _from_folder(path)
    if path.exists():
        return _from_npy(path) if path.suffix.lower() == ".npy" else _from_files([path])
    if path.suffix.lower() in (".npy", ".safetensors") or not re.fullmatch(
        r"\w[\w.-]*(/[\w.-]+)?", source
    ):
        raise FileNotFoundError(f"there is no file or folder {source}")
    return _from_hub(source)


def _matrices(checkpoint: Checkpoint, names: Sequence[str]) -> dict[str, Matrix]:
    return {name: matrix for name in names if (matrix := checkpoint[name]())}


def _listing(matrices: dict[str, Matrix]) -> str:
    largest_first = sorted(matrices.items(), key=lambda item: -item[1].shape[0])
    return "".join(f"\n  {printable(name)}  {matrix.shape}" for name, matrix in largest_first)


def _is_obvious(name: str) -> bool:
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
    is_excluded = _NOT_A_TABLE.search(name) and "embedding_bags." not in name
    return bool(words & _EMBEDDING_WORDS) and not is_excluded


def choose_matrices(checkpoint: Checkpoint, names: Sequence[str]) -> dict[str, Matrix]:
    """The named ones or, without names, the obvious embedding tables."""
    obvious = list(filter(_is_obvious, checkpoint))
    chosen = _matrices(checkpoint, [name for name in names or obvious if name in checkpoint])
    missing = [name for name in names if name not in chosen]
    if chosen and not missing:
        return chosen
    candidates = _matrices(checkpoint, list(checkpoint))
    if not candidates:
        raise ValueError("the source holds no float matrix")
    if len(candidates) == 1 and not names:
        return candidates
    cause = f"there is no float matrix {missing[0]!r}" if names else "no table is obvious"
    raise ValueError(f"{cause}; choose among these with --tensor:{_listing(candidates)}")
