"""Works out from the start of a word-vector file how the rest is to be read."""

import codecs
import re
from collections import Counter
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from .._store.key_index import MAX_KEYS
from . import text
from .base import MAX_WIDTH
from .keys import is_named_like_key
from .text import MAX_LINE_BYTES, counts_up
from .word_vectors import Records

_SAMPLED_LINES, _SAMPLED_BYTES = 64, 4096
_HEADER = re.compile(rb"\s*(-?\d+)[ \t]+(-?\d+)[ \t]*(\r*\n|\r|\Z)")
_VALUE_IN_WORD = re.compile(rb"[\s,;|]\S{0,3}[0-9]\.[0-9]")
NUMBER = re.compile(text.NUMBER.encode())


class Layout(NamedTuple):
    start: int  # of the first record
    first_line: int
    count: int | None  # type: ignore[assignment]  # if there is a header
    dim: int
    newline: bytes
    has_tabs: bool = False
    is_binary: bool = False


class Block:
    """The arrays that `records` fills."""

    def __init__(self, rows: int, dim: int, text_bytes: int) -> None:
        self.values, self.text = np.empty((rows, dim), np.float32), np.empty(text_bytes, np.uint8)
        self.offsets, self.lines = np.zeros(rows + 1, np.int64), np.empty(rows, np.int64)
        self.records = Records(self.values, self.text, self.offsets, self.lines)


def fields_of(line: bytes) -> list[bytes]:
    return re.findall(rb"[^ \t\r]+", line)


def _sampled_lines(data: bytes, newline: bytes) -> list[bytes]:
    lines = (match[0].rstrip(b" \t\r") for match in re.finditer(b"[^%b]+" % newline, data))
    return list(islice(filter(None, lines), _SAMPLED_LINES))


def _has_tabs(lines: list[bytes]) -> bool:
    """After each word, so that a space is a part of it, as in "aisle 7"."""
    words = [line.partition(b"\t")[0] for line in lines]
    is_mixed = len(lines) > 1 and all(map(_VALUE_IN_WORD.search, words))
    return bool(lines) and all(b"\t" in line for line in lines) and not is_mixed


def _is_delimited(line: bytes) -> bool:
    """As a line of a CSV file is, with its values in many fields or in one."""
    if re.search(rb"[0-9.]\s*[]}]\"?\Z", line[-40:]):
        return True
    cells = [cell.strip(b' "') for cell in re.split(b";" if b";" in line else b",", line)]
    return len(cells) > 1 and all(map(NUMBER.fullmatch, filter(None, cells[1:]))) and any(cells[1:])


def _holds_columns(word: list[bytes], has_tabs: bool) -> bool:
    return len(word) > 1 if has_tabs else bool(_VALUE_IN_WORD.search(b" ".join(word)))


def _usual_width(lines: list[bytes]) -> int:
    """Any one line may have a word like "route 66", or be wrong."""
    if 2 * sum(map(_is_delimited, lines)) >= len(lines) > 0:
        raise ValueError("looks like a CSV file, not word vectors; give --source-format 'csv'")
    if has_tabs := _has_tabs(lines):
        fields = [[word, *fields_of(rest)] for word, rest in (n.split(b"\t", 1) for n in lines)]
    else:
        fields = list(map(fields_of, lines))
    words = [line[0] for line in fields]
    if all(map(NUMBER.fullmatch, words)) and re.search(rb"[.,]|\de", b" ".join(words)):
        raise ValueError(  # whole numbers may be ids
            "holds only numbers, and no words; if it is a matrix, give --source-format 'csv'"
        )
    widths = Counter(len(list(takewhile(NUMBER.fullmatch, line[:0:-1]))) for line in fields)
    dim = next((width for width, _ in widths.most_common() if width), 0)
    odd = [line for line in fields if dim and _holds_columns(line[:-dim], has_tabs)]
    if 2 * len(odd) > len(lines) > 1:
        raise ValueError(
            f"would give words like {b' '.join(odd[0][:-dim]).decode(errors='replace')!r:.60}, "
            "which seem to hold other columns; if it is a table, give --source-format 'csv'"
        )
    return dim


