"""Updates to a LiveTable. The peer writes into its packed rows with no regard for readers."""

from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, Job, grid, suite, tensor
from ._peers import quantized_op


def live_update(rng: Any, format: str, rows: int, dim: int, changed: int) -> Job:
    some = pe.quantize(rng.standard_normal((1000, dim), np.float32), format)
    source = some.take(np.arange(rows) % 1000)
    table, values = pe.LiveTable(source), rng.standard_normal((changed, dim), np.float32)

    def ours(numbers: Any) -> Any:
        table.update(numbers, values)
        return table.take(numbers[:1]).packed[0]

    def peer() -> Call:
        encode, packed = quantized_op(format, "prepack"), tensor(source.packed)
        return lambda numbers: packed.index_copy_(0, numbers, encode(tensor(values)))[numbers[0]]

    return Job(
        ours,
        [rng.choice(rows, changed, replace=False) for _ in range(8)],
        items=changed,
        bytes_moved=values.nbytes,
        peer=peer,
        agree=np.array_equal,
    )


_UPDATE = "`LiveTable.update`"

CASES = [
    *grid(live_update, "short", _UPDATE, format="int8", rows=2_000_000, dim=64, changed=20_000),
    *grid(live_update, "long", _UPDATE, format="int4", rows=200_000, dim=128, changed=2000),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
