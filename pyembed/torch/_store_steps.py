"""How torch's optimisers train a changing table: a Collection by raw id, or a LiveTable.

No tensor holds its rows. Its Parameter is a sparse tensor without entries, and the gradient has the
ids for indices, so a row that moves or is evicted passes its gradient to no other.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import optimizer as optimizers

from .._batched.batch import TableBatch
from .._inputs.arrays import Array
from .._store.collection import Collection
from .._store.keys import listed, state_of_keys
from .._training.optimizer import Optimizer
from .._training.settings import STATE_NAMES
from ._views import sparse_rows

_OTHER_KIND = "the state of a Collection goes by key, and that of any other table by row"
_waiting: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def sparse_by_id(ids: Array, rows: Tensor) -> Tensor:
    """As tall as torch allows, so that making it dense fails before an id is used as a row."""
    return sparse_rows(ids, rows, ((2**63 - 1) // rows.shape[1], rows.shape[1]))


class StoreParameter(torch.nn.Parameter):
    """Stands for the rows of its `store` in autograd and in optimisers."""

    store: Any
    known_version: int  # any other shows a write in place, such as an average of weights

    def __new__(cls, store: Any, requires_grad: bool = True) -> "StoreParameter":
        _watch_optimizers()
        with torch.inference_mode(False):
            empty = sparse_by_id(np.arange(0), torch.empty(0, store.shape[1], dtype=torch.float))
            parameter = Tensor._make_subclass(cls, empty, requires_grad)
        parameter.store, parameter.known_version = store, parameter._version
        return parameter

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return StoreParameter, (self.store, self.requires_grad)

    __deepcopy__ = None  # type: ignore[assignment]  # so that a copy is made as a pickle is


def was_written(parameter: Tensor) -> bool:
    is_newer = type(parameter) is StoreParameter and parameter._version != parameter.known_version
    return is_newer or parameter._nnz() > 0


def _before_step(optimizer: Any, arguments: Any, named: Any) -> None:
    """torch's SGD only adds to a Parameter, unless it decays it. Others need the rows."""
    for group in () if getattr(optimizer, "_takes_stores", False) else optimizer.param_groups:
        adds = type(optimizer) is torch.optim.SGD and not (group["weight_decay"] or group["fused"])
        for parameter in () if adds else group["params"]:
            if type(parameter) is not StoreParameter:
                continue
            has_closure = any(map(callable, (*arguments[1:], *named.values())))  # may run backward
            if parameter.grad is not None or (has_closure and parameter.requires_grad):
                raise TypeError(
                    f"this {type(optimizer).__name__} cannot train a "
                    f"{type(parameter.store).__name__}; use pyembed.torch.Optimizer, or freeze it"
                )


def _after_step(optimizer: Any, *_: Any) -> None:
    """Passes on what SGD has added."""
    for group in optimizer.param_groups if type(optimizer) is torch.optim.SGD else ():
        for parameter in group["params"]:
            if type(parameter) is StoreParameter and parameter.grad is not None:
                ids, change = parameter._indices()[0].clone(), -parameter.detach()._values()
                with torch.no_grad():
                    parameter.zero_()
                parameter.known_version = parameter._version
                adder = Optimizer(TableBatch([parameter.store]), "sgd", 1, seed=parameter._version)
                adder._step_together([adder._call_for(0, change.numpy(), ids.numpy())])


@functools.cache
def _watch_optimizers() -> None:
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)


class RowStates:
    """A changing table's entry in a torch optimiser's state. That must follow the rows, so it is
    kept in an `Optimizer` for each method."""

    def __init__(self, store: Any, saved: Mapping[str, Any]) -> None:
        self.store = store
        self.load_state_dict(saved)

    def kernel(self, method: str) -> Optimizer:
        self.settle()
        if method not in self._kernels:
            self._kernels[method] = Optimizer(TableBatch([self.store]), method)
        return self._kernels[method]

    def state_dict(self) -> dict[str, Any]:
        """A copy of each method's state, with the keys that it goes by."""
        if self in _waiting:
            return _waiting[self]
        saved = {}
        for method, kernel in self._kernels.items():
            held = kernel.__getstate__()["state"][0].items()
            saved[method] = {n: torch.tensor(x["words"] if n == "keys" else x) for n, x in held}
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """State for rows that the table lacks waits for them, since it may be loaded next."""
        kernels, is_early = {}, False
        for method, tensors in saved.items():
            given: Any = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
            if given and ("keys" in given) != isinstance(self.store, Collection):
                raise ValueError(_OTHER_KIND)
            if "keys" in given:
                is_early |= not self.store._has(given["keys"]).all()
                given["keys"] = state_of_keys(listed(given["keys"]))
            else:
                is_early |= any(len(each) > len(self.store) for each in given.values())
            kernels[method] = Optimizer(TableBatch([self.store]), method)
            kernels[method]._adopt_state(0, given)
        self._kernels = kernels
        _waiting.pop(self, None)
        if is_early:
            _waiting[self] = {method: _copied(tensors) for method, tensors in saved.items()}

    def settle(self) -> None:
        if self in _waiting:
            self.load_state_dict(_waiting[self])
            _waiting.pop(self, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowStates, (self.store, self.state_dict())


def settle_states_of(store: Any) -> None:
    """Once it is loaded, and before a call can evict a row."""
    for states in [each for each in _waiting if each.store is store]:
        states.settle()


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    plain = torch.contiguous_format
    return {
        name: x.detach().clone(memory_format=plain) if isinstance(x, Tensor) else x
        for name, x in state.items()
    }


def state_for(parameter: Any, saved: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """A Parameter's own copy of its entry in a state dict, which may be another kind of table's."""
    state, method = dict(saved), group["method"]
    rows = state.pop("rows", {})
    if type(parameter) is StoreParameter:
        flat = {name: state.pop(name) for name in STATE_NAMES[method] if name in state}
        return _copied(state) | {
            "rows": RowStates(parameter.store, {method: flat} if flat else rows)
        }
    if "keys" in rows.get(method, {}):
        raise ValueError(_OTHER_KIND)
    return _copied(state | rows.get(method, {}))


def kernel_in(states: Any, parameters: list[StoreParameter], method: str) -> Optimizer | None:
    """For the Parameters of one table, which then have one entry in an optimiser's `states`."""
    if all(each.grad is None for each in parameters):
        return None
    state = max((states[each] for each in parameters), key=len)  # a frozen one's may not be saved
    if not isinstance(state.get("rows"), RowStates):
        state["rows"] = RowStates(parameters[0].store, state.get("rows", {}))
    states.update(dict.fromkeys(parameters, state))
    return state["rows"].kernel(method)  # type: ignore[no-any-return]


def in_tensors(_: Any, saved: dict[str, Any]) -> None:
    """Puts tensors in place of the states of changing tables, in an optimiser's state dict."""
    tensors_of = functools.cache(RowStates.state_dict)
    for key, state in saved["state"].items():
        if isinstance(state, dict) and isinstance(state.get("rows"), RowStates):
            saved["state"][key] = state | {"rows": tensors_of(state["rows"])}
