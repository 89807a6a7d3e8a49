"""Reads tables from other programs' files, with one reader for each format."""

import os
from pathlib import Path

from .._files.signatures import FileKind
from .base import ChoiceNeeded, Matrix, Request
from .choosing import choose_matrices
from .files import kind_at
from .hub import Hub, is_model_id
from .models import from_file, from_folder, no_weights_in
from .parquet_files import read_parquet
from .protection import Footprint, footprint_of, protect
from .word_files import kind_inside_gzip, read_words

__all__ = ["ChoiceNeeded", "Matrix", "Request", "open_source"]


def _open_folder(source: str, request: Request) -> dict[str, Matrix]:
    folder = Path(source)
    if checkpoint := from_folder(folder, request):
        return choose_matrices(source, checkpoint, request)
    if parts := sorted(folder.glob("[!._]*.parquet")):  # as Spark and others write a table
        return read_parquet(folder, parts, request)
    raise no_weights_in(folder)


def _open_file(source: str, request: Request) -> dict[str, Matrix]:
    kind = kind_at(path := Path(source))
    if kind is FileKind.PARQUET:
        return read_parquet(path, [path], request)
    is_gzipped = kind is FileKind.GZIP
    if (kind_inside_gzip(path) if is_gzipped else kind) is FileKind.WORDS:
        return read_words(path, is_gzipped, request)
    return choose_matrices(source, from_file(path), request)


def open_source(source: str, dest: str, request: Request) -> dict[str, Matrix]:
    """The tables in a file, a folder or a model on the Hub, of which `dest` must be no part."""
    if os.path.lexists(source):
        protect(footprint_of(Path(source)), dest)
        return (_open_folder if os.path.isdir(source) else _open_file)(source, request)
    if not is_model_id(source):
        raise FileNotFoundError(f"there is no file or folder {source}")
    hub = Hub(source)
    checkpoint = hub.checkpoint(request)
    protect(Footprint(folders=list(hub.folders)), dest)
    return choose_matrices(source, checkpoint, request)
