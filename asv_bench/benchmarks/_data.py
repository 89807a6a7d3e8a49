"""Seeded tables and indices."""

import runpy
from pathlib import Path
from typing import Any

import numpy as np

import pyembed as pe

SIZES = {"cache": 400_000, "l3": 2_000_000, "ram": 600_000_000}
_BEYOND_CACHE = 200_000_000


def load_example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))


def row_bytes(format: str, dim: int, layout: str = "torch") -> int:
    return pe.quantize(np.zeros((1, dim)), format, layout=layout).nbytes


def make_table(rng: Any, format: str, rows: int, dim: int, layout: str = "torch") -> pe.Table:
    """A random block, repeated: `take` gives it the memory that `quantize` would."""
    block: pe.Table = pe.quantize(rng.standard_normal((1000, dim)), format, layout=layout)
    return block.take(np.resize(np.arange(1000, dtype=np.int16), rows))


def fresh_indices(
    rng: Any, rows: int, count: int, table_bytes: int, stride: int, skewed: bool, dtype: Any
) -> list[Any]:
    """So many batches that the cache has lost one's rows by the time it comes round again."""
    touched = count * max(stride, 64)
    batches = 2 + (_BEYOND_CACHE if table_bytes > 4_000_000 else 1_000_000) // touched
    shape = min(batches, 20_000), count
    if skewed:
        return list((rng.zipf(1.05, shape) % rows * 2654435761 % rows).astype(dtype))
    return list(rng.integers(0, rows, shape, dtype))
