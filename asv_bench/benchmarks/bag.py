"""Lookups in one table."""

from typing import Any

import numpy as np

import pyembed as pe

from . import _peers
from ._cases import Call, Job, grid, suite
from ._data import SIZES, fresh_indices, make_table, row_bytes


def _weight(rng: Any, format: str, rows: int | str, dim: int) -> tuple[Any, Any]:
    """As users would pass it, and its bytes."""
    count = SIZES[rows] // row_bytes(format, dim) if isinstance(rows, str) else rows
    table = make_table(rng, format, count, dim)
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
    table, packed = _weight(rng, format, rows, dim)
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
    table, packed = _weight(rng, format, rows, dim)

    def peer() -> Call:
        from torch.nn import functional

        if isinstance(table, pe.Table):
            return _peers.embedding_bag(table, np.arange(count + 1), None, "sum", None)
        values = _peers.tensor(table)
        return lambda ids: functional.embedding(ids, values)

    return Job(
        lambda ids: pe.embedding(ids, table),
        fresh_indices(rng, len(packed), count, packed.nbytes, packed.shape[1], False, "int64"),
        items=count,
        bytes_moved=count * (packed.shape[1] + dim * 4),
        peer=peer,
        numpy=lambda: lambda ids: _rows_by_numpy(table, ids),
    )


_FBGEMM_NBIT: dict[str, Any] = {
    "format": ["int4", "int2"],
    "dim": [32, 36, 64, 72, 128, 256, 576],
    "rows": 4_000_000,
    "bags": 10,
    "length": 100,
    "weighted": [False, True],
    "index": ["int32", "int64"],
}
_TORCH_ROWS, _TORCH_COUNTS = [10, 120, 1000, 2300], [8, 16, 64]

CASES = [
    *grid(embedding_bag, "short", format="int4", dim=[32, 128], rows="ram"),
    *grid(embedding_bag, "short", format="int2", dim=128, rows="ram"),
    *grid(embedding_bag, "short", format=["int8", "fp16", "fp32"], dim=64, rows="ram"),
    *grid(embedding_bag, "short", format="int4", dim=128, rows="ram", skewed=True),
    *grid(embedding_bag, "short", format="int4", dim=64, rows="ram", bags=50_000, length=1),
    *grid(embedding_bag, "short", format=["int4", "int8"], dim=72, rows="cache", weighted=True),
    *grid(embedding_bag, "short", format="fp32", dim=64, rows="cache", mode="max"),
    *grid(embedding_bag, "short", format="fp32", dim=64, rows="cache", bags=1, length=8),
    *grid(embedding, "short", format="int4", dim=128, rows="ram", count=20_000),
    *grid(embedding_bag, "long", **_FBGEMM_NBIT),
    *grid(
        embedding_bag, "long", format="fp32", dim=64, rows=_TORCH_ROWS, bags=1, length=_TORCH_COUNTS
    ),
    *grid(embedding, "long", format="fp32", dim=64, rows=_TORCH_ROWS, count=_TORCH_COUNTS),
    *grid(
        embedding_bag, "long", format=["int4", "int8"], dim=[36, 576], rows="cache", weighted=True
    ),
    *grid(
        embedding_bag,
        "long",
        format=["int8", "fp32"],
        dim=64,
        rows=["cache", "ram"],
        bags=40_000,
        length=[1, 2],
    ),
    *grid(embedding_bag, "long", format=["int4", "int8", "fp16", "fp32"], dim=64, rows="l3"),
    *grid(embedding_bag, "long", format="fp32", dim=64, rows="cache", mode="mean"),
    *grid(embedding_bag, "long", format="fp32", dim=64, rows="cache", padded=True),
    *grid(
        embedding_bag, "long", format=["int8", "fp32"], dim=128, rows="ram", skewed=[False, True]
    ),
    *grid(
        embedding_bag,
        "long",
        format="int4",
        dim=128,
        rows=["cache", "ram"],
        bags=8192,
        threads=[1, 2],
    ),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
