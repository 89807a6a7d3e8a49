"""Stand-ins for FBGEMM's table-batched module and TorchRec's EmbeddingBagCollection."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._args.tensors import Anchor
from .._batched.batch import TableBatch
from .._ops.jagged import permute_features
from ._modules import Embedding
from ._tensors import refuse_gradients, to_tensor


class _ManyTables(torch.nn.Module):
    """Keeps the tables in submodules, for state_dict, and a TableBatch that views them."""

    def __init__(self, tables: Mapping[str, Any], **settings: Any) -> None:
        super().__init__()
        self.embedding_bags = torch.nn.ModuleDict({n: Embedding(t) for n, t in tables.items()})
        self._settings = settings
        self._cached: tuple[list[Anchor], TableBatch] | None = None

    def _lookup(self) -> TableBatch:
        holders: Any = self.embedding_bags._modules
        # load_state_dict, to() and share_memory() all move the rows.
        buffers = [b for holder in holders.values() for b in holder._buffers.values()]
        if self._cached is None or not all(map(Anchor.holds, self._cached[0], buffers)):
            lookup = TableBatch(
                {name: holder.table for name, holder in holders.items()},
                index_remapping={n: h._buffers.get("index_remapping") for n, h in holders.items()},
                **self._settings,
            )
            self._cached = [Anchor(buffer, "rows") for buffer in buffers], lookup
        return self._cached[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cached": None}

    def forward(self, *arguments: Any, **named: Any) -> Any:
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise ValueError("torch.jit.trace would record this module's result as a constant")
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(*arguments, **named)  # type: ignore[no-untyped-call]
        return self._run(*arguments, **named)

    def _run(self, *arguments: Any, **named: Any) -> Any:
        raise NotImplementedError


class TableBatchedEmbeddingBags(_ManyTables):
    """Takes `indices`, `offsets` and `per_sample_weights`, as FBGEMM's module does."""

    def __init__(self, tables: Sequence[Any], remappings: Sequence[Any], **settings: Any) -> None:
        super().__init__({str(number): table for number, table in enumerate(tables)}, **settings)
        for holder, remapping in zip(self.embedding_bags.values(), remappings, strict=True):
            if remapping is not None:
                holder.register_buffer("index_remapping", remapping)

    def _run(self, indices: Any, offsets: Any, per_sample_weights: Any = None) -> torch.Tensor:
        refuse_gradients(per_sample_weights)
        return to_tensor(self._lookup()(indices, offsets, per_sample_weights))


class EmbeddingBagCollection(_ManyTables):
    """Takes a KeyedJaggedTensor and returns a KeyedTensor, as TorchRec's collection does."""

    def __init__(
        self, tables: Mapping[str, Any], inputs: list[str], weighted: bool, **settings: Any
    ) -> None:
        """`inputs` holds the key that each feature reads; the features' names are the output's."""
        super().__init__(tables, **settings)
        self._inputs, self._weighted = inputs, weighted
        lookup = self._lookup()
        self._keys = list(map(str, lookup.features))
        self._widths = [columns.stop - columns.start for columns in lookup.columns]

    def is_weighted(self) -> bool:
        return self._weighted

    def _run(self, features: Any) -> Any:
        from torchrec import KeyedTensor

        if features.variable_stride_per_key() or features.inverse_indices_or_none() is not None:
            raise ValueError(
                "features has variable strides or inverse_indices, which pyembed lacks"
            )
        ids, lengths = features.values(), features.lengths()
        weights = features.weights() if self._weighted else None
        refuse_gradients(weights)
        if (keys := features.keys()) != self._inputs:
            position = {key: at for at, key in enumerate(keys)}
            for missing in set(self._inputs) - position.keys():
                raise ValueError(f"features has no key {missing!r}")
            order = np.array([position[key] for key in self._inputs])
            by_feature = lengths.view(len(keys), features.stride())
            lengths, ids, weights = permute_features(order, by_feature, ids, weights)
        pooled = self._lookup()(ids, None, weights, lengths=lengths)
        return KeyedTensor(self._keys, self._widths, to_tensor(pooled))
