"""What the modules of many tables share, and the stand-in for FBGEMM's."""

from collections.abc import Mapping, Sequence
from operator import attrgetter, getitem
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._jit_internal import is_scripting

from . import _peers
from ._gradients import BatchLookup
from ._lookups import BatchedLookup, Plan
from ._modules import Embedding
from ._rows import StoredRows
from ._tracers import gives_sparse_gradient, is_eager, needs_gradient, refuse_tangents, uncompiled
from ._views import kept, notes_on

_LEARNS = attrgetter("requires_grad")


def _places(holders: list[Any]) -> tuple[Any, ...]:
    """Where their hooks and tensors are. Asking each module would take as long as a small call."""
    if any("store" in each._modules or not isinstance(each, StoredRows) for each in holders):
        raise ValueError("a module's many tables must be converted, and not one that changes")
    hooks = [own for each in holders for own in (each._forward_hooks, each._forward_pre_hooks)]
    homes = [(vars(h), "packed") if h._row_format else (h._parameters, "weight") for h in holders]
    homes += [(vars(h), "index_remapping") for h in holders if "index_remapping" in h._verbatim]
    return holders, hooks, *zip(*homes, strict=True)


class ManyTables(torch.nn.Module):
    """Keeps its tables in submodules, for state_dict, and a lookup that views them all."""

    _TABLES = "embedding_bags"  # the ModuleDict's name
    _step: Any = None  # what a fused module does in backward, in place of giving gradients
    if TYPE_CHECKING:  # TorchScript would read an annotation, and a comment that ignores a type
        embedding_bags: Any
        embeddings: Any

    def __init__(self, tables: Mapping[str, StoredRows], plan: Plan) -> None:
        torch.nn.Module.__init__(self)  # not that of a peer's class, which would make tables
        self.add_module(self._TABLES, torch.nn.ModuleDict(tables))
        self._plan = plan._replace(sparse=self._sparse()).to_json()

    def _holders(self) -> dict[str, StoredRows]:
        return self._modules[self._TABLES]._modules  # type: ignore[union-attr,return-value]

    def _sparse(self) -> list[int]:
        return [number for number, each in enumerate(self._holders().values()) if each.sparse]

    def _learns(self) -> bool:
        return any(holder._rows().requires_grad for holder in self._holders().values())

    def _lookup(self) -> tuple[BatchedLookup, list[Tensor]]:
        """The lookup over the tensors that the tables have now, and those tensors."""
        holders, notes = list(self._holders().values()), notes_on(self)
        if "places" not in notes or notes["places"][0] != holders:
            notes["places"] = _places(holders)
        _, hooks, homes, names = notes["places"]
        if any(hooks):
            raise ValueError("the tables are read in one call, so a hook on one would never run")
        try:
            tensors: list[Tensor] = list(map(getitem, homes, names))
        except KeyError:  # a weight is no Parameter, as under a parametrization
            tensors = [holder._rows() for holder in holders]
        return self._lookup_in(tensors, notes), tensors

    def _lookup_in(self, tensors: Sequence[Tensor], notes: dict[Any, Any]) -> Any:
        def build() -> BatchedLookup:
            formats = [n for each in self._holders().values() for n in each._row_format or [0] * 5]
            return BatchedLookup(tensors, formats, self._plan)

        return kept(notes, "lookup", tensors, build)

    def _call(self, lookup: BatchedLookup, tensors: list[Tensor], *bags: Any) -> Tensor:
        """An eager call, with the indices, offsets, weights and lengths."""
        if torch.is_grad_enabled() and (needs_gradient(bags[2]) or any(map(_LEARNS, tensors))):
            return BatchLookup.apply(self, lookup, *bags, *tensors)  # type: ignore[no-any-return,no-untyped-call]
        return lookup(*bags)

    def _leaves_the_graph(self, weights: Any) -> bool:
        """For a call that is not eager."""
        refuse_tangents(self._holders().values(), weights)
        return gives_sparse_gradient(self._holders().values())

    def _run(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        """A call in FBGEMM's form."""
        if not is_scripting():
            if is_eager(indices) or not isinstance(indices, (Tensor, torch.fx.Proxy)):
                return self._call(*self._lookup(), indices, offsets, weights, None)
            if self._leaves_the_graph(weights):
                return uncompiled(self._run)(indices, offsets, weights)
        tensors, formats = self._operands()
        result: Tensor = torch.ops.pyembed.table_batch(
            tensors, formats, self._plan, indices, offsets, weights
        )
        return result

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
        notes_on(self).clear()  # they would keep the old rows alive
        return super()._apply(*arguments, **named)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """If one table cannot be loaded, none is."""
        notes_on(self).clear()
        start, assigns = f"{prefix}{self._TABLES}.", rest[0].get("assign_to_params_buffers", False)
        for key in [key for key in state if key.startswith(prefix + "tbes.")]:
            del state[key]  # what TorchRec's `register_tbes` adds holds no rows
        super()._load_from_state_dict(state, prefix, *rest)
        holders = self._holders().items()
        found = [each._refusal_of_state(state, f"{start}{n}.", assigns) for n, each in holders]
        rest[-1].extend(filter(None, found))
        for key in [key for key in state if any(found) and key.startswith(start)]:
            del state[key]


class TableBatchedEmbeddingBags(ManyTables):
    """Stands for FBGEMM's `IntNBitTableBatchedEmbeddingBagsCodegen`. `convert` makes one."""

    # These import FBGEMM when asked, since a saved module runs without it.
    __jit_unused_properties__ = "embedding_specs", "output_dtype", "pooling_mode"

    def __init__(self, module: Any) -> None:
        holders = {str(n): Embedding(each) for n, each in enumerate(_peers.tables_of_tbe(module))}
        remappings = _peers.remappings_of_tbe(module)
        for number, remapping in remappings.items():
            holders[str(number)]._keep(index_remapping=remapping.detach())
        super().__init__(holders, _peers.plan_of_tbe(module)._replace(remapped=list(remappings)))
        self._names = tuple(spec[0] for spec in module.embedding_specs)
        self.feature_table_map = list(module.feature_table_map)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._run(indices, offsets, per_sample_weights)

    @property
    def embedding_specs(self) -> list[tuple[str, int, int, Any, Any]]:
        kind, host = _peers.fbgemm().SparseType, _peers.fbgemm().EmbeddingLocation.HOST
        pairs = zip(self._names, self._holders().values(), strict=True)
        return [(name, *each.table.shape, kind(each.table.format), host) for name, each in pairs]

    @property
    def pooling_mode(self) -> Any:
        return _peers.fbgemm().PoolingMode[Plan.from_json(self._plan).pooling[0].upper()]

    @property
    def output_dtype(self) -> int:
        dtype = getattr(torch, Plan.from_json(self._plan).dtype)
        return int(_peers.fbgemm().SparseType.from_dtype(dtype, is_mx=False).as_int())

    def split_embedding_weights(self, split_scale_shifts: bool = True) -> list[tuple[Any, Any]]:
        """For each table, views of its codes and of its scales and biases, or of its whole rows."""
        parts = []
        for holder in self._holders().values():
            rows, format = holder.packed, holder.table._format
            start, end = format.params_bytes, format.row_bytes(holder.embedding_dim)
            split = rows[:, start:end], rows[:, :start] if start else None
            parts.append(split if split_scale_shifts else (rows, None))
        return parts
