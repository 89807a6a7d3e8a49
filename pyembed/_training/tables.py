"""Chooses the tables that an optimiser changes, and refuses those that it cannot."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, TypeGuard

import numpy as np

from .._batched.features import Name
from .._inputs.arrays import Array, as_int
from .._inputs.tensors import is_tensor
from .._store.collection import Collection
from .._store.live import LiveTable
from .._table.formats import FORMAT_OF_DTYPE
from .._table.table import AnyTable

_Span = tuple[int, int, Name]  # from, up to, and whose
_OR_LEAVE_IT = "or leave it out with tables="


def is_live(table: object) -> TypeGuard[LiveTable | Collection]:
    return isinstance(table, LiveTable | Collection)


def _memory_of(table: AnyTable | Array) -> Array:
    """A live table has none that anything else could share."""
    if isinstance(table, AnyTable) and table._changes:
        nothing = np.empty((0, 1))
        nothing.flags.writeable = is_live(table)  # and not a slice of one
        return nothing
    return table._live_rows().array if isinstance(table, AnyTable) else table


def _format_of(table: AnyTable | Array) -> str:
    if isinstance(table, AnyTable):
        return table.format
    return FORMAT_OF_DTYPE.get(table.dtype.name, table.dtype.name)


def refuse_format(name: Name, format: str) -> None:
    if format not in FORMAT_OF_DTYPE.values():
        raise ValueError(
            f"table {name!r} is {format}, but only fp32, fp16 and bf16 can be trained; "
            f"give it as float32, {_OR_LEAVE_IT}"
        )


def _refuse_unless_trainable(name: Name, table: AnyTable | Array) -> None:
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


def _identity(table: AnyTable | Array) -> tuple[Any, ...]:
    if is_live(table):
        return (id(table),)
    memory = _memory_of(table)
    return memory.ctypes.data, memory.strides[0], table.shape, _format_of(table)


def _bounds(memory: Array) -> tuple[int, int]:
    first = memory.ctypes.data
    last = first + (len(memory) - 1) * memory.strides[0]
    return min(first, last), max(first, last) + memory[:1].nbytes


def _clusters(spans: Iterable[_Span]) -> Iterator[list[Name]]:
    """Spans in different clusters do not meet. One that meets no other is left out."""
    cluster, reach = list[Name](), 0
    for low, high, name in [*sorted(spans, key=lambda span: span[0]), (math.inf, 0, "")]:
        if low >= reach:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(name)
        reach = max(reach, high)


def _columns(memories: Mapping[Name, Array]) -> Iterator[_Span]:
    """Where each table's rows lie within a stride that they all share."""
    period = math.gcd(*(each.strides[0] for each in memories.values() if len(each) > 1)) or 1
    for name, memory in memories.items():
        start = memory.ctypes.data % period
        yield start, (end := start + memory[:1].nbytes), name
        if end > period:
            yield 0, end - period, name


def _neighbours(tables: Mapping[Name, AnyTable | Array]) -> Iterator[dict[Name, Array]]:
    """Groups that may share memory. Column slices of one matrix span the same addresses."""
    memories = {name: _memory_of(table) for name, table in tables.items()}
    for near in _clusters((*_bounds(each), name) for name, each in memories.items() if each.size):
        for names in _clusters(_columns({name: memories[name] for name in near})):
            yield {name: memories[name] for name in names}


def tensors_under(tables: Iterable[AnyTable | Array]) -> list[Any]:
    """The torch tensors whose memory these tables view."""
    tensors = []
    for table in tables:
        base: Any = _memory_of(table)
        while isinstance(base, np.ndarray):
            base = base.base
        if is_tensor(base):
            tensors.append(base)
    return tensors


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
    tables: Mapping[Name, AnyTable | Array], names: list[Name], read: Set[Name]
) -> dict[Name, Name]:
    """Takes each of `names` to the first that is the same table, and whose state it shares."""
    firsts: dict[tuple[Any, ...], Name] = {}
    owners = {}
    for name in names:
        _refuse_unless_trainable(name, table := tables[name])
        owners[name] = firsts.setdefault(_identity(table), name)
    distinct = {  # a table that goes by many names is compared once
        (_identity(table), owners.get(name)): name
        for name, table in reversed(list(tables.items()))
        if name in owners or name in read
    }
    for group in _neighbours({name: tables[name] for name in reversed(distinct.values())}):
        for first, second in itertools.combinations(group, 2):
            is_trained = first in owners or second in owners
            if is_trained and np.shares_memory(group[first], group[second]):
                raise ValueError(
                    f"tables {first!r} and {second!r} share memory, so training one would change "
                    "the other; copy one, or give both features one table with feature_table_map"
                )
    return owners
