"""What the readers of text share: opening, limits, and how numbers are spelt."""

import codecs
import gzip
import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from .._files.signatures import HEAD_BYTES, FileKind, kind_of_head
from .._runtime.threads import get_num_threads
from .base import Request

MAX_LINE_BYTES = 1 << 22  # or of a binary record
NUMBER = r"[-+]?(([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|(?i:nan|inf(inity)?))"
WHOLE = re.compile(r"[-+]?[0-9]+")
_BYTES_PER_CHUNK = 1 << 21
_MOST_PARSERS = 4
_FRACTION = re.compile(r"(?<![\w.])([0-9]+)(\.[0-9]*(?:[eE][-+]?[0-9]+)?)")
_Parsed = TypeVar("_Parsed")


@contextmanager
def open_contents(path: Path) -> Iterator[tuple[BinaryIO, Any]]:
    """The file, and its contents, which are unpacked if it is gzipped."""
    try:
        with path.open("rb") as file:
            is_gzipped = kind_of_head(os.pread(file.fileno(), HEAD_BYTES, 0)) is FileKind.GZIP
            yield file, gzip.open(file) if is_gzipped else file  # noqa: SIM115
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a truncated or damaged gzip file: {error}") from None


def labels_beside(path: Path) -> Path | None:
    """Where TensorBoard's Projector keeps the keys of these vectors."""
    match = re.fullmatch(r"(.*)(tensors?|vectors|vecs)\.tsv", path.name)
    names = [f"{match[1]}{name}.tsv" for name in ("metadata", "meta")] if match else []
    return next(filter(Path.is_file, map(path.with_name, names)), None)


def too_long(path: Path, unit: str, number: int) -> ValueError:
    return ValueError(f"{path}, {unit} {number}: it is over {MAX_LINE_BYTES:,} bytes, the limit")


def refuse_cut_number(path: Path) -> None:
    """Text that stops inside its last number can still be parsed.

    Only a line end proves that it is whole. Without one, the number must be spelt like the others.
    """
    with open_contents(path) as (file, contents):
        if contents is not file:  # gzip has a length and a checksum
            return
        start = max(0, file.seek(0, os.SEEK_END) - (1 << 14))
        tail = os.pread(file.fileno(), 1 << 14, start).decode("latin-1")
    last = re.search(r"(?<=[\s,;|])[-+]?([0-9]+)(\.[0-9]*(?:[eE][-+]?[0-9]+)?)?\Z", tail[-99:])
    if not last or not (start or re.search(r"[\r\n]", tail)):  # one line shows nothing either way
        return
    others = _FRACTION.findall(tail[: -len(last[0])])
    shape, *shapes = (
        re.sub("[0-9]", "0", each).replace("+", "-")
        for each in (last[2] or "", *(fraction for _, fraction in others))
    )
    is_short = len(shapes) >= 8 and all(each != shape and each.startswith(shape) for each in shapes)
    is_short &= bool(shape) or not re.search(r"[\s,;|][-+]?[0-9]+\s*[\r\n]", tail)
    # The start of 1.5e-05 is far from its value.
    is_mantissa = re.fullmatch(r"[1-9]\.[0-9]*[1-9]", last[0].lstrip("+-"))
    alike = [
        w for (w, _), each in zip(others, shapes, strict=True) if each == shape and w in "123456789"
    ]
    if is_short or (is_mantissa and len(alike) < 4):
        raise ValueError(
            f"{path} ends in {last[0]!r} with no line end, so it may be truncated inside a longer "
            "number; if it is whole, add a line end"
        )


def counts_up(cells: Sequence[str]) -> bool:
    """As the names of columns do that pandas has numbered."""
    return any(list(cells) == [str(at + first) for at in range(len(cells))] for first in (0, 1))


def end_of_lines(data: bytes) -> int:
    """A return at the very end may be the first half of a line end."""
    last = data.rfind(b"\n")
    return max(last, data.rfind(b"\r", last + 1, -1)) + 1


def _count_lines(data: bytes) -> int:
    codes = np.frombuffer(data, np.uint8)
    return int(np.count_nonzero(codes == ord("\n")) or np.count_nonzero(codes == ord("\r")))


class Chunk(NamedTuple):
    """Whole rows, as UTF-8."""

    data: bytes
    first_line: int
    nbytes: int  # of the file


def chunks_of(
    path: Path, request: Request, end_of_rows: Callable[[bytes], int]
) -> Generator[Chunk, None, None]:
    """`end_of_rows` says where the last whole row ends, in data that starts with a row."""
    encoding = "utf-8-sig" if request.encoding == "utf-8" else request.encoding
    decoder = codecs.getincrementaldecoder(encoding)(request.errors)
    data, line, position, is_last = b"", 1, 0, False
    with open_contents(path) as (file, contents):
        while not is_last:
            # A chunk that happens to end with a row is not copied again.
            is_last = not (read := contents.read(_BYTES_PER_CHUNK) + contents.readline(1 << 16))
            try:
                data += decoder.decode(read, is_last).encode()
            except UnicodeError as error:
                raise ValueError(
                    f"{path} is not {request.encoding} ({error}); give --encoding, such as cp1252"
                ) from None
            if len(data) > MAX_LINE_BYTES and not end_of_rows(data[: MAX_LINE_BYTES + 1]):
                raise too_long(path, "line", line)
            if end := len(data) if is_last else end_of_rows(data):
                whole, data, before, position = data[:end], data[end:], position, file.tell()
                yield Chunk(whole, line, position - before)
                line += _count_lines(whole)


def parse_ahead(
    parse: Callable[[Chunk], _Parsed], chunks: Iterator[Chunk]
) -> Iterator[tuple[_Parsed, int]]:
    """Parses a few chunks at once, and gives each result with the chunk's bytes in the file."""
    count = min(get_num_threads(), _MOST_PARSERS)
    pending: deque[tuple[Future[_Parsed], int]] = deque()
    with ThreadPoolExecutor(count) as parsers:
        for chunk in chunks:
            pending.append((parsers.submit(parse, chunk), chunk.nbytes))
            if len(pending) > 2 * count:
                parsed, nbytes = pending.popleft()
                yield parsed.result(), nbytes
        for parsed, nbytes in pending:
            yield parsed.result(), nbytes
