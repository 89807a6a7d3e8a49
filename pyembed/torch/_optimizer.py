"""A torch optimiser over the update kernel."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._batched.batch import TableBatch
from .._inputs.amounts import as_amount
from .._inputs.arrays import Array, as_array
from .._training import optimizer
from .._training.settings import STATE_NAMES, Settings
from .._training.state import TableState
from ._store_steps import StoreParameter, in_tensors, kernel_in, state_for
from ._tracers import is_compiling, uncompiled
from ._views import kept, notes_on, to_tensor

_DTYPES = torch.float32, torch.float16, torch.bfloat16
_FEW_VALUES = 1 << 14
_OPTIONS = ["lr" if name == "learning_rate" else name for name in Settings._fields]
_OTHER_OPTIONS = operator.itemgetter(*_OPTIONS[2:])


def _settings_of(group: Mapping[str, Any]) -> Settings:
    """With only the rate checked, which is all that a step by torch needs."""
    return Settings(group["method"], as_amount(group["lr"], "lr"), *_OTHER_OPTIONS(group))


def _as_matrix(tensor: Tensor) -> Array:
    """A row is what the first dimension counts."""
    if tensor.dim() > 2 and not tensor.is_contiguous():
        raise ValueError("a parameter of more than 2 dimensions must be contiguous")
    return as_array(tensor, "a parameter").reshape(len(tensor) if tensor.dim() else 1, -1)


def kernel_over(owner: Any, key: Any, tables: Mapping[Any, Any], method: str) -> Any:
    """`pyembed.Optimizer` in place on pairs of a Parameter and its state, which may be empty."""
    names, tensors = STATE_NAMES[method], list[Any]()
    for name, (table, state) in tables.items():
        if not all(map(state.__contains__, names)):
            for each, zeros in TableState(name, _as_matrix(table), method).arrays().items():
                state.setdefault(each, to_tensor(zeros))
        tensors += table, *map(state.get, names)

    def build() -> optimizer.Optimizer:
        rows = {name: _as_matrix(table) for name, (table, _) in tables.items()}
        kernel = optimizer.Optimizer(TableBatch(rows), method)
        for name, (_, state) in tables.items():
            kernel._adopt_state(name, {each: as_array(state[each], each) for each in names})
        return kernel

    return kept(notes_on(owner), key, tensors, build, (method, *tables))


def _lanes(parameters: Iterable[Any]) -> dict[int, list[Any]]:
    """Those in one lane can step in one pass. Two on the same memory take turns, as in torch."""
    lanes, turns = defaultdict(list), defaultdict[int, Any](itertools.count)
    for each in parameters:
        lane = id(each.store) if type(each) is StoreParameter else next(turns[each.data_ptr()])
        lanes[lane].append(each)
    return lanes


def _touched(gradient: Tensor, settings: Settings) -> tuple[Array, Array]:
    """The values and the numbers of the rows that have a gradient."""
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        if settings.max_gradient is not None:  # it limits a row's sum, as in a dense gradient
            gradient = gradient.coalesce()
        values, rows = as_array(gradient._values(), "a gradient"), gradient._indices().numpy()[0]
        return values.reshape(len(rows), math.prod(values.shape[1:])), rows
    matrix = _as_matrix(gradient.to_dense().contiguous())
    rows = np.flatnonzero(matrix.any(1))
    return matrix.take(rows, 0), rows


def _adds_quickly(parameter: Tensor, gradient: Tensor, settings: Settings) -> bool:
    """Whether torch takes this step faster than our kernel does, and it cannot overflow."""
    adds = settings.method == "sgd" and not settings.weight_decay and settings.max_gradient is None
    if not adds or type(parameter) is StoreParameter or parameter.dtype is not torch.float32:
        return False
    values = (gradient._values() if gradient.is_sparse else gradient).numpy(force=True)
    is_quick = not gradient.is_sparse or values.size <= _FEW_VALUES
    return is_quick and math.isfinite(np.vdot(values, values))


class Optimizer(torch.optim.Optimizer):
    """`pyembed.Optimizer` as a torch optimiser: `step` applies the gradients that backward left.

    Only rows that have a gradient change, with their state. In a dense gradient, a row of zeros
    has none, but finding that takes time in proportion to the table. Each parameter counts its own
    steps, and its state is float32. A gradient that is not finite raises ValueError in `step`, and
    changes nothing.

    Args:
        params: Parameters or parameter groups, in float32, float16 or bfloat16, of any module.
        method: "sgd", "adagrad", "rowwise_adagrad" or "adam", which is torch's `SparseAdam`.
        lr: The learning rate.
        max_gradient: Each value of a gradient is first clamped to plus or minus this.

    The other arguments are those of `pyembed.Optimizer`. A group may have its own of each.

    Example:
        >>> import torch, pyembed.torch
        >>> module = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False)
        >>> module(torch.tensor([1])).sum().backward()
        >>> pyembed.torch.Optimizer(module.parameters(), "sgd", lr=0.5).step()
        >>> module.weight.tolist()
        [[0.0], [-0.5]]
    """

    _takes_stores = True

    def __init__(
        self,
        params: Iterable[Any],
        method: str,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        weight_decay_mode: str = "decoupled",
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        given = locals()
        super().__init__(params, {name: given[name] for name in _OPTIONS})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _settings_of(self.defaults | param_group).checked()
        if lacking := [n for n in ("momentum", "maximize", "amsgrad") if param_group.get(n)]:
            raise ValueError(f"a parameter group has {lacking[0]}, which this optimiser lacks")
        super().add_param_group(param_group)
        for each in param_group["params"]:
            if each.dtype not in _DTYPES or not each.is_cpu:
                self.param_groups.pop()
                raise ValueError(
                    "params must be float32, float16 or bfloat16 on the CPU, not "
                    f"{each.dtype} on {each.device}"
                )

    def _passes(self, key: Any, lane: list[Any], settings: Settings, sums: list[Any]) -> Any:
        """Yields one for each count of steps in the lane. What torch is to add goes to `sums`."""
        by_count, method = defaultdict(list), settings.method
        of_store = kernel_in(self.state, lane, method) if type(lane[0]) is StoreParameter else None
        for place, each in enumerate(lane):
            if (gradient := each.grad) is None or not each.numel():
                continue
            if gradient.is_sparse and not gradient._nnz():
                gradient = gradient.clone()  # a NumPy view would stop it from growing
            count = int(self.state[each].setdefault("step", 0))
            if _adds_quickly(each, gradient, settings):
                sums.append((each, gradient, -settings.learning_rate))
            else:
                by_count[count].append((0 if of_store else place, *_touched(gradient, settings)))
        if not by_count:
            return
        settings = settings.checked()
        learnt = {at: (each, own) for at, each in enumerate(lane) if (own := self.state.get(each))}
        for parts in by_count.values():
            kernel = of_store or kernel_over(self, key, learnt, method)
            calls = [kernel._call_for(*part) for part in parts]
            yield kernel, settings, calls, [learnt[place][1] for place, *_ in parts]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        (uncompiled(self._step) if is_compiling() else self._step)()
        return loss

    def _step(self) -> None:
        sums, passes = list[Any](), []
        for number, group in enumerate(self.param_groups):
            settings = _settings_of(group)
            for key, lane in _lanes(group["params"]).items():
                passes += self._passes((number, key), lane, settings, sums)
        for kernel, settings, calls, _ in passes[1:]:  # so that a refusal changes nothing
            kernel._check_as(settings, calls)
        for kernel, settings, calls, states in passes:
            kernel._step_as(settings, count := int(states[0]["step"]), calls)
            for state in states:
                state["step"] = count + 1
        for each, gradient, rate in sums:
            each.detach().add_(gradient, alpha=rate)
            self.state[each]["step"] += 1

    def state_dict(self) -> dict[str, Any]:
        if "_hook" not in vars(self):  # which a copy lacks
            self._hook = self.register_state_dict_post_hook(in_tensors, prepend=True)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        first = self.register_load_state_dict_post_hook(_unwrap_states, prepend=True)
        with first, self.register_load_state_dict_pre_hook(_wrap_states):
            super().load_state_dict(state_dict)


def _wrap_states(loading: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """torch would round them to the types of their Parameters, and keep the caller's tensors."""
    states = dict(saved["state"])
    for theirs, group in zip(saved["param_groups"], loading.param_groups, strict=False):
        if "method" not in theirs:
            raise ValueError("state_dict is that of another kind of optimiser")
        for key, each in zip(theirs["params"], group["params"], strict=False):
            if key in saved["state"]:
                states[key] = SimpleNamespace(**state_for(each, saved["state"][key], theirs))
    return saved | {"state": states}


def _unwrap_states(loaded: Any) -> None:
    notes_on(loaded).clear()
    loaded.state.update({p: vars(x) for p, x in loaded.state.items() if type(x) is SimpleNamespace})
