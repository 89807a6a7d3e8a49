"""The frame in which rows become codes. `src/graph/job.h` says how it is used."""

from typing import NamedTuple

import numpy as np

from .._inputs.arrays import Array
from .._kernels.graph import MAX_RECORD_BYTES, TERMS_BYTES

MAX_WIDTH = 2 * (MAX_RECORD_BYTES - TERMS_BYTES)
_LINE = 64
_SLACKS, _MOST_EXTRA_SLACK = {"dot": 1.05, "cosine": 1.05, "l2": 1.1}, 0.15
_OUTLIER = 8  # times the median length; longer rows do not move the centre


class Frame(NamedTuple):
    metric: str
    dim: int
    factor: float
    centre: float
    usual_bias: float
    slack: float
    axis: Array
    signs: Array

    @property
    def record_bytes(self) -> int:
        return len(self.signs) + TERMS_BYTES


def scrambled(numbers: Array) -> Array:
    """A hash of each number, which stands in for chance."""
    mixed = (numbers.astype(np.uint32) + np.uint32(1)) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ mixed >> np.uint32(15)) * np.uint32(0x85EBCA6B)
    result: Array = mixed ^ mixed >> np.uint32(13)
    return result


def fit_frame(metric: str, rows: Array, biases: Array | None) -> Frame:
    """From a sample of the rows. Codes fill whole cache lines, since more columns err less."""
    dim = rows.shape[1]
    half = -(-((dim + 1) // 2 + TERMS_BYTES) // _LINE) * _LINE - TERMS_BYTES
    rows = rows[np.isfinite(rows).all(axis=1) & rows.any(axis=1)].astype(np.float64)
    lengths = np.linalg.norm(rows, axis=1)
    usual = float(np.median(lengths)) if len(rows) else 1.0
    if metric == "cosine":
        rows, usual = rows / lengths[:, None], 1.0
    else:
        rows = rows[lengths <= _OUTLIER * usual] / usual
    mean = rows.sum(axis=0) / max(len(rows), 1)
    centre = float(np.sqrt(np.square(mean).sum()))
    axis = np.zeros(2 * half, np.float32)
    axis[:dim] = mean / (centre or 1)
    finite = np.empty(0) if biases is None else biases[np.isfinite(biases)].astype(np.float64)
    usual_bias = float(np.median(finite)) if len(finite) else 0.0
    signs = scrambled(scrambled(np.arange(half)))
    # Where lengths differ, edges to long rows are worth keeping even at similar angles.
    spread = float(np.log(lengths).std()) if metric == "dot" and len(lengths) else 0.0
    slack = _SLACKS[metric] + min(spread, _MOST_EXTRA_SLACK)
    return Frame(metric, dim, 1 / usual, centre, usual_bias, slack, axis, signs)
