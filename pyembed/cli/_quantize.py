"""`pyembed quantize`."""

import math
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import click
import numpy as np
from tqdm import tqdm

from .._args.arrays import Array
from .._files.table_file import save
from .._ops.quantize import METHODS, quantize_rows
from .._table.formats import FORMATS, LAYOUTS, RowFormat, row_format
from .._table.table import Table
from ._report import printable, show_table, size
from ._sources import Matrix, choose_matrices, open_checkpoint

_VALUES_PER_STEP = 1 << 21
_SAMPLED_ROWS = 32  # of each step, to see what mse would gain
_WORTH_MSE = 0.85


class _Outcome(NamedTuple):
    table: Table
    error: float
    error_under_mse: float  # an estimate


def _sum_of_squares(values: Array) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))


def _squared_error(table: Table, values: Array) -> float:
    return _sum_of_squares(table.dequantize() - values)


def _quantize_to_spool(
    matrix: Matrix,
    format: RowFormat,
    method: str,
    spool: IO[bytes],
    advance: Callable[[int], object],
) -> _Outcome:
    """The packed rows go to a file, so that they need no more memory than the source does."""
    count, dim = matrix.shape
    step = max(1, _VALUES_PER_STEP // dim)
    total = error = sample_error = sample_error_under_mse = 0.0
    for start in range(0, count, step):
        values = matrix.rows(start, step)
        part = quantize_rows(values, format, method, first_row=start)
        spool.write(part.packed.data)
        values = values if values.itemsize == 8 else values.astype(np.float32, copy=False)
        total += _sum_of_squares(values)
        error += _squared_error(part, values)
        if method != "mse" and format.params_bytes:
            sample = values[:: max(1, len(values) // _SAMPLED_ROWS)]
            sample_error += _squared_error(quantize_rows(sample, format, method), sample)
            sample_error_under_mse += _squared_error(quantize_rows(sample, format, "mse"), sample)
        advance(values.size * matrix.itemsize)
    spool.flush()
    shape = count, format.row_bytes(dim)
    packed = np.memmap(spool, np.uint8, "r", shape=shape) if count else np.empty(shape, np.uint8)
    relative = math.sqrt(error / total) if total else 0.0
    gain = math.sqrt(sample_error_under_mse / sample_error) if sample_error else 1.0
    return _Outcome(Table._wrap(packed, format, dim), relative, relative * gain)


def _bytes_of(matrix: Matrix) -> int:
    return math.prod(matrix.shape) * matrix.itemsize


def _report(matrices: dict[str, Matrix], outcomes: dict[str, _Outcome]) -> None:
    show_table(
        ["table", "shape", "before", "after", "relative error"],
        [
            [name, table.shape, size(_bytes_of(matrices[name])), size(table.nbytes), f"{error:.4g}"]
            for name, (table, error, _) in outcomes.items()
        ],
    )
    for name, (_, error, under_mse) in outcomes.items():
        if under_mse < _WORTH_MSE * error:
            click.echo(
                f"--method mse would cut the error of {printable(name)} to about {under_mse:.2g}"
            )


def _check_destination(dest: Path, source: Path, matrices: dict[str, Matrix]) -> None:
    sources = [source, *(matrix.path for matrix in matrices.values())]
    if source.is_dir():
        sources += [*source.glob("model*.safetensors"), *source.glob("*.json")]
    if dest.exists() and any(path.exists() and dest.samefile(path) for path in sources):
        raise ValueError(f"{dest} is part of the source, which would be lost; choose another DEST")
    if not dest.resolve().parent.is_dir():
        raise FileNotFoundError(f"there is no folder {dest.parent}")


@click.command()
@click.argument("source")
@click.argument("dest", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--format", type=click.Choice(FORMATS, case_sensitive=False), required=True)
@click.option(
    "--tensor", "names", multiple=True, metavar="NAME", help="A matrix to take; repeat for more."
)
@click.option("--method", type=click.Choice(METHODS), default="minmax")
@click.option("--layout", type=click.Choice(LAYOUTS), default="torch")
@click.argument("more_names", nargs=-1, metavar="")
def quantize(
    source: str,
    dest: Path,
    format: str,
    names: tuple[str, ...],
    method: str,
    layout: str,
    more_names: tuple[str, ...],
) -> None:
    """Quantise the embedding matrices in SOURCE into the table file DEST.

    SOURCE is a .safetensors or .npy file, a checkpoint's folder or a Hugging Face model id.
    """
    if more_names and not names:
        raise click.UsageError(f"unexpected argument {more_names[0]!r}; put --tensor before names")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to clean up
    kind = row_format(format, layout, 4, 7)
    matrices = choose_matrices(open_checkpoint(source), names + more_names)
    _check_destination(dest, Path(source), matrices)
    if not names:
        click.echo(f"Taking {', '.join(map(printable, matrices))}; --tensor chooses others.")
    outcomes = {}
    with ExitStack() as spools:
        total = sum(map(_bytes_of, matrices.values()))
        with tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as progress:
            for name, matrix in matrices.items():
                spool = spools.enter_context(tempfile.TemporaryFile(dir=dest.resolve().parent))
                try:
                    outcomes[name] = _quantize_to_spool(
                        matrix, kind, method, spool, progress.update
                    )
                except ValueError as error:
                    raise ValueError(f"{name!r}: {error}") from None
        save(dest, {name: outcome.table for name, outcome in outcomes.items()})
    _report(matrices, outcomes)
