"""`pyembed tune`: times the choices in the tuning record on this processor."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import numpy as np
from tqdm import tqdm

from .. import Table, embedding, embedding_bag, get_isa, get_num_threads, set_num_threads
from .._inputs.arrays import UINT8, Array
from .._kernels import runtime
from .._kernels.buffers import allocate
from .._runtime.memory import memory_limit
from .._runtime.tuning import RECORDS, Tuning, describe
from .._table.formats import row_format
from ._report import show_table
from ._timing import take_turns, time_calls


@dataclass(frozen=True)
class Workload:
    name: str
    format: str
    dim: int
    table_bytes: int | None  # None for all the memory that is set aside
    ids: tuple[int, ...]  # their shape; a single axis is looked up without pooling


_NARROW = [
    Workload("narrow int4 rows in RAM", "int4", 64, None, (800, 40)),
    Workload("narrow fp16 rows in RAM", "fp16", 64, None, (800, 40)),
]
_WIDE = [
    Workload("wide int8 rows in RAM", "int8", 256, None, (300, 40)),
    Workload("wide fp32 rows in RAM", "fp32", 128, None, (300, 40)),
]
_WARM_NARROW = [Workload("narrow rows in 2 MB", "fp16", 64, 2_000_000, (1500, 40))]
_WARM_WIDE = [Workload("wide rows in 2 MB", "fp32", 128, 2_000_000, (600, 40))]
_CACHED = [
    Workload("fp16 rows in cache", "fp16", 64, 400_000, (1500, 40)),
    Workload("fp32 rows in cache", "fp32", 64, 400_000, (1500, 40)),
]
_SHORT_BAGS = [Workload("bags of 2 in RAM", "int8", 64, None, (15_000, 2))]
_UNPOOLED = [Workload("unpooled, 5 MB", "int4", 128, None, (10_000,))]
_STREAMED = [Workload("unpooled, 41 MB", "int4", 128, None, (80_000,))]
_BEYOND_L2 = _NARROW + _WIDE + _WARM_NARROW + _WARM_WIDE + _SHORT_BAGS + _UNPOOLED
WORKLOADS = _BEYOND_L2 + _CACHED + _STREAMED


def _each(**values: Sequence[int]) -> list[Tuning]:
    return [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]


_SWITCH = False, True
# What is tried, in turn, and the workloads that it bears on.
CHOICES: list[tuple[Sequence[Tuning], list[Workload]]] = [
    (list(RECORDS.values()), _BEYOND_L2 + _CACHED),
    (_each(direct_distance=[0, 16, 32, 64, 96]), _NARROW + _WARM_NARROW + _SHORT_BAGS + _UNPOOLED),
    (_each(wide_direct_distance=[0, 8, 16, 32, 96]), _WIDE + _WARM_WIDE),
    (_each(memory_distance=[16, 32, 64], prefetch_in_bursts=_SWITCH), _BEYOND_L2),
    (_each(l2_distance=[4, 8, 16]), _BEYOND_L2 + _CACHED),
    (_each(unprefetched_bits=[8, 32, 64]), _CACHED + _WARM_NARROW + _WARM_WIDE + _NARROW + _WIDE),
    (_each(warm_distance=[0, 12, 24, 48]), _WARM_NARROW),
    (_each(wide_warm_distance=[0, 6, 12, 24]), _WARM_WIDE),
    (_each(prefetch_twice=_SWITCH), _WIDE),
    (_each(prefetch_in_groups=_SWITCH), _UNPOOLED + _STREAMED),
    (_each(prefetch_results=_SWITCH), _SHORT_BAGS + _UNPOOLED),
    (_each(stream_results=_SWITCH), _STREAMED),
]
_LEAST_STEP, _LEAST_GAIN = 1.03, 1.05  # for one choice, and for all of them together
_LEAST_ROUNDS = 5

# The seconds that one call of a workload takes with each of some tunings.
Timer = Callable[[Workload, Sequence[Tuning]], Sequence[float]]


def make_timer(memory_bytes: int) -> Timer:
    rng, memory = np.random.default_rng(0), allocate((memory_bytes,), UINT8)
    memory[:] = 0x31  # an ordinary value in every format, so all tables share these bytes

    def seconds(workload: Workload, tunings: Sequence[Tuning]) -> list[float]:
        kind = row_format(workload.format, "torch", 4, 7)
        width = kind.row_bytes(workload.dim)
        rows = len(memory[: workload.table_bytes]) // width
        table = Table._wrap(memory[: rows * width].reshape(rows, width), kind, workload.dim)
        look_up: Callable[..., Any] = embedding_bag if len(workload.ids) == 2 else embedding
        times = [0.0] * len(tunings)
        order = rng.permutation(len(tunings))
        # A small table takes several passes to settle in L3 after a large one has evicted it.
        for which in [*order[:1].repeat(6 if workload.table_bytes else 1), *order]:
            ids = rng.integers(0, rows, workload.ids)
            runtime.set_tuning(tunings[which])
            times[which] = time_calls(lambda given: look_up(given, table), [ids])
        return times

    return seconds


@dataclass(frozen=True)
class Gain:
    """One tuning's speed over another's."""

    by_workload: dict[str, float]
    overall: float  # their geometric mean
    noise: float  # three standard errors of that, as a factor

    def is_real(self, least: float) -> bool:
        """Beyond the noise, and beyond what the worst workload loses."""
        return self.overall >= max(least, self.noise, 1 / min(self.by_workload.values()))


def _gain(workloads: Sequence[Workload], logs: Array) -> Gain:
    """From the logarithm of the speed-up in each round and workload."""
    medians = np.median(logs, axis=0)
    # The standard error of a median, from deviations that a stray slow call cannot inflate.
    errors = 1.86 * np.median(np.abs(logs - medians), axis=0) / np.sqrt(len(logs))
    by_workload = {w.name: float(np.exp(log)) for w, log in zip(workloads, medians, strict=True)}
    noise = 3 * np.linalg.norm(errors) / len(workloads)
    return Gain(by_workload, float(np.exp(medians.mean())), float(np.exp(noise)))


def race(
    timer: Timer, tunings: Sequence[Tuning], workloads: Sequence[Workload], seconds: float
) -> list[Gain]:
    """Each tuning's gain over the first."""
    sides = [partial(timer, workload, tunings) for workload in workloads]
    logs = np.log(take_turns(sides, _LEAST_ROUNDS, seconds))
    return [_gain(workloads, logs[..., 0] - logs[..., which]) for which in range(len(tunings))]


