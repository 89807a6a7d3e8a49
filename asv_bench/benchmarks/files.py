"""Saving and loading, beside safetensors, and importing, beside gensim and pandas."""

import contextlib
import functools
import gzip
import importlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, Job, grid, suite, unchanged
from ._data import fresh_indices, make_table

_BYTES = 128_000_000


def _in_a_folder(build: Callable[..., Job]) -> Callable[..., Job]:
    """Gives `build` a path to write, which lasts as long as the job. No peer takes a tensor."""

    @functools.wraps(build)
    def with_path(rng: Any, **parameters: Any) -> Job:
        folder = tempfile.TemporaryDirectory()
        job = build(rng, Path(folder.name, "file"), **parameters)
        job.cleanup, job.peer_input = folder.cleanup, unchanged
        return job

    return with_path


def _matrices(rng: Any, count: int, total_bytes: int = _BYTES) -> dict[str, Any]:
    values = rng.random((count, total_bytes // (256 * count), 64), np.float32)
    return {f"emb_{number}": matrix for number, matrix in enumerate(values)}


@_in_a_folder
def save(rng: Any, path: Path, tables: int) -> Job:
    """The peer neither hashes what it writes nor waits for the disk."""
    matrices, other = _matrices(rng, tables), path.with_name("other")

    def peer() -> Call:
        from safetensors.numpy import save_file

        return lambda given: save_file(given, other)

    def same_files(*_: Any) -> bool:
        from safetensors.numpy import load_file

        ours, theirs = pe.load(path), load_file(other)
        return all(np.array_equal(ours[name], theirs[name]) for name in matrices)

    return Job(
        lambda given: pe.save(path, given), [matrices], tables, _BYTES, peer, agree=same_files
    )


@_in_a_folder
def load(rng: Any, path: Path, tables: int, mmap: bool = False, unchecked: bool = False) -> Job:
    """From the page cache. The peer checks nothing."""
    matrices, other = _matrices(rng, tables), path.with_name("other")
    pe.save(path, matrices)

    def peer() -> Call:
        from safetensors.numpy import load_file, save_file

        save_file(matrices, other)
        return lambda name: load_file(other)[name]

    return Job(
        lambda name: pe.load(path, mmap=mmap, verify=not unchecked)[name],
        ["emb_0"],
        items=tables,
        bytes_moved=_BYTES,
        peer=None if mmap else peer,
    )


@_in_a_folder
def read_metadata(rng: Any, path: Path, tables: int) -> Job:
    pe.save(path, _matrices(rng, tables, 1_000_000), metadata={"day": "1"})

    def peer() -> Call:
        safe_open = importlib.import_module("safetensors").safe_open
        return lambda given: len(safe_open(given, "np").metadata()["day"])

    return Job(lambda given: len(pe.read_metadata(given)["day"]), [path], tables, 0, peer=peer)


@_in_a_folder
def load_vocabulary(rng: Any, path: Path, size: int) -> Job:
    pe.save(path, {"ids": pe.Vocabulary(np.arange(size) << 20)})
    return Job(pe.load, [path], items=size, bytes_moved=path.stat().st_size)


@_in_a_folder
def bags_from_a_file(rng: Any, path: Path, mmap: bool = False) -> Job:
    """A table in memory gets huge pages, and a mapped file usually does not."""
    pe.save(path, {"table": make_table(rng, "int4", 4_400_000, 128)})
    table, count = pe.load(path, mmap=mmap)["table"], 2048 * 40
    stride = table.packed.shape[1]
    return Job(
        lambda ids: pe.embedding_bag(ids.reshape(2048, 40), table),
        fresh_indices(rng, len(table), count, table.nbytes, stride, False, "int64"),
        items=count,
        bytes_moved=count * stride,
    )


def _write_words(rng: Any, path: Path, words: int, binary: bool, gzipped: bool = False) -> Path:
    vectors = [
        row.tobytes() if binary else " ".join(map("{:.5f}".format, row)).encode()
        for row in rng.normal(0, 0.1, (200, 300)).astype(np.float32)
    ]
    lines = (b"word%d %b\n" % (number, vectors[number % 200]) for number in range(words))
    content = b"%d 300\n" % words + b"".join(lines)
    path = path.with_suffix(".gz" if gzipped else "")
    path.write_bytes(gzip.compress(content, 1) if gzipped else content)
    return path


def _reading(path: Path, rows: int, peer: Callable[[], Call]) -> Job:
    return Job(lambda path: pe.read(path)["vectors"], [path], rows, path.stat().st_size, peer)


@_in_a_folder
def read_words(
    rng: Any, path: Path, words: int, binary: bool = False, gzipped: bool = False
) -> Job:
    def peer() -> Call:
        from gensim.models import KeyedVectors  # type: ignore[import-untyped,import-not-found,unused-ignore]

        return lambda path: KeyedVectors.load_word2vec_format(str(path), binary=binary).vectors

    return _reading(_write_words(rng, path, words, binary, gzipped), words, peer)


@_in_a_folder
def read_csv(rng: Any, path: Path, words: int, dim: int) -> Job:
    path = path.with_suffix(".csv")
    vectors = [",".join(map(str, row)) for row in rng.standard_normal((200, dim), np.float32)]
    header = ",".join(["word", *(f"d{number}" for number in range(dim))])
    path.write_text(f"{header}\n" + "".join(f"w{n},{vectors[n % 200]}\n" for n in range(words)))

    def peer() -> Call:
        import pandas as pd

        return lambda path: pd.read_csv(path, index_col="word").to_numpy(np.float32)

    return _reading(path, words, peer)


@_in_a_folder
def quantize_command(rng: Any, path: Path, words: int, binary: bool = False) -> Job:
    from pyembed.cli import main

    def run(source: Path) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            main(["quantize", str(source), f"{path}.out", "--format=int8"], standalone_mode=False)

    return Job(run, [_write_words(rng, path, words, binary)], words, path.stat().st_size)


_MAP, _BAGS = "Mapping 128 MB", "2,048 bags of 40 from a file of 300 MB"
_COMMAND = "`pyembed quantize` on 20,000 words of 300 values"

CASES = [
    *grid(save, "long", "Saving 128 MB, as 1 or 1,000 tables", tables=[1, 1000]),
    *grid(load, "long", "Loading 128 MB, as 1 or 1,000 tables", tables=[1, 1000]),
    *grid(load, "long", f"{_MAP}, checked", tables=1, mmap=True),
    *grid(load, "long", f"{_MAP}, with `verify=False`", tables=1, mmap=True, unchecked=True),
    *grid(read_metadata, "long", "Reading the metadata of 1,000 tables", tables=1000),
    *grid(load_vocabulary, "long", "Loading a vocabulary of 5 million ids", size=5_000_000),
    *grid(bags_from_a_file, "long", f"{_BAGS}, read"),
    *grid(bags_from_a_file, "long", f"{_BAGS}, mapped", mmap=True),
    *grid(read_words, "long", "Reading word vectors, text", words=1500, gzipped=[False, True]),
    *grid(
        read_words,
        "long",
        "Reading word vectors, binary",
        words=20_000,
        binary=True,
        gzipped=[False, True],
    ),
    *grid(read_csv, "long", "Reading CSV", words=20_000, dim=128),
    *grid(quantize_command, "long", _COMMAND, words=20_000, binary=[False, True]),
]
Long = suite("Long", CASES, "long")
