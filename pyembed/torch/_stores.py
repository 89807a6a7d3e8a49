"""Tables that change outside torch: a LiveTable by row, and a Collection by raw id.

No tensor holds their rows. Their Parameter is a sparse tensor without entries, and its gradient
has the ids for indices, so a row that moves or is evicted passes its gradient to no other.
"""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import optimizer as optimizers

from .._batched.batch import TableBatch
from .._inputs.arrays import Array, as_array, as_integers
from .._ops.lookup import embedding, embedding_bag
from .._store.collection import Collection
from .._store.keys import listed, state_of_keys
from .._store.live import ChangingTable, LiveTable
from .._table.formats import FORMAT_OF_DTYPE
from .._training.optimizer import Optimizer
from ._gradients import Lookup
from ._tracers import is_compiling_only, needs_gradient, refuse_tracer
from ._views import describe, notes_on, sparse_rows, to_tensor, view_rows

_COLUMN = "column_"  # before its name, in a state dict
_ONE_ROW = np.zeros((1, 1), np.float32)


def is_store(value: Any) -> bool:
    return isinstance(value, ChangingTable | Collection)


def _is_whole(store: Any) -> bool:
    """And not a slice, which can only be read."""
    return isinstance(store, LiveTable | Collection)


def takes_raw_ids(weight: Any, admission: Mapping[str, Any]) -> bool:
    """Also refuses the options of `admit`, where they are wrong or of no use."""
    allowed = ("std", "min_count", "seed") if isinstance(weight, Collection) else ()
    for name in admission.keys() - allowed:
        raise TypeError(f"unexpected keyword argument {name!r} for a {type(weight).__name__}")
    if allowed:
        Collection(1).admit([], **admission)
    return bool(allowed)


