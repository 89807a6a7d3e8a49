"""Streams word2vec (text and binary), GloVe and fastText .vec files, gzipped or not."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._files.signatures import FileKind
from .._inputs.arrays import Array
from .._inputs.strings import between_offsets
from .base import TABLE_NAME, VOCABULARY_NAME, Matrix, Request, Source
from .files import refusal_of
from .keys import Keys
from .text import MAX_LINE_BYTES, open_contents, refuse_cut_number, too_long
from .word_layout import NUMBER, Block, Layout, fields_of, layout_of

_BYTES_PER_READ = 1 << 21


def _why_wrong(line: bytes, dim: int) -> str:
    fields = fields_of(line)
    if len(fields) <= dim:
        return f"it needs a word and {dim} values, but has {len(fields)} fields in all"
    for field in fields[-dim:]:
        shown = f"{field[:40].decode(errors='replace')!r}"
        if not NUMBER.fullmatch(field):
            return f"{shown} is not a number, but the last {dim} fields must be"
        if b"," in field:
            return f"{shown} has a comma; write numbers with a decimal point"
        if not math.fabs(float(field)) <= np.finfo(np.float32).max.item():
            return f"{shown} is not a finite float32"
    return f"its last {dim} fields are not all numbers"


class _Reader:
    """Reads one file, once."""

    def __init__(self, path: Path, request: Request) -> None:
        self._path, self._request = path, request
        with open_contents(path) as (_, contents):
            start = contents.read(MAX_LINE_BYTES + 1)
        try:
            layout = layout_of(start, len(start) <= MAX_LINE_BYTES, request.header)
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None
        if layout is None:
            raise refusal_of(path, FileKind.UNKNOWN)
        self._layout: Layout = layout
        self._unit = "record" if layout.is_binary else "line"
        self._num_numbered = 0  # words that end in a number, which may be a value too many
        self._first_numbered = ""

    def _error(self, number: int, cause: str) -> ValueError:
        return ValueError(f"{self._path}, {self._unit} {number}: {cause}")

    def _fill(self, contents: Any, block: Block, spare: Block) -> Iterator[tuple[Block, int]]:
        """Fills the two blocks in turn, and gives each with the number of records in it."""
        layout, records = self._layout, block.records
        buffer = np.empty(len(block.text), np.uint8).data
        records.line, start, stop, is_last = layout.first_line, 0, 0, False
        contents.seek(layout.start)
        while True:
            if layout.is_binary:
                records.read_binary(buffer[start:stop])
            else:
                records.read_text(buffer[start:stop], layout.newline[0], is_last)
            start += records.used
            if records.has_failed and layout.is_binary:
                word = bytes(buffer[start:stop][:40]).partition(b" ")[0].decode(errors="replace")
                raise self._error(
                    records.line,
                    f"its word seems to go on after {word!r} and a space, but in a binary file a "
                    "space ends the word; save it as text, or replace the spaces",
                )
            if records.has_failed:
                line = bytes(buffer[start:stop]).partition(layout.newline)[0]
                raise self._error(records.line, _why_wrong(line, layout.dim))
            if count := records.count:
                yield block, count
                spare.records.line = records.line
                block, spare, records = spare, block, spare.records
            if count == len(block.values):
                continue
            if is_last:
                break
            if (kept := stop - start) > MAX_LINE_BYTES:
                raise too_long(self._path, self._unit, records.line)
            buffer[:kept] = buffer[start:stop]
            room = min(_BYTES_PER_READ, MAX_LINE_BYTES + 1 - kept)
            start, stop = 0, kept + contents.readinto(buffer[kept : kept + room])
            is_last = stop == kept
        if bytes(buffer[start:stop]).strip():
            raise self._error(
                records.line,
                f"the file ends inside it, after {records.line - 1} words; its header gives "
                f"{layout.count} words of {layout.dim} float32 values",
            )

    def _decoded(self, text: bytes, offsets: Array, lines: Array) -> list[str]:
        encoding, errors = self._request.encoding, self._request.errors
        words = []
        for number, (start, stop) in zip(lines, itertools.pairwise(offsets.tolist()), strict=True):
            try:
                words.append(text[start:stop].decode(encoding, errors))
            except UnicodeError:
                raise self._error(
                    number,
                    f"the word {text[start:stop][:40]!r} is not {encoding}; give --encoding, such "
                    "as latin-1, or utf-8:replace for words that were cut short",
                ) from None
        return words

    def _words(self, block: Block, count: int) -> Any:
        offsets, lines = block.offsets[: count + 1], block.lines[:count]
        codes = block.text[: offsets[-1]]
        text = codes.tobytes()
        if self._layout.is_binary and b"\0" in text:
            number = lines[np.searchsorted(offsets, text.index(b"\0"), "right") - 1]
            cause = (
                f"its word is not text, so the vectors are not {self._layout.dim} float32 values"
            )
            raise self._error(number, cause)
        if b" " in text or b"\t" in text:
            self._note_numbered_words(text, offsets, lines)
        splits_a_character = (codes[offsets[offsets < len(codes)]] & 0xC0 == 0x80).any()
        is_utf8 = not splits_a_character and text.decode(errors="ignore").encode() == text
        if self._request.key_type == "stripped":
            return [word.strip(" \t") for word in self._decoded(text, offsets, lines)]
        if is_utf8 and self._request.encoding == "utf-8":
            return between_offsets(codes, offsets, "the words")
        return self._decoded(text, offsets, lines)

    def _note_numbered_words(self, text: bytes, offsets: Array, lines: Array) -> None:
        """A whole number may end a word, as in "route 66". Anything more is a value too many."""
        separator = b"\t" if self._layout.has_tabs else None
        for number, (start, stop) in zip(lines, itertools.pairwise(offsets.tolist()), strict=True):
            parts = text[start:stop].rsplit(separator, 2)[:0:-1]
            if numbers := list(itertools.takewhile(NUMBER.fullmatch, parts)):
                word = text[start:stop][:80].decode(errors="replace")
                if separator or len(numbers) > 1 or not numbers[0].isalnum():
                    raise self._error(
                        number,
                        f"it has more values than the {self._layout.dim} expected, unless "
                        f"{word!r} is its word; if so, put a tab after every word",
                    )
                self._first_numbered = self._first_numbered or f"{word!r} in line {number}"
                self._num_numbered += 1

    def _check_width(self, seen: int) -> None:
        if self._num_numbered == seen > 1 or 3 * self._num_numbered >= max(seen, 24):
            raise ValueError(
                f"{self._path} has more values in many lines than the {self._layout.dim} expected, "
                f"unless it has words like {self._first_numbered}; if so, put a tab after each word"
            )

    def _finish(self, seen: int) -> None:
        if self._layout.count not in (None, seen):
            raise ValueError(
                f"{self._path} has a header that gives {self._layout.count} words, "
                f"but it holds {seen}"
            )
        self._check_width(seen)
        if self._num_numbered:
            self._request.warn(
                f"{self._path} has words that end in a number ({self._num_numbered:,}), such as "
                f"{self._first_numbered}; if that is a value too many, correct the file"
            )

    def blocks(self, keys: Keys, values_per_block: int) -> Iterator[tuple[Array, int]]:
        layout, seen, position = self._layout, 0, 0
        if not layout.is_binary:
            refuse_cut_number(self._path)
        rows = max(1, values_per_block // layout.dim)
        pair = [Block(rows, layout.dim, MAX_LINE_BYTES + 1) for _ in range(2)]
        with open_contents(self._path) as (file, contents):
            for block, count in self._fill(contents, *pair):
                seen += count
                if layout.count is not None and seen > layout.count:
                    continue  # only to count them
                is_new = keys.add(self._words(block, count), self._unit, block.lines)
                if seen > 100:
                    self._check_width(seen)
                before, position = position, file.tell()
                yield block.values[:count][is_new], position - before
            self._finish(seen)
            yield pair[0].values[:0], file.tell() - position


def _blocks(
    paths: Sequence[Path], request: Request, keys: Keys, values_per_block: int
) -> Iterator[tuple[Array, int]]:
    keys.restart()
    dim = None
    for path in paths:
        for values, nbytes in _Reader(path, request).blocks(keys, values_per_block):
            if (dim := dim or values.shape[1]) != values.shape[1]:
                raise ValueError(f"{path} has {values.shape[1]} values a word, not {dim}")
            yield values, nbytes


def read_words(source: Path, paths: Sequence[Path], request: Request) -> Source:
    """`paths` are the file `source`, or the parts in that folder."""
    if unknown := set(request.names) - {TABLE_NAME}:
        raise ValueError(f"{source} has no matrix {unknown.pop()!r}; its table is {TABLE_NAME!r}")
    if request.columns or request.key not in (None, VOCABULARY_NAME):
        raise ValueError(
            f"{source} is read as word vectors, which have no columns for --key or --column; "
            "for another kind, give --source-format"
        )
    if b" \n".decode(request.encoding, "replace") != " \n":
        raise ValueError(f"--encoding {request.encoding!r} does not extend ASCII, as {source} must")
    keys = Keys(source, VOCABULARY_NAME, request, is_guess=False)
    paths = [path for path in paths if path.stat().st_size] or paths
    nbytes = sum(path.stat().st_size for path in paths)
    matrix = Matrix(nbytes, functools.partial(_blocks, paths, request, keys))
    return Source({TABLE_NAME: matrix}, {VOCABULARY_NAME: keys})
