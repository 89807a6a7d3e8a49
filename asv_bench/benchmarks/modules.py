"""Converted torch modules, against the modules that they replace."""

from functools import partial
from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, Job, grid, suite, tensor
from ._data import make_table
from ._peers import stepping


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


def converted_step(rng: Any, method: str, own: bool = False) -> Job:
    """Forward, backward and a step, against torch's sparse module and optimiser. With `own`, the
    converted module has pyembed's optimiser."""
    import torch

    from pyembed.torch import Optimizer, convert

    rows, dim, bags, length = 1_000_000, 64, 2048, 20
    weight = tensor(rng.random((rows, dim), np.float32))
    gradient = tensor(rng.standard_normal((bags, dim), np.float32))
    kind: Any = {"adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}[method]

    def original() -> Any:
        return torch.nn.EmbeddingBag.from_pretrained(weight.clone(), False, mode="sum", sparse=True)

    def stepper(module: Any, make: Any = kind) -> Call:
        # The rate is so small that the two sides agree however many steps each has taken.
        return stepping(module, gradient, make(module.parameters(), lr=1e-9))

    return Job(
        stepper(convert(original()), partial(Optimizer, method=method) if own else kind),
        list(rng.integers(0, rows, (16, bags, length), np.int64)),
        items=bags * length,
        bytes_moved=4 * dim * bags * length * (7 if method == "adam" else 5),
        peer=lambda: stepper(original()),
        our_input=tensor,
    )


def raw_id_bags(
    capacity: int, dim: int, interval: int | None, **admission: Any
) -> tuple[Any, Call]:
    """A module for raw ids, and its call on a matrix of bags. It is TorchRec's if it has the
    `interval` of steps at which that evicts."""
    import torch

    if interval is None:
        from pyembed.torch import EmbeddingBag

        module: Any = EmbeddingBag(pe.Collection(dim, capacity=capacity), mode="sum", **admission)
        return module, module

    import torchrec
    from torchrec.modules import mc_embedding_modules, mc_modules

    def normal(weight: Any) -> Any:
        return torch.nn.init.normal_(weight, std=0.01)

    configs = [torchrec.EmbeddingBagConfig(capacity, dim, "id", init_fn=normal)]
    tables, policy = (
        torchrec.EmbeddingBagCollection(configs),
        mc_modules.DistanceLFU_EvictionPolicy(),
    )
    tables.embedding_bags["id"].sparse = True
    remapper = mc_modules.MCHManagedCollisionModule(capacity, torch.device("cpu"), policy, interval)
    remappers = mc_modules.ManagedCollisionCollection({"id": remapper}, configs)
    module = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(tables, remappers)

    def call(ids: Any) -> Any:
        lengths = torch.full((len(ids),), ids.shape[1])
        return module(torchrec.KeyedJaggedTensor(["id"], ids.ravel(), None, lengths))[0].values()

    return module, call


def skewed_ids(rng: Any, shape: tuple[int, ...], distinct: int) -> Any:
    """63-bit hashes, whose frequencies fall as one over their rank."""
    ranks = (distinct ** rng.random(shape)).astype(np.uint64)
    return (ranks * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(1)).astype(np.int64)


def raw_id_step(rng: Any, capacity: int, interval: int, bags: int = 4096, length: int = 1) -> Job:
    """Admission, forward, backward and a step, against TorchRec's managed collisions with sparse
    gradients. Each side draws its own rows, so only the shapes are compared."""
    import torch

    from pyembed.torch import Optimizer

    dim = 64
    gradient = tensor(rng.standard_normal((bags, dim), np.float32))

    def stepper(interval: int | None, make: Any) -> Call:
        module, call = raw_id_bags(capacity, dim, interval)
        step = stepping(call, gradient, make(module.parameters(), lr=1e-3))
        for ids in inputs[::-1]:  # so that the table is full, and evicts
            step(tensor(ids))
        return step

    inputs = list(skewed_ids(rng, (capacity // 256, bags, length), 100 * capacity))
    return Job(
        stepper(None, partial(Optimizer, method="sgd")),
        inputs,
        items=bags * length,
        bytes_moved=4 * dim * bags * length * 5,
        peer=lambda: stepper(interval, torch.optim.SGD),
        agree=lambda ours, theirs: ours.shape == theirs.shape,
        our_input=tensor,
    )


_RAW_IDS = "Training on raw ids, against TorchRec's managed collisions"
_STEP = "Training a converted `nn.EmbeddingBag`"
_COLLECTION = "A converted TorchRec collection of 26 tables"
_ONE_BAG = "A converted `nn.EmbeddingBag`, one bag"

CASES = [
    *grid(converted_bag, "short", _ONE_BAG, format=["fp32", "int4"], bags=1, length=8),
    *grid(converted_collection, "long", _COLLECTION, format=["fp32", "int4"], batch=[1, 512]),
    *grid(converted_step, "long", _STEP, method=["adagrad", "adam"], own=True),
    *grid(converted_step, "long", _STEP, method="adagrad"),
    *grid(raw_id_step, "long", _RAW_IDS, capacity=[20_000, 100_000], interval=[1, 10]),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
