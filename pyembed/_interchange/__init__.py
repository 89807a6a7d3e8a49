"""Reads and writes other programs' files, with one reader or writer for each format."""

from .._public import publish
from .exporting import export
from .reading import read

__all__ = ["export", "read"]

publish("pyembed", export, read)
