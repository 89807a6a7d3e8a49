"""Scoring candidates, beside PyTorch and BLAS, and exact search, beside faiss."""

from typing import Any

import numpy as np

import pyembed as pe

from . import _peers
from ._cases import Call, Job, close, grid, suite, tensor, unchanged
from ._data import SIZES, fresh_indices, load_example, make_table, row_bytes

_FAISS_NAMES = {"int4": "QT_4bit", "int8": "QT_8bit", "fp16": "QT_fp16"}


def score(rng: Any, format: str, dim: int, rows: str, count: int) -> Job:
    stride = row_bytes(format, dim)
    table = make_table(rng, format, SIZES[rows] // stride, dim)
    query = rng.standard_normal(dim, np.float32)

    def peer() -> Call:
        rows = _peers.embedding_bag(table, np.arange(count + 1), None, "sum", None)
        vector = tensor(query)
        return lambda ids: rows(ids) @ vector

    return Job(
        lambda ids: pe.score(query, table, ids),
        fresh_indices(rng, len(table), count, table.nbytes, stride, False, np.int64),
        items=count,
        bytes_moved=count * (stride + 12),
        peer=peer,
        fetched_rows=table.packed if rows == "ram" else None,
    )


def score_all(rng: Any, format: str, dim: int, rows: int, queries: int) -> Job:
    """The peer is BLAS on a float32 copy."""
    table = make_table(rng, format, rows, dim)

    def peer() -> Call:
        values = tensor(table.dequantize())
        return lambda batch: batch @ values.T

    return Job(
        lambda batch: pe.score(batch, table),
        list(rng.standard_normal((3, queries, dim), np.float32)),
        items=rows * queries,
        bytes_moved=table.nbytes + 4 * rows * queries,
        peer=peer,
    )


def score_pairs(rng: Any, dim: int, pairs: int) -> Job:
    """Each query against one row, as in predicting ratings."""
    table = rng.standard_normal((100_000, dim), np.float32)
    queries = rng.standard_normal((pairs, dim), np.float32)
    return Job(
        lambda rows: pe.score(queries, table, rows[:, None])[:, 0],
        list(rng.integers(0, len(table), (8, pairs))),
        items=pairs,
        bytes_moved=8 * dim * pairs,
        peer=lambda: lambda rows: np.einsum("ij,ij->i", queries, table.take(rows, 0)),
        peer_input=unchanged,
    )


def _distinct_rows(rng: Any, format: str, rows: int, dim: int) -> pe.Table:
    """Repeated rows would tie. Windows on one run of numbers are quick to make, and all differ."""
    run = rng.standard_normal(rows + dim - 1, np.float32)
    return pe.quantize(np.lib.stride_tricks.sliding_window_view(run, dim), format)


def top_k(
    rng: Any,
    format: str,
    dim: int,
    rows: int,
    queries: int = 1,
    k: int = 10,
    metric: str = "dot",
    order: str = "",
) -> Job:
    """One query races faiss at the same bits, and a batch its float32 index, which uses BLAS."""
    table = _distinct_rows(rng, format, rows, dim)
    inputs = list(rng.standard_normal((3, queries, dim), np.float32))
    if order:  # the worst cases: every row is the best so far, or none can be discarded
        del inputs[1:]
        rising = pe.score(inputs[0][0], table).argsort()
        table = table.take(rising if order == "rising" else np.zeros_like(rising))
    is_flat = queries > 1 or format not in _FAISS_NAMES

    def peer() -> Call:
        import faiss

        faiss.cvar.distance_compute_blas_threshold = 2 if queries > 1 else 2**30
        values = table.dequantize()
        kind = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
        index: Any = faiss.IndexFlat(dim, kind)
        if not is_flat:
            bits = getattr(faiss.ScalarQuantizer, _FAISS_NAMES[format])
            index = faiss.IndexScalarQuantizer(dim, bits, kind)
            index.train(values[:: max(rows // 20_000, 1)])
        index.add(values)
        return lambda batch: index.search(batch, k)[0]

    return Job(
        lambda batch: pe.top_k(batch, table, k, metric=metric)[0],
        inputs,
        items=rows * queries,
        bytes_moved=table.nbytes,
        peer=peer,
        peer_input=unchanged,
        # faiss's quantiser has other codes, so its best scores are only near ours.
        agree=close if is_flat else lambda ours, theirs: np.allclose(ours, theirs, rtol=0.15),
    )


def within(rng: Any, format: str, dim: int, rows: int, queries: int) -> Job:
    """About one row in a thousand reaches the threshold. The peer is faiss's float32 index."""
    table = _distinct_rows(rng, format, rows, dim)
    threshold = 3.1 * dim**0.5

    def peer() -> Call:
        import faiss

        faiss.cvar.distance_compute_blas_threshold = 2
        index: Any = faiss.IndexFlatIP(dim)
        index.add(table.dequantize())
        return lambda batch: index.range_search(batch, threshold)[0]

    return Job(
        lambda batch: pe.within(batch, table, threshold)[0],
        list(rng.standard_normal((3, queries, dim), np.float32)),
        items=rows * queries,
        bytes_moved=table.nbytes,
        peer=peer,
        peer_input=unchanged,
        agree=lambda ours, theirs: np.allclose(ours, theirs, atol=3),
    )


def recommend(rng: Any) -> Job:
    """examples/recommend.py, beside the same request with NumPy around the lookups."""
    example = load_example("recommend.py")
    user_ids, item_ids = example["user_ids"], example["item_ids"]

    def peer() -> Call:
        order, vectors, bias = item_ids.argsort(), example["item_vectors"], example["popularity"]
        keys = item_ids[order]
        maps = [(ids, np.arange(len(ids))) for ids in (user_ids, item_ids)]
        lookup = pe.TableBatch(example["towers"], pooling="mean", index_remapping=maps)

        def glued(user: int, history: Any, candidates: Any) -> Any:
            query = lookup(np.append(user, history), [0, 1, len(history) + 1])[0]
            rows = order[keys.searchsorted(candidates)]
            scores = pe.embedding(rows, vectors) @ query + bias[rows]
            best = scores.argpartition(-20)[-20:]
            best = best[scores[best].argsort()[::-1]]
            return candidates[best], scores[best]

        return lambda request: glued(*request)

    drawn = (item_ids[rng.choice(len(item_ids), 530, replace=False)] for _ in range(500))
    return Job(
        lambda request: example["recommend"](*request),
        [(int(rng.choice(user_ids)), ids[:30], ids[30:]) for ids in drawn],
        items=500,
        bytes_moved=500 * example["item_vectors"].packed.shape[1],
        peer=peer,
        peer_input=unchanged,
        agree=lambda ours, theirs: close(ours[1], theirs[1]),
    )


SCORE, BATCH = "Scoring 1,000 candidates in RAM", "Top 10 for 128 queries"
FOUR_BITS, MORE_BITS = "Top 10 for one query, int4", "Top 10 for one query, 8 bits or more"
CASES = [
    *grid(score, "short", SCORE, format="int4", dim=128, rows="ram", count=1000),
    *grid(score, "long", SCORE, format="int8", dim=64, rows="ram", count=1000),
    *grid(
        score_all,
        "long",
        "Every score of 64 queries",
        format="int4",
        dim=128,
        rows=20_000,
        queries=64,
    ),
    *grid(top_k, "short", FOUR_BITS, format="int4", dim=128, rows=1_000_000),
    *grid(top_k, "long", FOUR_BITS, format="int4", dim=128, rows=1_000_000, threads=2),
    *grid(top_k, "long", FOUR_BITS, format="int4", dim=[100, 384], rows=200_000),
    *grid(top_k, "long", FOUR_BITS, format="int4", dim=128, rows=200_000, metric="l2"),
    *grid(top_k, "long", MORE_BITS, format=["int8", "fp16", "fp32"], dim=128, rows=1_000_000),
    *grid(top_k, "short", BATCH, format="int4", dim=128, rows=100_000, queries=128),
    *grid(top_k, "long", BATCH, format=["int8", "fp32"], dim=[64, 768], rows=30_000, queries=128),
    *grid(top_k, "long", BATCH, format="int4", dim=128, rows=100_000, queries=128, threads=2),
    *grid(
        top_k, "long", "Top 1,000", format="int4", dim=128, rows=200_000, queries=[1, 32], k=1000
    ),
    *grid(
        top_k,
        "long",
        "Top 10, sorted or equal rows",
        format="fp32",
        dim=32,
        rows=200_000,
        queries=[1, 32],
        order=["rising", "equal"],
    ),
    *grid(
        within,
        "long",
        "Every row above a threshold",
        format=["int8", "fp32"],
        dim=128,
        rows=50_000,
        queries=[1, 256],
    ),
    *grid(score_pairs, "long", "Scoring pairs of a query and a row", dim=64, pairs=20_000),
    *grid(recommend, "short", "A request, from raw ids to the best 20 of 500"),
    *grid(
        score_all,
        "long",
        "Every score of narrow rows",
        format="fp32",
        dim=[3, 8],
        rows=200_000,
        queries=16,
    ),
    *grid(
        top_k,
        "long",
        "The nearest of few rows",
        format="fp32",
        dim=8,
        rows=256,
        queries=10_000,
        k=1,
        metric="l2",
    ),
    *grid(
        top_k, "long", "Top 5,000 of 10,000", format="fp32", dim=64, rows=10_000, queries=16, k=5000
    ),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
