"""Works out from the first rows of a CSV or TSV file how pyarrow is to read it."""

import csv
import enum
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .base import TABLE_NAME, VECTOR_NAMES, VOCABULARY_NAME, Request, check_width
from .keys import is_named_like_key
from .text import MAX_LINE_BYTES, NUMBER, WHOLE, counts_up

_SAMPLED_CELLS, _LEAST_ROWS, _MOST_ROWS = 2000, 24, 100
_NUMBER = re.compile(NUMBER)
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")
_IN_BRACKETS = re.compile(
    r"((array|tensor)\()?\[[\[\s]*([-+.0-9]|np\.|nan).*[])]|\{\s*[-+.0-9].*}|\([-+.0-9]+,.*\)",
    re.DOTALL,
)
_BARE_VECTOR = re.compile(rf"(?=.*\.){NUMBER}[\s,]+{NUMBER}([\s,][-+.,0-9eE\s]*)?", re.DOTALL)
_MISSPELT = re.compile(r"\W{0,2}\d[\d\s,.']{0,30}[.,]\d+\W?")  # as (1.5) and 1,234.5 are
_KEY_AND_VALUE = re.compile(r"(?!-?[0-9]*\.)[^][(){},]+, ?-?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")
INDEX = "index"  # the name for a first column that has none, as pandas and R write their row labels


class Cell(enum.IntEnum):  # which hashes much faster than an Enum
    EMPTY = enum.auto()
    WHOLE = enum.auto()
    FRACTION = enum.auto()
    VECTOR = enum.auto()
    TEXT = enum.auto()


_VALUES = {Cell.WHOLE, Cell.FRACTION, Cell.VECTOR}


class Row(NamedTuple):
    line: int  # on which it starts, from 1
    cells: list[str]  # stripped
    is_spaced: bool  # after each separator


class Layout(NamedTuple):
    separator: str
    decimal_point: str
    first_line: int  # of the data
    columns: dict[str, Cell]
    has_header: bool
    is_spaced: bool


