"""Finds the weights that sentence-transformers or transformers would load from a model's files."""

import functools
import json
import os
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from .._files.container import open_regular
from .base import Checkpoint, Request, Tensor, Tensors, opened, reading
from .files import SUFFIXES, read_tensors, read_together
from .parts import all_parts, check_complete
from .safetensors_file import is_table_file

# From a file's name in a model to where it is on this machine, or to None if the model lacks it.
Fetch: TypeAlias = Callable[[str], Path | None]

_INDEX = ".index.json"
WEIGHT_FILES = tuple(  # in transformers' order
    name + ending for name in ("model.safetensors", "pytorch_model.bin") for ending in ("", _INDEX)
)
_SLICED = re.compile(r"(consolidated\.|mp_rank_)[0-9]{2}\w*\.pth?")  # for tensor parallelism
_ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin"


def in_folder(folder: Path) -> Fetch:
    return lambda name: folder / name if os.path.lexists(folder / name) else None


def _within(fetch: Fetch, folder: str) -> Fetch:
    return lambda name: fetch(posixpath.normpath(posixpath.join(folder, name)))


def _read_json(path: Path, what: str, pick: Callable[[Any], Any]) -> Any:
    with reading(path, what), open_regular(str(path)) as file:
        try:
            return pick(json.load(file))
        except KeyError as error:
            raise ValueError(f"it has no {error}") from None


def _weight_map(index: Any) -> dict[str, str]:
    shard_of = dict(index["weight_map"])
    for name, shard in shard_of.items():
        if not (isinstance(name, str) and isinstance(shard, str) and shard.isprintable()):
            raise ValueError(f"its weight_map puts {name!r} in {shard!r}")
    return shard_of


def _read_index(index: Path) -> dict[str, str]:
    """Each tensor's shard."""
    shard_of: dict[str, str] = _read_json(index, "an index with a weight_map", _weight_map)
    return shard_of


def _from_index(index: Path, fetch: Fetch) -> Checkpoint:
    shard_of = _read_index(index)
    unlisted: Tensors = {}  # transformers loads these too

    @functools.cache
    def read_shard(shard: str) -> dict[str, Tensor]:
        if not (path := fetch(shard)):
            raise FileNotFoundError(f"{index} lists the shard {shard!r}, which is missing")
        tensors = read_tensors(path)
        unlisted.update(opened({n: tensor for n, tensor in tensors.items() if n not in shard_of}))
        return tensors

    def open_tensor(name: str) -> Tensor:
        if name not in (tensors := read_shard(shard_of[name])):
            raise ValueError(f"{index} puts {name!r} in {shard_of[name]!r}, but it is not there")
        return tensors[name]

    return Checkpoint({name: functools.partial(open_tensor, name) for name in shard_of}, unlisted)


def _config(fetch: Fetch) -> dict[str, Any]:
    with suppress(ValueError):  # a config.json may be anybody's
        if path := fetch("config.json"):
            return dict(_read_json(path, "JSON", dict))
    return {}


def _first_module(fetch: Fetch) -> tuple[str, bool]:
    """The folder of the module that takes the tokens, and whether it is a static model."""
    if not (path := fetch("modules.json")):
        return "", False
    folder, kind = _read_json(
        path, "a list of modules", lambda all: (all[0]["path"] + "", str(all[0].get("type")))
    )
    return folder, kind.endswith("StaticEmbedding")


def _is_model2vec(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "model2vec" or "embedding_dtype" in config


def _adapted(fetch: Fetch) -> list[str]:
    if fetch("adapter_config.json"):
        for path in filter(None, map(fetch, _ADAPTER_FILES)):
            return [name.removeprefix("base_model.model.") for name in read_tensors(path)]
    return []


def from_model(fetch: Fetch, request: Request) -> Checkpoint | None:
    first, is_static = _first_module(fetch)
    for folder in first, "0_StaticEmbedding":
        within = _within(fetch, folder)
        config = _config(within)
        named = config.get("transformers_weights")
        for name in [named] if isinstance(named, str) else WEIGHT_FILES:
            if not (path := within(name)) or is_table_file(path):
                continue
            request.tell(f"Reading {path}.")
            is_index = name.endswith(_INDEX)
            found = (
                _from_index(path, within) if is_index else Checkpoint(opened(read_tensors(path)))
            )
            found.has_plain_integers = is_static or _is_model2vec(config)
            found.adapted = _adapted(within)
            return found
    return None


def _visible_in(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def from_folder(folder: Path, request: Request) -> Checkpoint | None:
    names = _visible_in(folder)
    if checkpoint := from_model(in_folder(folder), request):
        return checkpoint
    paths = [folder / name for name in names if name.lower().endswith(".safetensors")]
    if paths := [path for path in paths if not is_table_file(path)]:
        check_complete(paths)
        return Checkpoint(opened(read_together(paths)))
    return None


def no_weights_in(folder: Path) -> ValueError:
    others = [name for name in _visible_in(folder) if name.lower().endswith(SUFFIXES)]
    return ValueError(
        f"{folder} holds no .safetensors file or pytorch_model.bin of a model, and no parts of a "
        "table; give as SOURCE the folder or the file that has the weights"
        + (f", such as {others[0]!r}" if others else "")
    )


def _indexes_of(shard: Path) -> list[Path]:
    """The indexes beside a file that list it."""
    found = []
    for index in sorted(shard.parent.glob(f"*{_INDEX}")):
        with suppress(ValueError):
            if shard.name in _read_index(index).values():
                found.append(index)
    return found


def from_file(path: Path) -> Checkpoint:
    """Even one file's tensors can have their scales in another shard."""
    is_gguf = path.suffix == ".gguf"  # llama.cpp is given the first part, and loads them all
    if match := _SLICED.fullmatch(path.name):
        for other in set(path.parent.glob(f"{match[1]}[0-9][0-9]*{path.suffix}")) - {path}:
            raise ValueError(
                f"{path} holds only a slice of each table, and {other.name} holds another; "
                "merge them, as the conversion to transformers' format does"
            )
    checkpoint = Checkpoint(opened(read_together(all_parts(path) if is_gguf else [path])))
    fetch = in_folder(path.parent)
    for index in _indexes_of(path):
        checkpoint.beside |= _from_index(index, fetch).tensors
    checkpoint.has_plain_integers = _is_model2vec(_config(fetch))
    return checkpoint
