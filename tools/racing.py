"""Times one workload against its rivals, in alternating rounds so that noise hits all alike."""

import ctypes
import functools
import importlib
import itertools
import math
import os
import pkgutil
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl

import pyembed as pe
from pyembed.cli._timing import take_turns, time_calls

sys.path.insert(0, str(Path(__file__).parent.parent / "asv_bench"))
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # gives torch huge pages too

import benchmarks
from benchmarks._cases import Call, Case, Job, unchanged

__all__ = ["RIVALS", "Case", "Contender", "all_cases", "cases_of", "keep_freed_memory", "race"]

RIVALS = "peer", "numpy", "floor"
_SECONDS_PER_SAMPLE = 0.005
_SECONDS_WITHOUT_WARM_UP = 0.05  # beside such a call, cold caches count for nothing
_LEAST_ROUNDS = 3


def cases_of(module: str) -> list[Case]:
    return getattr(importlib.import_module(f"benchmarks.{module}"), "CASES", [])


def all_cases() -> list[Case]:
    return [
        case for each in pkgutil.iter_modules(benchmarks.__path__) for case in cases_of(each.name)
    ]


@functools.cache
def _touch_rows() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("memory_floor.c"), f"{folder}/floor.so"
        subprocess.run(["cc", "-O3", "-shared", "-fPIC", source, "-o", library], check=True)
        function = ctypes.CDLL(library).touch_rows
    function.argtypes = [ctypes.c_int64] * 6
    return function


def _floor(rows: Any, stop_at_l2: bool, ahead: int) -> Call:
    touch, start, width = _touch_rows(), rows.ctypes.data, rows.shape[1]
    return lambda given: touch(stop_at_l2, start, width, *given[1:], ahead)


def _with_address(ids: Any) -> tuple[Any, int, int]:
    wide = ids.astype(np.int64, copy=False)
    return wide, wide.ctypes.data, len(wide)


class Contender:
    def __init__(self, call: Call, prepare: Call = unchanged, isa: str = "") -> None:
        self.call, self.prepare, self.isa = call, prepare, isa or pe.get_isa()
        self.latest = math.inf  # the seconds of a call

    def result(self, item: Any) -> Any:
        """Also finds how many calls fill a sample."""
        results: list[Any] = []
        with pe.use_isa(self.isa):
            self.latest = time_calls(lambda x: results.append(self.call(x)), [self.prepare(item)])
        return results[0]

    def sample(self, inputs: Iterator[Any], pause: float = 0) -> float:
        if pause:
            time.sleep(pause)
        calls = max(1, int(_SECONDS_PER_SAMPLE / self.latest))
        warms_up = self.latest < _SECONDS_WITHOUT_WARM_UP
        items = list(map(self.prepare, itertools.islice(inputs, calls + warms_up)))
        with pe.use_isa(self.isa):
            if warms_up:
                self.call(items.pop(0))
            self.latest = time_calls(self.call, items)
        return self.latest


def keep_freed_memory() -> None:
    """Or glibc may hand the peer fresh pages for each result, which can cost it forty times."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def _peers(job: Job, threads: int, wanted: Collection[str]) -> dict[str, Contender]:
    if job.peer is None:
        return {}
    import torch

    keep_freed_memory()
    torch.set_grad_enabled(False)
    peers = {"peer": Contender(job.peer(), job.peer_input)}
    if job.numpy and "numpy" in wanted:
        peers["numpy"] = Contender(job.numpy())
    torch.set_num_threads(threads)
    threadpoolctl.threadpool_limits(threads)  # the BLAS and OpenMP of whatever the peer imported
    return peers


def _agrees(job: Job, mine: Contender, peers: Collection[Contender]) -> bool | None:
    """Both sides make the same calls, and two of them: a training step shows in the next result."""

    def comparable(result: Any) -> Any:
        return result if isinstance(result, tuple) else np.asarray(result)

    verdicts: list[bool] = []
    for item in itertools.islice(itertools.cycle(job.inputs), 2):
        result = mine.result(item)
        verdicts += (job.agree(comparable(result), comparable(p.result(item))) for p in peers)
    return all(verdicts) if verdicts else None


def _floors(job: Job) -> dict[str, Contender]:
    floors = {
        f"floor {stop_at_l2} {ahead}": Contender(
            _floor(job.fetched_rows, stop_at_l2, ahead), _with_address
        )
        for stop_at_l2, ahead in [(False, 32), (False, 96), (True, 16), (True, 64)]
    }
    for floor in floors.values():
        floor.result(job.inputs[0])
    return floors


def race(
    case: Case,
    isas: Sequence[str],
    threads: int,
    rivals: Collection[str],
    rounds: int,
    seconds: float = math.inf,
) -> list[dict[str, Any]]:
    """One record for each ISA. Every record has the same keys; what was not measured is None.

    After three rounds, none begins once `seconds` have passed.
    """
    pe.set_num_threads(threads)
    job = case.job()
    try:
        ours = {isa: Contender(job.ours, job.our_input, isa) for isa in isas}
        peers = _peers(job, threads, rivals) if rivals else {}
        has_floor = "floor" in rivals and threads == 1 and job.fetched_rows is not None
        floors = _floors(job) if has_floor else {}
        agrees = {isa: _agrees(job, ours[isa], peers.values()) for isa in isas}
        contenders, inputs = ours | peers | floors, itertools.cycle(job.inputs)
        pause = 0.03 if threads > 1 and peers else 0  # the other side's workers stop spinning
        sides = [functools.partial(each.sample, inputs, pause) for each in contenders.values()]
        samples = take_turns(sides, min(rounds, _LEAST_ROUNDS), seconds, rounds)
    finally:
        if job.cleanup:
            job.cleanup()
    times = dict(zip(contenders, np.transpose(samples), strict=True))
    if floors:
        times["floor"] = min((times[name] for name in floors), key=np.median)

    def microseconds(name: str) -> float | None:
        return float(np.median(times[name])) * 1e6 if name in times else None

    def ratio(above: str, below: str) -> float | None:
        return (
            float(np.median(times[above] / times[below]))
            if {above, below} <= times.keys()
            else None
        )

    return [
        {
            "workload": case.workload,
            "operator": case.operator,
            "case": case.label,
            "parameters": case.parameters,
            "tag": case.tag,
            "isa": isa,
            "threads": threads,
            "us": microseconds(isa),
            "ns_per_item": float(np.median(times[isa])) * 1e9 / job.items,
            "gb_per_second": job.bytes_moved / float(np.median(times[isa])) / 1e9,
            **{f"{name}_us": microseconds(name) for name in RIVALS},
            "speed_up": ratio("peer", isa),
            "over_floor": ratio(isa, "floor"),
            "agrees": agrees[isa],
        }
        for isa in isas
    ]
