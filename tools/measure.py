"""The measurements in the docs that are not races between single calls."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

import pyembed as pe

rng = np.random.default_rng(0)


def big_table(rows: int, dim: int, format: str = "int4") -> pe.Table:
    block = pe.quantize(rng.standard_normal((1000, dim)), format)
    return block.take(np.resize(np.arange(1000, dtype=np.int16), rows))


def report(
    calls: Mapping[str, Callable[[Any], object]], draw: Callable[[], Any], rounds: int = 21
) -> None:
    """Prints each call's median time over alternating rounds."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            given = draw()
            start = time.perf_counter()
            call(given)
            times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        print(f"{name:40}{np.median(seconds) * 1e3:10.3f} ms")


@click.group(help=__doc__)
def main() -> None:
    pe.set_num_threads(1)


@main.command()
def files() -> None:
    """Opening a 4 GB file, and 2,048 bags of 40 from it, read and mapped."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tables.safetensors")
        pe.save(path, {"t": big_table(59_000_000, 128)})
        report(
            {
                "read": lambda _: pe.load(path),
                "map and check": lambda _: pe.load(path, mmap=True),
                "map": lambda _: pe.load(path, mmap=True, verify=False),
            },
            tuple,
            3,
        )
        mapped, read = pe.load(path, mmap=True)["t"], pe.load(path)["t"]
        calls = {
            "look up, mapped": lambda i: pe.embedding_bag(i, mapped),
            "look up, read": lambda i: pe.embedding_bag(i, read),
        }
        report(calls, lambda: rng.integers(0, len(read), (2048, 40)))


@main.command()
def threads() -> None:
    """Scaling with ids and with threads, and taking turns with a threaded torch op."""
    import torch

    table, ids = big_table(5000, 128), rng.integers(0, 5000, (20480, 40))
    matrix = torch.rand(512, 512)
    torch.set_num_threads(2)

    def lookup(threads: int, bags: int) -> Callable[[Any], object]:
        def call(_: Any) -> object:
            pe.set_num_threads(threads)
            return pe.embedding_bag(ids[:bags], table)

        return call

    sizes = [(1, 2048), (1, 20480), (2, 20480)]
    report({f"{b} bags, threads: {t}": lookup(t, b) for t, b in sizes}, tuple, 101)
    ours = lookup(2, 8192)

    def repeated(*calls: Callable[[Any], object]) -> Callable[[Any], object]:
        def run(_: Any) -> None:
            for call in calls * 20:
                call(matrix)

        return run

    runs = {
        "20 lookups": repeated(ours),
        "20 matrix products": repeated(matrix.matmul),
        "20 of each, taking turns": repeated(ours, matrix.matmul),
    }
    report(runs, lambda: time.sleep(0.05))


def _p99_of_lookups(table: pe.Table, bags: int) -> float:
    times = []
    for ids in rng.integers(0, len(table), (min(5000, 500_000 // bags), bags, 20), np.int32):
        start = time.perf_counter()
        pe.embedding_bag(ids, table)
        times.append(time.perf_counter() - start)
    return float(np.percentile(times, 99))


@main.command()
def live() -> None:
    """Updating 1% of 2,000,000 int8 rows of 64, and a reader's 99th percentile under updates."""
    table, values = big_table(2_000_000, 64, "int8"), rng.standard_normal((20_000, 64), np.float32)
    draw = functools.partial(rng.choice, len(table), len(values), replace=False)
    with tempfile.TemporaryDirectory() as folder:
        pe.save(f"{folder}/table", {"t": table})
        mapped = pe.LiveTable(pe.load(f"{folder}/table", mmap=True)["t"])
        for turn in range(1, 7):
            report({f"update {turn} over a file": lambda i: mapped.update(i, values)}, draw, 1)
    changing = pe.LiveTable(table)
    report({"update in memory": lambda i: changing.update(i, values)}, draw)

    def keep_updating(count: int, stop: threading.Event) -> None:
        while not stop.is_set():
            changing.update(rng.choice(len(table), count, replace=False), values[:count])

    for bags, count in itertools.product([1, 32, 256, 2048], [100, 20_000]):
        idle, stop = _p99_of_lookups(changing, bags), threading.Event()
        updater = threading.Thread(target=keep_updating, args=(count, stop))
        updater.start()
        busy = _p99_of_lookups(changing, bags)
        stop.set()
        updater.join()
        print(f"{bags:4} bags, updates of {count:5}: {idle * 1e3:.3f} ms idle, {busy * 1e3:.3f} ms")


