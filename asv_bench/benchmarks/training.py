"""Training: whole steps, forward and backward, and the sparse gradient of one lookup."""

import contextlib
import io
from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, Job, grid, suite, tensor, unchanged
from ._data import fresh_indices, load_example, make_table
from ._peers import stepping

RATE, EPS = 0.05, 1e-3


def _fbgemm_step(tables: list[Any], method: str, format: str, offsets: Any, grad: Any) -> Call:
    """At its fastest: without the separate pass that checks bounds."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_common as common
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    place = common.EmbeddingLocation.HOST, training.ComputeDevice.CPU
    module = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, *place) for table in tables],
        weights_precision=SparseType(format),
        optimizer=EmbOptimType[f"EXACT_{method.upper()}"],
        learning_rate=RATE,
        eps=EPS,
        stochastic_rounding=False,
        bounds_check_mode=common.BoundsCheckMode.NONE,
        device=torch.device("cpu"),
    )
    for weight, table in zip(module.split_embedding_weights(), tables, strict=True):
        weight.copy_(tensor(table))
    starts = tensor(offsets)
    return stepping(lambda ids: module(ids, starts), tensor(grad))


def _sparse_adam_step(table: Any, offsets: Any, grad: Any) -> Call:
    import torch

    module = torch.nn.EmbeddingBag.from_pretrained(
        tensor(table).clone(), freeze=False, mode="sum", sparse=True, include_last_offset=True
    )
    optimizer: Any = torch.optim.SparseAdam(module.parameters(), RATE, eps=EPS)
    starts = tensor(offsets)
    return stepping(lambda ids: module(ids, starts), tensor(grad), optimizer)


def training_step(
    rng: Any,
    method: str,
    format: str = "fp32",
    tables: int = 8,
    rows: int = 250_000,
    dim: int = 64,
    batch: int = 1024,
    length: int = 20,
    skewed: bool = False,
) -> Job:
    dtype = np.dtype(format.replace("fp", "float"))
    matrices = [make_table(rng, format, rows, dim).packed.view(dtype) for _ in range(tables)]
    lookup = pe.TableBatch(matrices)
    optimizer = pe.Optimizer(lookup, method, RATE, eps=EPS, stochastic_rounding=False)
    offsets, stride = np.arange(tables * batch + 1) * length, dim * dtype.itemsize
    grad, count = rng.standard_normal((batch, tables * dim), np.float32), int(offsets[-1])

    def ours(ids: Any) -> Any:
        pooled = lookup(ids, offsets)
        optimizer.step(grad, ids, offsets)
        return pooled

    def peer() -> Call:
        if method == "adam":  # which FBGEMM lacks on a CPU
            return _sparse_adam_step(matrices[0], offsets, grad)
        return _fbgemm_step(matrices, method, format, offsets, grad)

    def agree(mine: Any, theirs: Any) -> bool:
        tolerance = 1e-4 if format == "fp32" else 4e-3
        return bool(np.abs(mine - theirs).max() <= tolerance * np.abs(theirs).max())

    return Job(
        ours,
        fresh_indices(rng, rows, count, tables * rows * stride, stride, skewed, "int64"),
        items=count,
        bytes_moved=3 * count * stride + 2 * grad.nbytes,
        peer=peer,
        agree=agree,
    )


def embedding_bag_backward(
    rng: Any,
    rows: int,
    bags: int,
    length: int,
    dim: int = 64,
    dense: bool = False,
    last_offset: bool = False,
) -> Job:
    """The peer runs its backward alone, on a graph that it keeps. With `dense`, both sides give a
    matrix like the table; otherwise both give each distinct row once."""
    table, count = make_table(rng, "fp32", rows, dim).packed.view(np.float32), bags * length
    offsets = np.arange(bags + last_offset) * length
    grad = rng.standard_normal((bags, dim), np.float32)
    options: dict[str, Any] = {"mode": "sum", "include_last_offset": last_offset}

    def ours(ids: Any) -> Any:
        found, sums = pe.embedding_bag_backward(grad, ids, table, offsets, **options)
        if not dense:
            return sums
        whole = np.zeros_like(table)
        whole[found] = sums
        return whole

    def forward(ids: Any) -> tuple[Any, Any]:
        import torch

        weight = tensor(table).requires_grad_()
        with torch.enable_grad():
            arguments = tensor(ids), weight, tensor(offsets)
            return torch.nn.functional.embedding_bag(
                *arguments, sparse=not dense, **options
            ), weight

    def peer() -> Call:
        import torch

        gradient = tensor(grad)

        def backward(graph: tuple[Any, Any]) -> Any:
            (found,) = torch.autograd.grad(*graph, gradient, retain_graph=True)
            return found if dense else found.coalesce().values()

        return backward

    return Job(
        ours,
        list(rng.integers(0, rows, (8, count))),
        items=count,
        bytes_moved=2 * count * dim * 4,
        peer=peer,
        peer_input=forward,
    )


def train_recommender(rng: Any, purchases: int, sparse: bool = False) -> Job:
    """examples/train_recommender.py, beside the same model and batches in torch."""
    example = load_example("train_recommender.py")
    *_, users, items, bags = example["number_purchases"](
        example["invent_purchases"](rng, purchases)
    )

    def ours(seed: int) -> Any:
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
            return example["train"](np.random.default_rng(seed), users, items, bags)[0]

    def in_torch(seed: int) -> Any:
        import torch
        from torch.nn.functional import embedding, embedding_bag

        rng = np.random.default_rng(seed)
        tables = [example["initial_table"](rng, ids.max() + 1) for ids in (users, bags)]
        weights = [tensor(table).requires_grad_() for table in tables]
        optimizer: Any = torch.optim.Adagrad(weights, example["RATE"], eps=1e-8)
        for buyers, candidates in example["batches"](rng, users, items):
            with torch.enable_grad():
                queries = embedding(tensor(buyers), weights[0], sparse=sparse)
                offers = embedding_bag(
                    tensor(bags.take(candidates, axis=0)), weights[1], mode="sum", sparse=sparse
                )
                scores = (offers.view(len(buyers), -1, example["DIM"]) * queries[:, None]).sum(2)
                loss: Any = -scores.log_softmax(1)[:, 0].sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return tables[0]

    rows = example["EPOCHS"] * purchases * (1 + (1 + example["NEGATIVES"]) * bags.shape[1])
    return Job(
        ours,
        [0],
        items=rows,
        bytes_moved=5 * 4 * example["DIM"] * rows,
        peer=lambda: in_torch,
        # Adagrad's first step on a value magnifies any difference in rounding.
        agree=lambda mine, theirs: bool(
            np.linalg.norm(mine - theirs) < 0.05 * np.linalg.norm(mine)
        ),
        peer_input=unchanged,
    )


_TOWERS = "Training the example's two towers"
_FP32, _ROWWISE = "A training step, fp32", "rowwise_adagrad"

CASES = [
    *grid(training_step, "short", _FP32, method=_ROWWISE),
    *grid(training_step, "long", _FP32, method=["sgd", "adagrad"]),
    *grid(training_step, "long", _FP32, method=_ROWWISE, skewed=True),
    *grid(training_step, "long", _FP32, method=_ROWWISE, dim=[36, 128]),
    *grid(training_step, "long", _FP32, method=_ROWWISE, tables=26, dim=16, batch=4096, length=1),
    *grid(training_step, "long", _FP32, method=_ROWWISE, threads=2),
    *grid(training_step, "long", "A training step, fp16", method=_ROWWISE, format="fp16"),
    *grid(training_step, "long", "A step of sparse Adam", method="adam", tables=1, rows=1_000_000),
    *grid(train_recommender, "long", _TOWERS, purchases=10_000, sparse=[False, True]),
    *grid(
        embedding_bag_backward, "short", "Backward, 2,048 bags", rows=100_000, bags=2048, length=20
    ),
    *grid(
        embedding_bag_backward,
        "long",
        "Backward, one bag",
        rows=[10, 120, 1000, 2300],
        bags=1,
        length=[8, 16, 64],
        dense=[False, True],
        last_offset=[False, True],
    ),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