def _may_name_columns(lines: list[bytes], dim: int) -> bool:
    """As the first line does in `word 0 1` and in `word d0 d1`."""
    names = [name.decode("latin-1") for name in fields_of(lines[0])]
    if len(lines) < 2 or len(names) < dim:
        return False
    if not any(NUMBER.fullmatch(name.encode("latin-1")) for name in names):
        return True
    has_fractions = any(b"." in field for line in lines[1:] for field in fields_of(line)[-dim:])
    is_labelled = len(names) == dim or is_named_like_key(names[0])
    return counts_up(names[-dim:]) and (is_labelled or (has_fractions and dim > 1))


def _is_text(sample: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample)
    except UnicodeDecodeError:
        return False
    return not re.search(rb"[\0-\x08\x0e-\x19\x1b-\x1f\x7f]", sample)


def _is_binary(data: bytes, layout: Layout, is_all: bool) -> bool:
    """A text file with a mistake in it must get an error, and not be read as floats."""
    body = data[layout.start :]
    block = Block(4, layout.dim, len(body))
    records = block.records
    records.read_text(memoryview(body), layout.newline[0], is_all)
    has_parsed = records.count * layout.dim >= 4 or (records.count and not records.has_failed)
    has_plain_words = block.text[: block.offsets[records.count]].all()
    return not (has_parsed and has_plain_words) and not _is_text(
        body[: _SAMPLED_BYTES + body.find(b" ")]
    )


def _number_in_header(digits: bytes, what: str, lowest: int, limit: int) -> int:
    if not lowest <= float(digits) <= limit:
        raise ValueError(
            f"has a header that gives {digits.decode():.30} {what}, "
            f"but the limits are {lowest} and {limit:,}"
        )
    return int(float(digits))


def layout_of(data: bytes, is_all: bool, has_names: bool | None) -> Layout | None:
    """None if these are no word vectors at all. An error's text follows the file's name.

    `data` is over MAX_LINE_BYTES long, unless it `is_all`. `has_names` is the user's word on
    whether the first line names the columns.
    """
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    header = None if has_names is False else _HEADER.match(data, start)
    newline = b"\r" if (header[3] == b"\r" if header else b"\n" not in data) else b"\n"
    if header:
        count = _number_in_header(header[1], "words", 0, MAX_KEYS)
        dim = _number_in_header(header[2], "values in a vector", 1, MAX_WIDTH)
        layout = Layout(header.end(), header[0].count(newline) + 1, count, dim, newline)
        if _is_binary(data, layout, is_all):
            return layout._replace(is_binary=True, first_line=1)
        return layout._replace(has_tabs=_has_tabs(_sampled_lines(data[header.end() :], newline)))
    if b"\0" in data[:_SAMPLED_BYTES].partition(b" ")[0]:
        return None
    if newline not in data and not is_all:
        raise ValueError(f"has a line of over {MAX_LINE_BYTES:,} bytes, the limit: line 1")
    lines = _sampled_lines(data[start : None if is_all else data.rindex(newline)], newline)
    if not (dim := _usual_width(lines[bool(has_names) :])):
        return None
    if dim > MAX_WIDTH:
        raise ValueError(f"has {dim:,} values in a vector, but the limit is {MAX_WIDTH:,}")
    if has_names is None and _may_name_columns(lines, dim):
        raise ValueError(
            f"starts with {lines[0].decode(errors='replace')!r:.40}, which may be a header or a "
            "word; give --header or --no-header"
        )
    if has_names:
        start = data.index(newline, data.index(lines[0], start)) + 1
    return Layout(start, data.count(newline, 0, start) + 1, None, dim, newline, _has_tabs(lines))
