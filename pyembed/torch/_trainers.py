"""Gives the modules of a conversion their gradients and optimisers."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from ._batched import ManyTables
from ._fbgemm_training import SplitTableBatchedEmbeddingBags
from ._fused import FusedOptimizer
from ._rows import StoredRows
from ._views import identity_of


class Trainers:
    """Checks everything when it is made, and changes the modules in `attach`."""

    def __init__(self, modules: dict[Module, str], method: str | None, options: Mapping[str, Any]):
        """`modules` are the converted ones, by the names that errors give them."""
        self._modules = [m for m in modules if isinstance(m, StoredRows | ManyTables)]
        collections = [m for m in self._modules if isinstance(m, ManyTables)]
        with_own = {
            holder
            for module in collections
            if isinstance(module, SplitTableBatchedEmbeddingBags)
            for holder in module._holders().values()
        }
        self._others = [m for m in self._modules if isinstance(m, StoredRows) and m not in with_own]
        self.tables = [m for m in self._others if method is not None and m._rows().requires_grad]
        for table in self.tables:
            if table.scale_grad_by_freq:
                raise ValueError(
                    f"cannot convert {modules[table]}: scale_grad_by_freq works with "
                    "trainable=True, but not with optimizer="
                )
        if method is not None and not self.tables and not with_own:
            names = ", ".join(modules[table] for table in self._others[:8]) or "none"
            raise ValueError(
                "optimizer= finds nothing to train: each table is quantised or has "
                f"requires_grad=False, as after from_pretrained (the tables: {names})"
            )
        self._optimizers = [
            FusedOptimizer({modules[table]: table for table in group}, str(method), **options)
            for group in self._groups(collections)
        ]

    def _groups(self, collections: list[ManyTables]) -> list[list[StoredRows]]:
        """Tables that step together: those of a collection, and those on one weight."""
        keys = {table: identity_of(table._rows()) for table in self.tables}
        for collection in collections:
            joined = [keys[table] for table in collection._holders().values() if table in keys]
            keys |= {table: joined[0] for table, key in keys.items() if key in joined}
        groups: dict[Any, list[StoredRows]] = {}
        for table, key in keys.items():
            groups.setdefault(key, []).append(table)
        return list(groups.values())

    def attach(self) -> None:
        for module in self._modules:
            module._is_trainable = True
        for table in set(self._others) - set(self.tables):
            if table.fused_optimizer is not None:
                table.fused_optimizer._release(table)
        for optimizer in self._optimizers:
            optimizer._attach()
