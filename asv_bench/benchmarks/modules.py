"""Converted torch modules, against the float modules that they replace."""

from typing import Any

import numpy as np

from ._cases import Job, grid, suite, tensor
from ._data import make_table


def converted_bag(rng: Any, format: str, bags: int, length: int) -> Job:
    import torch

    from pyembed.torch import convert

    rows, dim = 1500, 64
    # Values that the format holds to rounding, so that both sides agree.
    weight = tensor(make_table(rng, format, rows, dim).dequantize())

    def original() -> Any:
        return torch.nn.EmbeddingBag.from_pretrained(weight, mode="sum").eval()

    return Job(
        convert(original(), None if format == "fp32" else format),
        list(rng.integers(0, rows, (64, bags, length), np.int64)),
        items=bags * length,
        bytes_moved=4 * dim * bags * (length + 1),
        peer=original,
        our_input=tensor,
    )


_ONE_BAG = "A converted `nn.EmbeddingBag`, one bag"

CASES = grid(converted_bag, "short", _ONE_BAG, format=["fp32", "int4"], bags=1, length=8)
Short = suite("Short", CASES, "short")
