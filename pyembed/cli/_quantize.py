"""`pyembed quantize`."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

import click

from .._files.replacing import closing_quietly, replacing, saving_to
from .._files.saving import write
from .._index.index import Index
from .._interchange.base import KEY_TYPES, SOURCE_FORMATS, Matrix, Request, split_encoding
from .._interchange.conversion import Encoding, Watcher, convert
from .._interchange.protection import check_destination
from .._interchange.spool import Spool, streamed
from .._ops.search import METRICS
from .._table.formats import FORMATS, LAYOUTS, METHODS
from .._table.table import AnyTable
from ._failures import unwinding_at_signals
from ._quality import HEADINGS, Quality
from ._report import show_table, tell, warn


def _read_formats(context: click.Context, option: click.Parameter, given: Sequence[str]) -> Any:
    default, by_pattern = None, {}
    for text in given:
        pattern, is_paired, name = text.rpartition("=")
        format = click.Choice(FORMATS, case_sensitive=False).convert(name, option, context)
        if is_paired:
            by_pattern[pattern] = format
        else:
            default = format
    return default, by_pattern


def _with_indexes(objects: dict[str, Any], metric: str, source: str) -> dict[str, Any]:
    """Each table gets one, under its name and `.index`, in place of any that is there."""
    tables = {id(each): name for name, each in objects.items() if isinstance(each, AnyTable)}
    if not tables:
        raise ValueError(f"--index needs a table with a name of its own, and {source} has none")
    names = {f"{name}.index": name for name in tables.values()}
    for name in names.keys() & objects.keys():
        if not isinstance(objects[name], Index):
            raise ValueError(f"--index needs the name {name!r}, which {source} has used")
    return objects | {name: Index(objects[table], metric) for name, table in names.items()}


def _write(
    source: str, dest: str, request: Request, encoding: Encoding, metric: str | None
) -> dict[str, Quality]:
    qualities: dict[str, Quality] = {}

    def watcher_of(names: list[str], matrix: Matrix) -> Watcher:
        if qualities:
            next(reversed(qualities.values())).cells()  # lets go of the rows that it holds
        qualities.update(dict.fromkeys(names, quality := Quality(matrix)))
        return quality.add

    with unwinding_at_signals(), replacing(dest) as file:
        check_destination(dest, source)
        with saving_to(dest):
            scratch = tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(dest)))  # noqa: SIM115
        with closing_quietly(scratch):
            store = Spool(scratch, dest).store
            objects, metadata = convert(source, request, encoding, store, watcher_of)
            objects = objects if metric is None else _with_indexes(objects, metric, source)
            write(file, dest, streamed(objects), metadata)
        check_destination(dest, source)  # again: the work may have taken hours
    return qualities


@click.command()
@click.argument("source")
@click.argument("dest")
@click.option(
    "--format",
    "formats",
    multiple=True,
    required=True,
    callback=_read_formats,
    metavar="[NAME=]FORMAT",
    help=f"One of {', '.join(FORMATS)}. Repeat it with names or patterns for some tables.",
)
@click.option(
    "--tensor",
    "names",
    multiple=True,
    metavar="NAME",
    help="A matrix or a column of vectors to take, or a pattern for the columns of one's values.",
)
@click.option("--key", metavar="NAME", help="The column or the array that holds the keys.")
@click.option("--key-type", type=click.Choice(KEY_TYPES), help="What to make of the keys.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="NAME",
    help="A column of numbers or bools to keep, in a Collection.",
)
@click.option("--ignore", multiple=True, metavar="NAME", help="A tensor or a column to leave out.")
@click.option(
    "--source-format", type=click.Choice(SOURCE_FORMATS), help="Where the suffix does not say."
)
@click.option("--header/--no-header", default=None, help="Whether text names its columns first.")
@click.option(
    "--encoding", default="utf-8", metavar="NAME[:ERRORS]", help="Of text, as in utf-8:replace."
)
@click.option("--method", type=click.Choice(METHODS), default="auto")
@click.option("--layout", type=click.Choice(LAYOUTS), default="torch")
@click.option(
    "--index",
    type=click.Choice(METRICS),
    help="Also store an Index of each table by this metric, as NAME.index.",
)
@click.argument("more_names", nargs=-1, metavar="")
def quantize(
    source: str,
    dest: str,
    formats: tuple[str | None, dict[str, str]],
    names: tuple[str, ...],
    key: str | None,
    key_type: str | None,
    columns: tuple[str, ...],
    ignore: tuple[str, ...],
    source_format: str | None,
    header: bool | None,
    encoding: str,
    method: str,
    layout: str,
    index: str | None,
    more_names: tuple[str, ...],
) -> None:
    """Quantise the embedding matrices in SOURCE into the table file DEST.

    SOURCE is a file, a folder of parts, a model's folder or a Hugging Face model id. A file may be
    CSV, TSV, JSON Lines, Parquet, .npy, .npz, .fvecs, safetensors, PyTorch, GGUF, word vectors from
    word2vec, GloVe or fastText, or a table file.
    """
    if more_names and not names:
        raise click.UsageError(f"unexpected argument {more_names[0]!r}; put --tensor before names")
    choices: list[str] = []  # told with the result, so that a failure stays one line
    doubts: list[str] = []
    request = Request(
        *(names + more_names, list(formats[1]), set(ignore), key, key_type, columns),
        *(source_format, header, *split_encoding(encoding), choices.append, doubts.append),
    )
    qualities = _write(source, dest, request, Encoding(*formats, layout, method), index)
    for doubt in dict.fromkeys(doubts):
        warn(doubt)
    for choice in dict.fromkeys(choices):
        tell(choice)
    show_table(HEADINGS, [[name, *quality.cells()] for name, quality in qualities.items()])
