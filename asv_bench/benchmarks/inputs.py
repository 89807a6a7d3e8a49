"""Inputs as they arrive: a tokenizer's lists, raw ids and words, and requests with candidates."""

import importlib
import itertools
from operator import methodcaller
from typing import Any

import numpy as np

import pyembed as pe

from . import _peers
from ._cases import Call, Job, grid, suite, tensor, unchanged
from ._data import make_table


def lists(rng: Any, texts: int = 10_000, length: int = 30, dim: int = 64) -> Job:
    """The peer's user flattens them first."""
    weight = rng.standard_normal((30_000, dim), np.float32)
    bags = [rng.integers(0, len(weight), n).tolist() for n in rng.integers(1, 2 * length, texts)]

    def peer() -> Call:
        from torch.nn.functional import embedding_bag

        def call(given: list[list[int]]) -> Any:
            offsets = np.cumsum([0, *map(len, given)])
            ids = np.fromiter(itertools.chain.from_iterable(given), np.int64, offsets[-1])
            return embedding_bag(tensor(ids), tensor(weight), tensor(offsets[:-1]))

        return call

    count = sum(map(len, bags))
    return Job(
        lambda given: pe.embedding_bag(given, weight),
        [bags],
        items=count,
        bytes_moved=(count + texts) * dim * 4,
        peer=peer,
        peer_input=unchanged,
    )


def masked(rng: Any, texts: int = 1000, length: int = 128, dim: int = 256) -> Job:
    """Normalised means of padded texts, with a weight for each token of the vocabulary."""
    weight, idf = rng.standard_normal((30_000, dim), np.float32), rng.random(30_000, np.float32)
    mask = (np.arange(length) < rng.integers(1, length, (texts, 1))).astype(np.int64)

    def peer() -> Call:
        from torch.nn.functional import embedding_bag, normalize

        def call(ids: Any) -> Any:
            kept, lengths = ids[tensor(mask).bool()], tensor(mask).sum(1)
            options = {"mode": "sum", "per_sample_weights": tensor(idf)[kept]}
            return normalize(
                embedding_bag(kept, tensor(weight), lengths.cumsum(0) - lengths, **options)
            )

        return call

    return Job(
        lambda ids: pe.embedding_bag(ids, weight, mask=mask, row_weights=idf, normalize=True),
        [rng.integers(0, len(weight), mask.shape) for _ in range(4)],
        items=int(mask.sum()),
        bytes_moved=int(mask.sum() + texts) * dim * 4,
        peer=peer,
    )


def vocabulary_of_ids(rng: Any, size: int, stride: int = 0, count: int = 20_000) -> Job:
    keys = np.arange(size) * stride if stride else rng.choice(2**62, size, replace=False)
    words = pe.Vocabulary(keys := rng.permutation(keys))

    def peer() -> Call:
        import pandas

        get_indexer: Call = pandas.Index(keys).get_indexer
        return get_indexer

    return Job(
        words.rows,
        [rng.choice(keys, count) for _ in range(64)],
        items=count,
        bytes_moved=count * 64,
        peer=peer,
        agree=np.array_equal,
        peer_input=unchanged,
    )


def vocabulary_of_words(rng: Any, size: int, arrow: bool = False, count: int = 200_000) -> Job:
    """The peer is a dict, or pyarrow, which builds its table in each call."""
    keys = [f"{'w' * (number % 9)}{number}" for number in range(size)]
    words, sought = pe.Vocabulary(keys), [keys[at] for at in rng.integers(0, size, count)]
    if arrow:
        import pyarrow as pa

    def peer() -> Call:
        if arrow:
            from pyarrow.compute import index_in

            value_set = pa.array(keys)
            return lambda given: index_in(given, value_set=value_set)
        rows = {key: row for row, key in enumerate(keys)}
        return lambda given: list(map(rows.get, given))

    return Job(
        words.rows,
        [pa.array(sought) if arrow else sought],
        items=count,
        bytes_moved=count * 64,
        peer=peer,
        agree=np.array_equal,
        peer_input=unchanged,
    )


def categories(rng: Any, size: int, count: int = 500_000) -> Job:
    """The peer finds each category in a dict."""
    import pyarrow as pa

    rows = {f"word{row}": row for row in range(size)}
    column = pa.DictionaryArray.from_arrays(
        rng.integers(0, size, count, np.int32), list(rows)[::-1]
    )

    def by_category(given: Any) -> Any:
        return np.array([rows[key] for key in given.dictionary.to_pylist()])[
            given.indices.to_numpy()
        ]

    return Job(
        pe.Vocabulary(list(rows)).rows,
        [column],
        items=count,
        bytes_moved=12 * count,
        peer=lambda: by_category,
        agree=np.array_equal,
        peer_input=unchanged,
    )


def factorize(rng: Any, distinct: int, count: int = 500_000) -> Job:
    def peer() -> Call:
        import pandas

        return lambda given: pandas.factorize(given)[0]

    return Job(
        lambda given: pe.Vocabulary().extend(given),
        [rng.choice(rng.integers(0, 2**62, distinct), count)],
        items=count,
        bytes_moved=16 * count,
        peer=peer,
        agree=np.array_equal,
        peer_input=unchanged,
    )