def search(timer: Timer, built_in: Tuning, seconds: float) -> tuple[Tuning, Gain | None]:
    """The best tuning found, and its gain in a race of its own; None if it is the built-in one."""
    best, touched = built_in, set[Workload]()
    end = time.monotonic() + seconds
    costs = [len(changes) * len(workloads) for changes, workloads in CHOICES]
    costs.append(sum(costs) // 5)  # the last race
    for step, (changes, workloads) in enumerate(tqdm(CHOICES, disable=None, leave=False)):
        tunings = [best, *(other for c in changes if (other := {**best, **c}) != best)]
        share = (end - time.monotonic()) * costs[step] / sum(costs[step:])
        gains = race(timer, tunings, workloads, share)
        winner = max(range(len(gains)), key=lambda which: gains[which].overall)
        if gains[winner].is_real(_LEAST_STEP):
            best = tunings[winner]
            touched.update(workloads)
    if best == built_in:
        return best, None
    # The winner of many races was partly lucky, so its gain is measured afresh.
    workloads = [workload for workload in WORKLOADS if workload in touched]
    return best, race(timer, [built_in, best], workloads, end - time.monotonic())[1]


@click.command()
@click.option("--seconds", type=click.IntRange(1, 3600), default=20, help="Time to spend.")
@click.option(
    "--table-mb",
    type=click.IntRange(4, max(4, memory_limit() // 2_000_000)),
    default=min(512, max(4, memory_limit() // 4_000_000)),
    help="Size of the tables in RAM. It should be several times the last cache's.",
)
def tune(seconds: int, table_mb: int) -> None:
    """Find the best prefetching for this processor, and print a value for PYEMBED_TUNING.

    Run it on an idle machine. Tuning never changes a result.
    """
    name, before, threads = runtime.MICROARCHITECTURE, runtime.get_tuning(), get_num_threads()
    click.echo(f"Timing {get_isa()} on one thread for {seconds} s, against the record {name!r}")
    set_num_threads(1)
    try:
        best, gain = search(make_timer(table_mb * 1_000_000), RECORDS[name], seconds)
    finally:
        runtime.set_tuning(before)
        set_num_threads(threads)
    if gain:
        show_table(["workload", "gain"], [(w, f"{x:.2f}x") for w, x in gain.by_workload.items()])
    overall, noise = (gain.overall, f", noise: {gain.noise - 1:.0%}") if gain else (1, "")
    if gain and gain.is_real(_LEAST_GAIN):
        click.echo(f"Gain: {overall:.2f}x{noise}. To have it, set")
    else:
        click.echo(
            f"Gain: {overall:.2f}x{noise}. That is no clear gain, so keep the built-in record:"
        )
        best = RECORDS[name]
    click.echo(f"PYEMBED_TUNING={describe(best)}")
