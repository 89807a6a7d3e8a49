"""The part of a module that holds a changing table: a Collection by raw id, or a LiveTable."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._batched.batch import TableBatch
from .._inputs.arrays import Array, as_array, as_integers
from .._ops.lookup import embedding, embedding_bag
from .._store.collection import Collection
from .._store.live import ChangingTable, LiveTable
from .._table.formats import FORMAT_OF_DTYPE
from ._gradients import Lookup
from ._store_steps import StoreParameter, settle_states_of, sparse_by_id, was_written
from ._tracers import is_compiling_only, needs_gradient, refuse_tracer
from ._views import describe, notes_on, to_tensor, view_rows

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
        return sparse_by_id(ctx.ids, gradient.contiguous()), None, None, None, None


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
        if parameter is not None and was_written(parameter):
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
        settle_states_of(table)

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
