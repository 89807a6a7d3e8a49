"""Takes vectors, keys and other columns from Arrow batches, whatever they were parsed from."""

import dataclasses
import functools
import re
import urllib.parse
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._inputs.arrays import Array
from .base import Matrix, Request, Source, check_width, first_line, listed
from .column_roles import Roles, is_number, is_text
from .frames import Frame, Wanted, add_column
from .keys import Keys

_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum):?", re.IGNORECASE)


class _Cells:
    """Some rows of one column. `start` is the number of the first within its file."""

    def __init__(self, path: Path, name: str, values: Any, start: int) -> None:
        self._path, self._name, self._start = path, name, start
        values = getattr(values, "storage", values)
        self._values = values.dictionary_decode() if hasattr(values, "dictionary") else values
        self.holds_lists = pa.types.is_nested(values.type)
        self._refuse_nulls(self._values)

    def _error(self, at: int, cause: str) -> ValueError:
        return ValueError(f"{self._path}, row {self._start + at} of column {self._name!r}: {cause}")

    def _refuse(self, is_wrong: Any, cause: str, per_row: int = 1) -> None:
        for at in np.flatnonzero(np.asarray(is_wrong))[:1]:
            raise self._error(at // per_row, cause)

    def _refuse_nulls(self, values: Any, per_row: int = 1) -> None:
        if values.null_count:
            self._refuse(values.is_null(), "it holds a null, or is empty", per_row)

    def _floats(self, flat: Any, per_row: int) -> Array:
        self._refuse_nulls(flat, per_row)
        try:
            floats = flat if pa.types.is_floating(flat.type) else flat.cast("double", safe=False)
        except pa.ArrowException as error:
            value = re.search(r"'(.*)' as a scalar", str(error))
            if not (value and is_text(flat.type)):
                raise self._error(0, first_line(error)) from None
            at = pc.index(flat, value[1]).as_py() // per_row
            if value[1] == "...":
                raise self._error(at, "NumPy left values out when it printed the vector") from None
            raise self._error(at, f"{value[1]!r:.60} is not a number") from None
        values: Array = floats.to_numpy()
        return values

    def numbers(self) -> Array:
        return self._floats(self._values, 1)

    def _check_widths(self, widths: Array, dim: int | None) -> int:
        dim = dim or int(widths[0])
        check_width(dim, self._path)
        if dim < 1:
            raise self._error(0, "it has no values")
        for at in np.flatnonzero(widths != dim)[:1]:
            raise self._error(at, f"it has {widths[at]} values, but row 0 has {dim}")
        return dim

    def _spark_vectors(self, dim: int | None) -> Array:
        fields = dict(zip([f.name for f in self._values.type], self._values.flatten(), strict=True))
        values = fields["values"]
        self._refuse_nulls(fields["type"])
        self._refuse_nulls(values)
        is_sparse, lengths = fields["type"].to_numpy() == 0, values.value_lengths().to_numpy()
        widths, rows = lengths, np.repeat(np.arange(len(values)), lengths)
        at = np.arange(len(rows)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        if is_sparse.any():
            if not {"size", "indices"} <= fields.keys():
                self._refuse(is_sparse, "it is sparse, but has no size or no indices")
            widths = np.where(is_sparse, fields["size"].fill_null(0).to_numpy(), lengths)
            counts = fields["indices"].value_lengths().fill_null(0).to_numpy()
            self._refuse(is_sparse & (counts != lengths), "its indices do not match its values")
            at[is_sparse[rows]] = fields["indices"].filter(is_sparse).flatten().fill_null(-1)
        dense = np.zeros((len(values), self._check_widths(widths, dim)))
        for wrong in np.flatnonzero((at < 0) | (at >= dense.shape[1]))[:1]:
            raise self._error(rows[wrong], f"its index {at[wrong]} is outside the vector")
        dense[rows, at] = values.flatten().cast("double").to_numpy(zero_copy_only=False)
        return dense

    def vectors(self, dim: int | None) -> Array:
        """`dim` is that of earlier rows."""
        lists = self._values
        if pa.types.is_struct(lists.type):
            return self._spark_vectors(dim)
        if is_text(lists.type):
            text = lists.cast(pa.large_string())
            if "(" in text[0].as_py():  # as Python prints NumPy's scalars, arrays and tensors
                text = pc.replace_substring_regex(text, r"np\.float\d+\(([^)]*)\)", r"\1")
                text = pc.replace_substring_regex(text, r"(?s)^(?:array|tensor)\((.*\]).*", r"\1")
            is_open = pc.match_substring_regex(text, r"^\s*[\[{(][^\]})]*$")
            self._refuse(is_open, "its bracket is not closed")
            self._refuse(pc.match_substring_regex(text, r",\s*,"), "it lacks a value")
            text = pc.ascii_trim(pc.replace_substring(text, ",", " "), "[]{}() \t\r\n")
            lists = pc.ascii_split_whitespace(text)
        if not pa.types.is_nested(lists.type):
            raise self._error(0, f"it holds {lists.type}, not vectors")
        dim = self._check_widths(pc.list_value_length(lists).to_numpy(), dim)
        return self._floats(lists.flatten(), dim).reshape(-1, dim)

    def keys(self, is_spelt: bool, key_type: str | None) -> Any:
        keys = self._values
        if pa.types.is_fixed_size_binary(keys.type):
            return [str(uuid.UUID(bytes=key)) for key in keys.to_pylist()]
        try:
            if not pa.types.is_integer(keys.type):
                keys = keys.cast("int64" if is_number(keys.type) else "large_string")
        except pa.ArrowException as error:
            raise ValueError(f"{self._path}, in {self._name!r}: {first_line(error)}") from None
        if is_text(keys.type) and key_type == "stripped":
            return pc.ascii_trim_whitespace(keys)
        if is_spelt and key_type is None:
            self._refuse(pc.equal(keys, ""), "it is empty; if that is a key, give --key-type 'str'")
            is_padded = pc.not_equal(pc.ascii_trim_whitespace(keys), keys)
            for at in np.flatnonzero(np.asarray(is_padded))[:1]:
                raise self._error(
                    at,
                    f"the spaces around {keys[at].as_py()!r:.80} may or may not belong to the key; "
                    "give --key-type 'str' to keep them, or --key-type 'stripped'",
                )
        return keys

    def plain(self, is_spelt: bool) -> Array:
        """For a column of a Collection."""
        values = self._values
        for kind in ("int64", "double", "bool") if is_spelt else ():
            with suppress(pa.ArrowInvalid):
                values = pc.ascii_lower(pc.ascii_trim_whitespace(values)).cast(kind)
                break
        if not (is_number(values.type) or pa.types.is_boolean(values.type)):
            raise ValueError(
                f"--column {self._name!r} must hold numbers or bools, but in {self._path} it holds "
                f"values like {values[0].as_py()!r:.40}"
            )
        values = values.cast("double") if pa.types.is_decimal(values.type) else values
        return np.array(values.to_numpy(zero_copy_only=False))


def _add_partitions(source: Path, frame: Frame) -> None:
    """A folder such as `shop=north` stands for a column."""
    for folder in frame.path.relative_to(source).parts[:-1]:
        name, is_partition, value = map(urllib.parse.unquote, folder.partition("="))
        if is_partition and name not in frame.types:
            constant = pa.scalar(None if value == "__HIVE_DEFAULT_PARTITION__" else value, "string")
            add_column(frame, name, pa.string(), functools.partial(_repeated, constant))
            frame.spelt = [*frame.spelt, name]


def _repeated(value: Any, start: int, count: int) -> Any:
    return pa.repeat(value, count)


def _united(frames: Sequence[Frame]) -> Frame:
    """Parts may differ in the columns that are not read, and in the types of those that are."""
    types: dict[str, Any] = {}
    for frame in frames:
        for name, kind in frame.types.items():
            known = types.get(name, pa.null())
            is_wider = pa.types.is_integer(known) and pa.types.is_floating(kind)
            types[name] = kind if pa.types.is_null(known) or is_wider else known
    return dataclasses.replace(
        frames[0],
        types=types,
        spelt={name for frame in frames for name in frame.spelt},
        indexes={name for frame in frames for name in frame.indexes},
        row_labels={name for frame in frames for name in frame.row_labels},
    )


class _Reader:
    def __init__(self, path: Path, frames: Sequence[Frame], request: Request) -> None:
        self._path, self._request = path, request
        self._frames = [frame for frame in frames if not frame.is_empty]
        self._all = _united(self._frames or frames)
        if not self._all.types:
            raise ValueError(f"{path} is empty")
        self._roles = roles = Roles(path, self._all, request)
        self._others = list(dict.fromkeys([*filter(None, [roles.key]), *request.columns]))
        for frame in self._frames:
            read = [*self._others, *(name for names in roles.vectors.values() for name in names)]
            if missing := [name for name in read if name not in frame.types]:
                raise ValueError(f"{frame.path} lacks {listed(missing)}, which other parts have")
        nbytes = sum(frame.path.stat().st_size for frame in self._frames) // len(roles.vectors)
        self.source = Source(
            {
                table: Matrix(nbytes, functools.partial(self._blocks, names))
                for table, names in roles.vectors.items()
            }
        )
        if (key := roles.key) is not None:
            is_guess, is_spelt = request.key is None, key in self._all.spelt
            self.source.keys[key] = Keys(path, key, request, is_guess, is_spelt)

    def _values(self, cells: list[_Cells], is_wide: bool, dim: int | None) -> Array:
        if not is_wide or (len(cells) == 1 and cells[0].holds_lists):
            return cells[0].vectors(dim)
        check_width(len(cells), self._path)
        return np.ascontiguousarray(np.array([each.numbers() for each in cells]).T)

    def _blocks(self, names: list[str], values_per_block: int) -> Iterator[tuple[Array, int]]:
        key, kind, dim = self._roles.key, self._all.types[names[0]], None
        is_wide = len(names) > 1 or is_number(kind)
        kept: dict[str, list[Array]] = {name: [] for name in self._request.columns}
        for keys in self.source.keys.values():
            keys.restart()
        for frame in self._frames:
            start, total, last_key = 0, np.zeros(1), None
            for columns, nbytes in frame.batches(Wanted(names, self._others, values_per_block)):
                if not (count := len(columns[names[0]])):
                    continue
                cells = {n: _Cells(frame.path, n, values, start) for n, values in columns.items()}
                values = self._values([cells[n] for n in names if n in cells], is_wide, dim)
                is_new: Array | slice = slice(None)
                if key is not None:
                    found = cells[key].keys(key in frame.spelt, self._request.key_type)
                    unit = "row" if frame.path == self._path else f"{frame.path.name}, row"
                    numbers = np.arange(start, start + count)
                    is_new = self.source.keys[key].add(found, unit, numbers)
                    if frame.is_delimited:
                        total, last_key = total + values.sum(0), found[-1].as_py()
                for name, parts in kept.items():
                    parts.append(cells[name].plain(name in frame.spelt)[is_new])
                start, dim = start + count, values.shape[1]
                yield values[is_new], nbytes // len(self._roles.vectors)
            if last_key and _TOTAL.fullmatch(last_key) and np.allclose(total, 2 * values[-1], 1e-3):
                raise ValueError(f"{frame.path} ends in a row of totals, {last_key!r}; remove it")
        if dim is None:
            if not (dim := len(names) if is_wide else getattr(kind, "list_size", None)):
                raise ValueError(f"{self._path} has no rows, and so no width for {names[0]!r}")
            yield np.empty((0, dim), np.float32), 0
        for name, parts in kept.items():
            empty = pa.array([], self._all.types[name]).to_numpy(zero_copy_only=False)
            self.source.columns[name] = np.concatenate(parts or [empty])


def read_columns(path: Path, frames: Sequence[Frame], request: Request) -> Source:
    """`frames` are the file `path`, or the parts in that folder."""
    for frame in frames:
        _add_partitions(path, frame)
    return _Reader(path, frames, request).source
