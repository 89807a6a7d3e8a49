"""`pyembed neighbors`."""

import re

import click

from .. import NO_ROW, Table, Vocabulary, top_k
from .._files.picking import Model
from .._files.table_file import open_tables
from ._report import show_table


def _row_of(key: str, table: Table, keys: Vocabulary | None, path: str) -> int:
    number = int(key) if re.fullmatch(r"-?[0-9]{1,20}", key) else None
    if keys is None:
        if number is None or not 0 <= number < len(table):
            raise ValueError(
                f"{path} has no vocabulary, so KEY must be one of its {len(table)} row numbers, "
                f"not {key!r}"
            )
        return number
    for spelling in key, number:
        if spelling in keys and (row := int(keys.rows(spelling))) < len(table):
            return row
    raise ValueError(f"{path} has no vector for the key {key!r}")


@click.command(context_settings={"ignore_unknown_options": True})  # a key may start with a dash
@click.argument("path", metavar="FILE")
@click.argument("key")
@click.option("-k", "count", type=click.IntRange(1), default=10, help="How many to print.")
@click.option("--metric", type=click.Choice(["cosine", "dot", "l2"]), default="cosine")
@click.option("--table", metavar="NAME", help="If the file has several.")
@click.option("--vocabulary", metavar="NAME", help="If the file has several.")
def neighbors(
    path: str, key: str, count: int, metric: str, table: str | None, vocabulary: str | None
) -> None:
    """Print the keys nearest to KEY. In a file without a vocabulary, keys are row numbers."""
    with open_tables(path) as file:
        model = Model(file)
    vectors = model.table(table, "--table ")
    has_keys = model.has_vocabulary or vocabulary is not None
    keys = model.vocabulary(vocabulary, "--vocabulary ", vectors) if has_keys else None
    row = _row_of(key, vectors, keys, path)
    searched = vectors if keys is None else vectors[: len(keys)]
    query = vectors.take([row]).dequantize()
    scores, rows = top_k(query, searched, min(count, len(searched)), metric=metric, exclude=[[row]])
    found = [(at, score) for at, score in zip(rows[0], scores[0], strict=True) if at != NO_ROW]
    show_table(
        ["row" if keys is None else "key", metric],
        [[at if keys is None else keys.keys(at), f"{score:.4f}"] for at, score in found],
    )
