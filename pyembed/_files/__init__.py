"""Table files."""

from .._public import publish
from .table_file import _map_again, load, save

__all__ = ["_map_again", "load", "save"]  # stored pickles name these
publish("pyembed", load, save)
