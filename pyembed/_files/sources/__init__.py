"""Reads tables from other programs' files, with one reader for each format."""

import os
from pathlib import Path

from .base import ChoiceNeeded, Matrix, Request
from .choosing import choose_matrices
from .hub import Hub, is_model_id
from .models import from_file, from_folder
from .protection import Footprint, footprint_of, protect

__all__ = ["ChoiceNeeded", "Matrix", "Request", "open_source"]


def open_source(source: str, dest: str, request: Request) -> dict[str, Matrix]:
    """The tables in a file, a folder or a model on the Hub, of which `dest` must be no part."""
    path = Path(source)
    if os.path.lexists(source):
        protect(footprint_of(path), dest)
        checkpoint = from_folder(path, request) if path.is_dir() else from_file(path)
    elif is_model_id(source):
        hub = Hub(source)
        checkpoint = hub.checkpoint(request)
        protect(Footprint(folders=list(hub.folders)), dest)
    else:
        raise FileNotFoundError(f"there is no file or folder {source}")
    return choose_matrices(source, checkpoint, request)
