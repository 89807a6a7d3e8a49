"""How wide a beam finds a given share of the exact best rows, as measured on sample queries."""

import functools
import math
from collections.abc import Callable

import numpy as np

from .._inputs.arrays import Array
from .._kernels.graph import MAX_BEAM

MAX_QUERIES = 1000
KS = (1, 2, 3, 5, 10, 20, 50, 100)
_QUERIES_AT_ONCE = 250  # Ctrl-C is noticed between two calls
_GROWTH = 1.4
_ENOUGH = 0.997  # a sample cannot vouch for more

# Takes the numbers of some queries, k, and a beam or 0 for exact search. Gives the best k scores
# of each, negated if smaller is better.
Search = Callable[[Array, int, int], Array]


class Calibration:
    """`recalls` has one for each beam and each of KS, a little below what was measured."""

    def __init__(self, beams: list[int], recalls: list[list[float]]) -> None:
        self.beams, self.recalls = beams, recalls
        self.beam_for = functools.lru_cache(256)(self._beam_for)

    def _beam_for(self, k: int, recall: float) -> int:
        """Or 0, if no beam that is faster than exact search reaches the recall."""
        if not 1 <= k <= MAX_BEAM:
            return 0
        beams = [self._interpolated(column, recall) for column in range(len(KS))]
        above = int(np.searchsorted(KS, k))
        if above == len(KS):
            beam = beams[-1] * k / KS[-1]  # a larger k needs no more beam for each row
        elif k == KS[above]:
            beam = beams[above]
        else:
            share = math.log(k / KS[above - 1], KS[above] / KS[above - 1])
            beam = beams[above - 1] ** (1 - share) * beams[above] ** share
        return max(math.ceil(beam), k) if beam <= MAX_BEAM else 0

    def _interpolated(self, column: int, recall: float) -> float:
        """Recall is concave in the beam's logarithm, so a straight line errs on the safe side."""
        narrower, lower = 0, 0.0
        for beam, recalls in zip(self.beams, self.recalls, strict=True):
            if recalls[column] >= recall:
                share = (recall - lower) / (recalls[column] - lower)
                return float(narrower ** (1 - share) * beam**share if narrower else beam)
            if beam >= KS[column]:
                narrower, lower = beam, recalls[column]
        return math.inf


def _in_parts(search: Search, numbers: Array, k: int, beam: int) -> Array:
    parts = np.array_split(numbers, -(-len(numbers) // _QUERIES_AT_ONCE))
    return np.concatenate([search(part, k, beam) for part in parts])


def calibrate(search: Search, count: int, widest: int) -> Calibration:
    """Widens the beam, up to `widest`, until `count` queries find nearly all their best rows.

    A row counts as found by its score, so that ties cost nothing.
    """
    result, beam = Calibration([], []), 4
    if not count or widest < beam:
        return result
    lacking, found = np.arange(count), np.zeros((count, len(KS)))
    exact = _in_parts(search, lacking, KS[-1], 0)
    while beam <= min(widest, MAX_BEAM) and found.mean(axis=0).min() < _ENOUGH:
        scores = _in_parts(search, lacking, min(beam, KS[-1]), beam)
        for column, k in enumerate(KS):
            if k <= beam:
                found[lacking, column] = (scores[:, :k] >= exact[lacking, k - 1 : k]).mean(axis=1)
        lacking = np.flatnonzero(found.min(axis=1) < 1)
        doubt = found.std(axis=0) / math.sqrt(count) + 0.5 / count
        result.beams.append(beam)
        result.recalls.append((found.mean(axis=0) - doubt).round(4).tolist())
        beam = min([math.ceil(beam * _GROWTH), *(k for k in KS if k > beam)])
    return result
