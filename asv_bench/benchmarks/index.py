"""Approximate search, beside faiss's HNSW: a search, a build, following a table, and the recall."""

import functools
import itertools
from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, Job, grid, suite, unchanged

K, RECALL, NUM_QUERIES = 10, 0.95, 1000


def _vectors(count: int, dim: int, seed: int) -> Any:
    """As in trained tables, a few directions hold most of the variance, and lengths differ."""
    rng, turn = np.random.default_rng(seed), np.random.default_rng(0).standard_normal((dim, dim))
    spread = rng.standard_normal((count, dim)) / np.arange(4, dim + 4)
    return (spread @ turn * rng.lognormal(0, 0.2, (count, 1))).astype(np.float32)


@functools.cache
def _built(rows: int, dim: int) -> pe.Index:
    return pe.Index(_vectors(rows, dim, 1))


def _hnsw(rows: Any) -> Any:
    import faiss

    index: Any = faiss.index_factory(rows.shape[1], "HNSW16,SQ8", faiss.METRIC_INNER_PRODUCT)
    index.hnsw.efConstruction = 80
    index.train(rows)
    index.add(rows)
    return index


@functools.cache
def _built_by_faiss(rows: int, dim: int) -> Any:
    return _hnsw(_built(rows, dim).items)


def _recall(found: Any, exact: Any) -> float:
    return float((found[:, :, None] == exact[:, None]).any(axis=2).mean())


def _narrowest(search: Any, rows: Any) -> int:
    """The beam at which a search reaches the recall."""
    queries = _vectors(NUM_QUERIES, rows.shape[1], 2)
    exact, beams = pe.top_k(queries, rows, K)[1], [round(K * 1.15**step) for step in range(40)]
    return next((b for b in beams if _recall(search(queries, b), exact) >= RECALL), beams[-1])


def index_search(rng: Any, rows: int, dim: int, queries: int) -> Job:
    index = _built(rows, dim)
    beam = _narrowest(lambda batch, beam: index.top_k(batch, K, beam=beam)[1], index.items)

    def peer() -> Call:
        def search(batch: Any, beam: int) -> Any:
            theirs.hnsw.efSearch = beam
            return theirs.search(batch, K)[1]

        theirs = _built_by_faiss(rows, dim)
        return functools.partial(search, beam=_narrowest(search, index.items))

    return Job(
        lambda batch: index.top_k(batch, K, beam=beam)[1],
        np.split(_vectors(4 * NUM_QUERIES, dim, 3), 4 * NUM_QUERIES // queries),
        items=queries,
        bytes_moved=queries * 1000 * dim,
        peer=peer,
        peer_input=unchanged,
        agree=lambda ours, theirs: _recall(ours, theirs) >= 0.5,
    )


def index_build(rng: Any, rows: int, dim: int) -> Job:
    return Job(
        lambda table: len(pe.Index(table)),
        [_vectors(rows, dim, 1)],
        items=rows,
        bytes_moved=4 * rows * dim,
        peer=lambda: lambda table: _hnsw(table).ntotal,
        peer_input=unchanged,
        agree=lambda ours, theirs: bool(ours == theirs),
    )


def index_upsert(rng: Any, rows: int, dim: int, count: int) -> Job:
    """New rows for some keys, and the search that takes them in."""
    items = pe.Collection.from_table(_vectors(rows, dim, 1), np.arange(rows))
    index, turns = pe.Index(items), itertools.count()

    def replace(vectors: Any) -> Any:
        items.upsert((next(turns) * count + np.arange(count)) % rows, vectors)
        return index.top_k(vectors[0], K, beam=K)

    inputs = np.split(_vectors(7 * count, dim, 2), 7)
    return Job(replace, inputs, items=count, bytes_moved=4 * count * dim)


class Recall:
    params = (1, 10, 100), (0.9, 0.95, 0.99)
    param_names = "k", "asked"
    unit = "share of the exact rows that is missed"
    timeout = 300

    def track_missed(self, k: int, asked: float) -> float:
        index, queries = _built(50_000, 96), _vectors(NUM_QUERIES, 96, 2)
        found = np.array([index.top_k(each, k, recall=asked)[1] for each in queries])
        return 1 - _recall(found, pe.top_k(queries, index.items, k)[1])


SEARCH = "Approximate top 10 at a recall of 0.95"
CASES = [
    *grid(index_search, "long", SEARCH, rows=50_000, dim=[96, 384], queries=[1, 1000]),
    *grid(index_build, "long", "Building an index", rows=20_000, dim=96, threads=[1, 2]),
    *grid(index_upsert, "long", "An index follows upserts", rows=20_000, dim=96, count=[1, 100]),
]
Long = suite("Long", CASES, "long")
