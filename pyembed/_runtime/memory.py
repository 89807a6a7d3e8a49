"""How much memory this process may use. What cannot fit is refused before it is allocated."""

import functools
from pathlib import Path

from .._kernels import buffers
from .cgroups import PROCESS, ROOT, read_limits


@functools.cache
def memory_limit(root: Path = ROOT, process: Path = PROCESS) -> int:
    """In bytes: the machine's memory, or its container's limit if that is less."""
    limits = read_limits("memory", ["memory.limit_in_bytes"], "memory.max", root, process)
    return min([buffers.PHYSICAL_MEMORY, *(size for (size,) in limits)])


buffers.limit_memory_by(memory_limit)
