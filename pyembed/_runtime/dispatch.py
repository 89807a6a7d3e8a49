"""Chooses the kernel variant: py-cpuinfo proposes, and a check in C has a veto."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .._kernels import runtime

_SSE4 = {"ssse3", "sse4_1", "sse4_2", "popcnt"}
_AVX2 = _SSE4 | {"avx", "avx2", "fma", "f16c", "bmi1", "bmi2"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_REQUIRED_FLAGS = {"avx512": _AVX512, "avx2": _AVX2, "sse4": _SSE4, "neon": set(), "scalar": set()}
_ALIASES = {"avx512f": "avx512", "sse41": "sse4", "sse42": "sse4", "asimd": "neon"}


def _describe_cpu() -> dict[str, Any]:
    """Empty where py-cpuinfo has no quick answer: its public call takes over a second."""
    try:
        from cpuinfo.cpuinfo import _get_cpu_info_from_proc_cpuinfo

        return dict(_get_cpu_info_from_proc_cpuinfo())
    except Exception:  # importing it raises a bare Exception on processors that it does not know
        return {}


def usable_isas(runnable: Sequence[str], flags: Collection[str]) -> tuple[str, ...]:
    """Without flags, the check in C that gave `runnable` decides alone."""
    return tuple(isa for isa in runnable if not flags or _REQUIRED_FLAGS[isa] <= set(flags))


def choose_isa(usable: Sequence[str], request: str, source: str) -> str:
    spelling = re.sub(r"[-_.\s]", "", request.lower())
    isa = _ALIASES.get(spelling, spelling)
    if isa in usable:
        return isa
    cause = "cannot run on this machine" if isa in _REQUIRED_FLAGS else "is not a known ISA"
    raise ValueError(f"{source}={request!r} {cause}; this machine can run: {', '.join(usable)}")


CPU = _describe_cpu()
_USABLE = usable_isas(list(filter(runtime.can_run, runtime.built_isas())), CPU.get("flags", ()))


def _initial_isa() -> str:
    request = os.environ.get("PYEMBED_ISA", "").strip()
    try:
        return choose_isa(_USABLE, request or _USABLE[0], "PYEMBED_ISA")
    except ValueError as error:
        raise ImportError(str(error)) from None


# The last entry is in force. Blocks in different threads may end in any order.
_choices: dict[object, str] = {None: _initial_isa()}


def _activate_latest() -> None:
    # Another thread may change the choices between the two steps; then go round again.
    while runtime.active_isa() != (latest := list(_choices.values())[-1]):
        runtime.activate(latest)


_activate_latest()


def available_isas() -> tuple[str, ...]:
    """Return the instruction sets whose kernels this machine can run, best first."""
    return _USABLE


def get_isa() -> str:
    """Return the instruction set whose kernels are in use."""
    return runtime.active_isa()


@contextmanager
def use_isa(name: str) -> Iterator[None]:
    """Use another instruction set's kernels, in the whole process, until the block ends.

    Raises:
        ValueError: `name` is not one of `available_isas()`.

    Example:
        >>> with pe.use_isa("scalar"):
        ...     pe.get_isa()
        'scalar'
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    token = object()
    _choices[token] = choose_isa(_USABLE, name, "name")
    try:
        _activate_latest()
        yield
    finally:
        del _choices[token]
        _activate_latest()
