"""Decides how many threads a large call may use."""

import operator
import os
from collections.abc import Mapping

import threadpoolctl

from .._kernels import runtime
from .._version import __version__
from .cores import allowed_cores, usable_cores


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
    """Return the most threads that one call uses, counting the caller's."""
    return runtime.get_num_threads()


def set_num_threads(count: int) -> None:
    """Set the most threads that one call uses, for the whole process. Results do not change.

    Example:
        >>> pe.set_num_threads(1)
        >>> pe.get_num_threads()
        1
    """
    try:
        if type(count).__name__ in ("bool", "bool_"):  # NumPy's too
            raise TypeError
        count = operator.index(count)
    except TypeError:
        raise TypeError(f"count must be an integer, not {type(count).__name__}") from None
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
_cores = allowed_cores()
for _core in _cores:
    runtime.add_process_core(_core)
runtime.set_num_threads(default_threads(os.environ, usable_cores(len(_cores))))
