"""Lookups in one table."""

import functools
from typing import Any

import numpy as np

import pyembed as pe

from . import _peers
from ._cases import Call, Job, grid, suite, tensor
from ._data import SIZES, fresh_indices, make_table, row_bytes


@functools.lru_cache(1)  # neighbouring cases share a table, which may take a second to make
def _weight(format: str, rows: int | str, dim: int) -> tuple[Any, Any]:
    """As users would pass it, and its bytes."""
    count = SIZES[rows] // row_bytes(format, dim) if isinstance(rows, str) else rows
    table = make_table(np.random.default_rng(1), format, count, dim)
    floats = {"fp32": np.float32, "fp16": np.float16}
    return table.packed.view(floats[format]) if format in floats else table, table.packed


def _rows_by_numpy(table: Any, ids: Any) -> Any:
    if not isinstance(table, pe.Table):
        return table[ids].astype(np.float32, copy=False)
    rows, bits = table.packed[ids], int(table.format[3:])
    params = rows[:, -8:].view(np.float32) if bits == 8 else rows[:, -4:].view(np.float16)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes = (rows[:, :, None] >> shifts & (2**bits - 1)).reshape(len(ids), -1)
    return codes[:, : table.shape[1]] * params[:, :1].astype(np.float32) + params[:, 1:]


def embedding_bag(
    rng: Any,
    format: str,
    dim: int,
    rows: int | str,
    bags: int = 2048,
    length: int = 40,
    mode: str = "sum",
    weighted: bool = False,
    padded: bool = False,
    skewed: bool = False,
    index: str = "int64",
) -> Job:
    """Bags vary from 1 to twice `length`, unless there is only one."""
    table, packed = _weight(format, rows, dim)
    lengths = rng.integers(1, max(2 * length, 2), bags) if bags > 1 else np.array([length])
    offsets = pe.lengths_to_offsets(lengths, dtype=index)
    count, padding = int(offsets[-1]), 0 if padded else None
    weights = rng.random(count, np.float32) if weighted else None

    def ours(ids: Any) -> Any:
        return pe.embedding_bag(
            ids,
            table,
            offsets,
            mode=mode,
            per_sample_weights=weights,
            include_last_offset=True,
            padding_idx=padding,
        )

    def by_numpy(ids: Any) -> Any:
        values = _rows_by_numpy(table, ids)
        if weights is not None:
            values *= weights[:, None]
        if padded:
            values[ids == padding] = 0
        pooled = (np.maximum if mode == "max" else np.add).reduceat(values, offsets[:-1])
        return pooled / lengths[:, None] if mode == "mean" else pooled

    return Job(
        ours,
        fresh_indices(rng, len(packed), count, packed.nbytes, packed.shape[1], skewed, index),
        items=count,
        bytes_moved=count * packed.shape[1] + bags * dim * 4,
        peer=lambda: _peers.embedding_bag(table, offsets, weights, mode, padding),
        numpy=lambda: by_numpy,
        fetched_rows=packed if packed.nbytes > 50_000_000 else None,
    )


def embedding(rng: Any, format: str, dim: int, rows: int | str, count: int) -> Job:
    table, packed = _weight(format, rows, dim)

    def peer() -> Call:
        from torch.nn import functional

        if isinstance(table, pe.Table):
            return _peers.embedding_bag(table, np.arange(count + 1), None, "sum", None)
        values = tensor(table)
        return lambda ids: functional.embedding(ids, values)

    return Job(
        lambda ids: pe.embedding(ids, table),
        fresh_indices(rng, len(packed), count, packed.nbytes, packed.shape[1], False, "int64"),
        items=count,
        bytes_moved=count * (packed.shape[1] + dim * 4),
        peer=peer,
        numpy=lambda: lambda ids: _rows_by_numpy(table, ids),
    )


def between_torch_ops(rng: Any, bags: int) -> Job:
    """Each side takes turns with a matrix product of torch's, whose workers go on spinning."""
    import torch

    job, matrix = embedding_bag(rng, "int4", 128, "cache", bags), torch.ones(512, 512)
    ours, theirs = job.ours, job.peer
    assert theirs

    def after_a_product(call: Call) -> Call:
        return lambda ids: (matrix @ matrix, call(ids))[1]

    job.ours, job.peer, job.numpy = after_a_product(ours), lambda: after_a_product(theirs()), None
    return job