def _sparse_rows(ids: Array, rows: Tensor) -> Tensor:
    """As tall as torch allows, so that making it dense fails before an id is used as a row."""
    return sparse_rows(ids, rows, ((2**63 - 1) // rows.shape[1], rows.shape[1]))


class StoreParameter(torch.nn.Parameter):
    """Stands for the rows of its `store` in autograd and in optimisers."""

    store: Any
    known_version: int  # any other shows a write in place, such as an average of weights

    def __new__(cls, store: Any, requires_grad: bool = True) -> "StoreParameter":
        _watch_optimizers()
        with torch.inference_mode(False):
            empty = _sparse_rows(np.arange(0), torch.empty(0, store.shape[1], dtype=torch.float))
            parameter = Tensor._make_subclass(cls, empty, requires_grad)
        parameter.store, parameter.known_version = store, parameter._version
        return parameter

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return StoreParameter, (self.store, self.requires_grad)

    __deepcopy__ = None  # type: ignore[assignment]  # so that a copy is made as a pickle is


def _was_written(parameter: Tensor) -> bool:
    return type(parameter) is StoreParameter and parameter._version != parameter.known_version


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


class _RowStates:
    """A changing table's entry in a torch optimiser's state. That must follow the rows, so it is
    kept in an `Optimizer` for each method. A copy is its state dict."""

    def __init__(self, store: Any, saved: Mapping[str, Any]) -> None:
        self._store = store
        self.load_state_dict(saved)

    def kernel(self, method: str) -> Optimizer:
        if method not in self._kernels:
            self._kernels[method] = Optimizer(TableBatch([self._store]), method)
        return self._kernels[method]

    def state_dict(self) -> dict[str, Any]:
        """A copy of each method's state, with the keys that it goes by."""
        saved = {}
        for method, kernel in self._kernels.items():
            held = kernel.__getstate__()["state"][0].items()
            saved[method] = {n: torch.tensor(x["words"] if n == "keys" else x) for n, x in held}
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._kernels: dict[str, Optimizer] = {}
        for method, tensors in saved.items():
            given: Any = {name: tensor.numpy() for name, tensor in tensors.items()}
            if "keys" in given:
                given["keys"] = state_of_keys(listed(given["keys"]))
            self.kernel(method)._adopt_state(0, given)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.state_dict().items())


def kernel_in(states: Any, parameters: list[StoreParameter], method: str) -> Optimizer:
    """For the Parameters of one table, which then have one entry in an optimiser's `states`."""
    state = max((states[each] for each in parameters), key=len)  # a frozen one's may not be saved
    if not isinstance(state.get("rows"), _RowStates):
        state["rows"] = _RowStates(parameters[0].store, state.get("rows", {}))
    state.setdefault("step", 0)
    states.update(dict.fromkeys(parameters, state))
    return state["rows"].kernel(method)  # type: ignore[no-any-return]


def in_tensors(saved: Any) -> Any:
    """An optimiser's state dict, with tensors in place of the states of changing tables."""
    if isinstance(saved, _RowStates):
        return saved.state_dict()
    return {key: in_tensors(x) for key, x in saved.items()} if type(saved) is dict else saved


class _RawIds:
    """Looks up a Collection without gradients, in eager calls and for the operators in a graph."""

    def __init__(self, table: Collection) -> None:
        self._batch = functools.cache(lambda mode: TableBatch([table], pooling=mode))

    def __call__(self, input: Any, offsets: Any, weights: Any, mode: str, closed: bool) -> Tensor:
        ids = as_integers(input, "input", IndexError)
        if mode == "none":
            rows = self._batch(mode)(ids.ravel(), [0, ids.size])
            return to_tensor(rows.reshape(*ids.shape, rows.shape[1]))
        borders = _borders(ids, offsets, weights, mode, closed)
        weights = None if weights is None else as_array(weights, "per_sample_weights").ravel()
        return to_tensor(self._batch(mode)(ids.ravel(), borders, weights))


def _borders(ids: Array, offsets: Any, weights: Any, mode: str, closed: bool) -> Array:
    """Where each bag starts, and the last one ends. A lookup in one row checks the arguments."""
    if ids.ndim != 2 or offsets is not None or weights is not None:
        options: Any = {"mode": mode, "per_sample_weights": weights, "include_last_offset": closed}
        embedding_bag(np.zeros(ids.shape, np.int32), _ONE_ROW, offsets, **options)
    if ids.ndim == 2:
        return np.arange(len(ids) + 1) * ids.shape[1]  # type: ignore[no-any-return]
    starts: Array = as_integers(offsets, "offsets").astype(np.int64)
    return starts if closed else np.append(starts, len(ids))


class _Learn(torch.autograd.Function):
    """Gives each id the gradient of one row of `result`, times a factor."""

    @staticmethod
    def forward(ctx: Any, parameter: Any, result: Array, ids: Array, *spread: Any) -> Tensor:
        ctx.ids, (ctx.sources, ctx.factors) = ids.astype(np.int64), spread
        return to_tensor(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.sources is None and ctx.factors is None:  # another parameter may get it too
            gradient = gradient.clone(memory_format=torch.contiguous_format)
        if ctx.sources is not None:
            gradient = gradient.index_select(0, to_tensor(ctx.sources))
        if ctx.factors is not None:
            gradient = gradient * to_tensor(ctx.factors)[:, None]
        return _sparse_rows(ctx.ids, gradient.contiguous()), None, None, None, None


def _rows(parameter: Any, table: Any, ids: Array, is_known: Any, counts: Any) -> Tensor:
    """The masks say which ids have a row, and which of those get a gradient. None is all."""
    if is_known is None:
        rows = embedding(ids, table)
    else:
        rows = np.zeros((len(ids), table.shape[1]), np.float32)
        rows[is_known] = embedding(ids[is_known], table)
    sources = None if counts is None else np.flatnonzero(counts)
    return _Learn.apply(parameter, rows, ids if counts is None else ids[counts], sources, None)  # type: ignore[no-any-return,no-untyped-call]


def _pooled(parameter: Any, table: Any, ids: Array, borders: Array, weights: Any, mode: str) -> Any:
    if mode == "max" or needs_gradient(weights):  # backward needs the rows as they are now
        rows, bags = _rows(parameter, table, ids, None, None), (borders, weights, mode, True, None)
        return Lookup.apply(torch.arange(len(ids)), rows, (), None, *bags, False, False)  # type: ignore[no-untyped-call]
    options: Any = {"mode": mode, "per_sample_weights": weights, "include_last_offset": True}
    pooled, lengths = embedding_bag(ids, table, borders, **options), np.diff(borders)
    sources = None if (lengths == 1).all() else np.repeat(np.arange(len(lengths)), lengths)
    factors: Any = None if weights is None else np.array(as_array(weights, "weights"), np.float32)
    if mode == "mean" and sources is not None:
        factors = (1 if factors is None else factors) / lengths[sources].astype(np.float32)
    return _Learn.apply(parameter, pooled, ids, sources, factors)  # type: ignore[no-untyped-call]


class Store(torch.nn.Module):
    """The part of a module that holds a changing table."""

    def __init__(self, table: Any, padding: int | None, admission: Mapping[str, Any]) -> None:
        super().__init__()
        self.table, self.admission = table, dict(admission)
        self.by_key = isinstance(table, Collection)
        if self.by_key and table._live_rows().kind == "strings":
            raise TypeError("weight has strings for keys, but a tensor holds integer ids")
        if self.by_key and padding is not None and padding in table:
            raise ValueError(f"padding_idx={padding} is a key of the collection; remove it first")
        self.can_learn = _is_whole(table) and table.format in FORMAT_OF_DTYPE.values()
        self.register_parameter("rows", StoreParameter(table) if self.can_learn else None)
        with torch.inference_mode(False):
            self.stand_in = torch.empty(0, 0, dtype=torch.uint8)
        self._stand_behind()

    def _stand_behind(self) -> None:
        """Makes lookups in the stand-in go to the table."""
        notes_on(self.stand_in)["store"] = _RawIds(self.table) if self.by_key else self.table

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._stand_behind()

    def _learns(self) -> bool:
        return bool(self.can_learn and next(self.parameters()).requires_grad)

    def leaves_the_graph(self) -> bool:
        """No graph can admit an id, or give the gradient. Only torch.compile can do without."""
        admits = self.by_key and self.training
        if is_compiling_only():  # which cannot ask a sparse tensor whether it is frozen
            return admits or (self.can_learn and torch.is_grad_enabled())
        if admits:
            raise ValueError("a traced graph cannot admit ids; call eval() to trace the module")
        if self._learns():
            refuse_tracer(self)
        return False

    def __prepare_scriptable__(self) -> Any:
        self.leaves_the_graph()
        return self

    def run(self, input: Tensor, offsets: Any, weights: Any, *settings: Any) -> Tensor | None:
        """Admits the ids. Gives the result if that needs a gradient, and otherwise None."""
        (mode, closed, padding), parameter = settings, self._parameters["rows"]
        admits = self.by_key and self.training
        has_gradient = torch.is_grad_enabled() and (self._learns() or needs_gradient(weights))
        if parameter is not None and (parameter._nnz() or _was_written(parameter)):
            raise RuntimeError("only an optimiser's step can change this table's Parameter")
        if not (admits or has_gradient):
            return None
        given = as_integers(input, "input", IndexError)
        borders = None if mode == "none" else _borders(given, offsets, weights, mode, closed)
        ids, table, is_known = given.ravel(), self.table, None
        counts = None if padding is None else ids != padding
        if admits and torch._C._current_graph_task_id() < 0:  # a checkpoint has seen these ids
            table.admit(ids if counts is None else ids[counts], **self.admission)
        if not has_gradient:
            return None
        if self.by_key:
            table = table._frozen()
            is_known = counts = None if (found := table._has(ids)).all() else found
        if borders is None:
            rows = _rows(parameter, table, ids, is_known, counts)
            return rows.view(*given.shape, rows.shape[1])
        weights = None if weights is None else torch.as_tensor(weights).reshape(-1)
        if counts is not None:
            ids, borders = ids[counts], np.append(0, counts.cumsum())[borders]
            weights = None if weights is None else weights[counts]
        return _pooled(parameter, table, ids, borders, weights, mode)  # type: ignore[no-any-return]

    def names(self) -> list[str]:
        """Of its entries in the state dict."""
        keyed = ["keys", *(_COLUMN + name for name in self.table.columns)] if self.by_key else []
        return ["packed", "row_format", *keyed]

    def contents(self) -> dict[str, Tensor]:
        """A Collection's keys start with the one that it would evict first."""
        arrays = {"row_format": np.array(describe(self.table))}
        if self.by_key:
            frozen = self.table._frozen()
            snapshot = frozen._live_rows()
            ages = snapshot.ages_of(snapshot.ids()).astype(np.int64)
            keys = arrays["keys"] = frozen.keys()[np.argsort(-ages, kind="stable")]
            arrays |= {_COLUMN + name: frozen.column(name, keys) for name in frozen.columns}
        arrays["packed"] = np.array((frozen._packed(keys) if self.by_key else self.table).packed)
        return {name: to_tensor(array) for name, array in arrays.items()}

    def check(self, given: dict[str, Tensor]) -> None:
        if not given:
            return
        if lacking := [name for name in self.names() if name not in given]:
            raise ValueError(f"it lacks {lacking}")
        if not _is_whole(self.table):
            raise ValueError("its table is a slice of a LiveTable, which cannot be written to")
        count = len(given["packed"])
        if self.by_key:  # on a trial, so that the load itself cannot fail half way
            table = self.table
            names = "layout", "exponent_bits", "exponent_bias", "columns", "capacity"
            options = {name: getattr(table, name) for name in names}
            self._fill(Collection(table.shape[1], table.format, **options), given)
        elif count < len(self.table):
            raise ValueError(f"it has {count} rows; a LiveTable of {len(self.table)} cannot shrink")
        view_rows(given["packed"], describe(self.table))

    def _fill(self, table: Any, given: dict[str, Tensor]) -> None:
        columns = {name: given[_COLUMN + name] for name in table.columns}
        table.upsert(given["keys"], view_rows(given["packed"], describe(table)), columns)

    def load(self, given: dict[str, Tensor]) -> None:
        table = self.table
        if self.by_key:
            held, keys = table.keys(), given["keys"].numpy()
            table.remove(held[~np.isin(held.view(np.int64), keys.astype(np.int64))])
            self._fill(table, given)
        else:
            rows, count = view_rows(given["packed"], describe(table)), len(table)
            table.update(np.arange(count), rows[:count])
            table.append(rows[count:])

    def for_a_copy(self, state: dict[str, Any]) -> dict[str, Any]:
        """Of the module around it. Nothing would change a copied LiveTable that cannot learn."""
        if self.by_key or self.can_learn:
            return state
        others = {name: each for name, each in state["_modules"].items() if each is not self}
        return state | self.contents() | {"_modules": others, "_verbatim": tuple(self.names())}

    def _apply(self, *arguments: Any, **named: Any) -> Any:
        return self  # torch cannot cast or move the rows

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """The module around it saves and loads the rows."""

    _load_from_state_dict = _save_to_state_dict  # type: ignore[assignment]
