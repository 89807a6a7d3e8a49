"""PyTorch inference modules on pyembed's kernels. Nothing here is compiled against torch."""

from ._convert import convert
from ._modules import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag", "convert"]
