"""Reads one rank's share of a table file, and checks the file together with the other ranks."""

from collections.abc import Mapping
from typing import Any

from .._batched.features import Name, for_each_table
from .._files.loading import load_stored
from .._files.picking import refuse_to_guess
from .._files.table_file import Catalog, TableFile
from .._store.vocabulary import Vocabulary
from .._table.table import Table
from ._placement import Split

Digests = dict[str, dict[int, bytes]]  # by stored name, of each block that a rank has read


def read_shares(
    file: TableFile, splits: Mapping[str, Split], rank: int
) -> tuple[dict[str, Table], Digests]:
    """Of tables by their stored names."""
    shares, digests = {}, {}
    for stored, split in splits.items():
        if rows := split.rows_of(rank):
            entry = file.tables[stored]
            part = range(rows.start * entry.stored_row_bytes, rows.stop * entry.stored_row_bytes)
            data, digests[stored] = file.read(file.file, stored, part)
            shares[stored] = entry.table_of(data)
    return shares, digests


def refuse_damage(catalog: Catalog, by_rank: list[Digests]) -> None:
    """Ranks may have copies of their own, so those that share a block must agree on it."""

    def is_intact(stored: str) -> bool:
        blocks = {block for digests in by_rank for block in digests.get(stored, {}).items()}
        return len(blocks) == len(dict(blocks)) and catalog.agrees_with(stored, dict(blocks))

    catalog.refuse_damage(name for name in sorted(set().union(*by_rank)) if not is_intact(name))


def read_vocabularies(file: TableFile, tables: list[Name], given: Any) -> dict[Name, Vocabulary]:
    """`given` is the argument `vocabulary`."""
    if given is None:
        refuse_to_guess(file)
    named = for_each_table(tables, given, "vocabulary")
    stored = {t: file.contents.names.get(n, n) for t, n in named.items() if n not in (None, False)}
    choices = [name for name, entry in file.contents.objects.items() if entry.kind == "vocabulary"]
    for name in stored.values():
        if name not in choices:
            raise ValueError(
                f"vocabulary={name!r} must name one of the vocabularies in {file.path}: {choices}"
            )
    loaded = load_stored(file, stored.values(), mmap=False)
    return {table: loaded[name] for table, name in stored.items()}
