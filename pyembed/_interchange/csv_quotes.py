"""Tells a quoted text of several lines from a stray quote, which would take in whole rows."""

import re
from pathlib import Path

from .csv_layout import Cell, Layout, kind_of_cell, rows_of
from .text import Chunk

_FITTING = {Cell.FRACTION: (Cell.WHOLE, Cell.FRACTION), Cell.VECTOR: (Cell.VECTOR,)}
_LINE_END = re.compile(rb"[\r\n]+|\Z")


def _is_whole_row(line: bytes, layout: Layout) -> bool:
    if line.count(layout.separator.encode()) < len(layout.columns) - 1:
        return False
    cells = next((row.cells for row in rows_of([line], layout.separator)), [])
    return len(cells) == len(layout.columns) and all(
        kind not in _FITTING or kind_of_cell(cell, layout.separator) in _FITTING[kind]
        for cell, kind in zip(cells, layout.columns.values(), strict=True)
    )


def _joins_rows(data: bytes, quote: int, layout: Layout) -> bool:
    """Whether its line and the next would each be a row, were the quote an ordinary character."""
    ends = _LINE_END.finditer(data, quote)
    first = next(ends)
    second = next(ends, first)
    if not _is_whole_row(data[first.end() : second.start()], layout):
        return False
    start = data.rfind(first[0][-1:], 0, quote) + 1
    return _is_whole_row(data[start:quote] + b"'" + data[quote + 1 : first.start()], layout)


def refuse_swallowed_rows(path: Path, layout: Layout, chunk: Chunk, num_rows: int) -> None:
    data = chunk.data
    if b'"' not in data or num_rows > max(data.count(end, 0, -2) for end in b"\r\n"):
        return
    ends = re.escape(layout.separator).encode() + rb"\r\n"
    quoted = rb'"(?<![^%s]")([^"]*(?:""[^"]*)*)(" *(?![^%s]))?' % (ends, ends)
    for field in re.finditer(quoted + b'"?', data):
        has_lines = b"\n" in field[1] or b"\r" in field[1]
        if has_lines and (not field[2] or _joins_rows(data, field.start(), layout)):
            line = chunk.first_line + len(data[: field.start() + 1].splitlines()) - 1
            raise ValueError(
                f"{path}, line {line}: it has a quote that takes in whole rows; remove it, or, "
                "if the lines are words and their values, give --source-format 'words'"
            )
