"""Tells an eager call from one that a compiler, a tracer or autograd is watching."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace

is_compiling = torch.compiler.is_compiling
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # torch 2.6 lacks it
uncompiled: Callable[[Callable[..., Any]], Callable[..., torch.Tensor]] = torch.compiler.disable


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


def is_compiling_only() -> bool:
    """Under torch.compile, which can leave a call out of its graph, as an export cannot."""
    return torch.compiler.is_dynamo_compiling() and not _is_exporting()


def needs_gradient(weights: Any) -> bool:
    return isinstance(weights, torch.Tensor) and weights.requires_grad


def gives_sparse_gradient(holders: Iterable[Any]) -> bool:
    """Under torch.compile, whose graphs cannot."""
    is_watched = is_compiling_only() and torch.is_grad_enabled()
    return is_watched and any(each.sparse and each._rows().requires_grad for each in holders)


def refuse_tangents(holders: Iterable[Any], weights: Any) -> None:
    """An operator would drop them, and so give a derivative of zero."""
    if not is_compiling() and forward_ad._current_level >= 0:
        for tensor in weights, *(each._rows() for each in holders):
            if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
                raise NotImplementedError("a pooled or batched lookup has no forward derivative")


def refuse_tracer(module: torch.nn.Module) -> None:
    """For a module that learns only in eager calls."""
    if module.training and torch.is_grad_enabled():
        raise ValueError(
            "this module cannot learn in a traced graph; to trace it for "
            "inference, freeze it, call its eval() or use torch.no_grad()"
        )
