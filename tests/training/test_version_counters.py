"""torch must learn of a write to a tensor that a graph has saved."""

import numpy as np
import pytest
import torch

import pyembed as pe

pytestmark = pytest.mark.slow


def over_bytes(weight):
    return pe.Table.from_packed(weight.detach().view(torch.uint8), "fp32")[1:]


@pytest.mark.parametrize(
    ("dtype", "view"),
    [
        (torch.float32, lambda weight: weight),
        (torch.bfloat16, lambda weight: weight),
        (torch.float16, lambda weight: weight.detach().numpy()[:, :2]),
        (torch.float32, over_bytes),
    ],
)
def test_a_step_moves_the_counter_of_what_it_trains(dtype, view):
    trained, frozen = (torch.ones(3, 4, dtype=dtype, requires_grad=True) for _ in range(2))
    batch = pe.TableBatch([view(trained), frozen])
    optimizer = pe.Optimizer(batch, "sgd", tables=[0])
    losses, call = [(each * each).sum() for each in (trained, frozen)], ([0, 0], [0, 1, 2])
    gradient = np.ones_like(batch(*call))
    with pytest.raises(ValueError, match="nan"):
        optimizer.step(gradient * np.nan, *call)
    losses[0].backward(retain_graph=True)
    optimizer.step(gradient, *call)
    losses[1].backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[0].backward()


def test_scores_move_the_counter_of_out():
    out, weight = torch.ones(2), torch.ones(2, requires_grad=True)
    loss = (out * weight).sum()
    pe.score([1.0], np.float32([[2], [3]]), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
