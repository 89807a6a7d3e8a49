"""Table-batched lookups. The defaults are those of FBGEMM's nbit_cpu benchmark."""

from typing import Any

import numpy as np

import pyembed as pe

from . import _peers
from ._cases import Job, grid, suite
from ._data import fresh_indices, make_table


def table_batch(
    rng: Any,
    format: str,
    pooling: str = "sum",
    tables: int = 32,
    dim: int = 128,
    batch: int = 512,
    length: int = 20,
    dtype: str = "float16",
    skewed: bool = False,
    remapped: bool = False,
) -> Job:
    rows, count = 100_000, tables * batch * length
    stored = [make_table(rng, format, rows, dim, "tbe") for _ in range(tables)]
    stride = stored[0].packed.shape[1]
    remappings = [rng.permutation(rows).astype(np.int32) for _ in stored] if remapped else None
    lookup = pe.TableBatch(stored, pooling=pooling, dtype=dtype, index_remapping=remappings)
    offsets = np.arange(tables * batch + 1, dtype=np.int32) * length
    results = count if pooling == "none" else tables * batch
    return Job(
        lambda ids: lookup(ids, offsets),
        fresh_indices(rng, rows, count, tables * rows * stride, stride, skewed, "int32"),
        items=count,
        bytes_moved=count * stride + results * dim * np.dtype(dtype).itemsize,
        peer=lambda: _peers.table_batch(stored, offsets, pooling, dtype, remappings),
    )


_POOLED, _UNPOOLED = "32 tables, pooled", "32 tables, unpooled"

CASES = [
    *grid(table_batch, "short", _POOLED, format="int4", pooling="sum"),
    *grid(table_batch, "long", _POOLED, format="int4", pooling="mean"),
    *grid(table_batch, "long", _POOLED, format=["int2", "int8", "fp16"]),
    *grid(table_batch, "long", _POOLED, format="int4", skewed=True),
    *grid(table_batch, "long", _POOLED, format="int4", remapped=True),
    *grid(table_batch, "long", _POOLED, format="int4", length=[1, 2]),
    *grid(table_batch, "long", _POOLED, format="int4", pooling="sum", threads=2),
    *grid(table_batch, "long", f"{_POOLED}, fp8", format="fp8"),
    *grid(table_batch, "short", _UNPOOLED, format="int4", pooling="none"),
    *grid(table_batch, "long", _UNPOOLED, format="int4", pooling="none", threads=2),
    *grid(
        table_batch,
        "short",
        "26 tables, one sample",
        format="int4",
        tables=26,
        dim=64,
        batch=1,
        length=1,
    ),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
