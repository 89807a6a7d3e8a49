"""Optimisers that take a lookup's gradient straight to the rows of its tables."""

import copy
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._batched.batch import TableBatch
from .._batched.features import Name
from .._inputs.amounts import as_amount, as_count
from .._inputs.arrays import Array
from .._inputs.tensors import mark_written
from .._kernels.store import Snapshot, Store, Turns, in_turn, pin_all
from .._kernels.update import BackwardFault, Pass, Workspace
from .._store.collection import Collection
from .._table.table import as_rows
from .batch_call import BatchCall
from .ranks import Sharded
from .settings import Settings
from .state import TableState, copy_rows, restore_rows
from .tables import choose_names, find_owners, is_live, refuse_format, tensors_under

_Result = TypeVar("_Result")


class Optimizer:
    """Trains the tables of a lookup in place, from the gradient of its result.

    A row's gradient `g` is first summed over the whole batch and all features. Rows that the
    batch does not hold keep their values and their state, and a new key starts with fresh state.
    The arithmetic and the state are float32.

    Args:
        lookup: A `TableBatch` or a `ShardedTableBatch`.
        method: "sgd" subtracts `learning_rate * g`. "adagrad" divides that by the root of each
            value's sum of `g**2`. "rowwise_adagrad" keeps one sum for a row, of `mean(g**2)`.
            "adam" is torch's `SparseAdam`, with one count of steps for all rows.
        learning_rate: The size of a step.
        eps: It is added after the square root, and counts as at least 2**-63.
        betas: For "adam".
        weight_decay: A touched row is first scaled by `1 - learning_rate * weight_decay`.
        stochastic_rounding: Whether fp16 and bf16 rows round up or down by chance, so that small
            updates add up. Rounding to the nearest would lose them.
        seed: For that rounding.
        tables: The names or positions of the tables to train. The default is all of them.
        weight_decay_mode: "decoupled", or "l2" to add `weight_decay * row` to `g` instead.
        max_gradient: Each value of `grad_output` is first clamped to plus or minus this.

    Raises:
        ValueError: A table to train is not fp32, fp16 or bf16, is read-only, or overlaps another.
            One matrix under two names counts as one table.

    Example:
        >>> weight = np.zeros((2, 1), "float32")
        >>> optimizer = pe.Optimizer(pe.TableBatch({"item": weight}), "sgd", learning_rate=0.5)
        >>> optimizer.step(np.ones((1, 1)), {"item": [1]})
        >>> weight.tolist()
        [[0.0], [-0.5]]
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
        self._lookup, self._workspace, self._turns = lookup, Workspace(), Turns()
        self._stepper: int | None = None  # the thread that took the last step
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
            name: TableState(name, self._tables[name], self.method)
            for name in dict.fromkeys(self._owners.values())
        }
        trained = (self._tables[name] for name in self._states)
        self._stores = [table._store for table in trained if is_live(table)]
        self._tensors = tensors_under(self._tables[name] for name in self._owners)

    def _between_steps(self, work: Callable[[], _Result]) -> _Result:
        return in_turn([self._turns], work, True)

    @property
    def lookup(self) -> Any:
        """The lookup whose tables it trains."""
        return self._lookup

    @property
    def method(self) -> str:
        """The name of its update rule."""
        return self._settings.method

    @property
    def learning_rate(self) -> float:
        """You can set it between steps."""
        return self._settings.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._settings = self._settings._replace(learning_rate=as_amount(value, "learning_rate"))

    @property
    def steps(self) -> int:
        """How many steps it has taken. Adam's correction and the rounding depend on it."""
        return self._workspace.steps

    @steps.setter
    def steps(self, value: int) -> None:
        self._workspace.steps = as_count(value, "steps")

    @property
    def state(self) -> dict[Name, dict[str, Array]]:
        """Views of each trained table's state: `sum`, or Adam's `exp_avg` and `exp_avg_sq`.

        That of a table that changes is valid until its next write. A `Collection`'s is a copy, in
        the order of its `keys()`.
        """
        states = self._between_steps(lambda: {n: s.arrays() for n, s in self._states.items()})
        return {name: states[owner] for name, owner in self._owners.items()}

    def _adopt_state(self, name: Name, state: Mapping[str, Any]) -> None:
        self._between_steps(lambda: self._states[self._owners[name]].adopt(state))

    def step(
        self,
        grad_output: ArrayLike,
        indices: Any,
        offsets: ArrayLike | None = None,
        per_sample_weights: Any = None,
        *,
        lengths: ArrayLike | None = None,
    ) -> None:
        """Take one step, given the gradient of the lookup's result and then the lookup's arguments.

        Raises:
            IndexError: An id is out of range, in any feature. An error changes nothing.
            ValueError: An offset or a shape is bad, a gradient or a weight is not finite, or a
                row's gradient or its square overflows float32.
        """
        lookup, arguments = (
            self._lookup,
            (grad_output, indices, offsets, per_sample_weights, lengths),
        )
        if isinstance(lookup, TableBatch):
            return self._step_together([(lookup, *arguments)])

        def with_all_ranks() -> None:
            calls = lookup._collect_gradients(self._settings.clip, *arguments)
            self._take(lookup._everywhere(lambda: self._prepare(calls)))

        in_turn([self._turns], with_all_ranks)

    def _step_together(self, calls: Iterable[Sequence[Any]]) -> None:
        """One step from several calls: each a `TableBatch` on our tables and `step`'s arguments."""
        in_turn([self._turns], lambda: self._take(self._prepare(calls)))

    def _step_as(self, settings: Settings, steps: int, calls: Iterable[Sequence[Any]]) -> None:
        """For a caller that keeps the settings and the count of steps itself."""
        self._settings, self._workspace.steps = settings, steps
        self._step_together(calls)

    def _check_as(self, settings: Settings, calls: Iterable[Sequence[Any]]) -> None:
        """Raises what `_step_as` would, and takes no step."""
        self._settings = settings
        in_turn([self._turns], lambda: self._prepare(calls))

    def _call_for(self, name: Name, sums: Array, rows: Array) -> tuple[Any, ...]:
        """The call that a sparse gradient stands for. It passes over keys that are gone."""
        return self._unpooled[name], sums, rows, np.array([0, len(rows)])

    @functools.cached_property
    def _unpooled(self) -> dict[Name, TableBatch]:
        return {
            name: TableBatch(
                [each], pooling="none", on_missing="drop" if is_live(each) else "raise"
            )
            for name, each in self._tables.items()
        }

    def _take(self, prepared: Pass) -> None:
        for tensor in self._tensors:
            mark_written(tensor)
        self._stepper = threading.get_ident()
        prepared.take_step()

    def _prepare(self, given: Iterable[Sequence[Any]]) -> Pass:
        pinned = dict(zip(self._stores, pin_all([*self._stores]), strict=True))
        calls = [BatchCall(*call, pinned=pinned) for call in given]  # type: ignore[misc]
        tables = [
            pinned[table._store] if is_live(table) else as_rows(table, "tables")
            for table in map(self._tables.__getitem__, self._states)
        ]
        states = [
            state.for_rows(rows) for state, rows in zip(self._states.values(), tables, strict=True)
        ]
        prepared = Pass([call.planned for call in calls], tables)
        rule = self._settings.rule_for(self.steps + 1)
        try:
            prepared.prepare_step(self.method, rule, states, self._workspace)
        except BackwardFault as fault:
            raise self._explain(fault, calls, tables) from None
        return prepared

    def _explain(
        self, fault: BackwardFault, calls: list[BatchCall], tables: list[Any]
    ) -> Exception:
        if fault.kind not in ("gradient", "row"):
            return calls[fault.number].explain(fault)
        for call in calls:
            call.refuse_not_finite()
        if fault.kind == "gradient":
            return ValueError("grad_output changed while the call was reading it")
        name = list(self._states)[fault.number]
        if isinstance(self._tables[name], Collection):
            row = f"key {tables[fault.number].keys_of([fault.position]).to_array().item()!r:.80}"
        else:
            first = self._lookup._first_row(name) if isinstance(self._lookup, Sharded) else 0
            row = f"row {first + fault.position}"
        return ValueError(
            f"grad_output gives {row} of table {name!r} a gradient too large for {self.method} in "
            "float32; nothing was changed"
        )

    def __repr__(self) -> str:
        return f"Optimizer({self._lookup!r}, {self.method!r}, learning_rate={self.learning_rate})"

    def _state(self, pinned: Mapping[Store, Snapshot] | None = None) -> dict[str, Any]:
        """In its turn. docs/file-format.md specifies it."""
        return {
            "lookup": self._lookup,
            **self._settings._asdict(),
            "tables": self._names,
            "aliases": {name: owner for name, owner in self._owners.items() if name != owner},
            "steps": self.steps,
            "state": {name: state.stored(pinned) for name, state in self._states.items()},
        }

    def __getstate__(self) -> dict[str, Any]:
        state = self._between_steps(self._state)
        return {**state, "latest": _Latest(self, state["steps"])}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if isinstance(stored["lookup"], TableBatch):
            _join_tables(stored["lookup"], stored["aliases"])
        arguments = {key: stored[key] for key in ("lookup", "tables", *Settings._fields)}
        Optimizer.__init__(self, **arguments)
        if isinstance(latest := stored.get("latest"), dict):
            stored = stored | latest
        for name, rows in stored.get("rows", {}).items():
            restore_rows(self._tables[name], rows)
        self.steps = stored["steps"]
        for name in self._states:
            self._adopt_state(name, stored["state"][name])


class _Latest:
    """Ends an optimiser's pickle. If another thread may have stepped while its tables and state
    were being pickled, it holds them once more, as they are at one moment.

    Holding steps off instead would wedge the optimiser if pickling were interrupted.
    """

    def __init__(self, optimizer: Optimizer, steps: int) -> None:
        self._optimizer, self._steps = optimizer, steps

    def _copies(self) -> dict[str, Any]:
        optimizer = self._optimizer
        others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        if optimizer.steps == self._steps and optimizer._stepper not in others:
            return {}
        return {
            "steps": optimizer.steps,
            "state": copy.deepcopy(optimizer._state()["state"]),
            "rows": {name: copy_rows(optimizer._tables[name]) for name in optimizer._states},
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._optimizer._between_steps(self._copies),)


def _join_tables(lookup: TableBatch, owners: Mapping[Name, Name]) -> None:
    """Two views of one matrix are pickled as two matrices, and must become one again."""
    if owners:
        state = lookup.__getstate__()
        tables = {name: state["tables"][owners.get(name, name)] for name in state["tables"]}
        lookup.__setstate__(state | {"tables": tables})
