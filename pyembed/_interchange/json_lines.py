"""Opens files that have a JSON object on each line."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from .base import Request, first_line
from .frames import Frame, Wanted, columns_of
from .text import Chunk, chunks_of, end_of_lines, parse_ahead

MAX_DEPTH = 64
_SAMPLED_LINES = 100
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"\n'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def _check_depth(path: Path, chunk: Chunk) -> None:
    """Parsers go one call deeper for each level."""
    data = re.sub(rb"\\.", b"", chunk.data) if b"\\" in chunk.data else chunk.data
    marks = re.sub(rb'"[^"\n]*"', b"", data.translate(None, _NOT_STRUCTURE))
    for at in np.flatnonzero(np.cumsum(_STEPS[np.frombuffer(marks, np.uint8)]) > MAX_DEPTH)[:1]:
        line = chunk.first_line + marks.count(b"\n", 0, at)
        raise ValueError(f"{path}, line {line}: it is nested over {MAX_DEPTH} deep, the limit")


def _records(path: Path, chunk: Chunk) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(chunk.data.splitlines(), chunk.first_line):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            record = error
        if not isinstance(record, dict):
            cause = getattr(record, "msg", "it is another kind of value")
            raise ValueError(
                f"{path}, line {number}: {line.decode()!r:.40} is not one JSON object ({cause}); "
                "JSON Lines has an object on each line, with no array or commas around them"
            )
        yield number, record


def _type_of(values: list[Any]) -> Any:
    """Text stays text, where pyarrow would make a date of it."""
    kinds = set(map(type, values := [value for value in values if value is not None]))
    if kinds == {list}:
        return pa.list_(_type_of([item for value in values for item in value]))
    if kinds == {dict}:
        names = dict.fromkeys(name for value in values for name in value)
        return pa.struct({name: _type_of([each.get(name) for each in values]) for name in names})
    if kinds == {int}:
        return pa.uint64() if max(values) >= 2**63 else pa.int64()
    if float in kinds:
        return pa.float64()
    return pa.bool_() if kinds == {bool} else pa.string() if kinds else pa.null()


def _as_floats(kind: Any) -> Any:
    """The first lines may have only whole numbers."""
    if pa.types.is_list(kind):
        return pa.list_(_as_floats(kind.value_type))
    if pa.types.is_struct(kind):
        lists = {"indices": pa.list_(pa.int64()), "values": pa.list_(pa.float64())}
        return pa.struct({"type": pa.int64(), "size": pa.int64(), **lists})
    return pa.float64() if pa.types.is_integer(kind) else kind


def _parse(path: Path, types: dict[str, Any], chunk: Chunk) -> dict[str, Any]:
    _check_depth(path, chunk)
    options = pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore")

    def parsed(data: bytes) -> Any:
        blocks = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        return pyarrow.json.read_json(pa.BufferReader(data), blocks, options)

    try:
        if not re.match(rb"\s*(\{|\Z)", chunk.data):  # older versions of pyarrow crash at `null`
            next(_records(path, chunk))
        return columns_of(parsed(chunk.data))
    except pa.ArrowInvalid as error:
        lines, where, cause = chunk.data.splitlines(), "", error
        for number, _ in _records(path, chunk):  # pyarrow's message does not give the line
            try:
                parsed(lines[number - chunk.first_line])
            except pa.ArrowInvalid as its_own:
                where, cause = f", line {number}", its_own
                for odd in re.findall(
                    rb"[\[,:]\s*(-?Infinity|NaN)", lines[number - chunk.first_line]
                )[:1]:
                    cause = ValueError(f"it holds {odd.decode()}, which is no number in JSON")
                break
        raise ValueError(f"{path}{where}: {first_line(cause).removesuffix(' in row 0')}") from None


def _open(path: Path, request: Request) -> Frame:
    with closing(chunks_of(path, request, end_of_lines)) as chunks:
        first = next((chunk for chunk in chunks if chunk.data.strip()), Chunk(b"", 1, 0))
    _check_depth(path, first)
    records = [record for _, record in itertools.islice(_records(path, first), _SAMPLED_LINES)]
    types = {field.name: field.type for field in _type_of([{}, *records])}

    def batches(wanted: Wanted) -> Iterator[tuple[dict[str, Any], int]]:
        asked = {name: types[name] for name in wanted.others}
        asked |= {name: _as_floats(types[name]) for name in wanted.floats}
        parse = functools.partial(_parse, path, asked)
        return parse_ahead(parse, chunks_of(path, request, end_of_lines))

    return Frame(path, types, batches, is_empty=not records)


def open_json_lines(paths: Sequence[Path], request: Request) -> list[Frame]:
    return [_open(path, request) for path in paths]
