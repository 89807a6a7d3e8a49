"""A torch optimiser over the update kernel."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _stored
from .._batched.batch import TableBatch
from .._inputs.amounts import as_amount
from .._inputs.arrays import Array, as_array
from .._inputs.tensors import Anchor
from .._training import optimizer
from .._training.settings import STATE_NAMES, Settings
from ._stores import StoreParameter, give_state, state_in, unpooled
from ._tensors import to_tensor

State = dict[str, Any]
_DTYPES = torch.float32, torch.float16, torch.bfloat16
_FEW_VALUES = 1 << 14
_OPTIONS = ["lr" if name == "learning_rate" else name for name in Settings._fields]


def settings_of(group: Mapping[str, Any]) -> Settings:
    as_amount(group["lr"], "lr")
    return Settings(*(group[name] for name in _OPTIONS)).checked()


def _as_matrix(tensor: Tensor) -> Array:
    """A row is what the first dimension counts."""
    return as_array(tensor, "a parameter").reshape(len(tensor) if tensor.dim() else 1, -1)


class Kernel:
    """`pyembed.Optimizer` over some Parameters, or one changing table, and their states.

    The states of Parameters are used in place, and filled in where they are empty.
    """

    def __init__(self, tables: Sequence[Any], states: Sequence[State], method: str) -> None:
        self.method, self._names = method, STATE_NAMES[method]
        self._options: list[Any] = []
        self.store = vars(tables[0]).get("store")
        rows = [_as_matrix(each) if self.store is None else self.store for each in tables]
        self.optimizer = optimizer.Optimizer(TableBatch(rows), method)
        self.lookups = dict(zip(tables, map(unpooled, rows), strict=True))
        if self.store is not None:
            give_state(self.optimizer, states)
            return
        for number, own in self.optimizer.state.items():
            state = states[int(number)]
            for name, zeros in own.items():
                own[name] = as_array(state.setdefault(name, to_tensor(zeros)), name)
            self.optimizer._adopt_state(number, own)
        self._anchor = Anchor(self._tensors(tables, states))

    def _tensors(self, tables: Sequence[Any], states: Sequence[State]) -> list[Any]:
        return [*tables, *(state[name] for name in self._names for state in states)]

    def is_over(self, tables: Sequence[Any], states: Sequence[State], method: str) -> bool:
        if method != self.method or list(map(id, tables)) != list(map(id, self.lookups)):
            return False
        try:
            return self.store is not None or self._anchor.holds(self._tensors(tables, states))
        except KeyError:  # a state was cleared
            return False

    def step(self, group: Mapping[str, Any], count: int, calls: Iterable[Any]) -> None:
        """Takes the step after `count` others, with the options of a parameter group."""
        options = [group[name] for name in _OPTIONS]
        if isinstance(group["lr"], Tensor) or options != self._options:
            self.optimizer._settings, self._options = settings_of(group), options
        self.optimizer.steps = count
        self.optimizer._step_together(calls)


def _touched(gradient: Tensor, group: Mapping[str, Any]) -> tuple[Array, Array]:
    """The values and the numbers of the rows that have a gradient."""
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        if group["max_gradient"] is not None:  # it limits a row's sum, as in a dense gradient
            gradient = gradient.coalesce()
        values = gradient._values()
        matrix = as_array(values, "a gradient").reshape(len(values), gradient.shape[1:].numel())
        return matrix, gradient._indices().numpy()[0]
    matrix = _as_matrix(gradient.to_dense())
    rows = np.flatnonzero(matrix.any(1))
    return matrix.take(rows, 0), rows


def _adds_quickly(parameter: Tensor, gradient: Tensor) -> bool:
    """Whether torch adds this gradient faster than our kernel does, and it cannot overflow."""
    if type(parameter) is StoreParameter or parameter.dtype is not torch.float32:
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
        self._kernels: dict[Any, Kernel] = {}
        super().__init__(params, {name: given[name] for name in _OPTIONS})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings_of(self.defaults | param_group)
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

    def _state_of(self, parameter: Tensor) -> State:
        if resumed := vars(parameter).pop(_stored.RESUMED, None):
            self.state[parameter] = resumed
        state: State = self.state[parameter]
        state.setdefault("step", 0)
        return state

    def _kernel(self, number: int, like: Tensor) -> Kernel:
        """Over those of a group's Parameters that have learnt, and have the store of `like`."""
        store = vars(like).get("store")
        group, kernel = self.param_groups[number], self._kernels.get((number, id(store)))
        tables = [
            each
            for each in dict.fromkeys(group["params"])
            if vars(each).get("store") is store and (store is not None or self.state.get(each))
        ]
        given = tables, [self.state[each] for each in tables], group["method"]
        if kernel is None or not kernel.is_over(*given):
            if any(each.dim() > 2 and not each.is_contiguous() for each in tables):
                raise ValueError("a parameter of more than 2 dimensions must be contiguous")
            kernel = self._kernels[number, id(store)] = Kernel(*given)
        return kernel

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        sums, together = [], defaultdict(list)  # as in torch, each Parameter counts its own steps
        for number, group in enumerate(self.param_groups):
            rate = as_amount(group["lr"], "lr")
            is_plain = not group["weight_decay"] and group["max_gradient"] is None
            for each in group["params"]:
                if (gradient := each.grad) is None or not each.numel():
                    continue
                if gradient.is_sparse and not gradient._nnz():
                    gradient = gradient.clone()  # a NumPy view would stop it from growing
                if is_plain and group["method"] == "sgd" and _adds_quickly(each, gradient):
                    sums.append((each, gradient, -rate))
                else:
                    key = number, id(vars(each).get("store")), self._state_of(each)["step"]
                    together[key].append((each, *_touched(gradient, group)))
        touched = [part[1] for parts in together.values() for part in parts]
        if len(together) > 1 and not all(np.isfinite(values).all() for values in touched):
            raise ValueError("a gradient is not finite; nothing was changed")
        kernels = [self._kernel(key[0], parts[0][0]) for key, parts in together.items()]
        for kernel, ((number, _, count), parts) in zip(kernels, together.items(), strict=True):
            calls = [(kernel.lookups[p], g, rows, np.array([0, len(rows)])) for p, g, rows in parts]
            kernel.step(self.param_groups[number], count, calls)
            # Two modules over one changing table share its count of steps.
            for each in [part[0] for part in parts] if kernel.store is None else kernel.lookups:
                self.state[each]["step"] = count + 1
        for each, gradient, rate in sums:
            each.detach().add_(gradient, alpha=rate)
            self._state_of(each)["step"] += 1
        return loss

    def _whole_state(self) -> Any:
        """With what `self.state` lacks: that of changing tables, and what is still to resume."""
        for each in (each for group in self.param_groups for each in group["params"]):
            if _stored.RESUMED in vars(each):
                self._state_of(each)
        whole = self.state.copy()
        for kernel in self._kernels.values():
            for each in () if kernel.store is None else kernel.lookups:
                whole[each] = self._state_of(each) | state_in(kernel.optimizer)
        return whole

    def state_dict(self) -> dict[str, Any]:
        self.state, own = self._whole_state(), self.state
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = state_dict["param_groups"]
        if any("method" not in group for group in groups):
            raise ValueError("state_dict is that of another kind of optimiser")
        # torch would round the state to the type of its Parameter, and keep the caller's tensors.
        super().load_state_dict(state_dict | {"state": {}})
        for saved, group in zip(groups, self.param_groups, strict=True):
            for key, each in zip(saved["params"], group["params"], strict=True):
                vars(each).pop(_stored.RESUMED, None)
                for name, value in state_dict["state"].get(key, {}).items():
                    self.state[each][name] = int(value) if name == "step" else value.clone()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"state": self._whole_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_kernels": {}})
