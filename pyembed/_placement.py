"""Where stored pickles of a `ShardedTableBatch` look for its splits."""

from .distributed._placement import Split

__all__ = ["Split"]
