"""What a bug report or a benchmark record needs to know about this installation."""

import platform
from typing import Any

import numpy as np

from .._kernels import runtime
from .._version import __version__
from .dispatch import CPU, available_isas, get_isa
from .memory import memory_limit
from .threads import get_num_threads
from .tuning import describe


def runtime_info() -> dict[str, Any]:
    return {
        "pyembed": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "compiler": runtime.COMPILER,
        "processor": CPU.get("brand_raw", platform.machine()),
        "built ISAs": runtime.built_isas(),
        "usable ISAs": available_isas(),
        "active ISA": get_isa(),
        "tuning": describe(runtime.get_tuning()),
        "threads": get_num_threads(),
        "memory": memory_limit(),
    }


def show_runtime() -> None:
    """Print versions, the processor, the ISAs, the tuning, the threads and the memory."""
    for name, value in runtime_info().items():
        print(f"{name:12} {', '.join(value) if isinstance(value, tuple) else value}")
