"""What the modules of many tables share, and the stand-in for FBGEMM's."""

from collections.abc import Sequence
from operator import attrgetter, getitem
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._jit_internal import is_scripting

from .._table.formats import row_format
from ._gradients import BatchLookup
from ._lookups import BatchedLookup, Plan
from ._modules import Embedding
from ._rows import StoredRows
from ._tensors import is_compiling, is_compiling_only, is_eager, needs_gradient, refuse_tangents

_REQUIRES_GRAD = attrgetter("requires_grad")


class _Cached:
    """A lookup, and where to find the tensors that it must still be a view of."""

    def __init__(self, module: "ManyTables") -> None:
        self.holders, plan = list(module._holders().values()), Plan.from_json(module._plan)
        if any("store" in h._modules or not isinstance(h, StoredRows) for h in self.holders):
            raise ValueError("a module's many tables must be converted, and not one that changes")
        self.hooks = [own for h in self.holders for own in (h._forward_hooks, h._forward_pre_hooks)]
        if any(self.hooks):
            raise ValueError("the tables are read in one call, so a hook on one would never run")
        homes = [holder._home() for holder in self.holders]
        homes += [(vars(self.holders[number]), "index_remapping") for number in plan.remapped]
        self.homes, self.names = zip(*homes, strict=True)
        formats = [n for holder in self.holders for n in holder._row_format or [0] * 5]
        self.tensors = [holder._rows() for holder in self.holders]
        self.tensors += [self.holders[number].index_remapping for number in plan.remapped]
        self.lookup = BatchedLookup(plan, self.tensors, formats)


class ManyTables(torch.nn.Module):
    """Keeps its tables in submodules, for state_dict, and a lookup that views them all."""

    _TABLES = "embedding_bags"  # the ModuleDict's name
    if TYPE_CHECKING:  # TorchScript would read an annotation, and a comment that ignores a type
        embedding_bags: Any
        embeddings: Any

    def __init__(self, tables: dict[str, StoredRows], plan: Plan) -> None:
        torch.nn.Module.__init__(self)  # not that of a peer's class, which would make tables
        self.add_module(self._TABLES, torch.nn.ModuleDict(tables))
        sparse = [number for number, table in enumerate(tables.values()) if table.sparse]
        self._plan = plan._replace(sparse=sparse).to_json()
        self._cached: _Cached | None = None

    def _holders(self) -> dict[str, StoredRows]:
        return self._modules[self._TABLES]._modules  # type: ignore[union-attr,return-value]

    def _lookup(self) -> tuple[BatchedLookup, list[Tensor]]:
        """The lookup over the tensors that the tables have now, and those tensors."""
        cached = self._cached
        if cached is not None and cached.holders == list(self._holders().values()):
            try:
                tensors: list[Tensor] = list(map(getitem, cached.homes, cached.names))
                if cached.lookup.anchor.holds(tensors) and not any(cached.hooks):
                    return cached.lookup, tensors
            except KeyError:  # a weight has changed its kind, as under a parametrization
                pass
        cached = self.__dict__["_cached"] = _Cached(self)
        return cached.lookup, vars(cached).pop("tensors")

    def _call(self, lookup: BatchedLookup, tensors: list[Tensor], *bags: Any) -> Tensor:
        """An eager call, with the indices, offsets, weights and lengths."""
        if torch.is_grad_enabled() and (
            needs_gradient(bags[2]) or any(map(_REQUIRES_GRAD, tensors))
        ):
            return BatchLookup.apply(lookup, *self._learning(), *bags, *tensors)  # type: ignore[no-any-return,no-untyped-call]
        return lookup(*bags)

    def _learns(self) -> bool:
        return any(holder._rows().requires_grad for holder in self._holders().values())

    def _learning(self) -> tuple[Sequence[int], Any]:
        """The tables that have sparse gradients, and the step that takes the place of all."""
        return [n for n, holder in enumerate(self._holders().values()) if holder.sparse], None

    def _leaves_the_graph(self, weights: Any) -> bool:
        """For a call that is not eager. No compiled graph can give a sparse gradient."""
        holders = self._holders().values()
        if not is_compiling():
            refuse_tangents(weights, *(holder._rows() for holder in holders))
        is_sparse = any(holder.sparse and holder._rows().requires_grad for holder in holders)
        return is_sparse and is_compiling_only() and torch.is_grad_enabled()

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
            holders[str(number)]._keep(index_remapping=remappings[number].detach())
        super().__init__(holders, Plan(list(holders), remapped=remapped, **plan))
        self._names = tuple(names)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not is_scripting():
            if is_eager(indices) or not isinstance(indices, (Tensor, torch.fx.Proxy)):
                return self._call(*self._lookup(), indices, offsets, per_sample_weights, None)
            self._leaves_the_graph(per_sample_weights)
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
        return [
            (name, len(table), table.shape[1], SparseType(table.format), EmbeddingLocation.HOST)
            for name, table in zip(self._names, tables, strict=True)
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
            format = row_format(table.format, "tbe", 4, 7)
            start, end = format.params_bytes, format.row_bytes(table.shape[1])
            if split_scale_shifts:
                parts.append((rows[:, start:end], rows[:, :start] if start else None))
            else:
                parts.append((rows, None))
        return parts
