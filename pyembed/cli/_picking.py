"""What `--table` and `--vocabulary` choose in a table file."""

from .._files.picking import Model
from .._files.table_file import open_tables
from .._store.collection import Collection
from .._store.vocabulary import Vocabulary
from .._table.table import Table


def open_table(path: str, name: str | None) -> tuple[Model, Table | Collection]:
    with open_tables(path) as file:
        model = Model(file)
    return model, model.table(name, "--table ")


def vocabulary_of(model: Model, table: Table | Collection, name: str | None) -> Vocabulary | None:
    if isinstance(table, Collection):
        if name is not None:
            raise ValueError("--vocabulary does not apply to a Collection, which has its own keys")
        return None
    has_keys = model.has_vocabulary(table) or name is not None
    return model.vocabulary(name, "--vocabulary ", table) if has_keys else None
