"""Look for cliffs: nanoseconds a row over format, width, bag length, mode, ISA and table size."""

import itertools
import time

import click
import numpy as np

import pyembed as pe

FORMATS = ["int2", "int4", "int8", "fp8", "fp16", "bf16", "fp32"]
WIDTHS = [1, 3, 4, 8, 15, 16, 31, 32, 33, 64, 65, 96, 127, 128, 129, 256, 321, 512, 1023, 1024]
SIZES = {"cache": 400_000, "ram": 600_000_000}


def nanoseconds_per_row(memory: np.ndarray, format: str, dim: int, length: int, mode: str) -> float:
    rng = np.random.default_rng(0)
    width = pe.quantize(np.zeros((1, dim)), format).nbytes
    rows = memory[: len(memory) // width * width].reshape(-1, width)
    table = pe.Table.from_packed(rows, format, dim=dim)
    bags, times = max(20_000 // length, 1), []
    for _ in range(7):
        ids = rng.integers(0, len(table), (bags, length))
        start = time.perf_counter()
        pe.embedding(ids, table) if mode == "none" else pe.embedding_bag(ids, table, mode=mode)
        times.append(time.perf_counter() - start)
    return min(times) * 1e9 / (bags * length)


@click.command(help=__doc__ + " Repeat an option for more values.")
@click.option("--format", "formats", type=click.Choice(FORMATS), multiple=True, default=FORMATS)
@click.option("--length", "lengths", type=click.IntRange(1), multiple=True, default=[1, 40, 1000])
@click.option(
    "--mode",
    "modes",
    type=click.Choice(["sum", "mean", "max", "none"]),
    multiple=True,
    default=["sum"],
)
@click.option(
    "--isa", "isas", type=click.Choice(pe.available_isas()), multiple=True, default=[pe.get_isa()]
)
@click.option("--size", "sizes", type=click.Choice(list(SIZES)), multiple=True, default=list(SIZES))
def main(
    formats: list[str], lengths: list[int], modes: list[str], isas: list[str], sizes: list[str]
) -> None:
    pe.set_num_threads(1)
    # This byte makes an ordinary value in every format; the block starts on a cache line.
    block = pe.Table.from_packed(np.full((1, 64), 0x31, np.uint8), "fp8")
    memory = block.take(np.zeros(SIZES["ram"] // 64, np.int8)).packed.ravel()
    for size, isa, mode, length in itertools.product(sizes, isas, modes, lengths):
        click.echo(
            f"\n{size}, {isa}, {mode}, bags of {length}\n    "
            + "".join(f"{dim:6}" for dim in WIDTHS)
        )
        for format in formats:
            with pe.use_isa(isa):
                row = [
                    nanoseconds_per_row(memory[: SIZES[size]], format, dim, length, mode)
                    for dim in WIDTHS
                ]
            click.echo(f"{format:4}" + "".join(f"{value:6.1f}" for value in row))


if __name__ == "__main__":
    main()
