"""Sample queries, on which an index measures its own recall, and watches what writes do to it."""

from typing import Any, NamedTuple

import numpy as np

from .._inputs.arrays import Array
from .._kernels.graph import Graph
from .._ops.search import Search
from . import searching
from .builder import Builder
from .calibration import Calibration

_DEPTH = 10
_AUDITED_RECALLS = 0.95, 0.8, 0.5  # the first that the graph reaches
_AUDITED_QUERIES = 250
_LEAST_MISSES = 4  # of one row, for it to become a seed
TOLERANCE = 0.02


class Probes(NamedTuple):
    """A row that stands in for a query is `hidden` from it, as if it were not in the table."""

    queries: Array
    hidden: Array | None

    def some(self, chosen: Array | slice) -> "Probes":
        hidden = None if self.hidden is None else self.hidden[chosen].copy()
        return Probes(self.queries[chosen], hidden)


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

    def best_among(self, probes: Probes, ids: Array) -> Array:
        scores = searching.best_among(self._search(probes), ids)
        return -scores if self.metric == "l2" else scores


def efforts_of(calibration: Calibration) -> dict[int, tuple[float, int]]:
    """For each k that is audited, a recall and its beam. Exact search needs no audit."""
    return {
        k: (recall, beam)
        for k in (1, _DEPTH)
        for recall in reversed(_AUDITED_RECALLS)
        if (beam := calibration.beam_for(k, recall))
    }


class Watch:
    """A few rows can be the answers to many queries, as when they are popular or get a boost. So
    this keeps the probes' answers, and weighs each write by how many of those it changes."""

    def __init__(self, probes: Probes, before: Bench, beam: int) -> None:
        """The graph has not yet followed the write, so it still proposes the rows that are gone."""
        beam, self._probes = max(beam, _DEPTH), probes
        nodes, offsets = before.graph.propose(probes.queries, _DEPTH, beam, 1 << 62, probes.hidden)
        self._answers = np.append(nodes, -1).take(offsets[:-1, None] + range(_DEPTH), mode="clip")
        self._bars = before.best(probes, _DEPTH, beam)[0][:, -1]
        self._churn = self._excess = 0.0

    def calls_for_audit(self, bench: Bench, leaving: Array, arriving: Array) -> bool:
        touched: Any = np.isin(self._answers, leaving).any(axis=1)
        if len(arriving):
            touched |= bench.best_among(self._probes, arriving) > self._bars
        share = (len(leaving) + len(arriving)) / max(len(bench.rows), 1)
        self._churn += share / 2
        # Rows that are like any others touch _DEPTH times their share.
        self._excess = max(self._excess + touched.sum() / len(touched) - 2 * _DEPTH * share, 0)
        return max(self._churn, self._excess) > TOLERANCE


def audit(
    bench: Bench, builder: Builder, calibration: Calibration, probes: Probes, turn: int
) -> bool:
    """Whether the calibration still holds, once the rows that many walks miss are seeds. Each turn
    takes another part of the probes."""
    step = -(-len(probes.queries) // _AUDITED_QUERIES)
    probes = probes.some(slice(turn % step, None, step))
    exact, ids = bench.best(probes, _DEPTH, 0)

    def missed(k: int, beam: int) -> Array:
        scores, found = bench.best(probes, k, beam)
        is_found = (ids[:, :k, None] == found[:, None]).any(axis=2)
        result: Array = ids[:, :k][~is_found & (exact[:, :k] > scores[:, -1:])]
        return result

    for k, (recall, beam) in efforts_of(calibration).items():
        nodes, misses = np.unique(missed(k, beam), return_counts=True)
        builder.seed(nodes[misses >= _LEAST_MISSES])
        if len(missed(k, beam)) > (1 - recall + TOLERANCE) * k * len(ids):
            return False
    return True
