"""Updates to a LiveTable, and what its lock costs a lookup. No peer has such a table."""

from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Job, grid, suite


def _live_table(rng: Any, format: str, rows: int, dim: int) -> pe.LiveTable:
    some = pe.quantize(rng.standard_normal((1000, dim), np.float32), format)
    return pe.LiveTable(some.take(np.arange(rows) % 1000))


def live_update(rng: Any, format: str, rows: int, dim: int, changed: int) -> Job:
    table, values = _live_table(rng, format, rows, dim), rng.standard_normal((changed, dim), "f4")
    inputs = list(rng.integers(0, rows, (16, changed)))
    return Job(
        lambda ids: table.update(ids, values), inputs, items=changed, bytes_moved=values.nbytes
    )


def live_bag(rng: Any, format: str, dim: int, length: int) -> Job:
    table, ids = _live_table(rng, format, 1000, dim), rng.integers(0, 1000, (1, length))
    moved = length * table.packed.shape[1]
    return Job(lambda bag: pe.embedding_bag(bag, table), [ids], items=length, bytes_moved=moved)


_UPDATE = "`LiveTable.update`"

CASES = [
    *grid(live_update, "short", _UPDATE, format="int8", rows=2_000_000, dim=64, changed=20_000),
    *grid(live_update, "long", _UPDATE, format=["fp16", "int4"], rows=200_000, dim=128, changed=10),
    *grid(live_bag, "long", "One bag of a `LiveTable`", format="int8", dim=64, length=8),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
