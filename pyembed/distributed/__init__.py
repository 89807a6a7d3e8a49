"""Lookups and search in tables that are spread across the ranks of a gloo process group."""

from .. import _public, _stored
from ._search import top_k
from ._sharded import ShardedTableBatch

__all__ = ["ShardedTableBatch", "top_k"]
_public.publish(__name__, ShardedTableBatch, top_k)
_stored.keep_readable(__name__)
