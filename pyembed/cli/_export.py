"""`pyembed export`."""

import os

import click

from .._interchange.exporting import write_export
from ._failures import unwinding_at_signals
from ._picking import open_table, vocabulary_of


@click.command()
@click.argument("path", metavar="FILE")
@click.argument("dest")
@click.option("--table", metavar="NAME", help="If the file has several.")
@click.option("--vocabulary", metavar="NAME", help="If the file has several.")
@click.option("--no-keys", is_flag=True, help="Write the vectors alone.")
@click.option("--force", is_flag=True, help="Replace DEST if it exists.")
def export(
    path: str, dest: str, table: str | None, vocabulary: str | None, no_keys: bool, force: bool
) -> None:
    """Write a table of FILE, and its keys, as plain floats for other programs.

    DEST ends in .parquet, .npz, .npy, .safetensors, or word2vec's .vec or .bin.
    """
    if os.path.lexists(dest) and not force:
        raise ValueError(f"{dest} exists; give --force to replace it")
    if os.path.exists(dest) and os.path.samefile(path, dest):
        raise ValueError(f"{dest} is the source, which would be lost; choose another DEST")
    model, vectors = open_table(path, table)
    keys = False if no_keys else vocabulary_of(model, vectors, vocabulary)
    if keys is None and model.is_remapped(vectors):
        raise ValueError(
            f"{path} finds the table's rows through index_remapping, which is not exported; "
            "give --no-keys to write the rows in order"
        )
    with unwinding_at_signals():
        write_export(dest, vectors, keys, "--no-keys")