_FBGEMM_NBIT: dict[str, Any] = {
    "format": ["int4", "int2"],
    "dim": [32, 36, 64, 72, 128, 256, 576],
    "rows": 4_000_000,
    "bags": 10,
    "length": 100,
    "weighted": [False, True],
    "index": ["int32", "int64"],
}
_TORCH_TABLES: dict[str, Any] = {"format": "fp32", "dim": 64, "rows": [10, 120, 1000, 2300]}
_TORCH_COUNTS = [8, 16, 64]
_FLOATS_IN_CACHE: dict[str, Any] = {"format": "fp32", "dim": 64, "rows": "cache"}
_SHORT_BAGS: dict[str, Any] = {"bags": 40_000, "length": [1, 2]}

_short, _long = (functools.partial(grid, embedding_bag, tag) for tag in ("short", "long"))
_NARROW, _WIDE = "Bags in RAM, 4- and 2-bit rows", "Bags in RAM, 8-bit and float rows"
_INT4, _INT8 = "Bags in cache, 4-bit rows", "Bags in cache, 8-bit rows"

CASES = [
    *_short(_NARROW, format="int4", dim=[32, 128], rows="ram"),
    *_short(_NARROW, format="int2", dim=128, rows="ram"),
    *_short(_NARROW, format="int4", dim=128, rows="ram", skewed=True),
    *_long(_NARROW, format="int4", dim=128, rows="ram", bags=8192, threads=[1, 2]),
    *_short(_WIDE, format=["int8", "fp16", "fp32"], dim=64, rows="ram"),
    *_long(_WIDE, format=["int8", "fp32"], dim=128, rows="ram", skewed=[False, True]),
    *_long("Ten bags in RAM, FBGEMM's 4- and 2-bit shapes", **_FBGEMM_NBIT),
    *_long("Bags in a 2 MB table, 4- and 8-bit rows", format=["int4", "int8"], dim=64, rows="l3"),
    *_long("Bags in a 2 MB table, float rows", format=["fp16", "fp32"], dim=64, rows="l3"),
    *_short(_INT4, format="int4", dim=72, rows="cache", weighted=True),
    *_long(_INT4, format="int4", dim=[36, 576], rows="cache", weighted=True),
    *_long(_INT4, format="int4", dim=128, rows="cache", bags=8192, threads=[1, 2]),
    *grid(between_torch_ops, "long", "Bags between torch's matrix products", bags=8192, threads=2),
    *_short(_INT8, format="int8", dim=72, rows="cache", weighted=True),
    *_long(_INT8, format="int8", dim=[36, 576], rows="cache", weighted=True),
    *_long("Bags in cache, fp32, mean", **_FLOATS_IN_CACHE, mode="mean"),
    *_short("Bags in cache, fp32, max", **_FLOATS_IN_CACHE, mode="max"),
    *_long("Bags in cache, fp32, `padding_idx`", **_FLOATS_IN_CACHE, padded=True),
    *_short("Bags of 1 in RAM, int4", format="int4", dim=64, rows="ram", bags=50_000, length=1),
    *_long("Bags of 1 or 2 in RAM", format=["int8", "fp32"], dim=64, rows="ram", **_SHORT_BAGS),
    *_long("Bags of 1 or 2 in cache", format=["int8", "fp32"], dim=64, rows="cache", **_SHORT_BAGS),
    *_short("One bag", **_FLOATS_IN_CACHE, bags=1, length=8),
    *_long("One bag", **_TORCH_TABLES, bags=1, length=_TORCH_COUNTS),
    *grid(embedding, "long", "Unpooled, up to 64 rows", **_TORCH_TABLES, count=_TORCH_COUNTS),
    *grid(
        embedding,
        "short",
        "Unpooled, 20,000 int4 rows in RAM",
        format="int4",
        dim=128,
        rows="ram",
        count=20_000,
    ),
    *grid(
        embedding,
        "long",
        "Unpooled narrow rows",
        format=["fp32", "int8"],
        dim=4,
        rows="cache",
        count=20_000,
    ),
    *_long("Bags of very wide rows", format="fp32", dim=[768, 4096], rows=10_000, bags=256),
    *_long("Bags in a 2 MB table, narrow rows", format="fp32", dim=16, rows="l3"),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
