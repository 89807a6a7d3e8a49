"""What the modules of many tables share, and the stand-in for FBGEMM's."""

from collections.abc import Sequence
from operator import getitem
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._jit_internal import is_scripting

from .._table.formats import row_format
from . import _fused
from ._lookups import BatchedLookup, Plan
from ._modules import Embedding
from ._rows import StoredRows
from ._tensors import is_eager, needs_gradient
from ._views import View


def __getattr__(name: str) -> Any:
    if name != "EmbeddingBagCollection":  # pickles from version 1 look for it here
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _torchrec

    return _torchrec.EmbeddingBagCollection


class _Cached:
    """A lookup, and where to find the tensors that it must still be a view of."""

    def __init__(self, holders: list[StoredRows], plan: Plan) -> None:
        remapped = [holders[number]._buffers for number in plan.remapped]
        views = [holder._current_view() for holder in holders]
        views += [View(buffers["index_remapping"]) for buffers in remapped]  # type: ignore[arg-type]
        self.lookup, self._holders = BatchedLookup(plan, views), holders
        stores = [h._parameters if "weight" in h._parameters else h._buffers for h in holders]
        self._stores: list[Any] = stores + remapped
        self._names = [h._rows_name for h in holders] + ["index_remapping"] * len(remapped)

    def is_current(self, holders: list[StoredRows]) -> bool:
        tensors = map(getitem, self._stores, self._names)
        try:
            return holders == self._holders and self.lookup.views.show(tensors)
        except KeyError:  # a weight has changed its kind, as under a parametrization
            return False


class ManyTables(torch.nn.Module):
    """Keeps its tables in submodules, for state_dict, and a lookup that views them all."""

    _TABLES = "embedding_bags"  # the ModuleDict's name
    if TYPE_CHECKING:  # TorchScript would read an annotation, and a comment that ignores a type
        embedding_bags: Any
        embeddings: Any

    def __init__(self, tables: dict[str, StoredRows], plan: Plan) -> None:
        torch.nn.Module.__init__(self)  # not that of a peer's class, which would make tables
        self.add_module(self._TABLES, torch.nn.ModuleDict(tables))
        self._plan = plan.to_json()
        self._cached: _Cached | None = None
        self._is_trainable = False

    def _holders(self) -> dict[str, StoredRows]:
        return self._modules[self._TABLES]._modules  # type: ignore[union-attr,return-value]

    def _lookup(self) -> BatchedLookup:
        holders, cached = list(self._holders().values()), self._cached
        if cached is None or not cached.is_current(holders):
            cached = self.__dict__["_cached"] = _Cached(holders, Plan.from_json(self._plan))
        return cached.lookup

    def _call(
        self, lookup: BatchedLookup, indices: Any, offsets: Any, weights: Any, lengths: Any
    ) -> Tensor:
        """An eager call, where no table wants a `grad` of its own."""
        if not (self._is_trainable and torch.is_grad_enabled()):
            return lookup(indices, offsets, weights, lengths)
        result = lookup(
            indices, offsets, weights.detach() if needs_gradient(weights) else weights, lengths
        )
        bags, holders = (indices, offsets, weights, lengths), self._holders().values()
        tensors = [holder._rows() for holder in holders]
        tensors += [h.index_remapping for h in holders if "index_remapping" in h._buffers]
        return _fused.record(result, lookup.batch, lookup.views, tensors, holders, bags)

    def _operands(self) -> tuple[list[Tensor], list[int]]:
        """The tables as the operators take them."""
        tables: list[Tensor] = []
        remappings: list[Tensor] = []
        formats: list[int] = []
        for holder in self.embedding_bags.values():
            rows, format, _ = holder._operands()
            tables.append(rows)
            formats += format if len(format) > 0 else [0, 0, 0, 0, 0]
            if hasattr(holder, "index_remapping"):
                remappings.append(holder.index_remapping)
        return tables + remappings, formats

    def _apply(self, *arguments: Any, **named: Any) -> Any:
        self._cached = None  # it would keep the old rows alive
        return super()._apply(*arguments, **named)  # type: ignore[no-untyped-call]

    def _adapt_state(self, state: dict[str, Any], prefix: str) -> None:
        """Rewrites the entries of the quantised module that this one replaced, if it has any."""

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """If one table cannot be loaded, none is."""
        self._cached, start = None, f"{prefix}{self._TABLES}."
        assigns, refusals = metadata.get("assign_to_params_buffers", False), []
        self._adapt_state(state, prefix)
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        for name, holder in self._holders().items():
            if refusal := holder._refusal_of_state(state, f"{start}{name}.", assigns):
                refusals.append(refusal)
        if refusals:
            rest[-1].extend(refusals)
            for key in [key for key in state if key.startswith(start)]:
                del state[key]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cached": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_is_trainable": False, **state})  # type: ignore[no-untyped-call]
        if "_settings" in state:
            self._upgrade(self.__dict__.pop("_settings"))

    def _upgrade(self, settings: dict[str, Any], keys: Sequence[str] = ()) -> None:
        """Version 1 saved the arguments of a TableBatch in place of a plan."""
        holders, features, pooling = (
            self._holders(),
            settings["feature_table_map"],
            settings["pooling"],
        )
        names = list(holders)
        tables = (
            list(map(names.index, features.values())) if isinstance(features, dict) else features
        )
        plan = Plan(
            names,
            tables,
            [pooling] * len(tables) if isinstance(pooling, str) else pooling,
            settings.get("dtype", "float32"),
            settings.get("on_bad_index", "raise"),
            prunes="on_bad_index" in settings,
            remapped=[n for n, h in enumerate(holders.values()) if "index_remapping" in h._buffers],
            keys=keys,
        )
        self._plan = plan.to_json()


