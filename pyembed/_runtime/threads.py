"""Decides how many threads a large call may use."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import threadpoolctl

from .._args.arrays import as_int
from .._kernels import runtime
from .._version import __version__


def _cpu_quotas(root: Path, memberships: Path) -> Iterator[float]:
    """The CPU limits on this process's control groups and on their parents, v1 or v2."""
    for line in memberships.read_text(errors="surrogateescape").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such level, or "max"
                text = " ".join((root / controllers / folder / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def usable_cores(
    root: Path = Path("/sys/fs/cgroup"), memberships: Path = Path("/proc/self/cgroup")
) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    with suppress(OSError):
        limits.extend(map(math.ceil, _cpu_quotas(root, memberships)))
    return min(limits)


def default_threads(environment: Mapping[str, str], cores: int) -> int:
    if own := environment.get("PYEMBED_NUM_THREADS", "").strip():
        if not own.isdecimal() or not 1 <= int(own) <= runtime.MAX_THREADS:
            raise ImportError(
                f"PYEMBED_NUM_THREADS={own!r} must be a number from 1 to {runtime.MAX_THREADS}"
            )
        return int(own)
    # This one belongs to other libraries too: it may be a list, and a bad value is not our error.
    shared = environment.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(shared) if shared.isdecimal() and int(shared) else cores, runtime.MAX_THREADS)


def get_num_threads() -> int:
    """The most threads that one call uses, the caller's included."""
    return runtime.get_num_threads()


def set_num_threads(count: int) -> None:
    """Set the most threads that one call uses, for the whole process. Results do not change."""
    count = as_int(count, "count")
    if not 1 <= count <= runtime.MAX_THREADS:
        raise ValueError(f"count must be from 1 to {runtime.MAX_THREADS}, not {count}")
    runtime.set_num_threads(count)


class _PoolController(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "pyembed"
    filename_prefixes = ("runtime.",)
    check_symbols = ("pe_get_num_threads",)

    def get_num_threads(self) -> int:
        return runtime.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        runtime.set_num_threads(num_threads)

    def get_version(self) -> str:
        return __version__


threadpoolctl.register(_PoolController)
runtime.set_num_threads(default_threads(os.environ, usable_cores()))
