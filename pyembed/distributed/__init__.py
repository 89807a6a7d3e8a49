"""Lookups and search in tables that are spread across the ranks of a gloo process group."""

from .._public import publish as _publish
from ._search import top_k
from ._sharded import ShardedTableBatch

__all__ = ["ShardedTableBatch", "top_k"]
_publish(__name__, ShardedTableBatch, top_k)
