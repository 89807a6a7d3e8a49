"""Decides whether a new table file may take a path."""

import os
from pathlib import Path

from .models import WEIGHT_FILES
from .safetensors_file import is_table_file


def check_destination(dest: str, source: str) -> None:
    path = Path(os.path.realpath(dest))
    if not path.exists():
        if path.name in WEIGHT_FILES and any(path.with_name(n).exists() for n in WEIGHT_FILES):
            raise ValueError(
                f"{dest} would hide the model's weights beside it; choose another DEST"
            )
    elif not is_table_file(path):
        raise ValueError(f"{dest} exists and is no table file; remove it, or choose another DEST")
    elif os.path.exists(source) and path.samefile(source):
        raise ValueError(f"{dest} is the source, which would be lost; choose another DEST")
