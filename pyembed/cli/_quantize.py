"""`pyembed quantize`."""

import codecs
import fnmatch
import os
import tempfile
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import click
from tqdm import tqdm

from .._files.replacing import closing_quietly, replacing, saving_to
from .._files.saving import check_names, write
from .._interchange import Matrix, Request, open_source
from .._ops.quantize import METHODS
from .._table.formats import FORMATS, LAYOUTS, RowFormat, row_format
from ._failures import unwinding_at_signals
from ._report import show_table, size, tell, warn
from ._spool import Outcome, Spool

_WORTH_MSE = 0.75


class _Formats(NamedTuple):
    default: str | None
    by_pattern: dict[str, str]

    def assign(self, names: Collection[str], source: str) -> dict[str, str]:
        """A table's own name wins, then the first pattern that matches, then the default."""
        chosen = {name: self.by_pattern[name] for name in names if name in self.by_pattern}
        for pattern, format in self.by_pattern.items():
            matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
            if not matches:
                raise ValueError(
                    f"--format {pattern}={format} matches no table taken from {source}"
                )
            for name in matches:
                chosen.setdefault(name, format)
        for name in names:
            if not chosen.setdefault(name, self.default or ""):
                raise ValueError(
                    f"{name!r} in {source} has no format; add a plain --format FORMAT for the rest"
                )
        return chosen


def _read_formats(context: click.Context, option: click.Parameter, given: Sequence[str]) -> Any:
    default, by_pattern = None, {}
    for text in given:
        pattern, is_paired, name = text.rpartition("=")
        format = click.Choice(FORMATS, case_sensitive=False).convert(name, option, context)
        if is_paired:
            by_pattern[pattern] = format
        else:
            default = format
    return _Formats(default, by_pattern)


def _check_encoding(context: click.Context, option: click.Parameter, given: str) -> str:
    encoding, _, errors = given.partition(":")
    try:
        codecs.lookup_error(errors or "strict")
        b" ".decode(encoding)
    except (LookupError, UnicodeError):
        raise click.BadParameter(f"{given!r} is not a known encoding that extends ASCII") from None
    return f"{codecs.lookup(encoding).name}:{errors}"


def _report(matrices: dict[str, Matrix], outcomes: dict[str, Outcome]) -> None:
    show_table(
        ["table", "shape", "before", "after", "relative error", "recall@10"],
        [
            [
                *(name, (entry.rows, entry.dim)),
                *(size(matrices[name].nbytes), size(entry.nbytes), f"{error:.4g}"),
                "-" if recall is None else f"{recall:.3f}",
            ]
            for name, (_, entry, error, _, recall) in outcomes.items()
        ],
    )
    for name, (_, _, error, under_mse, _) in outcomes.items():
        if error and under_mse <= _WORTH_MSE * error:
            warn(f"--method mse would cut the error of {name} to about {under_mse:.2g}")


def _quantize_all(
    source: str, matrices: dict[str, Matrix], formats: dict[str, RowFormat], spool: Spool
) -> dict[str, Outcome]:
    outcomes, done = {}, dict[tuple[Matrix, RowFormat], Outcome]()
    for name, matrix in matrices.items():
        if (work := (matrix, formats[name])) not in done:
            try:
                done[work] = spool.add(*work)
            except ValueError as error:
                where = "" if str(error).startswith(source) else f"{source}: {name!r}: "
                raise ValueError(f"{where}{error}") from None
        outcomes[name] = done[work]
    return outcomes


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
    "--tensor", "names", multiple=True, metavar="NAME", help="A matrix to take; repeat for more."
)
@click.option("--ignore", multiple=True, metavar="NAME", help="A tensor to treat as absent.")
@click.option("--key", metavar="COLUMN", help="The column of a Parquet file that holds the keys.")
@click.option(
    "--encoding",
    default="utf-8",
    callback=_check_encoding,
    metavar="NAME[:ERRORS]",
    help="Of the words in a file of word vectors, as in utf-8:replace.",
)
@click.option("--method", type=click.Choice(METHODS), default="minmax")
@click.option("--layout", type=click.Choice(LAYOUTS), default="torch")
@click.argument("more_names", nargs=-1, metavar="")
def quantize(
    source: str,
    dest: str,
    formats: _Formats,
    names: tuple[str, ...],
    ignore: tuple[str, ...],
    key: str | None,
    encoding: str,
    method: str,
    layout: str,
    more_names: tuple[str, ...],
) -> None:
    """Quantise the embedding matrices in SOURCE into the table file DEST.

    SOURCE is a model's folder, a Hugging Face model id, or a file: safetensors, PyTorch, GGUF,
    .npy, .npz, Parquet, or word vectors from word2vec, GloVe or fastText, gzipped or not.
    """
    if more_names and not names:
        raise click.UsageError(f"unexpected argument {more_names[0]!r}; put --tensor before names")
    choices: list[str] = []  # told with the result, so that a failure stays one line
    request = Request(
        names + more_names,
        list(formats.by_pattern),
        set(ignore),
        key,
        encoding,
        choices.append,
        warn,
    )
    with unwinding_at_signals(), replacing(dest) as file:
        matrices = open_source(source, dest, request)
        keys = {name: each for m in matrices.values() for name, each in m.keys.items()}
        if key is not None and key not in keys:
            raise ValueError(f"--key names a column of a Parquet file, which {source} is not")
        check_names([*matrices, *keys])
        assigned = formats.assign(matrices, source)
        kinds = {name: row_format(format, layout, 4, 7) for name, format in assigned.items()}
        with saving_to(dest):
            scratch = tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(dest)))  # noqa: SIM115
        total = sum(matrix.nbytes for matrix in set(matrices.values()))
        with (
            closing_quietly(scratch),
            tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as progress,
        ):
            spool = Spool(scratch, dest, method, progress.update)
            outcomes = _quantize_all(source, matrices, kinds, spool)
            tables = {name: outcome.table for name, outcome in outcomes.items()}
            write(file, dest, tables | keys, {})
    for choice in choices:
        tell(choice)
    _report(matrices, outcomes)
    for name, vocabulary in keys.items():
        tell(f"The {len(vocabulary):,} keys are in the vocabulary {name}.")
