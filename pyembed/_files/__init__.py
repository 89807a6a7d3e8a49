"""Table files."""

from .._public import publish
from .loading import load, read_metadata
from .saving import save
from .table_file import map_again as _map_again  # as pickles from version 1 name it

__all__ = ["_map_again", "load", "read_metadata", "save"]

# New pickles of mapped tables reach it through a public name, as `pyembed.load._map_again`.
load._map_again = _map_again  # type: ignore[attr-defined]
_map_again.__qualname__ = "load._map_again"
publish("pyembed", load, read_metadata, save, _map_again)
