"""`pyembed bench`: times lookups, as FBGEMM's nbit_cpu benchmark does, or search or training."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import click
import numpy as np
from click.core import ParameterSource

from .. import (
    Optimizer,
    Table,
    TableBatch,
    get_isa,
    get_num_threads,
    set_num_threads,
    top_k,
    use_isa,
)
from .._batched.features import POOLINGS
from .._inputs.arrays import UINT8, Array
from .._kernels.buffers import allocate
from .._ops.search import METRICS
from .._runtime.dispatch import available_isas, choose_isa
from .._runtime.memory import memory_limit
from .._table.encoding import quantize_rows
from .._table.formats import FORMAT_OF_DTYPE, FORMATS, RowFormat, row_format
from .._training.settings import STATE_NAMES
from ._report import size
from ._timing import take_turns, time_calls

_OUTPUT_DTYPES = {format: dtype for dtype, format in FORMAT_OF_DTYPE.items()}
_TRAINABLE = "fp32", "fp16", "bf16"
_BYTES_PER_INDEX = 40  # while a batch is being drawn
_BYTES_PER_RESULT = 40  # of a search, while it runs
# The workloads that each option is for. Those not listed are for all.
_APPLIES_TO = {
    **dict.fromkeys(["num_queries", "k", "metric"], ("search",)),
    "optimizer": ("train",),
    **dict.fromkeys(
        ["pooling", "num_tables", "batch_size", "bag_size", "output_dtype", "alpha", "reuse"],
        ("lookup", "train"),
    ),
    **dict.fromkeys(["mixed", "weighted", "index_remapping"], ("lookup", "train")),
}


@dataclass(frozen=True)
class Workload:
    workload: str
    pooling: str
    num_tables: int
    num_embeddings: int
    embedding_dim: int
    batch_size: int
    bag_size: int
    weights_precision: str
    output_dtype: str
    alpha: float
    reuse: float
    mixed: bool
    weighted: bool
    index_remapping: bool
    iters: int
    warmup_runs: int
    fp8_exponent_bits: int
    fp8_exponent_bias: int
    num_queries: int
    k: int
    metric: str
    optimizer: str

    @property
    def format(self) -> RowFormat:
        is_fp8 = self.weights_precision == "fp8"
        exponent = (self.fp8_exponent_bits, self.fp8_exponent_bias) if is_fp8 else (4, 7)
        return row_format(self.weights_precision, "tbe", *exponent)

    @property
    def rows_per_table(self) -> int:
        """Looked up in one batch."""
        return self.batch_size * self.bag_size

    def output_bytes(self, total_width: int) -> int:
        rows = self.rows_per_table if self.pooling == "none" else self.batch_size
        return rows * total_width * (4 if self.output_dtype == "fp32" else 2)


def _applies(option: str, workload: str) -> bool:
    return workload in _APPLIES_TO.get(option, [workload])


def _memory_needed(work: Workload) -> int:
    dim = work.embedding_dim
    row_bytes = work.format.row_bytes(dim) + 4 * work.index_remapping
    if work.workload == "search":
        per_query = 16 * dim + _BYTES_PER_RESULT * work.k
        return work.num_embeddings * row_bytes + work.num_queries * per_query
    outputs = work.output_bytes(dim)
    if work.workload == "train":
        state_width = 1 if work.optimizer == "rowwise_adagrad" else dim
        row_bytes += 4 * state_width * len(STATE_NAMES[work.optimizer])
        outputs *= 3  # the gradient is float32
    return work.num_tables * (
        work.num_embeddings * row_bytes
        + work.rows_per_table * _BYTES_PER_INDEX
        + outputs
        + 2000  # the objects around a table
    )


def _check(work: Workload) -> None:
    if work.pooling == "none" and work.mixed:
        raise click.UsageError("--mixed needs pooling: a sequence has one width")
    if work.pooling in ("none", "max") and work.weighted:
        raise click.UsageError("--weighted needs --pooling sum or mean")
    if not (math.isfinite(work.alpha) and math.isfinite(work.reuse)):
        raise click.UsageError("--alpha and --reuse must be finite")
    if work.workload == "train" and work.weights_precision not in _TRAINABLE:
        raise click.UsageError(
            f"--workload train needs --weights-precision {' or '.join(_TRAINABLE)}"
        )
    if (needed := _memory_needed(work)) > 0.9 * memory_limit():
        raise click.ClickException(
            f"the tables and batches need {size(needed)} of memory; "
            f"this process may use {size(memory_limit())}"
        )


def _make_table(work: Workload, dim: int, rng: np.random.Generator) -> Table:
    kind = work.format
    count = min(work.num_embeddings, max(1, 65536 // dim))
    fp8_top_exponent = 2**kind.exponent_bits - 1 - kind.exponent_bias
    packed = allocate((work.num_embeddings, kind.row_bytes(dim)), UINT8)
    for start in range(0, len(packed), count):
        if start == 0 or work.workload == "search":  # only a search's speed depends on the values
            values = rng.uniform(-1, 1, (count, dim)) * 2.0 ** min(0, fp8_top_exponent)
            block = quantize_rows(values, kind, "minmax").packed
        packed[start : start + count] = block[: len(packed) - start]
    return Table._wrap(packed, kind, dim)


def _batches(work: Workload, rng: np.random.Generator) -> Iterator[Array]:
    shape = work.num_tables, work.batch_size, work.bag_size
    reused, last = int(work.reuse * work.rows_per_table), None
    while True:
        if work.alpha > 1:  # Zipf ranks, scattered over the table
            ranks = rng.zipf(work.alpha, shape) % work.num_embeddings
            ids = ranks * 2654435761 % work.num_embeddings
        else:
            ids = np.sort(rng.integers(0, work.num_embeddings, shape))
        by_table = ids.astype(np.int32).reshape(work.num_tables, -1)
        if last is not None and reused:
            kept = rng.choice(work.rows_per_table, reused, replace=False)
            by_table[:, kept] = last[:, kept]
        last = by_table
        yield by_table.ravel()


class _Task(NamedTuple):
    call: Callable[[Array], object]
    batches: Iterator[Array]
    tables: list[Table]
    rows: int  # read for each batch
    moved: int  # bytes, likewise


def _search(work: Workload, rng: np.random.Generator) -> _Task:
    table = _make_table(work, work.embedding_dim, rng)
    shape = work.num_queries, work.embedding_dim
    return _Task(
        lambda queries: top_k(queries, table, work.k, metric=work.metric),
        (rng.standard_normal(shape, np.float32) for _ in itertools.count()),
        [table],
        rows=work.num_queries * len(table),
        moved=len(table) * work.embedding_dim * work.format.bits // 8,
    )


def _lookup_or_train(work: Workload, rng: np.random.Generator) -> _Task:
    dims = np.full(work.num_tables, work.embedding_dim)
    if work.mixed:
        dims = -(-rng.integers(np.maximum(dims // 2, 1), dims * 3 // 2 + 1) // 8) * 8
    tables = [_make_table(work, dim, rng) for dim in dims.tolist()]
    identities = [
        np.arange(len(t), dtype=np.int32) if work.index_remapping else None for t in tables
    ]
    lookup = TableBatch(
        tables,
        pooling=work.pooling,
        dtype=_OUTPUT_DTYPES[work.output_dtype],
        index_remapping=identities,
    )
    offsets = np.arange(work.num_tables * work.batch_size + 1) * work.bag_size
    weights = rng.random(offsets[-1], np.float32) if work.weighted else None
    batches, rows, width = _batches(work, rng), int(offsets[-1]), int(dims.sum())
    values = work.rows_per_table * width * work.format.bits // 8
    moved = values + work.output_bytes(width)
    if work.workload == "lookup":
        return _Task(lambda ids: lookup(ids, offsets, weights), batches, tables, rows, moved)
    optimizer = Optimizer(lookup, work.optimizer)
    gradient = rng.standard_normal(lookup(next(batches), offsets, weights).shape, np.float32)

    def train(ids: Array) -> None:
        lookup(ids, offsets, weights)
        optimizer.step(gradient, ids, offsets, weights)

    return _Task(train, batches, tables, rows, moved + gradient.nbytes + 2 * values)


def measure(work: Workload) -> dict[str, Any]:
    prepare = _search if work.workload == "search" else _lookup_or_train
    task, rounds = prepare(work, np.random.default_rng(42)), work.warmup_runs + work.iters
    seconds = take_turns([lambda: time_calls(task.call, [next(task.batches)])], rounds)
    median, p99 = np.percentile(seconds[work.warmup_runs :], [50, 99])
    return {
        **{name: value for name, value in asdict(work).items() if _applies(name, work.workload)},
        "isa": get_isa(),
        "threads": get_num_threads(),
        "table_bytes": sum(table.nbytes for table in task.tables),
        "bytes_per_batch": task.moved,
        "median_us": median * 1e6,
        "p99_us": p99 * 1e6,
        "rows_per_second": task.rows / median,
        "gb_per_second": task.moved / median / 1e9,
    }


def _describe(work: Workload, table_bytes: int) -> str:
    if work.workload == "search":
        return (
            f"{work.num_embeddings:,} {work.weights_precision} rows ({size(table_bytes)}), "
            f"top {work.k} by {work.metric}, queries: {work.num_queries}"
        )
    return (
        f"{work.num_tables} {work.weights_precision} tables ({size(table_bytes)}), "
        f"batch {work.batch_size}, bags of {work.bag_size}, pooling {work.pooling}"
        + (f", trained by {work.optimizer}" if work.workload == "train" else "")
    )


def _choice(*values: str) -> click.Choice[str]:
    return click.Choice(values, case_sensitive=False)


_COUNT = click.IntRange(1, 2**31 - 1)


@click.command()
@click.option("--workload", type=_choice("lookup", "search", "train"), default="lookup")
@click.option("--pooling", type=_choice(*POOLINGS), default="sum")
@click.option("--num-tables", type=_COUNT, default=32)
@click.option("--num-embeddings", type=_COUNT, default=100_000, help="Rows in each table.")
@click.option("--embedding-dim", type=_COUNT, default=128)
@click.option("--batch-size", type=_COUNT, default=512)
@click.option("--bag-size", type=_COUNT, default=20)
@click.option(
    "--weights-precision", type=_choice(*FORMATS), help="By default int4, or fp32 to train."
)
@click.option("--output-dtype", type=_choice(*_OUTPUT_DTYPES), default="fp16")
@click.option("--alpha", default=1.0, help="Above 1, the exponent of Zipf indices; else uniform.")
@click.option(
    "--reuse",
    type=click.FloatRange(0, 1),
    default=0.0,
    help="Share of indices kept from the last batch.",
)
@click.option("--mixed", is_flag=True, help="Draw widths from half to 1.5 times --embedding-dim.")
@click.option("--weighted", is_flag=True)
@click.option("--index-remapping", is_flag=True, help="Go through an identity mapping.")
@click.option("--num-queries", type=_COUNT, default=1, help="In each batch of a search.")
@click.option("--k", type=_COUNT, default=10, help="Rows that a search returns for each query.")
@click.option("--metric", type=_choice(*METRICS), default="dot", help="Of a search.")
@click.option("--optimizer", type=_choice(*STATE_NAMES), default="rowwise_adagrad")
@click.option("--iters", type=_COUNT, default=100)
@click.option("--warmup-runs", type=click.IntRange(0), default=0)
@click.option("--fp8-exponent-bits", default=4)
@click.option("--fp8-exponent-bias", default=7)
@click.option("--isa", help="By default, the one in use.")
@click.option("--threads", type=click.IntRange(1), help="By default, as the library chooses.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def bench(isa: str | None, threads: int | None, as_json: bool, **options: Any) -> None:
    """Time lookups, top-k search or training steps on generated tables, with fresh batches."""
    workload, source_of = options["workload"], click.get_current_context().get_parameter_source
    for name in options:
        if not _applies(name, workload) and source_of(name) == ParameterSource.COMMANDLINE:
            flag = name.replace("_", "-")
            raise click.UsageError(f"--{flag} does not apply to --workload {workload}")
    options["weights_precision"] = options["weights_precision"] or (
        "fp32" if workload == "train" else "int4"
    )
    work = Workload(**options)
    _check(work)
    set_num_threads(threads or get_num_threads())
    with use_isa(choose_isa(available_isas(), isa or get_isa(), "--isa")):
        result = measure(work)
    if as_json:
        click.echo(json.dumps(result))
        return
    click.echo(
        f"{_describe(work, result['table_bytes'])}; {result['isa']}, threads: {result['threads']}\n"
        f"per batch: median {result['median_us']:.1f} us, p99 {result['p99_us']:.1f} us\n"
        f"{result['rows_per_second'] / 1e6:.1f} million rows/s, {result['gb_per_second']:.2f} GB/s"
    )
