"""The cores that this process may use, and how much of them its container allows."""

import ctypes
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import threadpoolctl

from .._kernels import runtime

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


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []


def _hierarchies(root: Path, process: Path, is_v1: bool) -> Iterator[tuple[Path, str]]:
    """Where control groups with the CPU controller are mounted, and which group is at the top."""
    for line in _lines(process / "mountinfo"):
        mount, _, source = (part.split(" ") for part in line.partition(" - "))
        has_cpu = source[0] == "cgroup" and "cpu" in source[-1].split(",")
        if has_cpu if is_v1 else source[0] == "cgroup2":
            top, folder = (
                re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), f) for f in mount[3:5]
            )
            yield Path(folder), top
    # Sandboxes show the files without listing a mount. A folder names its controllers in any order.
    usual = [path for path in root.glob("*") if "cpu" in path.name.split(",")] if is_v1 else [root]
    yield from ((folder, "/") for folder in usual)


def _cpu_quotas(root: Path, process: Path) -> Iterator[float]:
    """The CPU limits on this process's control groups and on their parents, v1 or v2."""
    for line in _lines(process / "cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = PurePosixPath(name)
        for mount, top in dict.fromkeys(_hierarchies(root, process, bool(controllers))):
            for group in own, *own.parents:
                with suppress(OSError, ValueError, ZeroDivisionError):  # no such level, or "max"
                    folder = mount / group.relative_to(top)
                    text = " ".join((folder / file).read_text() for file in files)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield quota / period


def usable_cores(
    cores: int, root: Path = Path("/sys/fs/cgroup"), process: Path = Path("/proc/self")
) -> int:
    limits = [cores]
    with suppress(OSError):
        limits.extend(map(math.ceil, _cpu_quotas(root, process)))
    return min(limits)
