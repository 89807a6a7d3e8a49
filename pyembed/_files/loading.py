"""`load` and `read_metadata`."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from .._inputs.arrays import UINT8, Array, as_flag
from .._kernels.buffers import ResultTooLarge, allocate
from .._store.live import LiveTable
from .._store.mapping import advise_huge_pages
from .._store.unverified import Doubt, doubted, inherit
from .._table.table import Table
from .container import open_container
from .format import Contents, ObjectEntry
from .kinds import KINDS, Kind
from .paths import AnyPath, as_path, escaped
from .sharing import map_for_sharing
from .table_file import TableFile, metadata_in, open_tables


def parts_of(value: Any) -> Iterator[str]:
    """The names of what a stored state refers to."""
    if isinstance(value, dict) and isinstance(value.get("stored"), str):
        yield value["stored"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts_of(item)


def decode(value: Any, loaded: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [decode(item, loaded) for item in value]
    if not isinstance(value, dict):
        return value
    if "stored" in value:
        return loaded[value["stored"]]
    return {key: decode(item, loaded) for key, item in value["items"]}


def _kind_named(name: str) -> Kind | None:
    return next((kind for kind in KINDS if kind.name == name), None)


def with_parts(contents: Contents, names: Iterable[str]) -> set[str]:
    found = set(names)
    for name, entry in reversed(contents.objects.items()):
        if name in found:
            found.update(parts_of(entry.state))
    return found


def _written_to(contents: Contents) -> set[str]:
    kinds = {name: _kind_named(entry.kind) for name, entry in contents.objects.items()}
    return with_parts(contents, (name for name, kind in kinds.items() if kind and kind.writes))


def restore(path: str, name: str, entry: ObjectEntry, loaded: dict[str, Any]) -> Any:
    if not (kind := _kind_named(entry.kind)):
        raise ValueError(
            f"{path} holds {name!r} of the unknown kind {entry.kind!r}; "
            "the file is newer, so upgrade pyembed"
        )
    try:
        return kind.restore({key: decode(value, loaded) for key, value in entry.state.items()})
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else escaped(error)
        raise ValueError(f"{path} is inconsistent or damaged: in {name!r}, {cause}") from None


def _refuse_too_large(file: TableFile, read: set[str]) -> None:
    """Each tensor may fit in memory, and all of them not."""
    try:
        allocate((size := sum(map(file.size_of, read)),), UINT8)
    except ResultTooLarge:
        raise ResultTooLarge(
            f"{file.path} needs {size:,} bytes, more than this machine can hold; "
            "load it with mmap=True"
        ) from None


def _doubt(file: TableFile, stored: str, mapped: Array | None) -> Doubt:
    """About bytes that are mapped and not checked yet, or else known to be damaged."""

    @functools.cache
    def damage() -> str | None:
        if mapped is not None and file.is_intact_in(mapped, stored):
            return None
        return f"{stored!r} came from {file.path}, which is damaged: it fails its checksum"

    return damage


def _bytes_of(
    file: TableFile, tensors: list[str], mmap: bool, verify: bool, huge_pages: bool | None
) -> dict[str, Array]:
    read = _written_to(file.contents).intersection(tensors) if mmap else set(tensors)
    _refuse_too_large(file, read)
    if mmap:
        mapped = map_for_sharing(file.file, file.path)
        if huge_pages is not None:
            advise_huge_pages(mapped, huge_pages)
    found, damaged = {}, []
    for name in tensors:
        if name in read:  # checking as it is read costs next to nothing, so it is always done
            found[name], digests = file.read(file.file, name, huge_pages=huge_pages)
            damaged += [] if file.agrees_with(name, digests) else [name]
        elif verify:
            found[name] = file.bytes_in(mapped, name)
            damaged += [] if file.is_intact_in(mapped, name) else [name]
        else:
            found[name] = doubted(file.bytes_in(mapped, name), {_doubt(file, name, file.mapped)})
    if verify:
        file.refuse_damage(damaged)
    return found | {name: doubted(found[name], {_doubt(file, name, None)}) for name in damaged}


def _served(contents: Contents) -> set[str]:
    """What users look up in, unlike an optimiser's state or the rows of a Collection."""
    objects = contents.objects.values()
    users: list[Any] = [each.state for each in objects if each.kind == "batch"]
    users += [each.state.get("items") for each in objects if each.kind == "index"]
    return {*contents.names.values(), *parts_of(users)}


