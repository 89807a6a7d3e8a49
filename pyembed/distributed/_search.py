"""Search over a table whose rows are split among the ranks."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray

from .._batched.faults import MissingId
from .._index.index import Index, as_recall
from .._inputs.arrays import FLOAT32, Array, as_reals
from .._inputs.bags import read_bags
from .._inputs.nulls import NO_ROW
from .._ops import search
from .._store.collection import Collection
from .._store.keys import listed, without_fillers
from .._table.table import Table
from ._collectives import check_membership, exchange_objects

_Best = tuple[NDArray[np.float32], NDArray[Any]]


class _Bags(NamedTuple):
    """Rows or keys, as they travel."""

    ids: Array
    offsets: Array | None  # None if all queries share the ids

    @staticmethod
    def read(given: Any, name: str, of_keys: bool) -> "_Bags":
        given = without_fillers(given) if of_keys else given
        bags = read_bags(given, name=name, of_keys=of_keys, may_be_flat=True, any_order=True)
        bags = bags if bags.count < 0 else bags.flat()
        ids = listed(bags.indices).to_array() if of_keys else bags.indices.astype(np.int64)
        return _Bags(ids, bags.offsets)

    def select(self, is_kept: Array) -> "_Bags":
        places = np.flatnonzero(is_kept)
        offsets = None if self.offsets is None else np.searchsorted(places, self.offsets)
        return _Bags(self.ids[places], offsets)

    def among(self, owned: range) -> "_Bags":
        """By the owner's own numbers."""
        ids, offsets = self.select((self.ids >= owned.start) & (self.ids < owned.stop))
        return _Bags(ids - owned.start, offsets)

    def as_argument(self) -> Array | list[Array]:
        if self.offsets is None:
            return self.ids
        return [self.ids[begin:end] for begin, end in itertools.pairwise(self.offsets)]


class _Request(NamedTuple):
    queries: Array
    k: int
    options: dict[str, Any]
    bags: dict[str, _Bags]
    recall: float

    def answer(self, shard: Any, index: Index | None, **options: Any) -> _Best:
        bags: Any = {name: each.as_argument() for name, each in self.bags.items()}
        k = min(self.k, max(len(shard), 1))
        options |= self.options
        if index is None or "rows" in bags:
            return search.top_k(self.queries, shard, k, **options, **bags)
        return index.top_k(self.queries, k, recall=self.recall, where=options["where"], **bags)


def _merge(answers: list[_Best], metric: str, unfilled: _Best) -> _Best:
    """The sort is stable, and so leaves ties in the order of their ranks and rows."""
    scores, ids = (np.concatenate(parts, -1) for parts in zip(*answers, strict=True))
    filler = None if ids.dtype == object else NO_ROW
    order = np.lexsort((scores if metric == "l2" else -scores, ids == filler))
    order = order[..., : unfilled[0].shape[-1]]
    best = unfilled[0], np.full(unfilled[1].shape, filler, ids.dtype)
    for whole, part in zip(best, (scores, ids), strict=True):
        whole[..., : order.shape[-1]] = np.take_along_axis(part, order, -1)
    return best


def _ask_by_row(
    request: _Request,
    given: dict[str, Any],
    shard: Any,
    index: Index | None,
    counts: Sequence[int],
    group: Any,
) -> list[_Best]:
    shares = [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]
    of_shard = {name: request.options.pop(name) for name in ("bias", "where")}

    def ask() -> list[_Request]:
        # A table of no columns has all the rows, so one process's checks apply.
        no_columns = np.empty((sum(counts), 0), FLOAT32)
        search.top_k(request.queries[..., :0], no_columns, 1, **{"rows": [], **given})
        bags = {name: _Bags.read(each, name, of_keys=False) for name, each in given.items()}
        return [request._replace(bags={n: bags[n].among(owned) for n in bags}) for owned in shares]

    def answer(asked: _Request) -> _Best:
        scores, rows = asked.answer(shard, index, **of_shard)
        rows[rows != NO_ROW] += shares[dist.get_rank(group)].start
        return scores, rows

    requests = exchange_objects(ask, group)
    return exchange_objects(lambda: list(map(answer, requests)), group)


