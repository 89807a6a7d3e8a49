"""PyTorch modules on pyembed's kernels. Nothing here is compiled against torch."""

from typing import Any as _Any

from .. import _public
from ._batched import TableBatchedEmbeddingBags
from ._convert import convert, tables
from ._fbgemm_training import SplitTableBatchedEmbeddingBags
from ._fused import FusedOptimizer
from ._modules import Embedding, EmbeddingBag, QuantizedEmbedding, QuantizedEmbeddingBag

__all__ = ["Embedding", "EmbeddingBag", "convert", "tables"]

_public.publish(__name__, convert, tables, Embedding, EmbeddingBag)
# Only `convert` makes these and the collections, but saved models name them here.
_public.publish(__name__, FusedOptimizer, SplitTableBatchedEmbeddingBags)
_public.publish(__name__, QuantizedEmbedding, QuantizedEmbeddingBag, TableBatchedEmbeddingBags)


def __getattr__(name: str) -> _Any:
    if name not in ("EmbeddingBagCollection", "EmbeddingCollection"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _torchrec  # imports TorchRec

    return getattr(_torchrec, name)
