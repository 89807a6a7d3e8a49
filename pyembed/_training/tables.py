"""Chooses the tables that an optimiser changes, and refuses those that it cannot."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from .._batched.features import Name
from .._inputs.arrays import Array, as_int
from .._table.formats import FORMAT_OF_DTYPE
from .._table.table import Table

_OR_LEAVE_IT = "or leave it out with tables="


def _memory_of(table: Table | Array) -> Array:
    return table._live_rows().array if isinstance(table, Table) else table


def _format_of(table: Table | Array) -> str:
    if isinstance(table, Table):
        return table.format
    return FORMAT_OF_DTYPE.get(table.dtype.name, table.dtype.name)


def refuse_format(name: Name, format: str) -> None:
    if format not in FORMAT_OF_DTYPE.values():
        raise ValueError(
            f"table {name!r} is {format}, but only fp32, fp16 and bf16 can be trained; "
            f"give it as float32, {_OR_LEAVE_IT}"
        )


def _refuse_unless_trainable(name: Name, table: Table | Array) -> None:
    refuse_format(name, _format_of(table))
    memory = _memory_of(table)
    if not memory.flags.writeable:
        raise ValueError(
            f"table {name!r} is read-only; copy it, wrap it in pyembed.LiveTable, {_OR_LEAVE_IT}"
        )
    if not table.shape[1]:
        raise ValueError(f"table {name!r} has no columns; remove it, {_OR_LEAVE_IT}")
    if len(memory) > 1 and abs(memory.strides[0]) < memory[0].nbytes:
        raise ValueError(f"the rows of table {name!r} overlap each other; copy it, {_OR_LEAVE_IT}")


def _identity(table: Table | Array) -> tuple[Any, ...]:
    memory = _memory_of(table)
    return memory.ctypes.data, memory.strides[0], table.shape, _format_of(table)


def _bounds(memory: Array) -> tuple[int, int]:
    first = memory.ctypes.data
    last = first + (len(memory) - 1) * memory.strides[0]
    return min(first, last), max(first, last) + memory[:1].nbytes


def _overlapping(tables: Mapping[Name, Table | Array]) -> list[tuple[Name, Name]]:
    memories = {name: _memory_of(table) for name, table in tables.items()}
    bounds = {name: _bounds(each) for name, each in memories.items()}
    pairs, unfinished = list[tuple[Name, Name]](), list[Name]()
    for name in sorted(tables, key=bounds.__getitem__):
        unfinished = [other for other in unfinished if bounds[other][1] > bounds[name][0]]
        pairs += [(o, name) for o in unfinished if np.shares_memory(memories[o], memories[name])]
        unfinished.append(name)
    return pairs


def choose_names(names: list[Name], read: Set[Name], tables: Any) -> list[Name]:
    """Those of `names` that `tables` asks for, or else those that some feature reads."""
    if tables is None:
        return [name for name in names if name in read]
    known, chosen = set(names), set()
    for each in [tables] if isinstance(tables, str) or not np.iterable(tables) else tables:
        choice = each if isinstance(each, str) else as_int(each, "each entry of tables")
        if choice not in known and not (isinstance(choice, int) and 0 <= choice < len(names)):
            raise ValueError(f"tables asks for table {choice!r}; there are {names}")
        chosen.add(choice if choice in known else names[int(choice)])
    if not chosen:
        raise ValueError("tables is empty, so there is nothing to train")
    return [name for name in names if name in chosen]


def find_owners(
    tables: Mapping[Name, Table | Array], names: list[Name], read: Set[Name]
) -> dict[Name, Name]:
    """Takes each of `names` to the first that is the same table, and whose state it shares."""
    firsts: dict[tuple[Any, ...], Name] = {}
    owners = {}
    for name in names:
        _refuse_unless_trainable(name, table := tables[name])
        owners[name] = firsts.setdefault(_identity(table), name)
    in_use = {name: table for name, table in tables.items() if name in owners or name in read}
    for first, second in _overlapping(in_use):
        if owners.get(first) != owners.get(second):
            raise ValueError(
                f"tables {first!r} and {second!r} share memory, so training one would change the "
                "other; copy one, or give both features one table with feature_table_map"
            )
    return owners
