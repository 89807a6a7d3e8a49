"""`pyembed neighbors`."""

import re

import click
import numpy as np

from .. import NO_ROW, Collection, Table, Vocabulary, embedding, top_k
from ._picking import open_table, vocabulary_of
from ._report import show_table


def _id_of(key: str, table: Table | Collection, keys: Vocabulary | None, path: str) -> str | int:
    """A row number, or a key of a Collection."""
    number = int(key) if re.fullmatch(r"-?[0-9]{1,20}", key) else None
    if keys is None and not isinstance(table, Collection):
        if number is None or not 0 <= number < len(table):
            raise ValueError(
                f"{path} has no vocabulary, so KEY must be one of its {len(table)} row numbers, "
                f"not {key!r}"
            )
        return number
    spellings: list[str | int] = [key] if number is None else [key, number]
    for spelling in spellings:
        if isinstance(table, Collection) and spelling in table:
            return spelling
        if keys and spelling in keys and (row := int(keys.rows(spelling))) < len(table):
            return row
    raise ValueError(f"{path} has no vector for the key {key!r}")


@click.command(context_settings={"ignore_unknown_options": True})  # a key may start with a dash
@click.argument("path", metavar="FILE")
@click.argument("key")
@click.option("-k", "count", type=click.IntRange(1), default=10, help="How many to print.")
@click.option(
    "--metric",
    type=click.Choice(["cosine", "dot", "l2"]),
    help="By default that of the table's Index, or else cosine.",
)
@click.option(
    "--recall",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.95,
    help="For a table with an Index by the metric. 1 searches exactly.",
)
@click.option("--table", metavar="NAME", help="If the file has several.")
@click.option("--vocabulary", metavar="NAME", help="If the file has several.")
def neighbors(
    path: str,
    key: str,
    count: int,
    metric: str | None,
    recall: float,
    table: str | None,
    vocabulary: str | None,
) -> None:
    """Print the keys nearest to KEY. In a file without a vocabulary, keys are row numbers."""
    model, vectors = open_table(path, table)
    keys = vocabulary_of(model, vectors, vocabulary)
    own = [_id_of(key, vectors, keys, path)]
    query, k = embedding(own, vectors), min(count, len(vectors))
    has_key = np.arange(len(vectors)) < len(keys) if keys and len(keys) < len(vectors) else None
    indexes = {name: each for name, each in model.indexes(vectors).items() if each.bias is None}
    metric = metric or min(indexes, default="cosine")
    if metric in indexes:
        scores, ids = indexes[metric].top_k(query, k, recall=recall, exclude=[own], where=has_key)
    else:
        scores, ids = top_k(query, vectors, k, metric=metric, exclude=[own], where=has_key)
    found = zip(ids[0].tolist(), scores[0], strict=True)
    show_table(
        ["key" if keys or isinstance(vectors, Collection) else "row", metric],
        [
            [keys.keys(at) if keys else at, f"{score:.4f}"]
            for at, score in found
            if at not in (None, NO_ROW)
        ],
    )
