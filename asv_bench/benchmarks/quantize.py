"""The quantisers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import pyembed as pe

from ._cases import Call, Job, grid, suite
from ._peers import quantized_op


def relative_error(table: pe.Table, matrix: Any) -> float:
    return float(np.linalg.norm(table.dequantize() - matrix) / np.linalg.norm(matrix))


def quantize(rng: Any, format: str, rows: int, dim: int, method: str = "minmax") -> Job:
    matrix = rng.standard_normal((rows, dim), np.float32)

    def ours(values: NDArray[Any]) -> Any:
        return pe.quantize(values, format, method=method).packed

    def peer() -> Call:
        op, search = quantized_op(format, "prepack"), (True, 200, 0.16) if method == "mse" else ()
        return lambda values: op(values, *search)

    def no_worse(*packed: Any) -> bool:
        ours, theirs = (relative_error(pe.Table.from_packed(p, format), matrix) for p in packed)
        return ours <= theirs

    return Job(
        ours,
        [matrix],
        items=rows,
        bytes_moved=matrix.nbytes + pe.quantize(matrix, format).nbytes,
        peer=peer,
        agree=no_worse if method == "mse" else np.array_equal,
    )


def to_halves(rng: Any, rows: int, dim: int) -> Job:
    return Job(
        lambda values: pe.quantize(values, "fp16").packed.view(np.float16),
        [rng.standard_normal((rows, dim), np.float32)],
        items=rows,
        bytes_moved=6 * rows * dim,
        peer=lambda: lambda values: values.half(),
        agree=np.array_equal,
    )


def from_halves(rng: Any, rows: int, dim: int) -> Job:
    return Job(
        lambda table: table.dequantize(),
        [rng.standard_normal((rows, dim)).astype(np.float16)],
        items=rows,
        bytes_moved=6 * rows * dim,
        peer=lambda: lambda values: values.float(),
        agree=np.array_equal,
        our_input=lambda values: pe.Table.from_packed(values.view(np.uint8), "fp16"),
    )


_MINMAX, _MSE = "`quantize`", "`quantize`, mse"

CASES = [
    *grid(quantize, "short", _MINMAX, format=["int8", "int4"], rows=200_000, dim=128),
    *grid(quantize, "long", _MINMAX, format=["int4", "int2"], rows=50_000, dim=[32, 384]),
    *grid(quantize, "long", _MINMAX, format="int8", rows=50_000, dim=384),
    *grid(quantize, "long", _MINMAX, format="int4", rows=200_000, dim=128, method="auto"),
    *grid(quantize, "long", "`quantize`, int8 rows of 32", format="int8", rows=50_000, dim=32),
    *grid(quantize, "long", "`quantize`, four rows", format="int8", rows=4, dim=64),
    *grid(quantize, "short", _MSE, format="int4", rows=2000, dim=128, method="mse"),
    *grid(quantize, "long", _MSE, format="int2", rows=2000, dim=384, method="mse", threads=[1, 2]),
    *grid(to_halves, "long", "`quantize`, fp16", rows=20_000, dim=[8, 128]),
    *grid(from_halves, "long", "`dequantize`, fp16", rows=20_000, dim=[8, 128]),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