def pieces(rng: Any, kind: str, bags: int = 4096, length: int = 10) -> Job:
    """Arrow lists in chunks of 16, or a COO matrix. The peer's user joins or converts them."""
    import pyarrow as pa

    weight = rng.standard_normal((50_000, 64), np.float32)
    ids, offsets = rng.integers(0, len(weight), bags * length), np.arange(bags + 1) * length
    if kind == "coo":
        parts = np.ones(len(ids), np.float32), ids, offsets
        given = importlib.import_module("scipy.sparse").csr_matrix(parts, (bags, 50_000)).tocoo()
    else:
        whole = pa.LargeListArray.from_arrays(offsets, ids)
        given = pa.chunked_array([whole[at : at + 16] for at in range(0, bags, 16)])

    def by_torch(column: Any) -> Any:
        from torch.nn.functional import embedding_bag

        joined = column.combine_chunks()
        values, starts = np.array(joined.values), np.array(joined.offsets)[:-1]
        return embedding_bag(tensor(values), tensor(weight), tensor(starts), mode="sum")

    return Job(
        lambda bags: pe.embedding_bag(bags, weight, mode="sum"),
        [given],
        items=len(ids),
        bytes_moved=(len(ids) + bags) * 256,
        peer=lambda: (lambda matrix: matrix @ weight) if kind == "coo" else by_torch,
        peer_input=unchanged,
    )


def small_requests(rng: Any, requests: int, candidates: int, features: int = 26) -> Job:
    """The peer takes from each table with NumPy."""
    tables = list(rng.standard_normal((features, 1000, 16), np.float32))
    lookup, counts = pe.TableBatch(tables), np.full(requests, candidates)
    lengths = np.ones(requests * features * candidates, np.int32)

    def by_feature(ids: Any) -> Any:
        return np.hstack([rows.take(ids[:, at].ravel(), 0) for at, rows in enumerate(tables)])

    return Job(
        lambda ids: lookup.for_requests(lengths, ids.ravel(), counts),
        list(rng.integers(0, 1000, (4, requests, features, candidates))),
        items=len(lengths),
        bytes_moved=128 * len(lengths),
        peer=lambda: by_feature,
        peer_input=unchanged,
    )


def columns(rng: Any, kind: str, features: int = 26) -> Job:
    """One sample. The peer takes from each table with NumPy."""
    tables = {f"f{at}": rng.standard_normal((1000, 16), np.float32) for at in range(features)}
    arrays = {name: rng.integers(0, 1000, 1) for name in tables}
    if kind == "torch":
        given, read = {name: tensor(ids) for name, ids in arrays.items()}, methodcaller("numpy")
    else:
        given, read = importlib.import_module(kind).DataFrame(arrays), methodcaller("to_numpy")

    def by_column(frame: Any) -> Any:
        return np.concatenate([rows.take(read(frame[name]), 0) for name, rows in tables.items()], 1)

    return Job(
        pe.TableBatch(tables),
        [given],
        items=features,
        bytes_moved=features * 128,
        peer=lambda: by_column,
        peer_input=unchanged,
    )


def request(rng: Any, candidates: int, history: int = 50, features: int = 10) -> Job:
    """As many broadcast features, of `history` ids, as each candidate has features of one id."""
    rows, shared = 100_000, features * history
    tables = [make_table(rng, "int4", rows, 64, "tbe") for _ in range(2 * features)]
    lookup, broadcast = pe.TableBatch(tables), [True] * features + [False] * features
    lengths = np.int32([history] * features + [1] * features * candidates)  # type: ignore[arg-type]

    def peer() -> Call:
        import torch

        moved = np.repeat(np.array([history, 1], np.int32), features * candidates)
        offsets = pe.lengths_to_offsets(moved)
        module = _peers.table_batch(tables, offsets, "sum", "float32", None)
        reorder = _peers.fbgemm_ops().reorder_batched_ad_indices.default
        source = torch.arange(features + 1, dtype=torch.int32) * history
        target, batch = (
            tensor(offsets[: features * candidates + 1]),
            torch.tensor([0, candidates]).int(),
        )

        def call(ids: Any) -> Any:
            repeated = reorder(
                source, ids[:shared], target, batch, candidates, True, shared * candidates
            )
            return module(torch.cat([repeated, ids[shared:]]))

        return call

    count = shared + features * candidates
    return Job(
        lambda ids: lookup.for_requests(lengths, ids, [candidates], broadcast=broadcast),
        [rng.integers(0, rows, count, np.int32) for _ in range(64)],
        items=count,
        bytes_moved=count * 36 + candidates * 2 * features * 64 * 4,
        peer=peer,
    )


_IDS, _REQUEST = "Raw ids to rows, against pandas", "A request with shared features"

CASES = [
    *grid(lists, "short", "A tokenizer's lists", texts=10_000),
    *grid(masked, "long", "Masked, weighted and normalised texts", texts=1000),
    *grid(vocabulary_of_ids, "short", _IDS, size=1_000_000),
    *grid(vocabulary_of_ids, "long", _IDS, size=5_000_000, stride=[0, 1, 2**32]),
    *grid(vocabulary_of_ids, "long", _IDS, size=5_000_000, count=200_000, threads=2),
    *grid(vocabulary_of_words, "long", "Words to rows, against a dict", size=[100, 30_000]),
    *grid(vocabulary_of_words, "long", "Arrow strings to rows", size=[100, 30_000], arrow=True),
    *grid(request, "short", _REQUEST, candidates=500),
    *grid(request, "long", _REQUEST, candidates=20),
    *grid(categories, "long", "A column of categories to rows", size=1000),
    *grid(factorize, "long", "Numbering a column's ids", distinct=100),
    *grid(pieces, "long", "Bags in Arrow chunks or a COO matrix", kind=["chunks", "coo"]),
    *grid(small_requests, "long", "Many small requests", requests=200, candidates=5),
    *grid(columns, "long", "One sample by column", kind=["pandas", "polars", "torch"]),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
