"""Quantises a source's matrices a block at a time, for `read` and for `pyembed quantize`."""

import fnmatch
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .._files.saving import check_names
from .._inputs.arrays import Array
from .._store.collection import Collection
from .._table.encoding import fit_exponent_bias, quantize_rows
from .._table.formats import USUAL_BIAS, RowFormat, row_format
from .._table.table import Table
from .base import Matrix, Request, Source, progress_bar
from .sources import open_source
from .spool import Store, in_memory

_VALUES_PER_STEP = 1 << 21
_Item = TypeVar("_Item")
Watcher = Callable[[Array, Table], None]  # of each block, before and after quantising


class Encoding(NamedTuple):
    default: str | None
    by_pattern: Mapping[str, str]
    layout: str
    method: str

    def assign(self, source: Source, path: str) -> dict[str, RowFormat]:
        """A table's own name wins, then the first pattern that matches, then the default."""
        names = source.matrices
        chosen = {name: self.by_pattern[name] for name in names if name in self.by_pattern}
        for pattern, format in self.by_pattern.items():
            if not (matches := [pattern] if pattern in names else fnmatch.filter(names, pattern)):
                raise ValueError(f"the format for {pattern!r} matches no table taken from {path}")
            for name in matches:
                chosen.setdefault(name, format)
        for name in names:
            if self.default:
                chosen.setdefault(name, self.default)
            elif name not in chosen and not source.rebuild:  # which keeps the others as they are
                raise ValueError(f"{name!r} in {path} has no format; add one for the rest")
        return {n: row_format(chosen[n], self.layout, 4, USUAL_BIAS) for n in names if n in chosen}


def _read_ahead(blocks: Iterator[_Item]) -> Iterator[_Item]:
    """Unpacking and parsing a block takes about as long as quantising one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = reader.submit(next, blocks, None)
            yield block


def _blocks(matrix: Matrix, progress: Any) -> Iterator[Array]:
    blocks = matrix.blocks(_VALUES_PER_STEP)
    for values, nbytes in blocks if matrix.nbytes < _VALUES_PER_STEP else _read_ahead(blocks):
        yield values
        progress.update(nbytes)


def _quantize(
    matrix: Matrix, format: RowFormat, method: str, store: Store, watch: Watcher, progress: Any
) -> Callable[[], Table]:
    format, dim = fit_exponent_bias(format, _blocks(matrix, progress)), 0

    def pieces() -> Iterator[Array]:
        nonlocal dim
        rows = 0
        for values in _blocks(matrix, progress):
            part = quantize_rows(values, format, method, first_row=rows)
            rows, dim = rows + len(values), values.shape[1]
            watch(values, part)
            yield part.packed.reshape(-1)

    stored = store(pieces())
    return lambda: Table._wrap(
        stored().reshape(-1, format.row_bytes(dim)), format, dim, None, method
    )


def _with_keys(source: Source, tables: dict[str, Table], request: Request) -> Any:
    vocabularies = {name: keys.finish() for name, keys in source.keys.items()}
    if request.columns:
        (keys,) = vocabularies.values()
        request.tell(f"Keeping the keys and {', '.join(source.columns)} in a Collection.")
        return tables | {
            name: Collection.from_table(table, keys, columns=source.columns)
            for name, table in tables.items()
            if len(table) == len(keys)
        }
    for name, vocabulary in vocabularies.items():
        request.tell(f"The {len(vocabulary):,} keys are in the vocabulary {name}.")
    return tables | vocabularies


def convert(
    path: str,
    request: Request,
    encoding: Encoding,
    store: Store,
    watcher_of: Callable[[list[str], Matrix], Watcher] = lambda *_: lambda *_: None,
) -> tuple[dict[str, Any], dict[str, str]]:
    """The objects that a table file would hold, and its metadata.

    `watcher_of` is given the names of each table, which are several if it is tied.
    """
    source = open_source(path, request)
    check_names([*source.matrices, *source.keys])
    for name in source.matrices.keys() & source.keys.keys():
        raise ValueError(f"{path} would give the name {name!r} to a table and to its keys")
    if request.columns and len(source.keys) != 1:
        raise ValueError(f"{path} needs one column of keys for --column; name it with --key")
    work: dict[tuple[Matrix, RowFormat], list[str]] = {}
    for name, format in (formats := encoding.assign(source, path)).items():
        work.setdefault((source.matrices[name], format), []).append(name)
    total = sum(matrix.nbytes * (1 + (format.name == "fp8")) for matrix, format in work)
    stored = []
    with progress_bar(total, "B") as progress:
        for (matrix, format), names in work.items():
            try:
                watch = watcher_of(names, matrix)
                stored.append(_quantize(matrix, format, encoding.method, store, watch, progress))
            except ValueError as error:
                where = "" if str(error).startswith(str(Path(path))) else f"{path}: {names[0]!r}: "
                raise ValueError(f"{where}{error}") from None
    tables: dict[str, Table] = {}
    for names, table_of in zip(work.values(), stored, strict=True):
        tables |= dict.fromkeys(names, table_of())
    tables = {name: tables[name] for name in formats}
    if source.rebuild:
        return source.rebuild(tables, store is in_memory), source.metadata
    return _with_keys(source, tables, request), source.metadata