def rows_of(lines: Iterable[bytes], separator: str, first_line: int = 1) -> Iterator[Row]:
    """But for those that are empty."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
    texts = (line.decode().replace("\0", "\ufffd") for line in lines)
    reader, line = csv.reader(texts, delimiter=separator), first_line
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield Row(line, stripped, all(cell[:1] in " " for cell in cells[1:]))
        line = first_line + reader.line_num


def _sample(lines: Sequence[bytes], separator: str) -> list[Row]:
    rows: list[Row] = []
    for row in rows_of(lines, separator):
        rows.append(row)
        if len(rows) >= min(max(_SAMPLED_CELLS // len(row.cells), _LEAST_ROWS), _MOST_ROWS):
            break
    return rows


def kind_of_cell(cell: str, separator: str) -> Cell:
    if not cell:
        return Cell.EMPTY
    if _NUMBER.fullmatch(cell) and not (separator == "," and "," in cell):
        return Cell.WHOLE if WHOLE.fullmatch(cell) else Cell.FRACTION
    is_bare = separator in ",\t" and _BARE_VECTOR.fullmatch(cell) and not _THOUSANDS.fullmatch(cell)
    return Cell.VECTOR if is_bare or _IN_BRACKETS.fullmatch(cell) else Cell.TEXT


def _has_floats(lines: Sequence[bytes], separator: str) -> bool:
    cells = (cell for row in _sample(lines, separator) for cell in row.cells)
    return any(kind_of_cell(cell, separator) in (Cell.FRACTION, Cell.VECTOR) for cell in cells)


def _separator_of(lines: Sequence[bytes]) -> str:
    """A comma comes last, since it also lies within numbers and vectors."""
    for separator in "\t;|":
        if not any(separator.encode() in line for line in lines[:_MOST_ROWS]):
            continue
        rows = _sample(lines, separator)
        has_values = [
            len(cells) > 1 and any(kind_of_cell(cell, separator) in _VALUES for cell in cells)
            for _, cells, _ in rows[len(rows) // 2 :]  # far from any title
        ]
        if 2 * sum(has_values) >= len(has_values) > 0 and (
            separator == "\t" or _has_floats(lines, separator) or not _has_floats(lines, ",")
        ):  # or else it lies within text, as in 12|7
            return separator
    return ","


def _kind_of_column(cells: Iterable[tuple[str, Cell]], is_first: bool) -> Cell:
    """A wrong cell must get an error later, and not turn a column of values into text."""
    found = Counter(
        Cell.FRACTION if kind is Cell.TEXT and _MISSPELT.fullmatch(cell) else kind
        for cell, kind in cells
    )
    numbers, text = found[Cell.WHOLE] + found[Cell.FRACTION], found[Cell.TEXT]
    if found[Cell.VECTOR] and found[Cell.VECTOR] >= max(text, numbers):
        return Cell.VECTOR
    if numbers < text or (text and is_first and found[Cell.FRACTION] <= text):
        return Cell.TEXT
    if found[Cell.FRACTION]:
        return Cell.FRACTION
    return Cell.WHOLE if numbers else Cell.EMPTY


class _Sample:
    def __init__(self, path: Path, rows: list[Row], separator: str, request: Request) -> None:
        self._path, self._rows, self._separator, self._request = path, rows, separator, request
        self._kinds = {row.line: [kind_of_cell(c, separator) for c in row.cells] for row in rows}
        numeric = [row for row in rows if _VALUES & set(self._kinds[row.line])]
        if len(rows) == 1 and not numeric and (len(rows[0].cells) > 1 or "\t" in rows[0].cells[0]):
            raise ValueError(f"{path} has a header, but no rows")
        if not numeric:
            raise ValueError(
                f"{path} has no row with numbers in columns of their own; if its lines are words "
                "and values with spaces between them, give --source-format 'words'"
            )
        self._width = Counter(len(row.cells) for row in reversed(numeric)).most_common(1)[0][0]
        check_width(self._width - 1, path)
        if re.fullmatch(rf"[1-9][0-9]*[ \t]{self._width - 1}", separator.join(rows[0].cells)):
            cause = "it looks like word2vec's header; if so, give --source-format 'words'"
            if request.header is None and self._width > 2:
                raise self._error(rows[0], cause)
        usual = [row for row in numeric if len(row.cells) == self._width]
        kinds = self._kinds_of(usual[len(usual) // 2 :])  # far from any title
        self._valued = [at for at, kind in enumerate(kinds) if kind in _VALUES]
        self._has_fractions = Cell.FRACTION in self._kinds_of(usual[1:])
        self._start = next((at for at, row in enumerate(rows) if self._is_data(row)), len(rows) - 1)

    def _kinds_of(self, rows: Sequence[Row]) -> list[Cell]:
        usual = (row for row in rows if len(row.cells) == self._width)
        pairs = (zip(row.cells, self._kinds[row.line], strict=True) for row in usual)
        columns = zip(*pairs, strict=True)
        return [_kind_of_column(cells, not at) for at, cells in enumerate(columns)]

    def _is_data(self, row: Row) -> bool:
        """Even if it is wrong, so that it gets an error and is not passed over."""
        if {Cell.FRACTION, Cell.VECTOR} & set(self._kinds[row.line]):
            return True
        cells = [row.cells[at] for at in self._valued if at < len(row.cells)]
        count = sum(bool(re.fullmatch(r"[\W\d]+", c) and re.search(r"\d|\[]", c)) for c in cells)
        return len(row.cells) == self._width and 2 * count >= len(self._valued)

    def _error(self, row: Row, cause: str) -> ValueError:
        return ValueError(f"{self._path}, line {row.line}: {cause}")

    def _has_numbers_for_names(self, row: Row) -> bool:
        """As pandas gives the columns of a matrix. A row of values can look the same."""
        kinds = self._kinds[row.line]
        numbers = [cell for cell, kind in zip(row.cells, kinds, strict=True) if kind is Cell.WHOLE]
        if not numbers or {Cell.FRACTION, Cell.VECTOR} & set(kinds):
            return False
        texts = [cell for cell, kind in zip(row.cells, kinds, strict=True) if kind is Cell.TEXT]
        is_labelled = not row.cells[0] or any(map(is_named_like_key, texts))
        if counts_up(numbers) and (is_labelled or (self._has_fractions and len(numbers) > 2)):
            return True
        is_rising = all(float(a) < float(b) for a, b in itertools.pairwise(numbers))
        is_pandas = numbers[0] == "0" and counts_up(numbers) and (not texts or len(numbers) > 3)
        # Columns that were shuffled or chosen keep their numbers, which do not repeat.
        are_names = len(set(numbers)) == len(numbers) > 2 and not any("-" in n for n in numbers)
        has_signs = (is_rising and is_labelled) or (
            self._has_fractions and (is_rising or are_names)
        )
        if is_pandas or has_signs:
            raise self._error(
                row, "it may be a header or a row of values; give --header or --no-header"
            )
        return False

    def _names_in(self, row: Row) -> list[str] | None:
        """None if the row cannot be the header."""
        names = [re.sub(r"^#\s*", "", row.cells[0]), *row.cells[1:]]
        if len(names) == self._width - 1 > 1 and not is_named_like_key(names[0]):  # as R writes it
            names.insert(0, "")
        is_whole = len(names) == self._width and all(names[at] for at in self._valued if at)
        return names if is_whole else None

    def _header(self) -> list[str] | None:
        """Moves the start of the data past it, if need be."""
        wanted, first = self._request.header, self._rows[self._start]
        above = self._rows[: self._start]
        if wanted is False:
            self._start = 0
            return None
        is_open = first is not self._rows[-1] and not (above and self._names_in(above[-1]))
        if is_open and (wanted or self._has_numbers_for_names(first)):
            above, self._start = [*above, first], self._start + 1
        names = self._names_in(above[-1]) if above else None
        if names and above[-1].cells[0].startswith("#") and self._width == 1:
            names = None
        titles = above[:-1] if names else above
        for row in reversed(titles):
            if re.match(r"#|sep=", row.cells[0]):
                continue
            if not names:
                raise self._error(
                    row, f"it is neither a header nor a row of {self._width} fields; remove it"
                )
            if self._names_in(row) and not (wanted or any(map(is_named_like_key, names))):
                raise self._error(
                    row, f"it may be the header, and so may line {above[-1].line}; remove one"
                )
        if titles:
            self._request.tell(
                f"Passing over the title of {self._path}, to line {titles[-1].line}."
            )
        return names

    def _decimal_point(self, rows: Sequence[Row]) -> str:
        numbers = [
            (row, cell)
            for row in rows
            for cell, kind in zip(row.cells, self._kinds[row.line], strict=True)
            if kind is Cell.FRACTION
        ]
        commas = [(row, cell) for row, cell in numbers if "," in cell]
        if len(commas) <= sum("." in cell for _, cell in numbers):
            return "."
        if all(_THOUSANDS.fullmatch(cell) for _, cell in commas):
            row, cell = commas[0]
            cause = f"the comma in {cell!r} may mark decimals or thousands; use a decimal point"
            raise self._error(row, cause)
        return ","

    def _refuse_two_separators(self, rows: Sequence[Row], has_header: bool) -> None:
        if not has_header and all(_KEY_AND_VALUE.fullmatch(row.cells[0]) for row in rows):
            cause = f"{rows[0].cells[0]!r:.60} may be a key, or a key and a value"
            raise self._error(rows[0], f"{cause}; use one separator throughout, or add a header")
        for cell, kind in zip(rows[0].cells, self._kinds[rows[0].line], strict=True):
            if kind is Cell.VECTOR and re.search(r"\d,\d+ +-?\d+,\d", cell):
                cause = f"the commas in {cell!r:.60} may mark decimals; use decimal points"
                raise self._error(rows[0], cause)

    def layout(self) -> Layout:
        names = self._header()
        rows = self._rows[self._start :]
        self._refuse_two_separators(rows, bool(names))
        kinds = self._kinds_of(rows) or [Cell.FRACTION] * self._width
        if names is None:
            columns = _unnamed(kinds)
        else:
            names[0] = names[0] if names[0] not in ("", "Unnamed: 0") or INDEX in names else INDEX
            names = [name or f"column {at + 1}" for at, name in enumerate(names)]
            columns = {
                name: Cell.VECTOR if kind is Cell.TEXT and name.lower() in VECTOR_NAMES else kind
                for name, kind in zip(names, kinds, strict=True)
            }
            if len(columns) < len(names):
                ((name, _),) = Counter(names).most_common(1)
                raise ValueError(f"{self._path} has a header with two columns named {name!r:.80}")
        is_spaced = self._width > 1 and all(row.is_spaced for row in rows)
        point = self._decimal_point(rows)
        return Layout(self._separator, point, rows[0].line, columns, bool(names), is_spaced)


def _unnamed(kinds: list[Cell]) -> dict[str, Cell]:
    """Columns go by their numbers, from 1, but for the one with the words and one of vectors."""
    names = [str(at + 1) for at in range(len(kinds))]
    filled = [at for at, kind in enumerate(kinds) if kind is not Cell.EMPTY] or [0]
    first, last = filled[0], filled[-1]
    if kinds.count(Cell.VECTOR) == 1:
        names[kinds.index(Cell.VECTOR)] = TABLE_NAME
    is_id = kinds[first] is Cell.WHOLE and first != last
    if kinds[first] is Cell.TEXT or (is_id and kinds[last] is not Cell.TEXT):
        names[first] = VOCABULARY_NAME
    elif kinds[last] is Cell.TEXT:
        names[last] = VOCABULARY_NAME
    for at in range(first, last + 1):  # nothing shows that any other column is not a value
        is_open = names[at] != VOCABULARY_NAME and Cell.VECTOR not in kinds
        if is_open and not (at == first and is_id):
            kinds[at] = Cell.FRACTION
    return dict(zip(names, kinds, strict=True))


def _is_header_alone(cells: list[str], separator: str) -> bool:
    numbers = [cell for cell in cells if kind_of_cell(cell, separator) in _VALUES]
    if re.search(r"[0-9]\.|\.[0-9]", " ".join(cells)) or not all(map(WHOLE.fullmatch, numbers)):
        return False
    return not numbers or (any(map(is_named_like_key, cells)) and counts_up(numbers))


def layout_of(
    path: Path, lines: Sequence[bytes], is_all: bool, request: Request, is_part: bool
) -> Layout | None:
    """From the file's first lines. None if it is empty, or a part that has only a header."""
    separator = _separator_of(lines)
    rows = _sample(lines, separator)
    if not is_all and len(rows) > 2:
        rows.pop()  # it may stop inside quotes
    if is_part and len(rows) == 1 and _is_header_alone(rows[0].cells, separator):
        return None
    return _Sample(path, rows, separator, request).layout() if rows else None
