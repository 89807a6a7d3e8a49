"""How a module holds, saves and loads one table."""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from .. import _stored
from .._inputs.arrays import Array, as_array, as_int
from .._ops.lookup import embedding
from .._table.formats import FORMATS
from .._table.table import AnyTable, Table
from . import _peers
from ._lookups import computed_as
from ._stores import Store, is_store, takes_raw_ids
from ._views import borrow, describe, notes_on, to_tensor, view_rows

_PLACEHOLDER_SHAPE = (1,)
_holders: weakref.WeakSet[Any] = weakref.WeakSet()  # to find those that share a table


@torch.inference_mode(False)  # so that it can be loaded into in any mode
def _tensor_of(weight: Any, rows: Table | Array) -> torch.Tensor:
    """The caller's own storage if it has one: a second one over the same memory would be left
    dangling when torch moves the first."""
    if isinstance(weight, Table) and weight._anchor:
        weight = weight._anchor.tensors[0]
    if isinstance(weight, torch.Tensor):
        return weight if weight.requires_grad else weight.detach()
    return borrow(rows.packed if isinstance(rows, Table) else rows)


@torch.inference_mode(False)
def _repointed(old: torch.Tensor, given: torch.Tensor, assigns: bool) -> torch.Tensor:
    """`old` on other memory, wherever torch allows it, so that its sharers follow."""
    new = given.detach() if assigns else torch.empty_like(old).copy_(given.detach())
    if (old.device, old.is_inference()) != (new.device, new.is_inference()):
        return new
    notes_on(old).clear()
    old.data = new
    return old


