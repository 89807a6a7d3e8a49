"""Opens CSV and TSV files, with the labels that TensorBoard's Projector keeps beside them."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .base import VOCABULARY_NAME, Request, first_line
from .csv_layout import INDEX, Cell, Layout, kind_of_cell, layout_of, rows_of
from .csv_quotes import refuse_swallowed_rows
from .csv_rows import end_of_rows, read_plain_rows
from .frames import Frame, Wanted, add_column, columns_of
from .text import Chunk, chunks_of, end_of_lines, labels_beside, parse_ahead, refuse_cut_number

_TYPES = {
    Cell.EMPTY: pa.null(),
    Cell.WHOLE: pa.int64(),
    Cell.FRACTION: pa.float32(),
    Cell.VECTOR: pa.list_(pa.float32()),
    Cell.TEXT: pa.string(),
}


class _File:
    def __init__(self, path: Path, layout: Layout, request: Request) -> None:
        self._path, self._layout, self._request = path, layout, request
        self._header = None  # if it would pass for a row
        names = list(layout.columns)
        if layout.has_header and not names[0].isdigit() and "".join(names[1:]).isdigit():
            self._header = re.escape(f"\n{layout.separator.join(names)}".encode()) + rb"\r?\n"

    def _end_of_rows(self, data: bytes) -> int:
        return end_of_rows(data, ord(self._layout.separator))

    def _chunks(self) -> Iterator[Chunk]:
        skipped = self._layout.first_line - 1
        for chunk in chunks_of(self._path, self._request, self._end_of_rows):
            if skipped:
                lines = chunk.data.splitlines(keepends=True)
                chunk = Chunk(b"".join(lines[skipped:]), chunk.first_line + skipped, chunk.nbytes)
                skipped = max(0, skipped - len(lines))
            if chunk.data:
                yield chunk

    def _why_wrong(self, chunk: Chunk, numbers: Sequence[str], error: Exception) -> ValueError:
        """pyarrow's message does not give the line."""
        layout = self._layout
        other_point = {".": ",", ",": "."}[layout.decimal_point]
        for row in rows_of(chunk.data.splitlines(True), layout.separator, chunk.first_line):
            where = f"{self._path}, line {row.line}"
            if len(row.cells) != len(layout.columns):
                return ValueError(
                    f"{where}: it has {len(row.cells)} fields, not {len(layout.columns)}, from "
                    f"{row.cells[0]!r:.40} on; look for a stray separator or quote"
                )
            cells = dict(zip(layout.columns, row.cells, strict=True))
            for name in numbers:
                kind = kind_of_cell(cell := cells[name], layout.separator)
                if kind in (Cell.TEXT, Cell.VECTOR) or other_point in cell:
                    return ValueError(
                        f"{where}: {cell!r:.60} in column {name!r:.80} is not a number like "
                        f"-1234{layout.decimal_point}5; correct it, or give --ignore {name!r:.80}"
                    )
        return ValueError(f"{self._path} cannot be read as CSV: {first_line(error)}")

    def _parse_plain(self, wanted: Wanted, data: bytes) -> dict[str, Any] | None:
        """pyarrow converts a column at a time, which is slow for hundreds of them."""
        layout, place_of = self._layout, {name: at for at, name in enumerate(wanted.floats)}
        places = [place_of.get(name, -1) for name in layout.columns]
        if not (found := read_plain_rows(data, ord(layout.separator), places)):
            return None
        (values, spans), rest = found, [name for name in layout.columns if name not in place_of]
        vectors = pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
        columns = {wanted.floats[0]: vectors}
        for name in wanted.others:
            # Every other string is what lies between one field and the next.
            ends = np.r_[spans[:, rest.index(name)].ravel(), len(data)]
            texts = pa.LargeStringArray.from_buffers(
                len(ends) - 1, *map(pa.py_buffer, (ends, data))
            )
            columns[name] = texts.take(np.arange(0, len(texts), 2))
        return columns

    def _parse_any(self, wanted: Wanted, chunk: Chunk, numbers: list[str]) -> dict[str, Any]:
        layout = self._layout
        types = dict.fromkeys([*wanted.floats, *wanted.others], pa.string())
        blanks = f' \t"{layout.separator}'
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(chunk.data),
                pyarrow.csv.ReadOptions(
                    column_names=list(layout.columns),
                    block_size=len(chunk.data) + 1,
                    use_threads=False,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.separator,
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: "error" if row.text.strip(blanks) else "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types | dict.fromkeys(numbers, pa.float32()),
                    include_columns=list(types),
                    null_values=["", " "],
                    strings_can_be_null=False,
                    decimal_point=layout.decimal_point,
                ),
            )
        except pa.ArrowInvalid as error:
            raise self._why_wrong(chunk, numbers, error) from None
        return _without_empty_rows(columns_of(table), wanted.floats[0])

    def _parse(self, wanted: Wanted, chunk: Chunk) -> dict[str, Any]:
        layout = self._layout
        numbers = [name for name in wanted.floats if layout.columns[name] is not Cell.VECTOR]
        if self._header and re.search(self._header, chunk.data):
            raise ValueError(f"{self._path} repeats its header, as files that were joined do")
        may_be_plain = numbers and layout.decimal_point == "."
        columns = self._parse_plain(wanted, chunk.data) if may_be_plain else None
        columns = columns or self._parse_any(wanted, chunk, numbers)
        for name in columns.keys() - numbers if layout.is_spaced else ():
            is_first = name == next(iter(layout.columns))
            columns[name] = columns[name] if is_first else pc.ascii_ltrim(columns[name], " ")
        for name in set(wanted.others) if layout.decimal_point == "," else ():
            if layout.columns[name] is Cell.FRACTION:  # a point then fails to be a number
                undotted = pc.replace_substring(columns[name], ".", " . ")
                columns[name] = pc.replace_substring(undotted, ",", ".")
        refuse_swallowed_rows(self._path, layout, chunk, len(columns[wanted.floats[0]]))
        return columns

    def batches(self, wanted: Wanted) -> Iterator[tuple[dict[str, Any], int]]:
        if list(self._layout.columns)[-1] in wanted.floats:
            refuse_cut_number(self._path)
        return parse_ahead(functools.partial(self._parse, wanted), self._chunks())


