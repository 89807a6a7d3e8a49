"""The limit on memory, and the reuse of large results."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyembed as pe
from pyembed._kernels import buffers
from pyembed._runtime.memory import memory_limit

TABLE = np.arange(4, dtype=np.float32).repeat(256).reshape(4, 256)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 2**27, "memory.max": 2**28}, 2**27),
        ("4:memory:/a\n3:cpu:/b", {"memory/a/memory.limit_in_bytes": 2**27}, 2**27),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, buffers.PHYSICAL_MEMORY),
        ("0::/", {"memory.max": ""}, buffers.PHYSICAL_MEMORY),
    ],
)
def test_a_container_lowers_the_limit(tmp_path, groups, files, expected):
    for name, text in {"cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit(tmp_path, tmp_path) == expected


def test_what_passes_the_limit_is_refused():
    buffers.limit_memory_by(lambda: 100 << 20)
    try:
        with pytest.raises(MemoryError, match="k is too large"):  # though each array would fit
            pe.top_k(TABLE[0], TABLE, 10 << 20)
        with pytest.raises(ValueError, match="may use 104,857,600"):
            pe.embedding(np.zeros(110 << 10, np.int8), TABLE)
    finally:
        buffers.limit_memory_by(memory_limit)


def test_a_result_is_reused_only_once_its_last_view_is_gone():
    ids = np.ones(3333, int)
    result = pe.embedding(ids, TABLE)
    result.flags.writeable = False
    result.flags.writeable = True
    address, view = result.ctypes.data, memoryview(result[7:9][1])
    del result
    other = pe.embedding(2 * ids, TABLE)
    assert other.ctypes.data != address
    assert set(view) == {1}
    del view
    assert pe.embedding(ids, TABLE).ctypes.data == address


def test_threads_never_share_a_result():
    def is_right(row):
        return all((pe.embedding(np.full(1100, row), TABLE) == row).all() for _ in range(50))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(4)))
