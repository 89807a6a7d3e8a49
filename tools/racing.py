"""Times one workload against its rivals, in alternating rounds so that noise hits all alike."""

import ctypes
import functools
import itertools
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pyembed as pe

sys.path.insert(0, str(Path(__file__).parent.parent / "asv_bench"))
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # gives torch huge pages too

from benchmarks import bag, batched, gather, quantize, reorder
from benchmarks._cases import Call, Case, Job

CASES = [case for family in (bag, batched, quantize, reorder, gather) for case in family.CASES]
_SECONDS_PER_SAMPLE = 0.005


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


class _Contender:
    def __init__(self, call: Call, prepare: Call = lambda item: item, isa: str = "") -> None:
        self.call, self.prepare, self.isa = call, prepare, isa or pe.get_isa()
        self.calls = 1
        self.seconds: list[float] = []

    def result(self, item: Any) -> Any:
        with pe.use_isa(self.isa):
            return np.asarray(self.call(self.prepare(item)))

    def sample(self, inputs: Iterator[Any]) -> None:
        warm_up, *items = map(self.prepare, itertools.islice(inputs, self.calls + 1))
        with pe.use_isa(self.isa):
            self.call(warm_up)
            start = time.perf_counter()
            for item in items:
                self.call(item)
            self.seconds.append((time.perf_counter() - start) / len(items))
        self.calls = max(1, int(_SECONDS_PER_SAMPLE / self.seconds[-1]))


def _keep_freed_memory() -> None:
    """Or glibc may hand the peer fresh pages for each result, which can cost it forty times."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def _rivals(job: Job, threads: int) -> dict[str, _Contender]:
    import torch

    _keep_freed_memory()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    rivals = {"peer": _Contender(job.peer(), torch.from_numpy)}
    if job.numpy:
        rivals["numpy"] = _Contender(job.numpy())
    return rivals


def _floors(job: Job) -> dict[str, _Contender]:
    return {
        f"floor {stop_at_l2} {ahead}": _Contender(
            _floor(job.fetched_rows, stop_at_l2, ahead), _with_address
        )
        for stop_at_l2, ahead in [(False, 32), (False, 96), (True, 16), (True, 64)]
    }


def race(
    case: Case, isas: Sequence[str], threads: int, peers: bool, rounds: int
) -> list[dict[str, Any]]:
    """One record for each ISA. Every record has the same keys; what was not measured is None."""
    job = case.job()
    pe.set_num_threads(threads)
    ours = {isa: _Contender(job.ours, isa=isa) for isa in isas}
    rivals = _rivals(job, threads) if peers else {}
    floors = _floors(job) if peers and threads == 1 and job.fetched_rows is not None else {}
    expected = [rival.result(job.inputs[0]) for rival in rivals.values()]
    agrees = {
        isa: all(job.agree(mine.result(job.inputs[0]), theirs) for theirs in expected)
        for isa, mine in ours.items()
    }
    inputs = itertools.cycle(job.inputs)
    for _ in range(rounds + 1):
        for contender in (ours | rivals | floors).values():
            if threads > 1:
                time.sleep(0.03)  # the other side's workers stop spinning
            contender.sample(inputs)
    # The first round only found how many calls fill a sample.
    times = {name: np.array(c.seconds[1:]) for name, c in (ours | rivals | floors).items()}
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
            "operator": case.operator,
            "case": case.label,
            "parameters": case.parameters,
            "tag": case.tag,
            "isa": isa,
            "threads": threads,
            "us": microseconds(isa),
            "ns_per_item": float(np.median(times[isa])) * 1e9 / job.items,
            "gb_per_second": job.bytes_moved / float(np.median(times[isa])) / 1e9,
            **{f"{name}_us": microseconds(name) for name in ("peer", "numpy", "floor")},
            "speed_up": ratio("peer", isa),
            "over_floor": ratio(isa, "floor"),
            "agrees": agrees[isa] if peers else None,
        }
        for isa in isas
    ]