def load_stored(
    file: TableFile,
    only: Iterable[str] | None = None,
    *,
    mmap: bool = True,
    verify: bool = True,
    huge_pages: bool | None = None,
    live: bool = False,
) -> dict[str, Any]:
    """Everything, or `only` these and their parts, by the names under which they are stored."""
    if verify:
        file.metadata()
    contents = file.contents
    wanted = {*contents.tensors, *contents.objects} if only is None else with_parts(contents, only)
    tensors = [name for name in contents.tensors if name in wanted]
    loaded: dict[str, Any] = _bytes_of(file, tensors, mmap, verify, huge_pages)
    made_live = _served(contents) if live else set()
    for name in loaded:  # in place, so that only one table at a time is held twice
        loaded[name] = each = file.view(name, loaded[name])
        if name in made_live and isinstance(each, Table):
            loaded[name] = LiveTable(each)
    for name, entry in contents.objects.items():
        if name in wanted:
            loaded[name] = restore(file.path, name, entry, loaded)
            inherit(loaded[name], (loaded[at] for at in parts_of(entry.state) if at in loaded))
    return loaded


def load(
    path: AnyPath,
    *,
    mmap: bool = False,
    verify: bool = True,
    huge_pages: bool | None = None,
    live: bool = False,
) -> dict[str, Any]:
    """Read and check what `save` or `pyembed quantize` wrote, and return it as a dict by name.

    A float matrix or a `LiveTable` comes back as a `Table`, and everything else as what it was.

    Args:
        path: The file. Nothing that happens to it later reaches what was read.
        mmap: Map the file instead of reading it, so that processes share its pages and it may be
            larger than memory. Tables and arrays are then read-only, but for an `Optimizer`'s.
            Replace a mapped file only by renaming, as `save` and `mv` do and `cp` does not.
        verify: Whether to test the checksums. Without that, a mapped file opens at once, and a
            damaged file opens so that you can rescue its sound parts.
        huge_pages: True asks Linux for huge pages, and False forbids them. By default, large
            tables that are read into memory get them as NumPy's arrays do.
        live: Make each table a `LiveTable`, inside a `TableBatch` too. The file never changes.

    Raises:
        ValueError: The file is damaged or truncated, or comes from a later release.
        MemoryError: It is larger than memory, and `mmap` is not set.

    Example:
        >>> pe.save("model.safetensors", {"item": np.ones((3, 8), "float32")})
        >>> pe.load("model.safetensors", mmap=True)["item"].shape
        (3, 8)
    """
    mmap, verify, live = as_flag(mmap, "mmap"), as_flag(verify, "verify"), as_flag(live, "live")
    huge_pages = None if huge_pages is None else as_flag(huge_pages, "huge_pages")
    with open_tables(path) as file:
        loaded = load_stored(file, mmap=mmap, verify=verify, huge_pages=huge_pages, live=live)
        return {name: loaded[stored] for name, stored in file.contents.names.items()}


def read_metadata(path: AnyPath) -> dict[str, str]:
    """Return the strings that `save` was given as `metadata`, without reading the tables.

    Example:
        >>> pe.save("model.safetensors", {"bias": np.zeros(3)}, metadata={"run": "7"})
        >>> pe.read_metadata("model.safetensors")
        {'run': '7'}
    """
    with open_container(where := as_path(path), with_spans=False) as (_, header):
        return metadata_in(where, header)
