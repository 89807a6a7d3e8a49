"""`pyembed bench`: the counterpart of FBGEMM's nbit_cpu benchmark."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import click
import numpy as np

from .. import Table, TableBatch, get_isa, get_num_threads, set_num_threads, use_isa
from .._args.arrays import UINT8, Array
from .._batched.features import POOLINGS
from .._kernels.arrays import PHYSICAL_MEMORY, allocate
from .._ops.quantize import quantize_rows
from .._runtime.dispatch import available_isas, choose_isa
from .._table.formats import FORMAT_OF_DTYPE, FORMATS, RowFormat, row_format
from ._report import size

_OUTPUT_DTYPES = {format: dtype for dtype, format in FORMAT_OF_DTYPE.items()}
_BYTES_PER_INDEX = 40  # while a batch is being drawn


@dataclass(frozen=True)
class Workload:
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


def _check(work: Workload) -> None:
    if work.pooling == "none" and work.mixed:
        raise click.UsageError("--mixed needs pooling: a sequence has one width")
    if work.pooling in ("none", "max") and work.weighted:
        raise click.UsageError("--weighted needs --pooling sum or mean")
    if not (math.isfinite(work.alpha) and math.isfinite(work.reuse)):
        raise click.UsageError("--alpha and --reuse must be finite")
    row_bytes = work.format.row_bytes(work.embedding_dim) + 4 * work.index_remapping
    needed = work.num_tables * (
        work.num_embeddings * row_bytes
        + work.rows_per_table * _BYTES_PER_INDEX
        + work.output_bytes(work.embedding_dim)
        + 2000  # the objects around a table
    )
    if needed > 0.9 * PHYSICAL_MEMORY:
        raise click.ClickException(
            f"the tables and batches need {size(needed)} of memory; "
            f"this machine has {size(PHYSICAL_MEMORY)}"
        )


def _make_table(work: Workload, dim: int, rng: np.random.Generator) -> Table:
    kind = work.format
    count = min(work.num_embeddings, max(1, 65536 // dim))
    fp8_top_exponent = 2**kind.exponent_bits - 1 - kind.exponent_bias
    values = rng.uniform(-1, 1, (count, dim)) * 2.0 ** min(0, fp8_top_exponent)
    block = quantize_rows(values, kind, "minmax").packed
    packed = allocate((work.num_embeddings, block.shape[1]), UINT8)
    for start in range(0, len(packed), count):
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


def measure(work: Workload) -> dict[str, Any]:
    rng = np.random.default_rng(42)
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
    batches, seconds = _batches(work, rng), []
    for _ in range(work.warmup_runs + work.iters):
        ids = next(batches)
        start = time.perf_counter()
        lookup(ids, offsets, weights)
        seconds.append(time.perf_counter() - start)
    median, p99 = np.percentile(seconds[work.warmup_runs :], [50, 99])
    width = int(dims.sum())
    moved = work.rows_per_table * width * work.format.bits // 8 + work.output_bytes(width)
    return {
        **asdict(work),
        "isa": get_isa(),
        "threads": get_num_threads(),
        "table_bytes": sum(table.nbytes for table in tables),
        "bytes_per_batch": moved,
        "median_us": median * 1e6,
        "p99_us": p99 * 1e6,
        "rows_per_second": int(offsets[-1]) / median,
        "gb_per_second": moved / median / 1e9,
    }


def _choice(*values: str) -> click.Choice[str]:
    return click.Choice(values, case_sensitive=False)


_COUNT = click.IntRange(1, 2**31 - 1)


@click.command()
@click.option("--pooling", type=_choice(*POOLINGS), default="sum")
@click.option("--num-tables", type=_COUNT, default=32)
@click.option("--num-embeddings", type=_COUNT, default=100_000, help="Rows in each table.")
@click.option("--embedding-dim", type=_COUNT, default=128)
@click.option("--batch-size", type=_COUNT, default=512)
@click.option("--bag-size", type=_COUNT, default=20)
@click.option("--weights-precision", type=_choice(*FORMATS), default="int4")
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
@click.option("--iters", type=_COUNT, default=100)
@click.option("--warmup-runs", type=click.IntRange(0), default=0)
@click.option("--fp8-exponent-bits", default=4)
@click.option("--fp8-exponent-bias", default=7)
@click.option("--isa", help="By default, the one in use.")
@click.option("--threads", type=click.IntRange(1), help="By default, as the library chooses.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def bench(isa: str | None, threads: int | None, as_json: bool, **options: Any) -> None:
    """Time table-batched lookups on generated tables, with fresh indices for each batch."""
    work = Workload(**options)
    _check(work)
    set_num_threads(threads or get_num_threads())
    with use_isa(choose_isa(available_isas(), isa or get_isa(), "--isa")):
        result = measure(work)
    if as_json:
        click.echo(json.dumps(result))
        return
    click.echo(
        f"{work.num_tables} {work.weights_precision} tables ({size(result['table_bytes'])}), "
        f"batch {work.batch_size}, bags of {work.bag_size}, pooling {work.pooling}; "
        f"{result['isa']}, threads: {result['threads']}\n"
        f"per batch: median {result['median_us']:.1f} us, p99 {result['p99_us']:.1f} us\n"
        f"{result['rows_per_second'] / 1e6:.1f} million rows/s, {result['gb_per_second']:.2f} GB/s"
    )
