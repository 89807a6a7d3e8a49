"""Spark and torch.distributed, with every process on this machine."""

import multiprocessing
import os
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, Job, grid, suite, unchanged
from ._data import make_table


def spark(rng: Any, lists: int, length: int = 40, dim: int = 64) -> Job:
    """The peer is a pandas UDF that takes a NumPy mean of float32 rows."""
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyspark.sql import SparkSession, functions

    from pyembed.spark import with_embedding

    stack, table = ExitStack(), make_table(rng, "int4", 1_000_000, dim)
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    pe.save(f"{folder}/table", {"table": table})
    ids = rng.integers(0, len(table), lists * length, np.int32)
    bags = pa.ListArray.from_arrays(np.arange(lists + 1) * length, ids)
    pq.write_table(pa.table({"ids": bags}), f"{folder}/ids", row_group_size=lists // 4)
    quiet = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    session = SparkSession.builder.master("local[2]").config(map=dict(quiet)).getOrCreate()
    stack.callback(session.stop)

    def total(df: Any) -> Any:
        return np.array(df.agg(functions.sum(functions.abs(df.embedding[0]))).first())

    def peer() -> Call:
        import pandas as pd
        from pyspark.sql.pandas.functions import pandas_udf

        np.save(f"{folder}/floats.npy", table.dequantize())

        def by_numpy(bags: pd.Series) -> pd.Series:
            floats = np.asarray(np.load(f"{folder}/floats.npy", mmap_mode="r"))
            return pd.Series([floats[bag].mean(0) for bag in bags])

        udf = pandas_udf(by_numpy, "array<float>")  # type: ignore[call-overload]
        return lambda df: total(df.withColumn("embedding", udf("ids")))

    return Job(
        lambda df: total(with_embedding(df, "ids", f"{folder}/table")),
        [session.read.parquet(f"{folder}/ids")],
        items=len(ids),
        bytes_moved=len(ids) * table.packed.shape[1],
        peer=peer,
        peer_input=unchanged,
        cleanup=stack.close,
    )


_SIZES, _BATCH, _LENGTH = [1_000_000] * 2 + [100_000] * 8, 512, 20


def _join(folder: str, rank: int, ranks: int) -> tuple[Call, list[Any]]:
    """A rank's lookup, and its batches."""
    import torch.distributed as dist

    from pyembed.distributed import ShardedTableBatch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    lookup, rng = ShardedTableBatch.load(f"{folder}/tables"), np.random.default_rng(rank)
    lengths = np.full((len(_SIZES), _BATCH), _LENGTH)
    batches = rng.integers(0, np.repeat(_SIZES, _BATCH * _LENGTH), (20, lengths.sum()))
    return lambda ids: lookup(ids, lengths=lengths), list(batches)


def _keep_pace(folder: str, rank: int, ranks: int) -> None:
    """Each lookup waits for that of the first rank, which is the one that is timed."""
    pe.set_num_threads(1)
    call, batches = _join(folder, rank, ranks)
    while True:
        for ids in batches:
            call(ids)


def sharded(rng: Any, ranks: int, dim: int = 128) -> Job:
    import torch.distributed as dist

    stack, spawn = ExitStack(), multiprocessing.get_context("spawn")
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    tables = {str(n): make_table(rng, "int4", size, dim) for n, size in enumerate(_SIZES)}
    pe.save(f"{folder}/tables", tables)
    stack.callback(dist.destroy_process_group)
    for rank in range(1, ranks):
        process = spawn.Process(target=_keep_pace, args=(folder, rank, ranks), daemon=True)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
    call, batches = _join(folder, 0, ranks)
    count = ranks * len(batches[0])
    return Job(call, batches, count, count * tables["0"].packed.shape[1], cleanup=stack.close)


_SHARDED = "A batch of 512 on each rank, from ten tables"

CASES = [
    *grid(sharded, "long", f"{_SHARDED}, 1 rank", ranks=1),
    *grid(sharded, "long", f"{_SHARDED}, 2 ranks", ranks=2),
    *grid(spark, "long", "A Spark job on 100,000 lists of 40 ids", lists=100_000, threads=2),
]
Long = suite("Long", CASES, "long")
