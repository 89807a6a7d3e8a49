"""The figures of docs/files.md and docs/importing.md. The word files need gensim."""

import contextlib
import functools
import gzip
import io
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from safetensors.numpy import save_file

import pyembed as pe
from pyembed import cli


def seconds(action: Callable[..., object], *arguments: object, runs: int = 3) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        action(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)


def quantize(source: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        cli.main(["quantize", source, "out", "--format", "int8"], standalone_mode=False)


@click.group()
@click.pass_context
def main(context: click.Context) -> None:
    os.chdir(context.with_resource(tempfile.TemporaryDirectory()))


@main.command()
def tables() -> None:
    """Many tables of 16 x 16, with 256 descriptors."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for count in 1000, 10_000:
        values = np.random.default_rng(0).random((count, 16, 16), np.float32)
        matrices = {f"emb_{number}": matrix for number, matrix in enumerate(values)}
        save_file(matrices, "source")
        times = {"save": seconds(pe.save, "tables", matrices), "load": seconds(pe.load, "tables")}
        loaded = pe.load("tables")
        times["map"] = seconds(lambda path: pe.load(path, mmap=True), "tables")
        times["TableBatch"] = seconds(lambda t: pe.TableBatch(t, feature_table_map=[*t]), loaded)
        times["quantize"] = seconds(quantize, "source", runs=1)
        print(count, {name: f"{1000 * each:.0f} ms" for name, each in times.items()})


@main.command()
def vocabulary() -> None:
    """Opens 10 million keys."""
    pe.save("keys", {"ids": pe.Vocabulary(np.arange(10_000_000) << 20)})
    for options in {}, {"mmap": True}, {"mmap": True, "verify": False}:
        print(options, f"{1000 * seconds(functools.partial(pe.load, **options), 'keys'):.2f} ms")


@main.command()
@click.argument("kind", type=click.Choice(["txt", "txt.gz", "bin", "bin.gz"]))
@click.argument("count", type=int)
def words(kind: str, count: int) -> None:
    """Imports COUNT words of 300 values, and lets gensim load them."""
    from gensim.models import KeyedVectors  # type: ignore[import-untyped,import-not-found,unused-ignore]

    is_binary, name = kind.startswith("bin"), f"words.{kind}"
    vectors = [
        row.tobytes() if is_binary else " ".join(map("{:.5f}".format, row)).encode()
        for row in np.random.default_rng(0).normal(0, 0.1, (1000, 300)).astype(np.float32)
    ]
    lines = (b"word%d %b\n" % (number, vectors[number % 1000]) for number in range(count))
    content = b"%d 300\n" % count + b"".join(lines)
    Path(name).write_bytes(gzip.compress(content, 1) if kind.endswith("gz") else content)
    ours, runs = seconds(quantize, name), 3 if is_binary else 1
    theirs = seconds(lambda: KeyedVectors.load_word2vec_format(name, binary=is_binary), runs=runs)
    print(f"{kind}: {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.1f} times as fast")


@main.command()
def csv() -> None:
    """Imports a CSV file of 200,000 words of 128 values, and lets pandas read it."""
    import pandas as pd
    import pyarrow as pa
    import pyarrow.csv

    values = np.random.default_rng(0).standard_normal((128, 200_000), np.float32)
    words = {"word": [f"w{number}" for number in range(values.shape[1])]}
    columns = {f"d{number}": column for number, column in enumerate(values)}
    pyarrow.csv.write_csv(pa.table(words | columns), "words.csv")
    for reader in pe.read, quantize, pd.read_csv:
        print(f"{reader.__name__}: {seconds(reader, 'words.csv'):.2f} s")


if __name__ == "__main__":
    main()
