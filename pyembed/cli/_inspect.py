"""`pyembed inspect`."""

import click

from .._files.table_file import open_tables
from .._table.formats import RowFormat
from ._report import show_table, size


def _name_of(format: RowFormat) -> str:
    exponent = f" (exponent bits {format.exponent_bits}, bias {format.exponent_bias})"
    return format.name + (exponent if format.name == "fp8" else "")


@click.command()
@click.argument("path", type=click.Path(exists=True, dir_okay=False))
@click.option("--verify", is_flag=True, help="Read every table and check its checksum.")
def inspect(path: str, verify: bool) -> None:
    """List the tables in a table file."""
    with open_tables(path) as file:
        damaged = [name for name in file.entries if verify and not file.is_intact(name)]
    verdict = "ok" if verify else "not checked"
    show_table(
        ["table", "rows", "dim", "format", "layout", "size", "checksum"],
        [
            [
                *(name, entry.rows, entry.dim, _name_of(entry.format), entry.format.layout),
                *(size(entry.nbytes), "WRONG" if name in damaged else verdict),
            ]
            for name, entry in file.entries.items()
        ],
    )
    if damaged:
        raise click.ClickException(f"{path} is damaged: the checksum is wrong for {damaged}")
