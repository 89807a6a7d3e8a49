"""Text for the terminal. A name from a file must not be able to send it commands."""

from collections.abc import Sequence

import click
from tqdm import tqdm

from .._files.paths import escaped


def size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def tell(text: str) -> None:
    click.echo(escaped(text))


def warn(text: str) -> None:
    click.echo(f"Warning: {escaped(text)}", err=True)


def show_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
