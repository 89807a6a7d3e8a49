"""Keeps a destination from taking the place of any file of the source, read or not."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .models import WEIGHT_FILES, indexes_of, numbered_parts, read_index
from .safetensors_file import is_table_file

_MODEL_FILES = "config.json", "modules.json", "tokenizer.json", "model.safetensors.index.json"


class Footprint(NamedTuple):
    """Where a source is."""

    files: Sequence[Path] = ()  # they need not all exist: a shard may be yet to come
    folders: Sequence[Path] = ()  # with all that they hold


def _shards_listed_in(folder: Path) -> Iterator[Path]:
    for index in folder.glob("*.index.json"):
        with suppress(ValueError):
            yield from (folder / shard for shard in set(read_index(index).values()))


def footprint_of(source: Path) -> Footprint:
    if source.is_dir():
        return Footprint([*_shards_listed_in(source)], [source])
    files, folders = [source, *numbered_parts(source)], []
    for path in {source, Path(os.path.realpath(source))}:
        is_in_model = any((path.parent / name).exists() for name in _MODEL_FILES)
        if (is_in_model and path.name in WEIGHT_FILES) or indexes_of(path):
            files += _shards_listed_in(path.parent)
            folders.append(path.parent)
    return Footprint(files, folders)


def _files_in(folder: Path) -> Iterator[str]:
    seen = set()
    for parent, children, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            children.clear()
        else:
            seen.add(real)
            yield from (os.path.join(parent, name) for name in names)


def _is_same(path: str | Path, dest: Path) -> bool:
    try:
        return os.path.samefile(path, dest)
    except OSError:
        return os.path.realpath(path) == str(dest)


def _would_hide_weights(dest: Path, folder: Path) -> bool:
    """Loaders take model.safetensors before shards, and those before pytorch_model.bin."""
    has_weights = any((dest.parent / name).exists() for name in WEIGHT_FILES)
    return dest.name in WEIGHT_FILES and has_weights and dest.is_relative_to(folder.resolve())


def protect(footprint: Footprint, destination: str) -> None:
    dest = Path(os.path.realpath(destination))
    is_part = any(_is_same(path, dest) for path in footprint.files)
    if not is_part and not is_table_file(dest):  # which an earlier run may have left there
        is_part = any(
            any(_is_same(path, dest) for path in _files_in(folder))
            if os.path.exists(dest)
            else _would_hide_weights(dest, folder)
            for folder in footprint.folders
        )
    if is_part:
        raise ValueError(
            f"{destination} is part of the source, which would be lost; choose another DEST"
        )
