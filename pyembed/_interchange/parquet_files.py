"""Reads Parquet files with columns of vectors and, if there is one, a column of keys."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._inputs.arrays import Array
from .base import ChoiceNeeded, Matrix, Request, need, reading
from .keys import Keys

_VECTOR_NAME = re.compile(r"emb|vec", re.IGNORECASE)
# The likeliest first.
_KEY_NAMES = [r"(?i:id|key|word|token)s?", r".*(_id|_key|[a-z]I[dD])", r"(?s).*"]
_BUFFER_BYTES = 1 << 20


class _Dataset:
    """One file, or the parts of one table."""

    def __init__(self, source: Path, paths: Sequence[Path]) -> None:
        self.source, self._paths = source, paths
        self._parquet = need("pyarrow.parquet", "parquet", f"{source} holds Parquet")
        self._types = need("pyarrow.types", "parquet", f"{source} holds Parquet")
        self.num_rows, self.columns = 0, dict[str, Any]()
        for path in paths:
            with reading(path, "Parquet"), self._open(path) as file:
                columns = {field.name: field.type for field in file.schema_arrow}
                if len(columns) != len(file.schema_arrow):
                    raise ValueError("two of its columns have one name")
                if path != paths[0] and columns != self.columns:
                    raise ValueError(f"it has other columns than {paths[0]}")
                self.num_rows, self.columns = self.num_rows + file.metadata.num_rows, columns

    def _open(self, path: Path) -> Any:
        return self._parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)

    def list_type(self, column: str) -> Any:
        """None unless the column holds lists of floats."""
        kind, types = self.columns[column], self._types
        kind = getattr(kind, "storage_type", kind)
        is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        return kind if is_list and types.is_floating(kind.value_type) else None

    def may_be_keys(self, column: str) -> bool:
        kind = self.columns[column]
        kind = kind.value_type if self._types.is_dictionary(kind) else kind
        return bool(self._types.is_integer(kind)) or "string" in str(kind).split("_")

    def parts_of(self, column: str, rows: int) -> Iterator[Any]:
        for path in self._paths:
            with reading(path, "Parquet"), self._open(path) as file:
                for batch in file.iter_batches(rows, columns=[column]):
                    part = batch.column(column)
                    yield getattr(part, "storage", part)

    def error(self, column: str, row: int, cause: str) -> ValueError:
        return ValueError(f"{self.source}, row {row} of column {column!r}: {cause}")

    def refuse_nulls(self, part: Any, column: str, first_row: int, per_row: int = 1) -> None:
        if part.null_count:
            at = int(np.argmax(part.is_null().to_numpy(zero_copy_only=False)))
            raise self.error(column, first_row + at // per_row, "it holds a null")


def _width_of(dataset: _Dataset, column: str) -> int:
    width = getattr(dataset.list_type(column), "list_size", None)
    if width is None and (first := next(dataset.parts_of(column, 1), None)) is not None:
        dataset.refuse_nulls(first, column, 0)
        width = len(first[0])
    if not width:
        raise ValueError(f"{dataset.source} has no values to start column {column!r}")
    return int(width)


def _matrix_of(dataset: _Dataset, column: str, is_kept: Array | None) -> Matrix:
    dim, itemsize = _width_of(dataset, column), dataset.list_type(column).value_type.bit_width // 8

    def blocks(values_per_block: int) -> Iterator[tuple[Array, int]]:
        start = 0
        for part in dataset.parts_of(column, max(1, values_per_block // dim)):
            dataset.refuse_nulls(part, column, start)
            lengths = part.value_lengths().to_numpy()
            for at in np.flatnonzero(lengths != dim)[:1]:
                cause = f"it has {lengths[at]} values, but row 0 has {dim}"
                raise dataset.error(column, start + at, cause)
            dataset.refuse_nulls(flat := part.flatten(), column, start, dim)
            values = flat.to_numpy().reshape(-1, dim)
            kept = slice(None) if is_kept is None else is_kept[start : start + len(part)]
            yield values[kept], values.nbytes
            start += len(part)
        yield np.empty((0, dim), np.float32), 0

    return Matrix(dataset.num_rows * dim * itemsize, blocks)


def _vector_columns(dataset: _Dataset, request: Request) -> Sequence[str]:
    found = [c for c in dataset.columns if dataset.list_type(c) and c not in request.ignored]
    if not found:
        raise ValueError(f"{dataset.source} has no column that holds lists of floats")
    obvious = [column for column in found if _VECTOR_NAME.search(column) or column in request.also]
    chosen = request.names or (found if len(found) == 1 else obvious)
    missing = [column for column in chosen if column not in found]
    if missing or not chosen:
        cause = f"there are no vectors {missing[0]!r}" if missing else "no table is obvious"
        raise ChoiceNeeded(f"{cause} in {dataset.source}; choose among these with --tensor:", found)
    if not request.names:
        request.tell(f"Taking {', '.join(chosen)}; --tensor chooses others.")
    return chosen


def _read_keys(dataset: _Dataset, column: str) -> tuple[Keys, Array]:
    keys, is_kept, start = Keys(), np.ones(dataset.num_rows, bool), 0
    for part in dataset.parts_of(column, 1 << 16):
        dataset.refuse_nulls(part, column, start)
        rows = np.arange(start, start := start + len(part))
        if (is_new := keys.add(part, "row", rows)) is not None:
            is_kept[rows] = is_new
    return keys, is_kept


def _choose_keys(dataset: _Dataset, request: Request) -> tuple[str, Keys, Array] | None:
    found = [c for c in dataset.columns if dataset.may_be_keys(c) and c not in request.ignored]
    if request.key is not None:
        if request.key not in found:
            raise ValueError(
                f"--key {request.key!r} must name a column of integers or strings in "
                f"{dataset.source}: {found}"
            )
        return request.key, *_read_keys(dataset, request.key)
    for pattern in _KEY_NAMES:
        likely = [column for column in found if re.fullmatch(pattern, column)]
        if len(likely) == 1:
            is_sure = pattern == _KEY_NAMES[0]
            if is_sure or not any(part.null_count for part in dataset.parts_of(likely[0], 1 << 16)):
                keys, is_kept = _read_keys(dataset, likely[0])
                if is_sure or not keys.num_repeats:
                    request.tell(f"Taking the keys from {likely[0]}; --key chooses others.")
                    return likely[0], keys, is_kept
        if likely:
            request.warn(f"no keys are stored; to store some, give --key one of {found}")
            break
    return None


def read_parquet(source: Path, paths: Sequence[Path], request: Request) -> dict[str, Matrix]:
    dataset = _Dataset(source, paths)
    columns = _vector_columns(dataset, request)
    if not (chosen := _choose_keys(dataset, request)):
        return {column: _matrix_of(dataset, column, None) for column in columns}
    name, keys, is_kept = chosen
    if keys.num_repeats:
        request.warn(keys.describe_repeats(source))
    matrices = {c: _matrix_of(dataset, c, is_kept if keys.num_repeats else None) for c in columns}
    matrices[columns[0]].keys[name] = keys.vocabulary
    return matrices