class StoredRows(torch.nn.Module):
    """Holds one table: floats as `weight`, or a Table as the tensors `packed` and `row_format`.

    A Parameter is torch's to manage. Anything else is borrowed and never written to: a load points
    the tensor, which modules on one table share, at new memory. Bytes never go by the name
    `weight`, so that code which reads it as floats fails loudly. Nor are they buffers, which torch
    would cast, average and broadcast. For a table that changes, `packed` is an empty stand-in.
    """

    __jit_unused_properties__ = ("table",)
    if TYPE_CHECKING:  # TorchScript would read the annotation
        weight: Any
        packed: torch.Tensor
        _verbatim: tuple[str, ...]  # the tensors that are in the state dict, but no buffers
    _saves_placeholder = False  # a `weight` that fits no float table, so that loading one fails
    _method = "auto"  # by which packed rows were quantised

    def __init__(self, weight: Any, padding_idx: Any, dtype: Any, admission: Any) -> None:
        torch.nn.Module.__init__(self)  # not nn.Embedding's, which would make a table
        is_packed = isinstance(weight, AnyTable)
        rows = weight if is_packed else as_array(weight, "weight")
        like = embedding([], rows, dtype=computed_as(dtype, rows))  # also checks both arguments
        self.num_embeddings, self.embedding_dim = rows.shape
        self._row_format, self._verbatim = describe(rows) if is_packed else (), ()
        self.padding_idx = None if padding_idx is None else as_int(padding_idx, "padding_idx")
        if not takes_raw_ids(weight, admission) and self.padding_idx is not None:
            if not -len(rows) <= self.padding_idx < len(rows):
                raise ValueError(f"padding_idx={padding_idx} is out of range for {len(rows)} rows")
            self.padding_idx %= len(rows)
        if isinstance(weight, torch.nn.Parameter):
            self.weight = weight
        elif is_store(weight):
            self.store = Store(weight, self.padding_idx, admission)
            self.packed = self.store.stand_in
            del self.num_embeddings  # it changes, so __getattr__ gives it
        elif is_packed:
            self._keep(packed=_tensor_of(weight, rows), row_format=torch.tensor(self._row_format))
            self._method = weight.method
            _holders.add(self)
        else:
            self.register_buffer("weight", _tensor_of(weight, rows))
        # A buffer, so that half() and to() change the result's type as they do in torch.
        follows_weight = dtype is None and not is_packed
        result_like = None if follows_weight else to_tensor(like).new_empty(1, dtype=dtype).zero_()
        self.register_buffer("_result_like", result_like, persistent=False)
        vars(self).update(max_norm=None, norm_type=2.0, scale_grad_by_freq=False, sparse=False)

    def _keep(self, **tensors: torch.Tensor) -> None:
        vars(self).update(tensors, _verbatim=(*self._verbatim, *tensors))

    def _rows(self) -> torch.Tensor:
        """The stored tensor, without the cost of Module.__getattr__."""
        rows = self.packed if self._row_format else self._parameters.get("weight")
        return self.weight if rows is None else rows

    def _asked_dtype(self) -> torch.dtype | None:
        like = self._buffers["_result_like"]
        return None if like is None else like.dtype

    def _operands(self) -> tuple[torch.Tensor, list[int], torch.dtype]:
        """The table as the operators take it. Every tracer, and TorchScript, can follow this."""
        row_format: list[int] = []
        if hasattr(self, "packed"):
            rows, row_format = self.packed, list(self._row_format)
        else:
            rows = self.weight
        like = self._result_like
        return rows, row_format, rows.dtype if like is None else like.dtype

    @property
    def table(self) -> Any:
        """A view of the rows, for pyembed's own functions."""
        if "store" in self._modules:
            return self.store.table
        return view_rows(self._rows(), self._row_format, self._method)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and self.__dict__.get("_row_format"):
            raise AttributeError(
                f"this {type(self).__name__} holds packed rows and no float weight; use its "
                "`table`, or give convert the format None for this module"
            )
        if name == "num_embeddings" and self.__dict__.get("_row_format"):
            return len(self.table)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_unread = name == "max_norm" or (name == "weight" and vars(self).get("_row_format"))
        if is_unread and value is not None:
            raise AttributeError(f"this module would ignore {name}; restore it first")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _holders.add(self)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad and not list(self.parameters()):
            raise ValueError("requires_grad=True needs a weight that is a float Parameter")
        return super().requires_grad_(requires_grad)

    def _apply(self, fn: Any, *arguments: Any, **named: Any) -> Any:
        for name in self._verbatim:
            old = vars(self)[name]
            like = fn(old.new_empty(0))
            vars(self)[name] = fn(old) if like.dtype == old.dtype else old.to(like.device)
        return super()._apply(fn, *arguments, **named)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return self.store.for_a_copy(state) if "store" in self._modules else state

    def _saved_names(self) -> list[str]:
        if "store" in self._modules:
            return self.store.names()
        unsaved = self._non_persistent_buffers_set - self._buffers.keys()
        return [name for name in self._verbatim if name not in unsaved]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        tensors = self.store.contents() if "store" in self._modules else vars(self)
        own = {name: tensors[name].detach() for name in self._saved_names()}
        own |= {"weight": torch.zeros(_PLACEHOLDER_SHAPE)} if self._saves_placeholder else {}
        destination.update({prefix + name: tensor for name, tensor in own.items()})

    def _adapt_state(self, state: dict[str, Any], prefix: str) -> None:
        """Rewrites this table's entries in `state` to the form that it saves them in."""
        is_placeholder = getattr(state.get(prefix + "weight"), "shape", None) == _PLACEHOLDER_SHAPE
        if is_placeholder and self._row_format and prefix + "row_format" in state:
            del state[prefix + "weight"]
        _peers.adapt_state(self, state, prefix)
        _stored.unpack_position_table(self, state, prefix)

    def _check_state(self, state: dict[str, Any], prefix: str, assigns: bool) -> None:
        rows = "packed" if self._row_format else "weight"
        row_format = state.get(prefix + "row_format")
        given = {n: state[prefix + n] for n in (rows, *self._saved_names()) if prefix + n in state}
        for name, tensor in given.items():
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                raise ValueError(f"its {name} is no dense tensor")
            may_be_meta = self._rows().is_meta or (assigns and name in self._parameters)
            if tensor.is_meta and not may_be_meta:
                raise ValueError("it is on the meta device, which holds no data")
        if given.keys() & {rows, "row_format"} and not getattr(row_format, "is_meta", False):
            saved = () if row_format is None else tuple(row_format.tolist())
            fixed = 4 if saved[1:2] == (FORMATS.index("fp8"),) and self._verbatim else None
            if saved[:fixed] != self._row_format[:fixed]:  # fp8's bias comes with its rows
                raise ValueError(
                    f"it was saved with row_format {saved}, but this module has "
                    f"{self._row_format}; convert the model to the format that was saved"
                )
        if "packed" in given and given["packed"].dtype != torch.uint8:
            raise ValueError(f"packed rows are uint8, not {given['packed'].dtype}")
        if "store" in self._modules:
            return self.store.check(given)
        for name, tensor in given.items():
            if tensor.shape != (shape := getattr(self, name).shape):
                raise ValueError(f"size mismatch: its {name} has shape {tensor.shape}, not {shape}")

    def _refusal_of_state(self, state: dict[str, Any], prefix: str, assigns: bool) -> str | None:
        """Adapts `state`, and says why it cannot be loaded, if it cannot."""
        try:
            self._adapt_state(state, prefix)
            self._check_state(state, prefix, assigns)
        except (ValueError, TypeError, RuntimeError) as error:
            return f"cannot load {prefix}{'packed' if self._row_format else 'weight'}: {error}"
        return None

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _, missing, _, errors = rest
        assigns, names = metadata.get("assign_to_params_buffers", False), self._saved_names()
        if refusal := self._refusal_of_state(state, prefix, assigns):
            errors.append(refusal)
            return
        given = {name: state.pop(prefix + name) for name in names if prefix + name in state}
        missing += [prefix + n for n in names if n not in given and not n.startswith("optimizer_")]
        if "store" not in self._modules:
            for name, tensor in given.items():
                vars(self)[name] = _repointed(vars(self)[name], tensor, assigns)
            if "row_format" in given and not given["row_format"].is_meta:
                self._take_format(tuple(given["row_format"].tolist()))
        elif given:
            self.store.load(given)
        if "weight" in self._buffers and prefix + "weight" in state:  # torch would load in place
            new = _repointed(self.weight, state[prefix + "weight"], assigns)
            state[prefix + "weight"] = self._buffers["weight"] = new
        resumed = _stored.take_optimizer_state(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)
        vars(self._rows()).update(resumed)

    def _take_format(self, saved: tuple[int, ...]) -> None:
        for each in list(_holders) if saved != self._row_format else ():
            if vars(each).get("packed") is self.packed:
                vars(each).update(_row_format=saved, row_format=torch.tensor(saved))

    def extra_repr(self) -> str:
        format = FORMATS[self._row_format[1]] if self._row_format else self._rows().dtype
        return f"{self.num_embeddings}, {self.embedding_dim}, {format}"
