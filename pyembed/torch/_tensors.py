"""Crosses between tensors and arrays without copies."""

import warnings
from typing import Any, TypeVar

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace

from .._inputs.arrays import Array
from .._store.mapping import pages_of

_Function = TypeVar("_Function")
is_compiling = torch.compiler.is_compiling


def to_tensor(array: Array) -> torch.Tensor:
    try:
        return torch.from_numpy(array)
    except TypeError:  # bfloat16, which torch does not take from NumPy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def borrow(array: Array) -> torch.Tensor:
    """`to_tensor` for a caller's array. torch has no read-only tensors, so one is copied unless a
    write would be harmless: in memory that NumPy allocated, or in a private mapping of ours."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (array.flags.writeable or owner is None or pages_of(array)):
        array = np.array(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return to_tensor(array)


def sparse_rows(rows: torch.Tensor, values: torch.Tensor, shape: Any, **known: Any) -> torch.Tensor:
    if not len(rows):  # adding to it resizes these, which torch cannot do to an array's memory
        rows, values = rows.clone(), values.clone()
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False, **known)


def is_eager(value: Any) -> bool:
    """Whether `value` holds real numbers and no tracer is watching, so that a call may go around
    the dispatcher."""
    return type(value) is torch.Tensor and not (
        is_compiling()
        or _symbolic_trace._is_fx_tracing_flag
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or value.is_meta
    )


_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # torch 2.6 lacks it


def is_compiling_only() -> bool:
    """Under torch.compile, which can leave a call out of its graph, as an export cannot."""
    return torch.compiler.is_dynamo_compiling() and not _is_exporting()


def uncompiled(function: _Function) -> _Function:
    return torch.compiler.disable(function)  # type: ignore[no-any-return,no-untyped-call]


def needs_gradient(weights: Any) -> bool:
    return isinstance(weights, torch.Tensor) and weights.requires_grad


def refuse_tangents(*tensors: Any) -> None:
    """An operator would drop them, and so give a derivative of zero."""
    for tensor in tensors if forward_ad._current_level >= 0 else ():
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError("a pooled or batched lookup has no forward derivative")


def refuse_tracer(module: torch.nn.Module) -> None:
    """For a module that learns only in eager calls."""
    if module.training and torch.is_grad_enabled():
        raise ValueError(
            "this module cannot learn in a traced graph; to trace it for "
            "inference, freeze it, call its eval() or use torch.no_grad()"
        )
