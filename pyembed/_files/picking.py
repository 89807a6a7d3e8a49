"""Finds the table, and the vocabulary that goes with it, that a user means in a file."""

import re
from typing import Any, TypeVar

from .._batched.batch import TableBatch
from .._index.index import Index
from .._store.collection import Collection
from .._store.vocabulary import Vocabulary
from .._table.table import AnyTable, Table
from .format import Contents, ObjectEntry
from .loading import load_stored, parts_of
from .table_file import Catalog, TableFile

_Kind = TypeVar("_Kind")


def _has_integer_keys(entry: ObjectEntry, contents: Contents) -> bool:
    if entry.kind == "vocabulary" and "keys" in entry.state:
        return contents.tensors[entry.state["keys"]["stored"]].tensor[1] != (0,)
    if entry.kind == "batch":  # its vocabularies are objects, and answer for themselves
        remappings = (each for _, each in entry.state["index_remapping"]["items"] if each)
        return any(isinstance(r, list) or r["stored"] in contents.tensors for r in remappings)
    return False


def _subject(name: str) -> str:
    """What `items`, `item_ids` and `item.weight` share."""
    return re.split(r"[\W_]", name.lower())[0].removesuffix("s")


def refuse_to_guess(catalog: Catalog) -> None:
    """For integers that the user has called neither keys nor row numbers."""
    contents = catalog.contents
    if found := [n for n, entry in contents.objects.items() if _has_integer_keys(entry, contents)]:
        raise ValueError(
            f"{catalog.path} has integer keys in {found}, so an integer could be a key or a row "
            "number; give vocabulary= the name of a vocabulary, or False for row numbers"
        )


class Model:
    """`argument` is how the user gives a name, such as `table=` or `--table `."""

    def __init__(self, file: TableFile, verify: bool = True) -> None:
        self.catalog, self.path, self.version = file, file.path, file.checksum
        self._stored = load_stored(file, verify=verify)
        self._named = {name: self._stored[at] for name, at in file.contents.names.items()}
        for entry in file.contents.objects.values():
            if entry.kind in ("collection", "changes"):  # whose rows go by key alone
                self._stored.pop(next(parts_of(entry.state["rows"])), None)

    def _all(self, kind: type[_Kind]) -> dict[str, _Kind]:
        """Those with names of their own or, failing that, the parts of other objects."""
        named, stored = (
            {name: each for name, each in objects.items() if isinstance(each, kind)}
            for objects in (self._named, self._stored)
        )
        return named or stored

    def _pick(self, kind: type[_Kind], name: str | None, argument: str, plural: str) -> _Kind:
        found: Any = self._named.get(name or "", self._stored.get(name or ""))
        if name is not None and isinstance(found, kind):
            return found
        choices = self._all(kind)
        if name is None and len(choices) == 1:
            return next(iter(choices.values()))
        given = argument.strip(" =") if name is None else f"{argument}{name!r}"
        raise ValueError(f"{given} must name one of the {plural} in {self.path}: {list(choices)}")

    def table(self, name: str | None, argument: str) -> Table | Collection:
        table = self._pick(AnyTable, name, argument, "tables")
        assert isinstance(table, Table | Collection)
        return table

    def indexes(self, table: Table | Collection) -> dict[str, Index]:
        """Those of a table, by metric. Of two, the first one in the file counts."""
        found = [each for each in self._stored.values() if isinstance(each, Index)]
        return {each.metric: each for each in reversed(found) if each.items is table}

    def _remappings(self) -> list[tuple[Any, Any]]:
        """Each table of a TableBatch, and how the batch finds its rows."""
        batches = [each for each in self._stored.values() if isinstance(each, TableBatch)]
        return [(b.tables[name], each) for b in batches for name, each in b._maps.items()]

    def is_remapped(self, table: Table | Collection) -> bool:
        """Whether a TableBatch finds its rows by ids that are not in a vocabulary."""
        own = (each for used, each in self._remappings() if used is table)
        return any(each is not None and not isinstance(each, Vocabulary) for each in own)

    def _fitting(self, table: Table) -> dict[int, Vocabulary] | None:
        """The vocabularies that may be the table's. None if the file shows that it has none."""
        remappings = self._remappings()
        own = [each for used, each in remappings if used is table]
        if tied := {id(each): each for each in own if isinstance(each, Vocabulary)}:
            return tied
        choices, taken = self._all(Vocabulary), {id(each) for _, each in remappings}
        free = {name: each for name, each in choices.items() if id(each) not in taken}
        if not choices or (own and not free) or self.is_remapped(table):
            return None
        tables = self._all(Table)
        if {len(each) for each in free.values()} - {len(each) for each in tables.values()}:
            return {}  # with spare rows about, equal lengths may be chance
        others = {_subject(name) for name, each in tables.items() if each is not table}
        others -= {_subject(name) for name, each in tables.items() if each is table}
        return {
            id(each): each
            for name, each in free.items()
            if len(each) == len(table) and _subject(name) not in others
        }

    def has_vocabulary(self, table: Table) -> bool:
        return self._fitting(table) is not None

    def vocabulary(self, name: str | None, argument: str, table: Table) -> Vocabulary:
        """Without a name, the one that a TableBatch uses for the table, or else the only one with
        a key for each row, or else that of the only table."""
        choices, fitting = self._all(Vocabulary), self._fitting(table) or {}
        if name is None and len(fitting) == 1:
            return fitting.popitem()[1]
        if name is None and choices and len(self._all(Table)) > 1:
            raise ValueError(
                f"{self.path} does not show which vocabulary goes with the table; "
                f"give {argument.strip(' =')} one of {list(choices)}"
            )
        return self._pick(Vocabulary, name, argument, "vocabularies")
