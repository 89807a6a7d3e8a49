"""Sample queries, on which an index measures its own recall, and watches what writes do to it."""

from typing import Any, NamedTuple

import numpy as np

from .._inputs.arrays import Array
from .._kernels.graph import Graph
from .._ops.search import Search
from . import searching
from .builder import Builder
from .calibration import Calibration

_USUAL_K, _DEPTH = 10, 30
_CLEAR_RANK = 20  # a newcomer above it has not merely changed places with the last answer
_AUDITED_RECALLS = 0.95, 0.8, 0.5  # the first that the graph reaches
_CHECKED_QUERIES = 250
_WATCHING_BEAM = 64
_POPULAR = 3  # a row that answers so many probes, and that walks may miss, becomes a seed
_FEW_SEEDS = 4  # more may be a knot in the graph, in which walks end
TOLERANCE = 0.02


class Probes(NamedTuple):
    """A row that stands in for a query is `hidden` from it, as if it were not in the table."""

    queries: Array
    hidden: Array | None

    def some(self, chosen: Array | slice) -> "Probes":
        hidden = None if self.hidden is None else self.hidden[chosen].copy()
        return Probes(self.queries[chosen], hidden)

    def for_turn(self, turn: int) -> "Probes":
        """A part that is enough for a check. Each turn takes another."""
        step = -(-len(self.queries) // _CHECKED_QUERIES) or 1
        return self.some(slice(turn % step, None, step))


class Bench(NamedTuple):
    """One version of a table, and its graph. Scores are negated if smaller is better."""

    table: Any
    rows: Any
    metric: str
    bias: Any
    graph: Graph

    def _search(self, probes: Probes) -> Search:
        return Search(probes.queries, self.table, self.rows, self.metric, self.bias)

    def best(self, probes: Probes, k: int, beam: int) -> tuple[Array, Array]:
        """The scores and the ids that a beam finds, or exact search if that is 0."""
        scores, ids = searching.trial(self._search(probes), self.graph, k, beam, probes.hidden)
        return -scores if self.metric == "l2" else scores, ids

    def best_among(self, probes: Probes, k: int, among: Array) -> tuple[Array, Array]:
        scores, ids = searching.best_among(self._search(probes), k, among)
        return -scores if self.metric == "l2" else scores, ids


def _efforts_of(calibration: Calibration) -> dict[int, tuple[float, int]]:
    """For each k that is audited, a recall and its beam. Exact search needs no audit."""
    return {
        k: (recall, beam)
        for k in (1, _USUAL_K, _DEPTH)
        for recall in reversed(_AUDITED_RECALLS)
        if (beam := calibration.beam_for(k, recall))
    }


class Watch:
    """A few rows can be the answers to many queries, as when they are popular or get a boost. So
    this keeps the probes' answers, and weighs each write by how many of those it changes."""

    def __init__(self, probes: Probes, before: Bench) -> None:
        """The graph has not yet followed the write, so it still proposes the rows that are gone."""
        self._probes, beam = probes, _WATCHING_BEAM
        nodes, offsets = before.graph.propose(probes.queries, _DEPTH, beam, 1 << 62, probes.hidden)
        self._answers = np.append(nodes, -1).take(offsets[:-1, None] + range(_DEPTH), mode="clip")
        scores, ids = before.best(probes, _DEPTH, beam)
        self._tops, self._bars, self._firsts = scores[:, :1], scores[:, -1:], ids[:, :1]
        self._clear_bars = scores[:, _CLEAR_RANK - 1 : _CLEAR_RANK]
        self._newcomers = np.empty(0, np.int64)  # each a pair of a probe and a row
        self._is_upset = np.zeros(len(ids), bool)  # its best row is another, or has fallen far
        self._new_seeds = set[int]()
        self.churn = 0.0  # the share of the rows that have changed since

    def popular(self, bench: Bench, written: Array, leaving: Array, seeds: Array) -> Array:
        """The written rows that have become answers to many probes. `written` is sorted."""
        if len(leaving):
            self._answers[np.isin(self._answers, leaving)] = -1
        if not len(written):
            return written
        scores, ids = bench.best_among(self._probes, min(_DEPTH, len(written)), written)
        wins = scores > self._bars
        has_first = ((scores >= self._clear_bars) & (ids == self._firsts)).any(axis=1)
        nearest = written.take(written.searchsorted(self._firsts[:, 0]), mode="clip")
        self._is_upset |= (nearest == self._firsts[:, 0]) & ~has_first
        if self._probes.hidden is not None:
            wins &= ids != self._probes.hidden[:, None]
        if not wins.any():
            return written[:0]
        wins &= (ids[:, :, None] != self._answers[:, None]).all(axis=2)
        nodes, counts = np.unique(ids[wins], return_counts=True)
        popular: Array = nodes[counts >= _POPULAR + 4 * self._answers.size // len(bench.rows)]
        self._new_seeds.update(popular[np.isin(popular, seeds, invert=True)].tolist())
        wins &= np.isin(ids, np.concatenate([popular, seeds]), invert=True)
        self._is_upset |= (wins & (scores > self._tops)).any(axis=1)
        pairs = ids.astype(np.int64) * len(ids) + np.arange(len(ids))[:, None]
        self._newcomers = np.union1d(self._newcomers, pairs[wins & (scores > self._clear_bars)])
        return popular

    def calls_for_audit(self) -> bool:
        gone = np.count_nonzero(self._answers < 0) / self._answers.size
        upset = np.count_nonzero(self._is_upset) / len(self._is_upset)
        new = len(self._newcomers) / len(self._answers) / _CLEAR_RANK
        return max(self.churn, gone, upset, new) > TOLERANCE or len(self._new_seeds) > _FEW_SEEDS


def audit(bench: Bench, builder: Builder, calibration: Calibration, probes: Probes) -> bool:
    """Whether the calibration still holds, once the rows that many walks miss are seeds."""
    exact, ids = bench.best(probes, _DEPTH, 0)

    def missed(k: int, beam: int) -> Array:
        scores, found = bench.best(probes, k, beam)
        is_found = (ids[:, :k, None] == found[:, None]).any(axis=2)
        result: Array = ids[:, :k][~is_found & (exact[:, :k] > scores[:, -1:])]
        return result

    for k, (recall, beam) in _efforts_of(calibration).items():
        nodes, misses = np.unique(lost := missed(k, beam), return_counts=True)
        if len(popular := nodes[misses >= _POPULAR]):
            builder.seed(popular)
            lost = missed(k, beam)
        if len(lost) > (1 - recall + TOLERANCE) * k * len(ids):
            return False
    # Nor does it hold if a far narrower beam would now do, as when a boost has ended.
    recall = _AUDITED_RECALLS[0]
    narrow = (calibration.beam_for(_USUAL_K, recall) or max(calibration.beams, default=0)) // 4
    return narrow < _USUAL_K or len(missed(_USUAL_K, narrow)) > (1 - recall) * _USUAL_K * len(ids)
