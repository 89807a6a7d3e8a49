"""Exact search over a table whose rows are split among the ranks."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray

from .._inputs.arrays import FLOAT32, Array, as_reals
from .._inputs.bags import Bags, read_bags
from .._ops import search
from .._table.table import Table
from ._collectives import check_membership, exchange_objects

_Best = tuple[NDArray[np.float32], NDArray[np.int64]]


class _Owned(NamedTuple):
    """The rows of some bags that one rank holds, by its own numbers."""

    rows: Array
    offsets: Array | None  # None if all queries share the rows

    @staticmethod
    def select(bags: Bags, owned: range) -> "_Owned":
        rows = bags.indices.astype(np.int64, copy=False)
        places = np.flatnonzero((rows >= owned.start) & (rows < owned.stop))
        offsets = None if bags.offsets is None else np.searchsorted(places, bags.offsets)
        return _Owned(rows[places] - owned.start, offsets)

    def as_argument(self) -> Array | list[Array]:
        if self.offsets is None:
            return self.rows
        return [self.rows[begin:end] for begin, end in itertools.pairwise(self.offsets)]


class _Request(NamedTuple):
    queries: Array
    k: int
    metric: str
    bags: dict[str, _Owned]

    def answer(self, shard: Any, bias: Any, owned: range) -> _Best:
        bags = {name: each.as_argument() for name, each in self.bags.items()}
        k = min(self.k, max(len(owned), 1))
        scores, rows = search.top_k(self.queries, shard, k, metric=self.metric, bias=bias, **bags)
        rows[rows >= 0] += owned.start
        return scores, rows


def _read_bags(given: dict[str, Any], queries: Array, num_rows: int) -> dict[str, Bags]:
    # A table of no columns has all the rows, so one process's checks apply.
    no_columns = np.empty((num_rows, 0), FLOAT32)
    search.top_k(queries[..., :0], no_columns, 1, **{"rows": [], **given})
    read = {
        name: read_bags(bags, name=name, may_be_flat=True, any_order=True)
        for name, bags in given.items()
    }
    return {name: bags if bags.count < 0 else bags.flat() for name, bags in read.items()}


def _merge(answers: list[_Best], metric: str) -> _Best:
    """The sort is stable, and so leaves ties in the order of their ranks and rows."""
    scores, rows = (np.concatenate(parts, -1) for parts in zip(*answers, strict=True))
    order = np.lexsort((scores if metric == "l2" else -scores, rows < 0))
    return np.take_along_axis(scores, order, -1), np.take_along_axis(rows, order, -1)


def top_k(
    queries: ArrayLike,
    shard: Table | ArrayLike,
    k: int,
    *,
    metric: str = "dot",
    rows: Any = None,
    exclude: Any = None,
    bias: ArrayLike | None = None,
    group: Any = None,
) -> _Best:
    """`pyembed.top_k` over the shards of all ranks, joined in the order of the ranks.

    Every rank of `group` must call it, each with its own queries, or with none. Bad input on any
    rank raises on all.

    `shard` is this rank's rows, such as `table[start:stop]`, and `bias` has a value for each of
    them. `rows`, `exclude` and the result number the rows of the whole table.
    """
    check_membership(group)
    unfilled: list[_Best] = []

    def tell_shape() -> list[tuple[int, ...]]:
        unfilled.append(search.top_k(queries, shard, k, metric=metric, rows=[], bias=bias))
        return [tuple(np.shape(shard))] * dist.get_world_size(group)

    counts, widths = zip(*exchange_objects(tell_shape, group), strict=True)
    if len(set(widths)) > 1:
        raise ValueError(f"every rank's shard must have the same width, not {list(widths)}")
    shares = [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]

    def ask() -> list[_Request]:
        vectors = as_reals(queries, "queries").astype(FLOAT32)
        named = {"rows": rows, "exclude": exclude}
        given = {name: bags for name, bags in named.items() if bags is not None}
        bags = _read_bags(given, vectors, sum(counts))
        return [
            _Request(vectors, int(k), metric, {n: _Owned.select(bags[n], owned) for n in bags})
            for owned in shares
        ]

    requests, mine = exchange_objects(ask, group), shares[dist.get_rank(group)]
    answers = exchange_objects(lambda: [r.answer(shard, bias, mine) for r in requests], group)
    (scores, best), merged = unfilled[0], _merge(answers, metric)
    found = np.s_[..., : min(k, merged[0].shape[-1])]
    scores[found], best[found] = merged[0][found], merged[1][found]
    return scores, best
