"""How a module holds, saves and loads one table."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._inputs.arrays import Array, as_array, as_int
from .._ops.lookup import embedding
from .._store.live import LiveTable, _LiveSlice, _snapshot
from .._table.formats import FORMATS
from .._table.table import Table
from ._lookups import computed_as
from ._tensors import borrow, to_tensor
from ._views import LIVE_TABLES, View, describe, view_rows

STATE_PREFIX = "optimizer_"  # of the buffers that hold a fused optimiser's state
_STATE = frozenset(STATE_PREFIX + name for name in ("step", "sum", "exp_avg", "exp_avg_sq"))
_PLACEHOLDER_SHAPE = (1,)
_BORROWED = frozenset(("weight", "packed", "row_format", "index_remapping"))
_TORCH_SETTINGS = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}
_UNTRAINED = {"_is_trainable": False, "fused_optimizer": None}


@torch.inference_mode(False)  # so that it can be loaded into in any mode
def _tensor_of(weight: Any, rows: Table | Array) -> torch.Tensor:
    """The caller's own storage if it has one: a second one over the same memory would be left
    dangling when torch moves the first."""
    if isinstance(weight, Table) and weight._anchor:
        weight = weight._anchor.tensor
    if isinstance(weight, torch.Tensor):
        return weight.detach()
    return borrow(rows.packed if isinstance(rows, Table) else rows)


def _repoint(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """`old` on the memory of `new`, wherever torch allows it, so that its sharers follow."""
    if (old.device, old.is_inference()) != (new.device, new.is_inference()):
        return new.detach()
    LIVE_TABLES.pop(old, None)
    old.data = new
    return old


class StoredRows(torch.nn.Module):
    """Holds one table: floats as `weight`, or a Table as the buffers `packed` and `row_format`.

    A Parameter is torch's to manage. Anything else is borrowed as a buffer and never written to:
    a load points that buffer, which modules on one table share, at new memory. Bytes never go by
    the name `weight`, so that code which reads it as floats fails loudly.
    """

    __jit_unused_properties__ = ("table",)
    if TYPE_CHECKING:  # TorchScript would read the annotation
        weight: Any
        fused_optimizer: Any
        _is_trainable: bool
    # Defaults for modules that were saved without these.
    _saves_placeholder = False  # a `weight` that fits no float table, so that loading one fails
    _loads_packed = False  # whether a float table takes packed rows from a state dict

    def __init__(self, weight: Any, padding_idx: int | None, dtype: torch.dtype | None) -> None:
        torch.nn.Module.__init__(self)  # not nn.Embedding's, which would make a table
        rows = weight if isinstance(weight, Table) else as_array(weight, "weight")
        like = embedding([], rows, dtype=computed_as(dtype, rows))  # also checks both arguments
        self.num_embeddings, self.embedding_dim = rows.shape
        self._row_format = describe(rows) if isinstance(rows, Table) else ()
        self._rows_name = "packed" if self._row_format else "weight"
        if isinstance(weight, torch.nn.Parameter):
            self.weight = weight
        else:
            self.register_buffer(self._rows_name, _tensor_of(weight, rows))
        self._view: View | None = None
        if isinstance(rows, Table):
            self.register_buffer("row_format", torch.tensor(self._row_format))
            if not rows._anchor:
                self._view = View(self._rows(), rows=rows)
        # A buffer, so that half() and to() change the result's type as they do in torch.
        follows_weight = dtype is None and not self._row_format
        result_like = None if follows_weight else to_tensor(like).new_empty(1, dtype=dtype).zero_()
        self.register_buffer("_result_like", result_like, persistent=False)
        self.padding_idx = None if padding_idx is None else as_int(padding_idx, "padding_idx")
        if self.padding_idx is not None:
            if not -len(rows) <= self.padding_idx < len(rows):
                raise ValueError(f"padding_idx={padding_idx} is out of range for {len(rows)} rows")
            self.padding_idx %= len(rows)
        self.__dict__.update(_TORCH_SETTINGS | _UNTRAINED)
        if isinstance(rows, LiveTable | _LiveSlice):
            LIVE_TABLES[self._rows()] = rows
            del self.num_embeddings  # it grows, so __getattr__ gives it

    def _rows(self) -> torch.Tensor:
        """The stored tensor, without the cost of Module.__getattr__."""
        rows = self._buffers.get(self._rows_name)
        rows = self._parameters.get("weight") if rows is None else rows
        return self.weight if rows is None else rows

    def _current_view(self) -> View:
        view, rows = self._view, self._rows()
        if view is None or not view.shows(rows):
            view = self.__dict__["_view"] = View(rows, self._row_format)
        return view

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
    def table(self) -> Table | Array:
        """A view of the rows, for pyembed's own functions."""
        view = self._current_view()
        return view.rows if view.is_given else view_rows(self._rows(), self._row_format)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and self.__dict__.get("_row_format"):
            raise AttributeError(
                f"a quantised {type(self).__name__} has no float weight; use its `table`, or give "
                "convert the format None for this module"
            )
        if name == "num_embeddings" and self.__dict__.get("_row_format"):
            return len(LIVE_TABLES.get(self._rows(), self._rows()))
        return super().__getattr__(name)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad and "weight" not in self._parameters:
            raise ValueError("requires_grad=True needs a weight that is a float Parameter")
        return super().requires_grad_(requires_grad)

    def _release_old_rows(self) -> None:
        if self._view is not None and not self._view.shows(self._rows()):
            self._view = None

    def _state_names(self) -> list[str]:
        return [name for name in self._buffers if name in _STATE]

    def _apply(self, fn: Any, *arguments: Any, **named: Any) -> Any:
        state = {id(self._buffers[name]) for name in self._state_names()}

        def keeping_state_exact(tensor: torch.Tensor) -> Any:
            new = fn(tensor)
            is_rounded = id(tensor) in state and new.dtype != tensor.dtype
            return tensor.to(new.device) if is_rounded else new

        super()._apply(keeping_state_exact, *arguments, **named)  # type: ignore[no-untyped-call]
        self._release_old_rows()
        return self

    def _live_snapshot(self) -> dict[str, torch.Tensor]:
        """What to save in place of `packed`, if that stands for a LiveTable."""
        live = LIVE_TABLES.get(self._rows())
        return {} if live is None else {"packed": to_tensor(_snapshot(live).packed)}

    def __getstate__(self) -> dict[str, Any]:
        own = {"_view": None, "_buffers": self._buffers | self._live_snapshot()}
        return {**super().__getstate__(), **own}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**_TORCH_SETTINGS, **_UNTRAINED, "_view": None, **state})  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: rows for name, rows in self._live_snapshot().items()})
        if self._saves_placeholder:
            destination[prefix + "weight"] = torch.zeros(_PLACEHOLDER_SHAPE)

    def _adapt_state(self, state: dict[str, Any], prefix: str) -> None:
        """Rewrites this table's entries in `state` to the form that it saves them in."""
        if prefix + "weight" in state and f"{prefix}{STATE_PREFIX}step" not in state:
            for name in self._state_names():  # the original's state dict has none, so ours stays
                state.setdefault(prefix + name, self._buffers[name])
        weight, packed, row_format = (prefix + key for key in ("weight", "packed", "row_format"))
        is_placeholder = getattr(state.get(weight), "shape", None) == _PLACEHOLDER_SHAPE
        if is_placeholder and (self._row_format or self._loads_packed) and row_format in state:
            del state[weight]
        if self._loads_packed and packed in state and row_format in state:
            table: Any = view_rows(state.pop(packed).cpu(), state.pop(row_format).tolist())
            state[weight] = to_tensor(table.dequantize()).to(self.weight.dtype)

    def _check_state(self, state: dict[str, Any], prefix: str) -> None:
        key, own = prefix + self._rows_name, self._rows()
        if own in LIVE_TABLES:  # it may have grown
            own.data = borrow(LIVE_TABLES[own].packed)
        rows, row_format = state.get(key), state.get(prefix + "row_format")
        if rows is not None or (row_format is not None and self._row_format):
            saved = () if row_format is None else tuple(torch.as_tensor(row_format).tolist())
            if saved != self._row_format:
                raise ValueError(
                    f"it was saved with row_format {saved}, but this module has "
                    f"{self._row_format}; convert the model to the format that was saved"
                )
        for name in self._state_names():
            given, kept = state.get(prefix + name), self._buffers[name]
            if given is not None and kept is not None and np.shape(given) != kept.shape:
                raise ValueError(f"its {name} has shape {np.shape(given)}, not {kept.shape}")
        if isinstance(rows, torch.Tensor):
            if rows.shape != own.shape:
                raise ValueError(f"size mismatch: it has shape {rows.shape}, not {own.shape}")
            if self._row_format and (rows.dtype, rows.layout) != (torch.uint8, torch.strided):
                raise ValueError(f"packed rows are dense uint8, not {rows.layout} {rows.dtype}")

    def _refusal_of_state(self, state: dict[str, Any], prefix: str, assigns: bool) -> str | None:
        """Adapts `state`, and says why it cannot be loaded, if it cannot."""
        key = prefix + self._rows_name
        try:
            may_be_meta = self._rows().is_meta or (assigns and "weight" in self._parameters)
            if getattr(state.get(key), "is_meta", False) and not may_be_meta:
                raise ValueError("it is on the meta device, which holds no data")
            self._adapt_state(state, prefix)
            self._check_state(state, prefix)
        except (ValueError, TypeError, RuntimeError) as error:
            return f"cannot load {key}: {error}"
        return None

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        errors, assigns = rest[-1], metadata.get("assign_to_params_buffers", False)
        count = len(errors)
        if refusal := self._refusal_of_state(state, prefix, assigns):
            errors.append(refusal)
            return
        # torch loads in place, so it gets a twin with new buffers. Readers see them once whole.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        borrowed = {n: b for n, b in self._buffers.items() if n in _BORROWED and b is not None}
        with torch.inference_mode(False):
            twin._buffers = self._buffers | {n: torch.empty_like(b) for n, b in borrowed.items()}
            torch.nn.Module._load_from_state_dict(twin, state, prefix, metadata, *rest)
        for name, new in twin._buffers.items():
            if new is not None and len(errors) == count and prefix + name in state:
                self._buffers[name] = _repoint(borrowed[name], new) if name in borrowed else new
        self._release_old_rows()

    def extra_repr(self) -> str:
        format = FORMATS[self._row_format[1]] if self._row_format else self._rows().dtype
        return f"{self.num_embeddings}, {self.embedding_dim}, {format}"
