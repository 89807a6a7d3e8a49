"""The one timing loop, for the commands and for the benchmark tools.

It imports nothing of pyembed, so that tools/compare.py can time an older build with it.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Sample = TypeVar("_Sample")


def time_calls(call: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """The mean seconds of a call, with each of the inputs in turn."""
    start = time.perf_counter()
    for item in inputs:
        call(item)
    return (time.perf_counter() - start) / len(inputs)


def take_turns(
    sides: Sequence[Callable[[], _Sample]], rounds: int, seconds: float = 0, most: float = math.inf
) -> list[list[_Sample]]:
    """A sample of each side in each round, so that noise hits all alike.

    After `rounds`, more begin until `seconds` have passed or there are `most`.
    """
    end, samples = time.monotonic() + seconds, list[list[_Sample]]()
    while len(samples) < rounds or (len(samples) < most and time.monotonic() < end):
        samples.append([side() for side in sides])
    return samples