def _ask_by_key(
    request: _Request, given: dict[str, Any], shard: Collection, index: Index | None, group: Any
) -> list[_Best]:
    """Any rank may have a key, so every rank is asked about all of them."""
    num_ranks = dist.get_world_size(group)

    def ask() -> list[_Request]:
        request.bags.update({n: _Bags.read(each, n, of_keys=True) for n, each in given.items()})
        return [request] * num_ranks

    def answer(asked: _Request) -> tuple[_Best, Array | None]:
        if (rows := asked.bags.get("rows")) is None:
            return asked.answer(shard, index), None
        asked.bags["rows"] = rows.select(is_here := shard._has(rows.ids))
        return asked.answer(shard, index), is_here

    def refuse_unknown() -> list[None]:
        keys = request.bags["rows"].ids
        for key in keys[~np.any(are_there, axis=0)].tolist():
            if key != NO_ROW:
                raise MissingId(f"rows has the key {key!r:.80}, which is in no rank's shard")
        return [None] * num_ranks

    requests = exchange_objects(ask, group)
    answers, are_there = zip(
        *exchange_objects(lambda: list(map(answer, requests)), group), strict=True
    )
    exchange_objects(refuse_unknown if "rows" in given else lambda: [None] * num_ranks, group)
    return list(answers)


def _with_none(answer: _Best) -> _Best:
    """Keys as objects, among which None fills, whatever type this rank's own keys have."""
    keys = answer[1].astype(object)
    keys[keys == NO_ROW] = None
    return answer[0], keys


def top_k(
    queries: ArrayLike,
    shard: Table | Collection | Index | ArrayLike,
    k: int,
    *,
    metric: str | None = None,
    rows: Any = None,
    exclude: Any = None,
    bias: ArrayLike | str | None = None,
    where: Any = None,
    recall: float = 0.95,
    group: Any = None,
) -> _Best:
    """`pyembed.top_k` over the shards of all ranks, joined in the order of the ranks.

    Every rank of `group` must call it, each with its own queries, or with none. Bad input on any
    rank raises on all.

    `shard` is this rank's rows, such as `table[start:stop]`, and `bias` and `where` have a value
    for each of them. `rows`, `exclude` and the result number the rows of the whole table.

    Or each shard is a `Collection`, and no two have the same key. Then `rows`, `exclude` and the
    result are keys, and `bias` and `where` name columns, for this rank's queries on every shard.

    A shard may also be an `Index` of either, which is searched at the `recall` of the rank that
    asks, unless that gives `rows`. It brings its own `bias`, and its `metric`, which all ranks must
    share. `metric` is otherwise "dot" by default.
    """
    check_membership(group)
    index = shard if isinstance(shard, Index) else None
    metric = ("dot" if index is None else index.metric) if metric is None else metric
    options: dict[str, Any] = {"metric": metric, "bias": bias, "where": where}
    if index is not None:
        shard, options["bias"] = index.items, index.bias
    given = {name: ids for name, ids in [("rows", rows), ("exclude", exclude)] if ids is not None}
    table: Any = shard._frozen() if isinstance(shard, Collection) else shard
    unfilled: list[_Best] = []

    def tell_shape() -> list[tuple[Any, ...]]:
        if index is not None and (bias is not None or metric != index.metric):
            raise ValueError("leave out metric and bias: the shard is an Index, which has its own")
        as_recall(recall)
        unfilled.append(search.top_k(queries, table, k, rows=[], **options))
        kind = table._live_rows().kind if isinstance(table, Collection) else None
        scoring = metric, options["bias"] if kind else None
        return [(*np.shape(table), kind, scoring, index is not None)] * dist.get_world_size(group)

    counts, widths, kinds, scorings, indexed = zip(
        *exchange_objects(tell_shape, group), strict=True
    )
    if any(indexed) and len(set(scorings)) > 1:
        raise ValueError(f"with an Index, all ranks need one metric and bias, not {list(scorings)}")
    if len(set(widths)) > 1:
        raise ValueError(f"every rank's shard must have the same width, not {list(widths)}")
    if None in kinds and any(kinds):
        raise TypeError("every rank's shard must be a Collection, or else none")
    request = _Request(as_reals(queries, "queries").astype(FLOAT32), int(k), options, {}, recall)
    if not isinstance(table, Collection):
        return _merge(_ask_by_row(request, given, table, index, counts, group), metric, unfilled[0])
    answers = _ask_by_key(request, given, table, index, group)
    if not {"strings", "unsigned"} & set(kinds):
        return _merge(answers, metric, unfilled[0])
    scores, keys = _merge(list(map(_with_none, answers)), metric, unfilled[0])
    are_words = not {"strings", "signed"} & set(kinds) and None not in keys
    return scores, keys.astype(np.uint64) if are_words else keys