class TableBatchedEmbeddingBags(ManyTables):
    """Stands for FBGEMM's `IntNBitTableBatchedEmbeddingBagsCodegen`. `convert` makes one."""

    # These import FBGEMM when asked, since a saved module runs without it.
    __jit_unused_properties__ = (
        "embedding_specs",
        "feature_table_map",
        "output_dtype",
        "pooling_mode",
    )

    def __init__(
        self, tables: Sequence[Any], remappings: Sequence[Any], names: Sequence[str], **plan: Any
    ) -> None:
        holders: dict[str, StoredRows] = {str(n): Embedding(t) for n, t in enumerate(tables)}
        remapped = [number for number, each in enumerate(remappings) if each is not None]
        for number in remapped:
            holders[str(number)].register_buffer("index_remapping", remappings[number].detach())
        super().__init__(holders, Plan(list(holders), remapped=remapped, **plan))
        self._names = tuple(names)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
            if is_eager(indices) or not isinstance(indices, (Tensor, torch.fx.Proxy)):
                return self._call(self._lookup(), indices, offsets, per_sample_weights, None)
        tensors, formats = self._operands()
        result: Tensor = torch.ops.pyembed.table_batch(
            tensors, formats, self._plan, indices, offsets, per_sample_weights
        )
        return result

    @property
    def feature_table_map(self) -> list[int]:
        return Plan.from_json(self._plan).feature_tables

    @property
    def embedding_specs(self) -> list[tuple[str, int, int, Any, Any]]:
        from fbgemm_gpu.split_embedding_configs import SparseType
        from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation

        tables: list[Any] = [holder.table for holder in self._holders().values()]
        names = vars(self).get("_names", [""] * len(tables))  # version 1 did not save them
        return [
            (name, len(table), table.shape[1], SparseType(table.format), EmbeddingLocation.HOST)
            for name, table in zip(names, tables, strict=True)
        ]

    @property
    def pooling_mode(self) -> Any:
        from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode

        return PoolingMode[Plan.from_json(self._plan).pooling[0].upper()]

    @property
    def output_dtype(self) -> int:
        from fbgemm_gpu.split_embedding_configs import SparseType

        dtype = getattr(torch, Plan.from_json(self._plan).dtype)
        return int(SparseType.from_dtype(dtype, is_mx=False).as_int())

    def split_embedding_weights(
        self, split_scale_shifts: bool = True
    ) -> list[tuple[Tensor, Tensor | None]]:
        """For each table, views of its codes and of its scales and biases, or of its whole rows."""
        parts: list[tuple[Tensor, Tensor | None]] = []
        for holder in self._holders().values():
            rows, table = holder._rows(), holder.table
            format = row_format(table.format, "tbe", 4, 7)  # type: ignore[union-attr]
            start, end = format.params_bytes, format.row_bytes(table.shape[1])
            if split_scale_shifts:
                parts.append((rows[:, start:end], rows[:, :start] if start else None))
            else:
                parts.append((rows, None))
        return parts
