"""Optimisers that take a lookup's gradient straight to the rows of its tables."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._batched.batch import TableBatch
from .._batched.features import Name
from .._inputs.arrays import FLOAT32, Array
from .._inputs.tensors import mark_written
from .._kernels.update import BackwardFault, Pass, Workspace
from .._store.live import LiveTable
from .._store.turns import changing, unchanging
from .._table.table import as_rows
from .batch_call import BatchCall
from .ranks import Sharded
from .settings import STATE_NAMES, Settings, as_amount, as_count
from .tables import choose_names, find_owners, refuse_format, tensors_under

_LINE = 64


def _zeros(shape: tuple[int, ...]) -> Array:
    """On a cache line, and taking no memory until it is written."""
    count = int(np.prod(shape))
    storage = np.zeros(count + _LINE // 4, FLOAT32)
    start = -storage.ctypes.data % _LINE // 4
    return storage[start : start + count].reshape(shape)


class Optimizer:
    """Updates the fp32, fp16 or bf16 tables of a lookup in place, from the gradient of its result.

    A row's gradient is summed over the whole batch first. Rows that the batch does not hold keep
    their values and their state. It pickles, with its lookup, and `save` takes it.

    Args:
        lookup: A `TableBatch` or a `ShardedTableBatch`.
        method: "sgd", "adagrad", "rowwise_adagrad" or "adam", which is torch's `SparseAdam`.
        learning_rate: It can be set between steps.
        eps: Added after the square root.
        betas: For "adam".
        weight_decay: A touched row is first scaled by `1 - learning_rate * weight_decay`.
        stochastic_rounding: Whether fp16 and bf16 rows round up or down by chance, so that small
            updates add up. Otherwise they round to the nearest.
        seed: For that rounding.
        tables: The names or positions of the tables to train; by default, all.
        weight_decay_mode: "decoupled"; or "l2", which adds `weight_decay * row` to the gradient.
        max_gradient: Each value of `grad_output` is first clamped to plus or minus this.
    """

    def __init__(
        self,
        lookup: TableBatch | Sharded,
        method: str,
        learning_rate: float = 0.01,
        *,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        stochastic_rounding: bool = True,
        seed: int = 0,
        tables: Iterable[Name] | Name | None = None,
        weight_decay_mode: str = "decoupled",
        max_gradient: float | None = None,
    ) -> None:
        if not isinstance(lookup, TableBatch | Sharded):
            raise TypeError(
                f"lookup must be a TableBatch or a ShardedTableBatch, not {type(lookup).__name__}"
            )
        self._settings = Settings(
            method,
            learning_rate,
            eps,
            betas,
            weight_decay,
            weight_decay_mode,
            max_gradient,
            stochastic_rounding,
            seed,
        ).checked()
        self._lookup, self._steps = lookup, 0
        read = {feature.table for feature in lookup._features}
        if isinstance(lookup, Sharded):
            formats, local = lookup._formats(), lookup._local
            self._names = choose_names(list(formats), read, tables)
            for name in self._names:
                refuse_format(name, formats[name])
        else:
            local, self._names = lookup, choose_names(list(lookup._tables), read, tables)
        self._tables = {} if local is None else local._tables
        held = [name for name in self._names if name in self._tables]
        self._owners = find_owners(self._tables, held, read)
        self._states = {
            name: [_zeros(self._state_shape(name)) for _ in STATE_NAMES[method]]
            for name in self._owners.values()
        }
        self._live = {n: t for n in self._states if isinstance(t := self._tables[n], LiveTable)}
        self._tensors = tensors_under(self._tables[name] for name in self._owners)
        self._workspace = Workspace()
        self._in_use = [self._workspace, *(table._lock for table in self._live.values())]

    def _state_shape(self, name: Name) -> tuple[int, ...]:
        shape = self._tables[name].shape
        return shape[:1] if self.method == "rowwise_adagrad" else shape

    def _unchanging(self) -> AbstractContextManager[None]:
        """Steps wait until it ends."""
        return unchanging(self._workspace)

    def _make_room(self, name: Name) -> None:
        """Appended rows get fresh state. Doubling keeps that to constant time for each."""
        count, *rest = self._state_shape(name)
        for at, old in enumerate(self._states[name]):
            if len(old) < count:
                grown = _zeros((max(count, 2 * len(old)), *rest))
                grown[: len(old)] = old
                self._states[name][at] = grown

    @property
    def lookup(self) -> Any:
        return self._lookup

    @property
    def method(self) -> str:
        return self._settings.method

    @property
    def learning_rate(self) -> float:
        return self._settings.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._settings = self._settings._replace(learning_rate=as_amount(value, "learning_rate"))

    @property
    def steps(self) -> int:
        """How many steps it has taken. Adam's correction and the rounding depend on it."""
        return self._steps

    @steps.setter
    def steps(self, value: int) -> None:
        self._steps = as_count(value, "steps")

    @property
    def state(self) -> dict[Name, dict[str, Array]]:
        """Views of each trained table's float32 state, under the names that torch gives them."""
        keys, views = STATE_NAMES[self.method], {}
        with self._unchanging():
            for name, owner in self._owners.items():
                self._make_room(owner)
                arrays = (array[: len(self._tables[name])] for array in self._states[owner])
                views[name] = dict(zip(keys, arrays, strict=True))
        return views

    def _adopt_state(self, name: Name, state: Mapping[str, Array]) -> None:
        """From here on it uses these arrays, in place, unless the table has outgrown them."""
        arrays, shape = [state[key] for key in STATE_NAMES[self.method]], self._state_shape(name)
        for array in arrays:
            fits = array.ndim and array.shape[1:] == shape[1:] and len(array) <= shape[0]
            if not (fits and array.dtype == FLOAT32 and array.flags.carray):
                raise ValueError(
                    f"the state of table {name!r} must be writable, contiguous float32 of shape "
                    f"{shape}, not {array.dtype} of shape {array.shape}"
                )
        self._states[self._owners[name]] = [array.view() for array in arrays]
        self._make_room(self._owners[name])

    def step(
        self,
        grad_output: ArrayLike,
        indices: Any,
        offsets: ArrayLike | None = None,
        per_sample_weights: Any = None,
        *,
        lengths: ArrayLike | None = None,
    ) -> None:
        """Takes the gradient of the lookup's result, and then the arguments that it was given.

        A bad index, offset or shape, or a gradient that is not finite, raises and changes nothing.
        """
        lookup, arguments = (
            self._lookup,
            (grad_output, indices, offsets, per_sample_weights, lengths),
        )
        if isinstance(lookup, TableBatch):
            return self._step_together([(lookup, *arguments)])
        with changing(self._in_use):
            calls = lookup._collect_gradients(self._settings.clip, *arguments)
            self._take(lookup._everywhere(lambda: self._prepare(calls)))

    def _step_together(self, calls: Iterable[Sequence[Any]]) -> None:
        """One step from several calls: each a `TableBatch` on our tables and `step`'s arguments."""
        with changing(self._in_use):
            self._take(self._prepare(calls))

    def _take(self, prepared: Pass) -> None:
        for tensor in self._tensors:
            mark_written(tensor)
        prepared.take_step()
        self._steps += 1

    def _prepare(self, given: Iterable[Sequence[Any]]) -> Pass:
        calls = [BatchCall(*call) for call in given]
        for name in self._live:
            self._make_room(name)
        tables = [as_rows(self._tables[name], "tables") for name in self._states]
        prepared = Pass([call.planned for call in calls], tables)
        rule, states = self._settings.rule_for(self._steps + 1), list(self._states.values())
        try:
            prepared.prepare_step(self.method, rule, states, self._workspace)
        except BackwardFault as fault:
            raise self._explain(fault, calls) from None
        return prepared

    def _explain(self, fault: BackwardFault, calls: list[BatchCall]) -> Exception:
        if fault.kind not in ("gradient", "row"):
            return calls[fault.number].explain(fault)
        for call in calls:
            call.refuse_not_finite()
        if fault.kind == "gradient":
            return ValueError("grad_output changed while the call was reading it")
        name = list(self._states)[fault.number]
        first = self._lookup._first_row(name) if isinstance(self._lookup, Sharded) else 0
        return ValueError(
            f"grad_output gives row {first + fault.position} of table {name!r} a gradient too "
            f"large for {self.method} in float32; nothing was changed"
        )

    def __repr__(self) -> str:
        return f"Optimizer({self._lookup!r}, {self.method!r}, learning_rate={self.learning_rate})"

    def __getstate__(self) -> dict[str, Any]:
        aliases = {name: owner for name, owner in self._owners.items() if name != owner}
        return {
            "lookup": self._lookup,
            **self._settings._asdict(),
            "tables": self._names,
            "aliases": aliases,
            "steps": self._steps,
            "state": {name: state for name, state in self.state.items() if name not in aliases},
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if isinstance(stored["lookup"], TableBatch):
            _join_tables(stored["lookup"], stored["aliases"])
        arguments = {key: stored[key] for key in ("lookup", "tables", *Settings._fields)}
        Optimizer.__init__(self, **arguments)
        self.steps = stored["steps"]
        for name in list(self._states):
            self._adopt_state(name, stored["state"][name])


def _join_tables(lookup: TableBatch, owners: Mapping[Name, Name]) -> None:
    """Two views of one matrix are pickled as two matrices, and must become one again."""
    if owners:
        state = lookup.__getstate__()
        tables = {name: state["tables"][owners.get(name, name)] for name in state["tables"]}
        lookup.__setstate__(state | {"tables": tables})
