"""Tables and their row formats."""

from .table import Table

__all__ = ["Table"]

_unpickle = Table._restore  # as pickles from version 1 name it
