"""Finds the table, and the vocabulary that goes with it, that a user means in a file."""

from typing import Any, TypeVar

from .._store.vocabulary import Vocabulary
from .._table.table import Table
from .loading import load_stored
from .table_file import TableFile

_Kind = TypeVar("_Kind")


class Model:
    """`argument` is how the user gives a name, such as `table=` or `--table `."""

    def __init__(self, file: TableFile) -> None:
        self.path, self.version = file.path, file.sha256
        self._stored = load_stored(file)
        self._named = {name: self._stored[at] for name, at in file.contents.names.items()}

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

    def table(self, name: str | None, argument: str) -> Table:
        return self._pick(Table, name, argument, "tables")

    @property
    def has_vocabulary(self) -> bool:
        return bool(self._all(Vocabulary))

    def vocabulary(self, name: str | None, argument: str, table: Table) -> Vocabulary:
        """Without a name, the only one with a key for each row, or else that of the only table."""
        choices = self._all(Vocabulary)
        fitting = {id(each): each for each in choices.values() if len(each) == len(table)}
        if name is None and len(fitting) == 1:
            return fitting.popitem()[1]
        if name is None and choices and len(self._all(Table)) > 1:
            raise ValueError(
                f"{self.path} does not show which vocabulary goes with the table; "
                f"give {argument.strip(' =')} one of {list(choices)}"
            )
        return self._pick(Vocabulary, name, argument, "vocabularies")
