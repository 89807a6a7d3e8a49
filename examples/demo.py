"""Quantise a generated table, pool skewed bags from it and race NumPy."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import pyembed as pe

ROWS, DIM, BAGS = 1_000_000, 64, 4096
rng = np.random.default_rng(0)
matrix = rng.standard_normal((ROWS, DIM), np.float32)
table = pe.quantize(matrix, "int4")
offsets = pe.lengths_to_offsets(rng.integers(1, 80, BAGS))


def draw_ids() -> Any:
    """A few rows are popular and most are rare, as in real traffic."""
    return rng.zipf(1.05, offsets[-1]) % ROWS * 2654435761 % ROWS


def with_pyembed(ids: Any) -> Any:
    return pe.embedding_bag(ids, table, offsets, mode="sum", include_last_offset=True)


def with_numpy(ids: Any, values: Any = matrix) -> Any:
    return np.add.reduceat(values[ids], offsets[:-1])  # right only because no bag is empty


def milliseconds(pool: Callable[[Any], Any]) -> float:
    times = []
    for _ in range(9):
        ids = draw_ids()
        start = time.perf_counter()
        pool(ids)
        times.append(time.perf_counter() - start)
    return float(np.median(times)) * 1e3


sample = draw_ids()
np.testing.assert_allclose(with_pyembed(sample), with_numpy(sample, table.dequantize()), atol=1e-3)
ours, theirs = milliseconds(with_pyembed), milliseconds(with_numpy)
print(f"ISA:      {pe.get_isa()}, up to {pe.get_num_threads()} threads")
print(f"Check:    {BAGS} bags of {offsets[-1]} rows in all match NumPy on the dequantised table")
print(
    f"Memory:   {matrix.nbytes / 1e6:.0f} MB as float32, {table.nbytes / 1e6:.0f} MB as int4; "
    f"{1 - table.nbytes / matrix.nbytes:.0%} saved"
)
print(f"Speed-up: {theirs / ours:.0f}x ({ours:.2f} ms; NumPy on float32 takes {theirs:.1f} ms)")
