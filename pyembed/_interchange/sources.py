"""Gives a source to the reader for its kind."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .._files.signatures import HEAD_BYTES, FileKind, kind_of_head
from .base import TABLE_NAME, Checkpoint, Request, Source, listed, need, opened, stem_of
from .choosing import choose_matrices
from .files import BINARY_SUFFIXES, kind_at, read_tensors, refusal_of
from .hub import Hub, is_model_id
from .models import from_file, from_folder, no_weights_in
from .numpy_files import read_fvecs
from .parts import are_parts, check_complete, files_under, stacked
from .safetensors_file import is_table_file
from .table_files import read_table_file
from .text import labels_beside, open_contents
from .word_files import read_words

_BY_MAGIC = {FileKind.PARQUET: "parquet", FileKind.NPY: "npy", FileKind.NPZ: "npz"}
_BY_SUFFIX = {
    **{f".{name}": name for name in ("csv", "tsv", "fvecs")},
    ".vec": "words",
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
}
_MAY_BE_TEXT = FileKind.UNKNOWN, FileKind.JSON, FileKind.UTF16


def _suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _format_of(path: Path, request: Request) -> str:
    """One of SOURCE_FORMATS or of _BY_MAGIC, or else "tensors"."""
    kind = outer = kind_at(path)
    if outer is FileKind.GZIP:
        with open_contents(path) as (_, contents):
            kind = kind_of_head(contents.read(HEAD_BYTES))
    suffix = _suffix_of(path)
    format = request.source_format or _BY_SUFFIX.get(suffix, "words")
    if kind not in _MAY_BE_TEXT:
        return _BY_MAGIC.get(outer, "tensors")
    if format == "fvecs":
        return "tensors" if outer is FileKind.GZIP else format
    if kind is FileKind.UTF16 and (format == "words" or "utf-16" not in request.encoding):
        raise refusal_of(path, kind)
    if not request.source_format:
        if kind is FileKind.JSON and (format != "jsonl" or path.name.endswith(".index.json")):
            raise refusal_of(path, kind)
        if suffix in BINARY_SUFFIXES:
            return "tensors"  # which is refused as damaged
    return format


def _read_columns(source: Path, paths: Sequence[Path], format: str, request: Request) -> Source:
    need("pyarrow", "parquet", f"{source} is a table of columns")
    from .columns import read_columns

    if format == "parquet":
        from .parquet_files import open_parquet as open_frames
    elif format == "jsonl":
        from .json_lines import open_json_lines as open_frames
    else:
        from .csv_files import open_csv as open_frames
    return read_columns(source, open_frames(paths, request), request)


def _read(source: Path, paths: Sequence[Path], format: str, request: Request) -> Source:
    if format == "words":
        return read_words(source, paths, request)
    if format in ("parquet", "csv", "tsv", "jsonl"):
        return _read_columns(source, paths, format, request)
    if paths == [source] and format != "fvecs":
        return choose_matrices(str(source), from_file(source), request)
    parts = {path: (read_fvecs if format == "fvecs" else read_tensors)(path) for path in paths}
    if format != "npz":
        name = stem_of(Path(os.path.abspath(source))) or TABLE_NAME
        parts = {path: {name: tensors[stem_of(path)]} for path, tensors in parts.items()}
    return choose_matrices(str(source), Checkpoint(opened(stacked(parts))), request)


def _open_parts(folder: Path, request: Request) -> Source:
    found, others = defaultdict(list), []
    files = files_under(folder)
    labels = set(map(labels_beside, files))
    for path in files:
        suffix = _suffix_of(path)
        is_offered = request.source_format or suffix in _BY_SUFFIX or path.name.startswith("part")
        if path in labels or is_table_file(path):
            continue
        if suffix == ".parquet" or kind_at(path) is FileKind.PARQUET:
            found["parquet"].append(path)
        elif suffix in (".npy", ".npz") or (is_offered and path.name != "config.json"):
            found[_format_of(path, request)].append(path)
        else:
            others.append(path)
    found.pop("tensors", None)
    if not found:
        raise no_weights_in(folder)
    if "jsonl" in found and len(found) > 1 and {p.suffix for p in found["jsonl"]} == {".json"}:
        others += found.pop("jsonl")  # settings, and the like
    format = "parquet" if "parquet" in found else next(iter(found))
    paths = found.pop(format)
    rest = [path for each in found.values() for path in each]
    if format != "parquet" and (rest or not are_parts(paths)):
        names = listed(str(path.relative_to(folder)) for path in paths + rest)
        raise ValueError(f"{folder} holds {names}, which are not the parts of one table; give one")
    if skipped := [str(path.relative_to(folder)) for path in rest + others]:
        request.warn(f"passing over {listed(skipped)} in {folder}")
    check_complete(paths)
    request.tell(f"Reading {len(paths)} parts, from {paths[0]} to {paths[-1]}.")
    return _read(folder, paths, format, request)


def open_source(source: str, request: Request) -> Source:
    """The tables in a file, a folder or a model on the Hub."""
    path = Path(source)
    if os.path.isdir(source):
        checkpoint = from_folder(path, request)
        return (
            choose_matrices(source, checkpoint, request)
            if checkpoint
            else _open_parts(path, request)
        )
    if os.path.lexists(source):
        if is_table_file(path):
            return read_table_file(path, request)
        return _read(path, [path], _format_of(path, request), request)
    if _suffix_of(path) in _BY_SUFFIX or not is_model_id(source):
        raise FileNotFoundError(f"there is no file or folder {source}")
    return choose_matrices(source, Hub(source).checkpoint(request), request)
