"""PyTorch modules on pyembed's kernels. Nothing here is compiled against torch."""

from typing import Any as _Any

from .. import _public
from ._batched import TableBatchedEmbeddingBags
from ._convert import convert, tables
from ._modules import Embedding, EmbeddingBag, QuantizedEmbedding, QuantizedEmbeddingBag

__all__ = ["Embedding", "EmbeddingBag", "convert", "tables"]

# Only `convert` makes the last three and the collections, but saved models name them here.
_public.publish(__name__, convert, tables, Embedding, EmbeddingBag)
_public.publish(__name__, QuantizedEmbedding, QuantizedEmbeddingBag, TableBatchedEmbeddingBags)


def __getattr__(name: str) -> _Any:
    if name not in ("EmbeddingBagCollection", "EmbeddingCollection"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _torchrec  # imports TorchRec

    return getattr(_torchrec, name)
