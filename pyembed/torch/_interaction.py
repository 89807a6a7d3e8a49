"""The stand-in for TorchRec's InteractionArch, and its operators."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._inputs.arrays import Array, as_array, as_dtype
from .._kernels import interaction as native
from ._ops import register
from ._tracers import is_eager
from ._views import to_tensor

_DTYPES = torch.float32, torch.float16, torch.bfloat16


def _array(tensor: Tensor) -> Array:
    return as_array(tensor.resolve_neg(), "a feature")


def _is_forward_mode() -> bool:
    """Tangents themselves are hidden from an operator, so it would drop them in silence."""
    return forward_ad._current_level >= 0


def _forward(dense: Tensor, sparse: Tensor, dtype: torch.dtype) -> Tensor:
    if _is_forward_mode():
        raise NotImplementedError(
            "an exported interaction has no forward-mode derivative; take it of the model itself"
        )
    return to_tensor(native.forward(_array(dense), _array(sparse), as_dtype(dtype), None))


def _fake_forward(dense: Tensor, sparse: Tensor, dtype: torch.dtype) -> Tensor:
    batch, count, dim = sparse.shape
    return dense.new_empty((batch, dim + count * (count + 1) // 2), dtype=dtype)


def _backward(gradient: Tensor, dense: Tensor, sparse: Tensor) -> tuple[Tensor, Tensor]:
    first, rest = _array(dense), _array(sparse)
    of_dense, of_sparse = native.backward(_array(gradient), first, rest, first.dtype, rest.dtype)
    return to_tensor(of_dense), to_tensor(of_sparse)


def _fake_backward(gradient: Tensor, dense: Tensor, sparse: Tensor) -> tuple[Tensor, Tensor]:
    return dense.new_empty(dense.shape), sparse.new_empty(sparse.shape)


def _is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or _is_forward_mode()


def _suits_kernels(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) or torch.compiler.is_compiling()
    return is_plain and tensor.dtype in _DTYPES and tensor.is_cpu


def _backward_by_torch(gradient: Tensor, dense: Tensor, sparse: Tensor) -> tuple[Tensor, Tensor]:
    features = torch.cat([dense[:, None].float(), sparse.float()], 1)
    batch, count, dim = features.shape
    first, second = torch.triu_indices(count, count, 1)
    upper = gradient.new_zeros((batch, count, count), dtype=torch.float32)
    upper[:, first, second] = gradient[:, dim:].float()
    sums = (upper + upper.mT) @ features
    return sums[:, 0] + gradient[:, :dim], sums[:, 1:]


def _save_features(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    # Autograd is on here under create_graph=True, when the gradients need derivatives themselves.
    goes_on = torch.is_grad_enabled() or _is_transformed()
    backward = _backward_by_torch if goes_on else torch.ops.pyembed.interact_backward
    return *backward(gradient, *ctx.saved_tensors), None


# Exported programs name these operators: never change a schema, add an operator.
_FEATURES = "Tensor dense, Tensor sparse"
register("interact", f"{_FEATURES}, ScalarType dtype", _forward, _fake_forward, True)
_BACKWARD = f"(Tensor gradient, {_FEATURES}) -> (Tensor, Tensor)"
register("interact_backward", _BACKWARD, _backward, _fake_backward, True)
torch.library.register_autograd("pyembed::interact", _differentiate, setup_context=_save_features)


def _forward_by_kernels(dense: Tensor, sparse: Tensor, count: int) -> Tensor | None:
    """None for what the kernels do not take."""
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    if is_traced or _is_transformed() or not (_suits_kernels(dense) and _suits_kernels(sparse)):
        return None
    if dense.dim() != 2 or sparse.shape != (dense.shape[0], count, dense.shape[1]):
        return None
    is_cast = torch.is_autocast_enabled("cpu")
    products = torch.get_autocast_dtype("cpu") if is_cast else sparse.dtype
    learns = torch.is_grad_enabled() and (dense.requires_grad or sparse.requires_grad)
    forward = _forward if is_eager(dense) and not learns else torch.ops.pyembed.interact
    return forward(dense, sparse, products if products == dense.dtype else torch.float32)


class InteractionArch(torch.nn.Module):
    """TorchRec's pairwise dot products, by the kernels of `pyembed.interact`.

    Torch's own operators serve what those cannot: float64, other devices, TorchScript,
    `torch.fx`, `torch.func`, forward-mode derivatives and derivatives of gradients.
    """

    triu_indices: Tensor

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.F, pairs = original.F, original.triu_indices
        self.register_buffer("triu_indices", pairs, persistent=False)
        # A subclass may have chosen other pairs than the kernels form.
        usual = torch.triu_indices(self.F + 1, self.F + 1, 1, device=pairs.device)
        self._has_usual_pairs = pairs.is_meta or pairs.equal(usual)

    def forward(self, dense_features: Tensor, sparse_features: Tensor) -> Tensor:
        if self.F <= 0:
            return dense_features
        if not torch.jit.is_scripting() and self._has_usual_pairs:  # type: ignore[attr-defined]
            result = _forward_by_kernels(dense_features, sparse_features, self.F)
            if result is not None:
                return result
        features = torch.cat([dense_features[:, None], sparse_features], 1)
        pairs = self.triu_indices
        return torch.cat([dense_features, features.bmm(features.mT)[:, pairs[0], pairs[1]]], 1)

    def extra_repr(self) -> str:
        return f"num_sparse_features={self.F}"

    def restored(self) -> torch.nn.Module:
        """The TorchRec module that this one stands in for."""
        from torchrec.models import dlrm

        original: torch.nn.Module = dlrm.InteractionArch(self.F)
        original.triu_indices = self.triu_indices
        return original
