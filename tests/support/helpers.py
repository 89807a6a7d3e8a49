"""Inputs that many tests need."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import reference

import pyembed as pe

ROOT = Path(__file__).parents[2]
BLOCK_ROWS = 1024  # longer bags are pooled a block at a time
# The least that Python allows for a thread, which is more in later versions.
SMALL_STACK = max(
    32 << 10 if sys.version_info < (3, 14) else 64 << 10, os.sysconf("SC_THREAD_STACK_MIN")
)
W = np.repeat(np.float32([[1], [10], [100], [1000]]), 8, axis=1)
IS_SANITIZED = "ASAN_OPTIONS" in os.environ
forks_beside_threads = pytest.mark.skipif(
    IS_SANITIZED, reason="a child can inherit a locked allocator from AddressSanitizer"
)


def make_table(rng, fmt, dim, layout="torch", rows=50):
    """Encoded by the oracle, so that a lookup's test does not lean on our quantisers."""
    packed = reference.encode(rng.standard_normal((rows, dim)), fmt, layout)
    return pe.Table.from_packed(packed, fmt, dim=dim, layout=layout)


def make_bags(rng, rows, lengths, dtype=np.int64):
    offsets = reference.offsets_of(lengths)
    return rng.integers(0, rows, offsets[-1]).astype(dtype), offsets


def pool(ids, table, offsets, mode="sum", weights=None, **options):
    return pe.embedding_bag(
        ids,
        table,
        offsets,
        mode=mode,
        per_sample_weights=weights,
        include_last_offset=True,
        **options,
    )


def unaligned(array):
    storage = np.empty(array.nbytes + 1, np.uint8)
    copy = storage[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def spread(array):
    """The same values, with gaps and a negative stride along the first axis."""
    return np.repeat(array[::-1], 2, axis=0)[::-2]


def read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def run(*command, check=True, timeout=900, cwd=None, **environment):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYEMBED", "OMP_"))}
    done = subprocess.run(
        command,
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
    )
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def run_python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **{"timeout": 120, **options})


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def awkward_rows(rng, dim, largest=3):
    """Magnitudes from tiny to large, constant rows, and values on exact ties."""
    rows = rng.standard_normal((70, dim)) * 10 ** rng.uniform(-9, largest, (70, 1))
    rows[:5] = [[0], [1.5], [0.3], [-2], [1e-9]]
    rows[5:15] = rng.integers(0, 31, (10, dim)) / 2
    rows[15:25] += 100
    rows[25:35] = -np.abs(rows[25:35])
    return rows.astype(np.float32)


def random_requests(rng, broadcast, dtype="i8"):
    candidates = rng.integers(0, rng.choice([3, 40, 300]), rng.integers(0, 5))
    segments = sum(1 if shared else int(n) for n in candidates for shared in broadcast)
    lengths = rng.integers(0, rng.choice([2, 6, 90]), segments)
    return lengths, rng.integers(0, 100, lengths.sum()).astype(dtype), candidates
