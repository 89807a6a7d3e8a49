"""Streams word2vec (text and binary), GloVe and fastText .vec files, gzipped or not."""

import gzip
import itertools
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .._files.signatures import HEAD_BYTES, FileKind, kind_of_head
from .._inputs.arrays import Array
from .._inputs.strings import between_offsets
from .base import Matrix, Request
from .keys import Keys
from .word_layout import MAX_LINE_BYTES, NUMBER, Block, Layout, fields_of, layout_of

TABLE_NAME, VOCABULARY_NAME = "vectors", "words"
_BYTES_PER_READ = 1 << 21


@contextmanager
def _open(path: Path, is_gzipped: bool) -> Iterator[tuple[BinaryIO, Any]]:
    """The file, and its contents."""
    try:
        with path.open("rb") as file:
            yield file, gzip.open(file) if is_gzipped else file  # noqa: SIM115
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a truncated or damaged gzip file: {error}") from None


def kind_inside_gzip(path: Path) -> FileKind:
    with _open(path, True) as (_, contents):
        return kind_of_head(contents.read(HEAD_BYTES))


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
    def __init__(self, path: Path, is_gzipped: bool, request: Request) -> None:
        self._path, self._is_gzipped, self._request = path, is_gzipped, request
        with _open(path, is_gzipped) as (_, contents):
            start = contents.read(MAX_LINE_BYTES + 1)
        try:
            self._layout: Layout = layout_of(start, len(start) <= MAX_LINE_BYTES)
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None
        self._unit = "record" if self._layout.is_binary else "line"
        self._num_numbered = 0  # words that end in a number, which may be a value too many
        self._first_numbered = ""
        self.keys = Keys()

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
                raise self._error(records.line, f"it is over {MAX_LINE_BYTES:,} bytes, the limit")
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
        encoding, _, errors = self._request.encoding.partition(":")
        words = []
        for number, (start, stop) in zip(lines, itertools.pairwise(offsets.tolist()), strict=True):
            try:
                words.append(text[start:stop].decode(encoding, errors or "strict"))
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
        if is_utf8 and self._request.encoding.partition(":")[0] == "utf-8":
            return between_offsets(codes, offsets, "the words")
        return self._decoded(text, offsets, lines)

    def _note_numbered_words(self, text: bytes, offsets: Array, lines: Array) -> None:
        for number, (start, stop) in zip(lines, itertools.pairwise(offsets.tolist()), strict=True):
            parts = text[start:stop].rsplit(None, 1)
            if len(parts) == 2 and NUMBER.fullmatch(parts[1]):
                word = text[start:stop][:80].decode(errors="replace")
                self._first_numbered = self._first_numbered or f"{word!r} in line {number}"
                self._num_numbered += 1

    def _check_width(self, seen: int) -> None:
        if self._num_numbered == seen > 1:
            raise ValueError(
                f"{self._path} has more values in each line than the {self._layout.dim} that its "
                f"header gives, which would make words like {self._first_numbered}"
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
        if self.keys.num_repeats:
            self._request.warn(self.keys.describe_repeats(self._path))

    def blocks(self, values_per_block: int) -> Iterator[tuple[Array, int]]:
        layout, seen, position = self._layout, 0, 0
        rows = max(1, values_per_block // layout.dim)
        pair = [Block(rows, layout.dim, MAX_LINE_BYTES + 1) for _ in range(2)]
        with _open(self._path, self._is_gzipped) as (file, contents):
            for block, count in self._fill(contents, *pair):
                seen += count
                if layout.count is not None and seen > layout.count:
                    continue  # only to count them
                is_new = self.keys.add(self._words(block, count), self._unit, block.lines)
                if seen > 100:
                    self._check_width(seen)
                values, before, position = block.values[:count], position, file.tell()
                yield values if is_new is None else values[is_new], position - before
            self._finish(seen)
            yield pair[0].values[:0], file.tell() - position


def read_words(path: Path, is_gzipped: bool, request: Request) -> dict[str, Matrix]:
    if unknown := set(request.names) - {TABLE_NAME}:
        raise ValueError(f"{path} has no matrix {unknown.pop()!r}; its table is {TABLE_NAME!r}")
    reader = _Reader(path, is_gzipped, request)
    keys = {VOCABULARY_NAME: reader.keys.vocabulary}
    return {TABLE_NAME: Matrix(path.stat().st_size, reader.blocks, keys)}
