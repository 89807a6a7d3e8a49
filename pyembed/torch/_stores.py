"""Tables that change outside torch: a LiveTable by row, and a Collection by raw id.

No tensor holds their rows. Their Parameter is a sparse tensor without entries, and its gradient
has the ids for indices, so a row that moves or is evicted passes its gradient to no other.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import optimizer as optimizers

from .._batched.batch import TableBatch
from .._inputs.arrays import Array, as_integers
from .._ops.lookup import embedding
from .._store.live import LiveTable
from .._table.formats import FORMAT_OF_DTYPE
from .._training.optimizer import Optimizer
from ._tensors import borrow, to_tensor
from ._views import describe, view_rows


def is_store(value: Any) -> bool:
    return isinstance(value, LiveTable)


def _sparse_rows(ids: Tensor, rows: Tensor) -> Tensor:
    """As tall as torch allows, so that making it dense fails before an id is used as a row."""
    shape = (2**63 - 1) // rows.shape[1], rows.shape[1]
    return torch.sparse_coo_tensor(ids[None], rows, shape, check_invariants=False)


class StoreParameter(torch.nn.Parameter):
    """Stands for the rows of its `store` in autograd and in optimisers."""

    store: Any

    def __new__(cls, store: Any, requires_grad: bool = True) -> "StoreParameter":
        _watch_optimizers()
        with torch.inference_mode(False):
            empty = _sparse_rows(torch.arange(0), torch.empty(0, store.shape[1], dtype=torch.float))
            parameter = Tensor._make_subclass(cls, empty, requires_grad)
        parameter.store = store
        return parameter

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return StoreParameter, (self.store, self.requires_grad)

    __deepcopy__ = None  # type: ignore[assignment]  # so that a copy is made as a pickle is


def _before_step(optimizer: Any, *_: Any) -> None:
    """torch's SGD only adds to a Parameter, unless it decays it. Others need the rows."""
    for group in () if getattr(optimizer, "_takes_stores", False) else optimizer.param_groups:
        adds = type(optimizer) is torch.optim.SGD and not (group["weight_decay"] or group["fused"])
        for parameter in () if adds else group["params"]:
            if type(parameter) is StoreParameter and parameter.grad is not None:
                raise TypeError(
                    f"this {type(optimizer).__name__} cannot train a "
                    f"{type(parameter.store).__name__}; use pyembed.torch.Optimizer, or freeze it"
                )


def _after_step(optimizer: Any, *_: Any) -> None:
    """Passes on what SGD has added."""
    for group in optimizer.param_groups if type(optimizer) is torch.optim.SGD else ():
        for parameter in group["params"]:
            if type(parameter) is StoreParameter and parameter._nnz():
                ids, change = parameter._indices()[0].clone(), -parameter.detach()._values()
                with torch.no_grad():
                    parameter.zero_()
                adder = Optimizer(unpooled(parameter.store), "sgd", 1, seed=parameter._version)
                adder.step(change, ids, [0, len(ids)])


@functools.cache
def _watch_optimizers() -> None:
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)


def unpooled(table: Any) -> TableBatch:
    return TableBatch([table], pooling="none", on_missing="raise")


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, rows: Array, ids: Array, learns: Any) -> Tensor:
        ctx.ids, ctx.learns = ids.astype(np.int64), learns
        return to_tensor(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids = to_tensor(ctx.ids)
        if ctx.learns is not None:
            ids, gradient = ids[ctx.learns], gradient[ctx.learns]
        return _sparse_rows(ids, gradient.contiguous()), None, None, None


class Store(torch.nn.Module):
    """The part of a module that holds a changing table."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.table = table
        can_learn = table.format in FORMAT_OF_DTYPE.values()
        self.register_parameter("rows", StoreParameter(table) if can_learn else None)

    def learns(self) -> bool:
        rows = self._parameters["rows"]
        return rows is not None and rows.requires_grad

    def gather(self, input: Any, padding_idx: int | None) -> tuple[Tensor, Any]:
        """A row for each id, all of one moment, and a mask of those that count, unless all do."""
        ids, parameter = as_integers(input, "input", IndexError), self._parameters["rows"]
        if parameter is not None and parameter._nnz():
            raise RuntimeError("only an optimiser's step can change this table's Parameter")
        rows = embedding(ids, self.table).reshape(ids.size, self.table.shape[1])
        counts = None if padding_idx is None else ids.ravel() != padding_idx
        return _Rows.apply(parameter, rows, ids.ravel(), counts), counts  # type: ignore[no-untyped-call]

    def contents(self) -> dict[str, Tensor]:
        """Its entries in the state dict."""
        packed = np.array(self.table[:].packed)
        return {"packed": borrow(packed), "row_format": torch.tensor(describe(self.table))}

    def check(self, given: dict[str, Tensor]) -> None:
        if len(given["packed"]) < len(self.table):
            raise ValueError(
                f"it has {len(given['packed'])} rows, and a LiveTable of {len(self.table)} "
                "cannot shrink"
            )

    def load(self, given: dict[str, Tensor]) -> None:
        rows: Any = view_rows(given["packed"], describe(self.table))
        count = len(self.table)
        self.table.update(np.arange(count), rows[:count])
        self.table.append(rows[count:])

    def _apply(self, *arguments: Any, **named: Any) -> Any:
        return self  # torch cannot cast or move the rows

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """The module around it saves and loads the rows."""

    _load_from_state_dict = _save_to_state_dict  # type: ignore[assignment]
