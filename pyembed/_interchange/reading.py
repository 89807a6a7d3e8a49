"""`read`."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .._files.paths import AnyPath, as_path, escaped
from .._inputs.arrays import as_choice, as_flag
from .._table.formats import FORMATS, LAYOUTS, METHODS
from .base import KEY_TYPES, SOURCE_FORMATS, ChoiceNeeded, Request, split_encoding
from .conversion import Encoding, convert
from .spool import in_memory

_OPTION = re.compile(
    r"(?<!\S)--(no-)?(tensor|column|ignore|key-type|key|source-format|header|encoding)\b"
    r"(?: ('[^']*'|NAME))?"
)


def _as_arguments(message: str) -> str:
    """The readers' messages name the command's options."""

    def argument(match: re.Match[str]) -> str:
        name = {"tensor": "tensors", "column": "columns"}.get(match[2], match[2].replace("-", "_"))
        return f"{name}={not match[1] if name == 'header' else match[3] or '...'}"

    return _OPTION.sub(argument, escaped(message))


def _as_names(names: Any, argument: str) -> list[str]:
    is_several = isinstance(names, Sequence) and not isinstance(names, str)
    for name in (found := list(names) if is_several else [names]):
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be a name or a list of names, not {name!r:.40}")
    return found


def _as_encoding(format: Any, layout: Any, method: Any) -> Encoding:
    rest = as_choice(layout, "layout", LAYOUTS), as_choice(method, "method", METHODS)
    if not isinstance(format, Mapping):
        return Encoding(as_choice(format, "format", FORMATS), {}, *rest)
    patterns = _as_names(list(format), "each key of format")
    return Encoding(None, {n: as_choice(format[n], "format", FORMATS) for n in patterns}, *rest)


def read(
    source: AnyPath,
    format: str | Mapping[str, str] = "fp32",
    *,
    tensors: str | Sequence[str] = (),
    key: str | None = None,
    key_type: str | None = None,
    columns: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    source_format: str | None = None,
    header: bool | None = None,
    encoding: str = "utf-8",
    method: str = "auto",
    layout: str = "torch",
) -> dict[str, Any]:
    """Read another program's vectors. Returns what `load` would, after `pyembed quantize`.

    Args:
        source: A file, a folder of parts, a model's folder or a Hugging Face model id.
        format: Of the tables, or a mapping from names and shell patterns to formats.
        tensors: The matrices or the columns of vectors to take. By default, the obvious ones.
        key: The column or the array that holds the keys. By default, one that is named so.
        key_type: "int", "str", or "stripped" for strings without the spaces around them.
        columns: Columns of numbers or bools to keep. Each table is then a `Collection`.
        ignore: Tensors and columns to treat as absent.
        source_format: "csv", "tsv", "jsonl", "words" or "fvecs", where the suffix does not say.
        header: Whether text starts with the names of its columns, where that is in doubt.
        encoding: Of text, with an error handler after a colon if need be, as in "utf-8:replace".
        method: As for `quantize`.
        layout: As for `quantize`.

    Raises:
        ValueError: The source is damaged, or can be read in two ways.

    Example:
        >>> np.savez("foods.npz", vectors=np.eye(2), words=["tea", "rye"])
        >>> foods = pe.read("foods.npz", "int8")
        >>> foods["vectors"].shape, list(foods["words"])
        ((2, 2), ['tea', 'rye'])
    """
    path, how = as_path(source), _as_encoding(format, layout, method)
    if not isinstance(key, str | None) or not isinstance(encoding, str):
        raise TypeError(f"key and encoding must be strings, not {key!r:.40} and {encoding!r:.40}")
    doubts: list[str] = []
    request = Request(
        _as_names(tensors, "tensors"),
        list(how.by_pattern),
        set(_as_names(ignore, "ignore")),
        key,
        None if key_type is None else as_choice(key_type, "key_type", KEY_TYPES),
        _as_names(columns, "columns"),
        None
        if source_format is None
        else as_choice(source_format, "source_format", SOURCE_FORMATS),
        None if header is None else as_flag(header, "header"),
        *split_encoding(encoding),
        tell=lambda _: None,
        warn=doubts.append,
    )
    try:
        objects, _ = convert(path, request, how, in_memory)
    except ValueError as error:
        choices = error.choices if isinstance(error, ChoiceNeeded) else []
        raise ValueError("\n  ".join([_as_arguments(str(error)), *map(escaped, choices)])) from None
    for doubt in dict.fromkeys(doubts):
        warnings.warn(_as_arguments(doubt), stacklevel=2)
    return objects