@main.command()
@click.option("--length", default=20, help="Ids in each bag.")
def dlrm(length: int) -> None:
    """TorchRec's DLRM on 26 tables of 100,000 x 64, float and int4, before and after convert."""
    import copy

    import torch
    import torchrec
    from torchrec.inference.modules import quantize_embeddings
    from torchrec.models.dlrm import DLRM

    from pyembed.torch import convert

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    keys = [f"f{number}" for number in range(26)]

    def features(batch: int) -> Any:
        ids = torch.randint(100_000, (26 * batch * length,))
        return torchrec.KeyedJaggedTensor(keys, ids, lengths=torch.full((26 * batch,), length))

    def compare(theirs: Any, format: str) -> None:
        # The copy shares the floats, so that both sides read the same memory.
        ours = convert(copy.deepcopy(theirs, {id(p): p for p in theirs.parameters()}))
        models: dict[str, Any] = {"TorchRec": theirs, "converted": ours}
        stages = {name: m.sparse_arch.embedding_bag_collection for name, m in models.items()}
        for batch, rounds in (1, 501), (512, 15):
            dense, sample = torch.rand(batch, 13), features(batch)
            difference = (ours(dense, sample) - theirs(dense, sample)).abs().max()
            print(f"{format}, batch {batch}: scores differ by at most {difference:.1e}")
            draw = functools.partial(features, batch)
            report({f"{name}, embeddings": stage for name, stage in stages.items()}, draw, rounds)
            wholes = {f"{name}, model": functools.partial(m, dense) for name, m in models.items()}
            report(wholes, draw, rounds)

    configs = [torchrec.EmbeddingBagConfig(100_000, 64, name=key) for key in keys]
    model = DLRM(torchrec.EmbeddingBagCollection(configs), 13, [128, 64], [128, 1])
    compare(model, "fp32")
    compare(quantize_embeddings(model, torch.quint4x2, inplace=True), "int4")


@main.command()
def spark() -> None:
    """A million lists of 40 ids, int4 with D=64, against a pandas UDF over NumPy on float32."""
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyspark.sql import SparkSession
    from pyspark.sql.pandas.functions import pandas_udf

    from pyembed.spark import with_embedding

    session = (
        SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
    )
    with tempfile.TemporaryDirectory() as folder:
        table = big_table(1_000_000, 64)
        pe.save(f"{folder}/table", {"t": table})
        np.save(f"{folder}/floats.npy", table.dequantize())
        lists = pa.ListArray.from_arrays(
            np.arange(1_000_001) * 40, rng.integers(0, len(table), 40_000_000, "i4")
        )
        pq.write_table(pa.table({"ids": lists}), f"{folder}/ids", row_group_size=50_000)
        df = session.read.parquet(f"{folder}/ids")

        def by_numpy(bags: pd.Series) -> pd.Series:
            floats = np.asarray(np.load(f"{folder}/floats.npy", mmap_mode="r"))
            return pd.Series([floats[bag].mean(0) for bag in bags])

        udf = pandas_udf(by_numpy, "array<float>")  # type: ignore[call-overload]
        jobs = {
            "with_embedding": with_embedding(df, "ids", f"{folder}/table"),
            "pandas UDF": df.withColumn("embedding", udf("ids")),
            "reading the ids alone": df,
        }
        report(
            {name: job.write.format("noop").mode("overwrite").save for name, job in jobs.items()},
            lambda: None,
            5,
        )


def _bytes_on_loopback() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@main.command(hidden=True)
@click.argument("folder")
@click.argument("rank", type=int)
@click.argument("ranks", type=int)
def one_rank(folder: str, rank: int, ranks: int) -> None:
    import torch.distributed as dist

    from pyembed.distributed import ShardedTableBatch

    dist.init_process_group("gloo", f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
    sizes = [len(table) for table in pe.load(f"{folder}/tables", mmap=True, verify=False).values()]
    before = _resident_bytes()
    lookup = ShardedTableBatch.load(f"{folder}/tables")
    resident, batch, calls = _resident_bytes() - before, 512, 100
    batches = [
        np.hstack([rng.integers(0, size, batch * 20) for size in sizes]) for _ in range(calls)
    ]
    lengths = np.full((len(sizes), batch), 20)
    dist.barrier()
    sent, start = _bytes_on_loopback(), time.perf_counter()
    for ids in batches:
        lookup(ids, lengths=lengths)
    dist.barrier()
    seconds, samples = time.perf_counter() - start, ranks * batch * calls
    sys.stdout.write(
        f"rank {rank} of {ranks}: {resident / 1e6:.0f} MB; "
        f"all ranks: {samples / seconds:,.0f} samples/s, "
        f"{(_bytes_on_loopback() - sent) / samples:.0f} bytes sent per sample\n"
    )
    dist.destroy_process_group()


@main.command()
def sharded() -> None:
    """Two large and eight small int4 tables with D=128, bags of 20, batches of 512, on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = [7_000_000] * 2 + [100_000] * 8
        pe.save(f"{folder}/tables", {str(n): big_table(size, 128) for n, size in enumerate(sizes)})
        print(f"file: {os.path.getsize(f'{folder}/tables') / 1e6:.0f} MB", flush=True)
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        for ranks in 1, 2, 3:
            commands = [
                [sys.executable, __file__, "one-rank", folder, str(r), str(ranks)]
                for r in range(ranks)
            ]
            processes = [subprocess.Popen(command, env=environment) for command in commands]
            if any([process.wait() for process in processes]):  # noqa: C419 (wait for all)
                raise click.ClickException("a rank failed")


if __name__ == "__main__":
    main()
