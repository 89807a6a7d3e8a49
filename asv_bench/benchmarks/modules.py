"""Converted torch modules, against the modules that they replace."""

from typing import Any

import numpy as np

from ._cases import Call, Job, grid, suite, tensor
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


def converted_collection(rng: Any, format: str, batch: int, length: int = 20) -> Job:
    """The embedding stage of a DLRM, from a KeyedJaggedTensor to a KeyedTensor."""
    import torch
    import torchrec
    from torchrec.inference.modules import quantize_embeddings

    from pyembed.torch import convert

    rows, dim, keys = 10_000, 64, [f"f{number}" for number in range(26)]
    configs = [torchrec.EmbeddingBagConfig(rows, dim, name=key) for key in keys]
    model = torch.nn.Sequential(torchrec.EmbeddingBagCollection(configs)).requires_grad_(False)
    theirs = (quantize_embeddings(model, torch.quint4x2, True) if format == "int4" else model)[0]
    lengths, count = torch.full((len(keys) * batch,), length), len(keys) * batch * length

    def stage(collection: Any) -> Call:
        # A KeyedJaggedTensor remembers its offsets, so each call needs a new one.
        return lambda ids: collection(torchrec.KeyedJaggedTensor(keys, ids, None, lengths)).values()

    return Job(
        stage(convert(theirs)),
        list(rng.integers(0, rows, (max(4, 64 // batch), count), np.int64)),
        items=count,
        bytes_moved=count * (dim // 2 + 4 if format == "int4" else 4 * dim)
        + 4 * dim * len(lengths),
        peer=lambda: stage(theirs),
        our_input=tensor,
    )


_COLLECTION = "A converted TorchRec collection of 26 tables"
_ONE_BAG = "A converted `nn.EmbeddingBag`, one bag"

CASES = [
    *grid(converted_bag, "short", _ONE_BAG, format=["fp32", "int4"], bags=1, length=8),
    *grid(converted_collection, "long", _COLLECTION, format=["fp32", "int4"], batch=[1, 512]),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
