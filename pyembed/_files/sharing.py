"""Lets multiprocessing's workers share a mapped file. Every other pickle holds its rows."""

from contextlib import suppress
from multiprocessing import AuthenticationError, resource_sharer
from multiprocessing.reduction import ForkingPickler
from typing import Any, BinaryIO

import numpy as np

from .._inputs.arrays import Array
from .._store.mapping import Pages, Source, file_behind, map_file, pages_of
from .._table.table import Table


def map_for_sharing(file: BinaryIO, path: str) -> Array:
    return map_file(file, path, survives_writes=True)


def _map_again(source: Source, sent: resource_sharer.DupFd | None) -> Array:
    """The descriptor serves if the file has been replaced, and the path if the sender has ended."""
    file: BinaryIO | None = None
    with suppress(OSError, EOFError, AuthenticationError):
        file = open(sent.detach(), "rb") if sent else None  # noqa: SIM115
    if not (file := file or source.open()):
        raise FileNotFoundError(f"{source.path} is gone, and so is the process that had it mapped")
    with file:
        return map_for_sharing(file, source.path)


def _reduce_pages(pages: Pages) -> tuple[Any, ...]:
    """A pickler does this once for all the tables of a file."""
    assert pages.source
    sent = None
    if file := pages.source.open():
        with file, suppress(OSError):
            sent = resource_sharer.DupFd(file.fileno())
    return _map_again, (pages.source, sent)


def _table_in(data: Array, offset: int, shape: tuple[int, int], *settings: Any) -> Table:
    return Table._restore(np.ndarray(shape, data.dtype, data, offset), *settings)


def _reduce_table(table: Table) -> tuple[Any, ...]:
    whole = _, (packed, *settings) = table.__reduce__()
    with file_behind(packed) as found:
        if found:
            return _table_in, (pages_of(packed), found[1], packed.shape, *settings)
    return whole


ForkingPickler.register(Pages, _reduce_pages)
ForkingPickler.register(Table, _reduce_table)
