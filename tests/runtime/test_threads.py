import ctypes
import platform
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import threadpoolctl
from helpers import BLOCK_ROWS, W, forks_beside_threads, make_bags, make_table, pool, run_python

import pyembed as pe
from pyembed._runtime.threads import default_threads

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LARGE_LOOKUP = """
import os, threading, numpy as np, pyembed as pe
pe.set_num_threads(3)
table, ids = np.ones((100, 64), "f4"), np.zeros((2000, 50), "i4")
def look_up():
    return (pe.embedding_bag(ids, table, mode="sum") == 50).all()
def keep_looking_up():
    while True:
        look_up()
def count_threads():
    return len(os.listdir("/proc/self/task"))
"""


@pytest.mark.parametrize(
    ("environment", "threads"),
    [
        ({}, 6),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        ({"OMP_NUM_THREADS": "many"}, 6),
        ({"OMP_NUM_THREADS": "4", "PYEMBED_NUM_THREADS": " 9 "}, 9),
        ({"OMP_NUM_THREADS": "4", "PYEMBED_NUM_THREADS": ""}, 4),
    ],
)
def test_environment(environment, threads):
    assert default_threads(environment, 6) == threads


def test_bad_counts_are_refused():
    assert (
        "PYEMBED_NUM_THREADS='0'"
        in run_python("import pyembed", check=False, PYEMBED_NUM_THREADS="0").stderr
    )
    with pytest.raises(ValueError, match="count"):
        pe.set_num_threads(0)
    with pytest.raises(TypeError, match="count"):
        pe.set_num_threads(1.5)


def test_threadpoolctl():
    pe.set_num_threads(5)
    with threadpoolctl.threadpool_limits(2):
        assert pe.get_num_threads() == 2
    assert pe.get_num_threads() == 5


@linux_only
def test_only_large_calls_start_threads():
    code = """
before = count_threads()
pe.embedding_bag(ids[:4], table)
print(count_threads() - before, look_up(), count_threads() - before)
"""
    assert run_python(LARGE_LOOKUP + code).stdout == "0 True 2\n"


@linux_only
def test_woken_workers_keep_the_cores_they_were_given():
    code = """
import time
others = set(os.listdir("/proc/self/task"))
look_up()
workers = [int(task) for task in set(os.listdir("/proc/self/task")) - others]
cores = os.sched_getaffinity(0)
time.sleep(0.05)
os.sched_setaffinity(workers[0], {min(cores)})
for _ in range(5):
    time.sleep(0.01)
    assert look_up()
while list(map(os.sched_getaffinity, workers)) != [{min(cores)}, cores]:
    time.sleep(0.01)  # a worker may not have run yet
print("kept")
"""
    assert run_python(LARGE_LOOKUP + code, timeout=20).stdout == "kept\n"


@linux_only
@forks_beside_threads
def test_forking_while_another_thread_is_in_a_call():
    code = """
threading.Thread(target=keep_looking_up, daemon=True).start()
for _ in range(20):
    assert look_up()
    if not (child := os.fork()):
        os._exit(0 if look_up() and count_threads() == 3 else 1)
    print(os.waitpid(child, 0)[1], end="")
"""
    assert run_python(LARGE_LOOKUP + code).stdout == "0" * 20


@linux_only
def test_workers_that_cannot_start_are_done_without():
    code = """
import ctypes
libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
libc.pthread_attr_init(attributes)
libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(2**60))
assert libc.pthread_setattr_default_np(attributes) == 0
before = count_threads()
print(look_up(), count_threads() - before)
"""
    assert run_python(LARGE_LOOKUP + code).stdout == "True 0\n"


def test_exiting_with_calls_running():
    code = """
for _ in range(3):
    threading.Thread(target=keep_looking_up, daemon=True).start()
print(look_up())
"""
    for _ in range(3):
        assert run_python(LARGE_LOOKUP + code).stdout == "True\n"


