"""Gather, in the shapes of PyTorch's operator benchmarks, and index_select."""

from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, Job, grid, suite, tensor


def _job(name: str, by_numpy: Any, source: Any, dim: int, index: Any) -> Job:
    ours = getattr(pe, name)

    def peer() -> Call:
        import torch

        op, values = getattr(torch, name), tensor(source)
        return lambda index: op(values, dim, index)

    return Job(
        lambda index: ours(source, dim, index),
        [index],
        items=source.size,
        bytes_moved=2 * source.nbytes + index.nbytes,
        peer=peer,
        numpy=lambda: lambda index: by_numpy(source, index, dim),
        agree=np.array_equal,
    )


def gather(rng: Any, m: int, n: int, dim: int) -> Job:
    index = rng.integers(0, (m, n)[dim], (m, n))
    return _job("gather", np.take_along_axis, rng.random((m, n), np.float32), dim, index)


def index_select(rng: Any, m: int, n: int, dim: int) -> Job:
    index = rng.integers(0, (m, n)[dim], (m, n)[dim])
    return _job("index_select", np.take, rng.random((m, n), np.float32), dim, index)


CASES = [
    *grid(gather, "short", m=256, n=512, dim=0),
    *grid(gather, "short", m=512, n=512, dim=1),
    *grid(gather, "long", m=[128, 1024], n=[128, 1024], dim=[0, 1]),
    *grid(gather, "long", m=1024, n=1024, dim=[0, 1], threads=2),
    *grid(index_select, "long", m=4096, n=64, dim=[0, 1]),
    *grid(index_select, "long", "`index_select`, a few columns", m=100_000, n=3, dim=1),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
