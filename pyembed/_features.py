"""Where stored pickles of a `ShardedTableBatch` look for its features."""

from ._batched.features import Feature

__all__ = ["Feature"]