@contextmanager
def flushing_subnormals():
    libm, before = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    flushing = type(before)(*before[:7], before[7] | 0x8040)  # MXCSR comes last
    libm.fesetenv(flushing)
    try:
        yield
    finally:
        libm.fesetenv(before)


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets a register of x86-64")
@pytest.mark.parametrize("bags", [2, 20_000])
def test_subnormals_survive_a_caller_that_flushes_them(isa, rng, bags):
    pe.set_num_threads(2)
    bits = rng.integers(1, 2**23, (50, 19), np.uint32)
    table, ids = bits.view("f4"), rng.integers(0, 50, (bags, 3))

    def results():
        packed = [pe.quantize(table, fmt).packed for fmt in ("bf16", "int8")]
        return [pe.embedding_bag(ids, table, mode=mode) for mode in ("max", "sum")] + packed

    usual = results()
    with flushing_subnormals():
        flushed = results()
        assert not (table * 1).view("u4").any()  # the caller's own setting is back
    np.testing.assert_array_equal(flushed[0].view("u4"), bits[ids].max(1))
    assert [each.tobytes() for each in flushed] == [each.tobytes() for each in usual]


@contextmanager
def meanwhile(action):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            action()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(1) as executor:
        running = executor.submit(repeat)
        try:
            yield
        finally:
            stop.set()
            sys.setswitchinterval(interval)
        running.result()


def test_many_callers_while_the_settings_change(rng):
    ids, offsets = make_bags(rng, 4, rng.integers(0, 60, 2000))
    expected = pool(ids, W, offsets)  # small integers: exact on every ISA

    def change_settings():
        pe.set_num_threads(rng.integers(1, 9))
        with pe.use_isa(str(rng.choice(pe.available_isas()))):
            pe.embedding([0], W)

    with meanwhile(change_settings), ThreadPoolExecutor(6) as callers:
        assert all(callers.map(lambda _: (pool(ids, W, offsets) == expected).all(), range(300)))


def racing_calls(rng):
    """Each call with the arrays that another thread may rewrite."""
    table = make_table(rng, "int4", 400)
    ids, offsets = make_bags(rng, 50, [*rng.integers(0, 20, 599), BLOCK_ROWS + 90], "i4")
    mapping, requests, target = np.arange(50), np.array([0, 200, 600]), offsets.copy()
    mapped = pe.TableBatch([table], feature_table_map=[0, 0], index_remapping=[mapping])
    sequence = pe.TableBatch([table] * 2, pooling="none")
    source, index = np.ones((50, 200), "f4"), rng.integers(0, 50, (50, 200))
    padded = np.ones((600, BLOCK_ROWS + 90), "u1")
    return [
        (lambda: pool(ids, table, offsets), [ids, offsets]),
        (lambda: mapped(ids, offsets), [ids, offsets, mapping]),
        (lambda: sequence(ids, offsets), [ids, offsets]),
        (
            lambda: pe.reorder_batched_ad_indices(offsets, ids, target, requests),
            [offsets, target, requests],
        ),
        (lambda: pe.jagged_to_padded(ids, offsets, 20), [offsets]),
        (lambda: pe.padded_to_jagged(padded, offsets), [offsets]),
        (lambda: pe.gather(source, 0, index), [index]),
        (lambda: pe.index_select(source, 0, ids), [ids]),
    ]


def test_rewriting_arguments_during_a_call_never_reaches_other_memory(isa, rng):
    pe.set_num_threads(2)
    finished = 0
    for call, arrays in racing_calls(rng):
        originals = [array.copy() for array in arrays]

        def spoil(arrays=arrays, originals=originals):
            which = rng.integers(len(arrays))
            at = rng.integers(arrays[which].size)
            arrays[which].flat[at] = rng.choice([-(2**30), 2**30, 0])
            arrays[which].flat[at] = originals[which].flat[at]

        with meanwhile(spoil):
            for _ in range(100):
                with suppress(IndexError, ValueError):
                    call()
                    finished += 1
    assert finished
