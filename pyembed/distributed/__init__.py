"""Table-batched lookups over tables that are spread across the ranks of a gloo process group."""

from .._public import publish as _publish
from ._sharded import ShardedTableBatch

__all__ = ["ShardedTableBatch"]
_publish(__name__, ShardedTableBatch)