def _without_empty_rows(columns: dict[str, Any], first: str) -> dict[str, Any]:
    """Spreadsheets write them as bare separators."""

    def is_filled(column: Any) -> Any:
        if pa.types.is_string(column.type):
            return pc.not_equal(pc.ascii_trim_whitespace(column), "")
        return column.is_valid()

    if pc.all(is_filled(columns[first])).as_py():
        return columns
    is_kept = functools.reduce(pc.or_, map(is_filled, columns.values()))
    return {name: column.filter(is_kept) for name, column in columns.items()}


def _add_labels(frame: Frame, path: Path, request: Request) -> None:
    """The Projector has no quotes, and a header only above two or more columns."""
    chunks = chunks_of(path, request, end_of_lines)
    lines = [line.decode() for chunk in chunks for line in chunk.data.splitlines() if line.strip()]
    names = lines.pop(0).split("\t") if lines and "\t" in lines[0] else [VOCABULARY_NAME]
    rows = pc.split_pattern(pa.array(lines, pa.large_string()), "\t")
    if pc.any(pc.not_equal(pc.list_value_length(rows), len(names))).as_py():
        raise ValueError(f"{path} has rows with other than {len(names)} fields")
    for at, name in enumerate(names):
        add_column(frame, name, pa.string(), pc.list_element(rows, at).slice)
    frame.spelt, stored = [*frame.spelt, *names], frame.batches
    request.tell(f"Reading the labels in {path}.")

    def batches(wanted: Wanted) -> Iterator[tuple[dict[str, Any], int]]:
        count = 0
        for columns, nbytes in stored(wanted):
            count += len(columns[wanted.floats[0]])
            if count <= len(rows):
                yield columns, nbytes
        if count != len(rows):
            raise ValueError(f"{frame.path} has {count} vectors, but {path} has {len(rows)} labels")

    frame.batches = lambda wanted: (batches if set(names) & set(wanted.others) else stored)(wanted)


def _open(path: Path, request: Request, is_part: bool) -> Frame:
    with closing(chunks_of(path, request, end_of_lines)) as chunks:
        start = [chunk.data for chunk in itertools.islice(chunks, 3)]
    layout = layout_of(path, b"".join(start).splitlines(True), len(start) < 3, request, is_part)
    if layout is None:
        return Frame(path, {}, lambda _: iter(()), is_empty=True)
    columns = layout.columns
    has_ids = not layout.has_header and columns.get(VOCABULARY_NAME) is Cell.WHOLE
    is_plain = not layout.has_header and not {Cell.TEXT, Cell.VECTOR} & set(columns.values())
    labels = labels_beside(path) if is_plain else None
    is_settled = request.key == VOCABULARY_NAME or VOCABULARY_NAME in request.ignored
    if has_ids and is_plain and (labels or not is_settled):
        if not (labels or request.names):
            raise ValueError(
                f"{path} has whole numbers in its first column, which may be keys or values; give "
                f"--key {VOCABULARY_NAME!r} for keys, or --tensor '*' for values"
            )
        renamed = {"1" if name == VOCABULARY_NAME else name: kind for name, kind in columns.items()}
        layout = layout._replace(columns=renamed | {"1": Cell.FRACTION})
    types = {name: _TYPES[kind] for name, kind in layout.columns.items()}
    frame = Frame(path, types, _File(path, layout, request).batches, list(types), is_delimited=True)
    if layout.has_header and next(iter(types)) == INDEX:
        has_text = layout.columns[INDEX] is Cell.TEXT
        frame.indexes, frame.row_labels = ([INDEX], []) if has_text else ([], [INDEX])
    for name in ("0", "1") if layout.has_header else ():  # pandas numbers a column of words too
        if layout.columns.get(name) is Cell.TEXT and str(int(name) - 1) not in types:
            frame.indexes = [*frame.indexes, name]
    if labels:
        _add_labels(frame, labels, request)
    return frame


def open_csv(paths: Sequence[Path], request: Request) -> list[Frame]:
    return [_open(path, request, len(paths) > 1) for path in paths]
