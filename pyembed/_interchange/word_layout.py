"""Works out from the start of a word-vector file how the rest is to be read."""

import codecs
import re
from collections import Counter
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from .._store.key_index import MAX_KEYS
from .word_vectors import Records

MAX_WIDTH = 65_536
MAX_LINE_BYTES = 1 << 22  # or of a binary record
_SAMPLED_LINES, _SAMPLED_BYTES = 64, 4096
_HEADER = re.compile(rb"\s*(-?\d+)[ \t]+(-?\d+)[ \t]*(\r*\n|\r|\Z)")
NUMBER = re.compile(rb"[-+]?((\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)


class Layout(NamedTuple):
    start: int  # of the first record
    first_line: int
    count: int | None  # type: ignore[assignment]  # if there is a header
    dim: int
    newline: bytes
    is_binary: bool = False


class Block:
    """The arrays that `records` fills."""

    def __init__(self, rows: int, dim: int, text_bytes: int) -> None:
        self.values, self.text = np.empty((rows, dim), np.float32), np.empty(text_bytes, np.uint8)
        self.offsets, self.lines = np.zeros(rows + 1, np.int64), np.empty(rows, np.int64)
        self.records = Records(self.values, self.text, self.offsets, self.lines)


def fields_of(line: bytes) -> list[bytes]:
    return re.findall(rb"[^ \t\r]+", line)


def _usual_width(data: bytes, newline: bytes) -> int:
    """Any one line may have a word like "route 66", or be wrong."""
    lines = (match[0] for match in re.finditer(b"[^%b]+" % newline, data))
    fields = list(islice(filter(None, map(fields_of, lines)), _SAMPLED_LINES))
    words = [line[0] for line in fields]
    if all(map(NUMBER.fullmatch, words)) and re.search(rb"[.,]|\de", b" ".join(words)):
        raise ValueError(  # whole numbers may be ids
            "holds only numbers, and no words; if it is a matrix, save it with numpy.save"
        )
    widths = Counter(len(list(takewhile(NUMBER.fullmatch, line[:0:-1]))) for line in fields)
    return max(1, next((width for width, _ in widths.most_common() if width), 0))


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
    return not (has_parsed and has_plain_words) and not _is_text(body[:_SAMPLED_BYTES])


def _number_in_header(digits: bytes, what: str, lowest: int, limit: int) -> int:
    if not lowest <= float(digits) <= limit:
        raise ValueError(
            f"has a header that gives {digits.decode():.30} {what}, "
            f"but the limits are {lowest} and {limit:,}"
        )
    return int(float(digits))


def layout_of(data: bytes, is_all: bool) -> Layout:
    """`data` is over MAX_LINE_BYTES long, unless it `is_all`. An error's text follows the name."""
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    header = _HEADER.match(data, start)
    newline = b"\r" if (header[3] == b"\r" if header else b"\n" not in data) else b"\n"
    if header:
        count = _number_in_header(header[1], "words", 0, MAX_KEYS)
        dim = _number_in_header(header[2], "values in a vector", 1, MAX_WIDTH)
        layout = Layout(header.end(), header[0].count(newline) + 1, count, dim, newline)
        is_binary = _is_binary(data, layout, is_all)
        return layout._replace(is_binary=True, first_line=1) if is_binary else layout
    if newline not in data and not is_all:
        raise ValueError(f"has a line of over {MAX_LINE_BYTES:,} bytes, the limit: line 1")
    dim = _usual_width(data[start : None if is_all else data.rindex(newline)], newline)
    if dim > MAX_WIDTH:
        raise ValueError(f"has {dim:,} values in a vector, but the limit is {MAX_WIDTH:,}")
    return Layout(start, 1, None, dim, newline)
