"""The interaction and the whole DLRM around it, against TorchRec with FBGEMM's fused tables."""

from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, Job, grid, suite, tensor

FEATURES, DENSE_FEATURES = 26, 13


def interact(rng: Any, batch: int, dim: int, backward: bool = False) -> Job:
    dense = rng.standard_normal((batch, dim), np.float32)
    pooled = rng.standard_normal((batch, FEATURES, dim), np.float32)
    gradient = rng.standard_normal((batch, dim + FEATURES * (FEATURES + 1) // 2), np.float32)

    def ours(pooled: Any) -> Any:
        result = pe.interact(dense, pooled)
        return pe.interact_backward(gradient, dense, pooled)[1] if backward else result

    def peer() -> Call:
        import torch
        from torchrec.models.dlrm import InteractionArch

        module, first, given = InteractionArch(FEATURES), tensor(dense), tensor(gradient)

        def call(pooled: Any) -> Any:
            with torch.set_grad_enabled(backward):
                result = module(first, pooled.requires_grad_(backward))
            return torch.autograd.grad(result, pooled, given)[0] if backward else result

        return call

    moved = (dense.nbytes + pooled.nbytes) * (3 if backward else 1) + gradient.nbytes
    return Job(ours, [pooled], items=batch, bytes_moved=moved, peer=peer)


def converted_dlrm(rng: Any, batch: int, method: str = "", autocast: bool = False) -> Job:
    """The scores of a batch and, with a `method` for the tables, a training step on it."""
    import torch
    import torchrec
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    from pyembed.torch import convert

    rows, dim, keys = 50_000, 64, [f"f{number}" for number in range(FEATURES)]
    step, count = bool(method), FEATURES * batch
    kind = torchrec.optim.RowWiseAdagrad if method == "rowwise_adagrad" else torch.optim.SGD
    # The rate is so small that the two sides agree however many steps each has taken.
    rate = 1e-9
    dense = tensor(rng.standard_normal((batch, DENSE_FEATURES), np.float32))
    labels = tensor(rng.integers(0, 2, (batch, 1)).astype(np.float32))
    lengths = torch.ones(count, dtype=torch.int64)  # as in Criteo's data

    def original() -> Any:
        torch.manual_seed(0)
        configs = [torchrec.EmbeddingBagConfig(rows, dim, name=k, feature_names=[k]) for k in keys]
        tables = FusedEmbeddingBagCollection(configs, kind, {"lr": rate})
        return DLRM(tables, DENSE_FEATURES, [256, 128, dim], [512, 256, 1]).train(step)

    def runner(model: Any) -> Call:
        mlps = [*model.dense_arch.parameters(), *model.over_arch.parameters()]
        optimizer, loss = torch.optim.SGD(mlps, rate), torch.nn.BCEWithLogitsLoss()

        def call(ids: Any) -> Any:
            features = torchrec.KeyedJaggedTensor(keys, ids, None, lengths)
            with torch.set_grad_enabled(step):
                with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                    scores = model(dense, features).float()
                if step:
                    loss(scores, labels).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            return scores.detach()

        return call

    return Job(
        runner(convert(original())),
        list(rng.integers(0, rows, (16, count), np.int64)),
        items=batch,
        bytes_moved=4 * dim * count * (3 if step else 1),
        peer=lambda: runner(original()),
        agree=lambda ours, theirs: np.allclose(ours, theirs, 0, 1e-2 if autocast else 1e-5),
        our_input=tensor,
    )


_INTERACT = "`interact`, with or without its backward pass"
_DLRM = "A converted DLRM, a request or a training step"

CASES = [
    *grid(interact, "short", _INTERACT, batch=500, dim=64),
    *grid(interact, "long", _INTERACT, batch=1024, dim=[16, 64, 128], backward=True),
    *grid(interact, "long", _INTERACT, batch=1024, dim=64, backward=True, threads=2),
    *grid(converted_dlrm, "long", _DLRM, batch=500),
    *grid(converted_dlrm, "long", _DLRM, batch=1024, method=["sgd", "rowwise_adagrad"]),
    *grid(converted_dlrm, "long", f"{_DLRM}, under autocast", batch=500, autocast=True),
    *grid(
        converted_dlrm, "long", f"{_DLRM}, under autocast", batch=1024, method="sgd", autocast=True
    ),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
