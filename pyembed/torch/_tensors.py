"""Crosses between tensors and arrays without copies."""

import warnings

import numpy as np
import torch

from .._args.arrays import Array


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype.type.__name__ == "bfloat16":
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():  # torch has no read-only tensors; our modules never write
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def refuse_gradients(weights: torch.Tensor | None) -> None:
    if weights is not None and weights.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "per_sample_weights has requires_grad=True, but pyembed computes no gradients; "
            "detach it or use torch.no_grad()"
        )
