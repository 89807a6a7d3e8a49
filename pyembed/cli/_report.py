"""Tables of text for the terminal."""

from collections.abc import Sequence

import click
from tqdm import tqdm


def size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def printable(name: str) -> str:
    """A name from a file must not be able to send the terminal commands."""
    return name if name.isprintable() else repr(name)


def show_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
