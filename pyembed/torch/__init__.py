"""PyTorch modules on pyembed's kernels. Nothing here is compiled against torch."""

from typing import Any as _Any

from .. import _public, _stored
from ._batched import TableBatchedEmbeddingBags
from ._convert import convert, tables
from ._fused import SplitTableBatchedEmbeddingBags, weights_for
from ._interaction import InteractionArch
from ._modules import Embedding, EmbeddingBag, QuantizedEmbedding, QuantizedEmbeddingBag
from ._optimizer import Optimizer
from ._restore import restore
from ._store_steps import RowStates, StoreParameter
from ._stores import Store

__all__ = ["Embedding", "EmbeddingBag", "Optimizer", "convert", "restore", "tables"]

_public.publish(__name__, convert, restore, tables, Embedding, EmbeddingBag, Optimizer)
# Users make none of these, nor the collections, but saved models name them here.
_public.publish(__name__, SplitTableBatchedEmbeddingBags, InteractionArch, Store, StoreParameter)
_public.publish(__name__, QuantizedEmbedding, QuantizedEmbeddingBag, TableBatchedEmbeddingBags)
_public.publish(__name__, RowStates, weights_for)


def __getattr__(name: str) -> _Any:
    if name not in ("EmbeddingBagCollection", "EmbeddingCollection", "FusedEmbeddingBagCollection"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _torchrec  # imports TorchRec

    return getattr(_torchrec, name)


_stored.keep_readable(__name__)
