"""Reads our own files, to store their tables in another format among all else that they hold."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._files.format import Contents, Entry
from .._files.loading import load_stored, parts_of, restore, with_parts
from .._files.table_file import open_tables
from .._index.index import Index
from .._inputs.arrays import Array
from .._table.table import Table
from .base import ChoiceNeeded, Matrix, Request, Source, spaced


def _matrix_of(table: Table) -> Matrix:
    def blocks(values_per_block: int) -> Iterator[tuple[Array, int]]:
        step = max(1, values_per_block // table.shape[1])
        for start in range(0, max(1, len(table)), step):
            yield (part := table[start : start + step]).dequantize(), part.nbytes

    def sample(count: int) -> Array:
        return table.take(spaced(len(table), count)).dequantize()

    return Matrix(table.nbytes, blocks, sample, len(table))


def _embedding_tables(contents: Contents) -> dict[str, str]:
    """From the user's name for each to its stored one. An optimiser's moments are left out."""
    wanted, owners = set(contents.names.values()), {}
    for name, entry in reversed(contents.objects.items()):
        if name in wanted:
            is_optimizer = entry.kind == "optimizer"
            state = [v for key, v in entry.state.items() if not (is_optimizer and key == "state")]
            wanted.update(parts_of(state))
        if entry.kind == "collection":
            owners[next(parts_of(entry.state["rows"]))] = name
    tables = (name for name, entry in contents.tensors.items() if isinstance(entry, Entry))
    return {owners.get(name, name): name for name in tables if name in wanted}


def _copied(value: Table | Array) -> Table | Array:
    return value._like(value.packed.copy()) if isinstance(value, Table) else value.copy()


def _rebuild(
    path: Path,
    contents: Contents,
    old: dict[str, Any],
    request: Request,
    tables: dict[str, Table],
    is_copied: bool,
) -> dict[str, Any]:
    wanted, stored_as = with_parts(contents, contents.names.values()), _embedding_tables(contents)
    new: dict[str, Any] = {stored_as[name]: table for name, table in tables.items()}
    changed = set(new)
    for name in wanted & (contents.tensors.keys() - new.keys()):
        new[name] = _copied(old[name]) if is_copied else old[name]
    for name in filter(wanted.__contains__, contents.objects):
        try:
            new[name] = restore(str(path), name, contents.objects[name], new)
        except ValueError:
            if contents.objects[name].kind != "optimizer":
                raise
            new[name] = old[name]
            request.warn(
                f"{name!r} cannot train the new tables, so it keeps the old ones for itself; "
                f"--ignore {name!r} leaves it out"
            )
        if isinstance(new[name], Index) and with_parts(contents, [name]) & changed:
            new[name] = new[name]._rebuilt()  # its codes and its calibration were the old rows'
    return {name: new[stored] for name, stored in contents.names.items()}


def read_table_file(path: Path, request: Request) -> Source:
    if request.key is not None or request.columns:
        raise ValueError(f"{path} is a table file, which keeps its keys and columns as they are")
    with open_tables(path) as file:
        old, metadata = load_stored(file), file.metadata()
    names = {name: at for name, at in file.contents.names.items() if name not in request.ignored}
    contents = file.contents._replace(names=names)
    offered = {name: _matrix_of(old[at]) for name, at in _embedding_tables(contents).items()}
    for name in request.names:
        if names.get(name, name) not in offered:
            cause = f"there is no table {name!r} in {path}; choose among these with --tensor:"
            raise ChoiceNeeded(cause, list(offered))
    chosen = {names.get(name, name) for name in request.names or offered}
    matrices = {name: matrix for name, matrix in offered.items() if name in chosen}
    rebuild = functools.partial(_rebuild, path, contents, old, request)
    return Source(matrices, rebuild=rebuild, metadata=metadata)
