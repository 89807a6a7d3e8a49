"""`load` and `read_metadata`."""

from collections.abc import Iterator
from typing import Any

from .._inputs.arrays import as_flag
from .._store.live import LiveTable
from .._table.table import Table
from .format import Contents, ObjectEntry
from .kinds import KINDS, Kind
from .origins import made_from, trace_of
from .paths import AnyPath, escaped
from .table_file import TableFile, open_tables


def _parts_of(value: Any) -> Iterator[str]:
    """The names of what a stored state refers to."""
    if isinstance(value, dict) and isinstance(value.get("stored"), str):
        yield value["stored"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts_of(item)


def _decode(value: Any, loaded: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [_decode(item, loaded) for item in value]
    if not isinstance(value, dict):
        return value
    if "stored" in value:
        return loaded[value["stored"]]
    return {key: _decode(item, loaded) for key, item in value["items"]}


def _kind_named(name: str) -> Kind | None:
    return next((kind for kind in KINDS if kind.name == name), None)


def _written_to(contents: Contents) -> set[str]:
    found: set[str] = set()
    for name, entry in reversed(contents.objects.items()):
        if name in found or ((kind := _kind_named(entry.kind)) and kind.writes):
            found.update(_parts_of(entry.state))
    return found


def _restore(path: str, name: str, entry: ObjectEntry, loaded: dict[str, Any]) -> Any:
    if not (kind := _kind_named(entry.kind)):
        raise ValueError(
            f"{path} holds {name!r} of the unknown kind {entry.kind!r}; "
            "the file is newer, so upgrade pyembed"
        )
    try:
        return kind.restore({key: _decode(value, loaded) for key, value in entry.state.items()})
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else escaped(error)
        raise ValueError(f"{path} is inconsistent or damaged: in {name!r}, {cause}") from None


def load_stored(file: TableFile, in_memory: bool = False, live: bool = False) -> dict[str, Any]:
    """Everything, by the name under which it is stored."""
    private = _written_to(file.contents)
    loaded = {
        name: file.table_or_array(name, in_memory or name in private)
        for name in file.contents.tensors
    }
    if live:
        loaded |= {
            name: LiveTable(each) for name, each in loaded.items() if isinstance(each, Table)
        }
    for name, entry in file.contents.objects.items():
        loaded[name] = restored = _restore(file.path, name, entry, loaded)
        parts = map(loaded.get, _parts_of(entry.state))
        made_from[restored] = list(filter(None, map(trace_of, parts)))
    return loaded


def check_intact(file: TableFile) -> None:
    file.metadata()
    if damaged := [name for name in file.contents.tensors if not file.is_intact(name)]:
        raise ValueError(f"{file.path} is damaged: the checksum is wrong for {damaged}")


def load(
    path: AnyPath, *, huge_pages: bool = False, verify: bool = False, live: bool = False
) -> dict[str, Any]:
    """Open what `save` or `pyembed quantize` wrote, under the same names.

    The file is mapped: it opens at once, and processes share its pages. `huge_pages=True` reads
    it into private memory instead, where lookups in large tables are faster. `verify=True` first
    reads every byte, and raises ValueError if a checksum is wrong. `live=True` makes each table a
    `LiveTable`, inside a `TableBatch` too; the file never changes.
    """
    in_memory, verify = as_flag(huge_pages, "huge_pages"), as_flag(verify, "verify")
    live = as_flag(live, "live")
    with open_tables(path) as file:
        if verify:
            check_intact(file)
        loaded = load_stored(file, in_memory, live)
        return {name: loaded[stored] for name, stored in file.contents.names.items()}


def read_metadata(path: AnyPath) -> dict[str, str]:
    """The strings that `save` was given as `metadata`."""
    with open_tables(path) as file:
        return file.metadata()
