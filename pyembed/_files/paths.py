"""A caller's path, and what files may put into a message."""

import os
from typing import Any, TypeAlias

AnyPath: TypeAlias = str | os.PathLike[str]


def as_path(path: Any) -> str:
    """As the caller spelt it: pathlib would drop the slash that ends `results/`."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    return os.fsdecode(path)


def escaped(text: object) -> str:
    """Text from a file must not be able to break a line or send the terminal commands."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
