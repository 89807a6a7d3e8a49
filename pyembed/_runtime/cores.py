"""The cores that this process may use, and how much of them its container allows."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import threadpoolctl

from .._kernels import runtime
from .cgroups import PROCESS, ROOT, read_limits

_MOST_CORES = 1024  # that the C library's sets hold


def _places(openmp: Any) -> Iterator[set[int]]:
    for place in range(openmp.omp_get_num_places()):
        cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cores)
        yield set(cores)


def _cores_before_binding(own: set[int]) -> set[int]:
    """OpenMP binds the thread that loads it to its first place. Changes this thread's cores."""
    os.sched_setaffinity(0, range(_MOST_CORES))
    permitted = os.sched_getaffinity(0)
    os.sched_setaffinity(0, own)
    cores = set(own)
    for library in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        with suppress(AttributeError):  # places came with OpenMP 4.5
            if own in (places := list(_places(library.dynlib))):
                # The places may list fewer cores than the process had, which OpenMP only counts.
                had_all = library.dynlib.omp_get_num_procs() == len(permitted)
                cores.update(*([permitted] if had_all else places))
    return cores


def allowed_cores() -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    own = os.sched_getaffinity(0)
    if runtime.openmp_may_bind() and len(own) != os.cpu_count():
        with suppress(OSError):
            try:
                return _cores_before_binding(own)
            finally:
                os.sched_setaffinity(0, own)
    return own


def usable_cores(cores: int, root: Path = ROOT, process: Path = PROCESS) -> int:
    v1_files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    limits = read_limits("cpu", v1_files, "cpu.max", root, process)
    return min([cores, *(math.ceil(quota / period) for quota, period in limits)])
