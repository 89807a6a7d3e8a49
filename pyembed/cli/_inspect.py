"""`pyembed inspect`."""

import math
from typing import Any

import click

from .._files.container import dtype_name, dtype_named
from .._files.format import ArrayEntry, Contents, Entry
from .._files.table_file import open_tables
from .._table.formats import RowFormat
from ._report import show_table, size


def _name_of(format: RowFormat) -> str:
    exponent = f" (exponent bits {format.exponent_bits}, bias {format.exponent_bias})"
    return format.name + (exponent if format.name == "fp8" else "")


def _table_cells(entry: Entry) -> list[object]:
    method = "" if entry.method == "auto" else f" ({entry.method})"
    name = _name_of(entry.format) + method
    return [entry.rows, entry.dim, name, entry.format.layout, size(entry.nbytes)]


def _array_cells(entry: ArrayEntry) -> list[object]:
    dtype = dtype_named(dtype_name(entry.dtype))
    return [entry.shape, dtype.name, size(math.prod(entry.shape) * dtype.itemsize)]


def _collection_cells(state: dict[str, Any], contents: Contents) -> list[object]:
    if not isinstance(rows := contents.tensors[state["rows"]["stored"]], Entry):
        raise TypeError("its rows are no table")
    dtypes = {
        name: contents.tensors[at["stored"]].tensor[0] for name, at in state["columns"]["items"]
    }
    columns = ", ".join(f"{name}: {dtype_name(dtype)}" for name, dtype in dtypes.items())
    return [*_table_cells(rows)[:3], state["capacity"] or "-", state["version"], columns or "-"]


def _sections(contents: Contents, verdicts: dict[str, str]) -> dict[str, list[list[object]]]:
    """Each heading, with commas between its columns, and its rows."""
    tensors, objects = contents.tensors.items(), contents.objects.items()
    return {
        "table,rows,dim,format,layout,size,checksum": [
            [name, *_table_cells(entry), verdicts[name]]
            for name, entry in tensors
            if isinstance(entry, Entry)
        ],
        "collection,keys,dim,format,capacity,version,columns": [
            [name, *_collection_cells(entry.state, contents)]
            for name, entry in objects
            if entry.kind == "collection"
        ],
        "object,kind": [
            [name, entry.kind] for name, entry in objects if entry.kind != "collection"
        ],
        "array,shape,dtype,size,checksum": [
            [name, *_array_cells(entry), verdicts[name]]
            for name, entry in tensors
            if isinstance(entry, ArrayEntry)
        ],
        "name,is the same as": [[name, at] for name, at in contents.names.items() if name != at],
    }


@click.command()
@click.argument("path")
@click.option("--verify", is_flag=True, help="Read everything and check its checksum.")
def inspect(path: str, verify: bool) -> None:
    """List what a table file holds."""
    with open_tables(path) as file:
        verdicts = {
            name: "needs --verify" if not verify else "ok" if file.is_intact(name) else "WRONG"
            for name in file.contents.tensors
        }
        try:
            sections = _sections(file.contents, verdicts)
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"{path} is inconsistent: a collection lacks a part") from None
        sections["metadata,value"] = list(map(list, file.metadata().items()))
    for number, (heading, rows) in enumerate(sections.items()):
        if number and rows:
            click.echo()
        if rows or not number:
            show_table(heading.split(","), rows)
    if damaged := [name for name, verdict in verdicts.items() if verdict == "WRONG"]:
        raise ValueError(f"{path} is damaged: the checksum is wrong for {damaged}")
