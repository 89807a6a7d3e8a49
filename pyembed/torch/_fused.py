"""Steps that happen inside backward, for `optimizer=`."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._batched.batch import TableBatch
from .._inputs.arrays import Array, as_array
from .._training.backward import batch_weights_gradient
from .._training.optimizer import Optimizer
from .._training.settings import STATE_NAMES, as_amount
from ._rows import STATE_PREFIX, StoredRows
from ._tensors import to_tensor
from ._views import View, Views, identity_of

_STEP = STATE_PREFIX + "step"


class FusedOptimizer:
    """The optimiser of one table, or of the tables of one collection. `convert` makes it.

    Its state lies in the modules' buffers, so that it is part of their state dict.
    """

    def __init__(self, holders: dict[str, StoredRows], method: str, **options: Any) -> None:
        """Checks everything, but changes no module before `_attach`."""
        self._holders, self._method, self._options = holders, method, options
        self._built: tuple[Views, list[bool], Optimizer] | None = None
        self._options.setdefault("learning_rate", self._new_optimizer(holders).learning_rate)

    @property
    def method(self) -> str:
        return self._method

    @property
    def learning_rate(self) -> float:
        """It can be set between steps."""
        return float(self._options["learning_rate"])

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._options["learning_rate"] = as_amount(value, "learning_rate")

    def __repr__(self) -> str:
        return f"FusedOptimizer({self._method!r}, learning_rate={self.learning_rate})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": None}

    def _update(self, **options: Any) -> None:
        self._new_optimizer(self._holders, **options)
        self._options, self._built = self._options | options, None

    def _new_optimizer(self, holders: dict[str, StoredRows], **options: Any) -> Optimizer:
        lookup = TableBatch({name: holder._current_view().rows for name, holder in holders.items()})
        return Optimizer(lookup, self._method, **self._options | options)

    def _attach(self) -> None:
        for holder in self._holders.values():
            former = holder.fused_optimizer
            if former is not None:
                former._release(holder, keep_state=former.method == self._method)
            holder.fused_optimizer = self
        self._optimizer()

    def _release(self, holder: StoredRows, keep_state: bool = False) -> None:
        self._holders = {name: each for name, each in self._holders.items() if each is not holder}
        self._built = holder.fused_optimizer = None
        for name in () if keep_state else holder._state_names():
            delattr(holder, name)

    def _tensors(self) -> list[Any]:
        holders = self._holders.values()
        states = [holder._buffers[name] for holder in holders for name in holder._state_names()]
        return [holder._rows() for holder in holders] + states

    def _optimizer(self) -> Optimizer:
        """Made anew when torch has moved a table or its state, or a table was frozen or thawed."""
        thawed = [holder._rows().requires_grad for holder in self._holders.values()]
        if (
            self._built is None
            or self._built[1] != thawed
            or not self._built[0].show(self._tensors())
        ):
            self._built, owners = None, dict[Any, tuple[str, StoredRows]]()
            for name, holder in self._holders.items():
                if holder._rows().requires_grad:
                    owners.setdefault(identity_of(holder._rows()), (name, holder))
            optimizer = self._new_optimizer(dict(owners.values()))
            for name, holder in owners.values():
                self._share_state(optimizer, name, holder)
            self._built = Views(list(map(View, self._tensors()))), thawed, optimizer
        return self._built[2]

    @torch.inference_mode(False)
    def _share_state(self, optimizer: Optimizer, name: str, holder: StoredRows) -> None:
        if _STEP not in holder._buffers:
            holder.register_buffer(_STEP, torch.tensor(0))
        state = {}
        for key, zeros in optimizer.state[name].items():
            stored = holder._buffers.get(STATE_PREFIX + key)
            if stored is None or stored.shape != zeros.shape:
                stored = _resized(stored, to_tensor(zeros))
                holder.register_buffer(STATE_PREFIX + key, stored)
            state[key] = as_array(stored, STATE_PREFIX + key)
        if STATE_NAMES[self._method]:
            optimizer._adopt_state(name, state)

    def _step(self, calls: list[tuple[Any, ...]]) -> None:
        optimizer, holders = self._optimizer(), self._holders.values()
        counts: list[Any] = [h._buffers[_STEP] for h in holders if _STEP in h._buffers]
        optimizer.learning_rate, optimizer.steps = self.learning_rate, max(map(int, counts))
        optimizer._step_together(calls)
        for count in counts:
            count.fill_(optimizer.steps)
        torch.autograd.graph.increment_version([holder._rows() for holder in holders])


def _resized(state: Tensor | None, zeros: Tensor) -> Tensor:
    """Rows that were added to a table get fresh state."""
    if state is not None and state.shape[1:] == zeros.shape[1:]:
        zeros[: len(state)] = state[: len(zeros)]
    return zeros


class _Pending:
    """The calls that one backward has reached. It lives as long as that backward does."""

    _by_backward: ClassVar[Any] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.calls: list[tuple[Call, Tensor]] = []

    @classmethod
    def add(cls, calls: Iterable[tuple["Call", Tensor]]) -> None:
        pending = cls._by_backward.get(number := torch._C._current_graph_task_id())
        if pending is None:
            pending = cls._by_backward[number] = cls()
            torch.autograd.Variable._execution_engine.queue_callback(pending.finish)
        pending.calls += calls

    def finish(self) -> None:
        calls, self.calls = self.calls, []
        if (outer := torch._C._current_autograd_node()) is not None:
            # A reentrant checkpoint runs a backward inside the user's, which takes the step.
            def hand_over(*_: Any) -> None:
                hook.remove()
                _Pending.add(calls)

            hook = outer.register_hook(hand_over)
            return
        steps = defaultdict(list)
        for call, gradient in calls:
            call.check()
            for optimizer in call.optimizers:
                steps[optimizer].append((call.batch, gradient, *call.bags))
        for optimizer, arguments in steps.items():
            optimizer._step(arguments)


class Call(NamedTuple):
    """What backward needs to know of a lookup."""

    batch: TableBatch
    bags: tuple[Array | None, ...]  # copies of the indices, offsets, weights and lengths
    optimizers: tuple[FusedOptimizer, ...]
    views: Views
    tensors: list[Tensor]

    def check(self) -> None:
        if not self.views.show(self.tensors):
            raise RuntimeError("a table was moved or replaced between its lookup and backward")


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, result: list[Tensor], call: Call, weights: Any, *tables: Tensor
    ) -> Tensor:
        ctx.call, ctx.like = call, None if weights is None else (weights.shape, weights.dtype)
        return result.pop()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, gradient = ctx.call, gradient.reshape(-1, gradient.shape[-1])
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[2]:  # before any step, so from the rows that the lookup saw
            call.check()
            values = batch_weights_gradient(call.batch, gradient, *call.bags)
            found[2] = to_tensor(values).view(ctx.like[0]).to(ctx.like[1])
        if call.optimizers:
            _Pending.add([(call, gradient)])
        return tuple(found)


def record(
    result: Tensor,
    batch: TableBatch,
    views: Views,
    tensors: list[Tensor],
    holders: Iterable[StoredRows],
    bags: tuple[Any, Any, Any, Any],
) -> Tensor:
    """`result`, which `batch` gave for `bags`, as a part of the autograd graph."""
    thawed = [holder for holder in holders if holder._rows().requires_grad]
    optimizers = tuple(dict.fromkeys(holder.fused_optimizer for holder in thawed))
    copies = tuple(
        None if each is None else np.array(as_array(each, "bags")).ravel() for each in bags
    )
    call = Call(batch, copies, optimizers, views, tensors)
    weights = bags[2] if isinstance(bags[2], Tensor) else None
    recorded: Tensor = _Lookup.apply([result], call, weights, *(h._rows() for h in thawed[:1]))  # type: ignore[no-untyped-call]
    return recorded


def record_one_table(
    result: Tensor,
    holder: StoredRows,
    input: Tensor,
    offsets: Any,
    weights: Any,
    mode: str,
    closed: bool,
) -> Tensor:
    view, key = holder._current_view(), (mode, holder.padding_idx)
    if key not in view.batches:
        view.batches[key] = TableBatch([view.rows], pooling=mode, padding_idx=holder.padding_idx)
    if mode == "none":
        offsets = np.array([0, input.numel()])
    elif input.dim() == 2:
        offsets = np.arange(len(input) + 1) * input.shape[1]
    elif not closed:
        offsets = np.append(as_array(offsets, "offsets").astype(np.int64), len(input))
    bags = input, offsets, weights, None
    return record(result, view.batches[key], Views([view]), [holder._rows()], [holder], bags)


def refuse_tracer(module: torch.nn.Module) -> None:
    if module.training and torch.is_grad_enabled():
        raise ValueError(
            "a traced graph cannot take the steps of optimizer=; to trace the model for "
            "inference, call its eval() or use torch.no_grad()"
        )
