"""Other threads keep running during large calls."""

import threading
import time

import numpy as np
import pytest

import pyembed as pe
from pyembed._interchange.word_layout import Block

pytestmark = pytest.mark.skipif(
    not hasattr(time, "pthread_getcpuclockid"), reason="reads another thread's clock"
)


def longest_stall(call):
    """As a share of the call, by the caller's own CPU time, which other processes do not add to."""
    clock, done = time.pthread_getcpuclockid(threading.get_ident()), threading.Event()
    readings = [time.clock_gettime(clock)]

    def watch():
        while not done.wait(1e-4):
            readings.append(time.clock_gettime(clock))

    (watcher := threading.Thread(target=watch)).start()
    call()
    done.set()
    watcher.join()
    readings.append(time.clock_gettime(clock))
    return np.diff(readings).max() / (readings[-1] - readings[0])


def test_a_call_that_holds_the_gil_is_noticed():
    assert longest_stall(lambda: 7**200_000) > 0.5


def test_large_calls_release_it(rng, tmp_path):
    pe.set_num_threads(1)
    matrix, ids = np.ones((100_000, 64), "f4"), rng.permutation(1_000_000) << 20
    rows, path = ids % len(matrix), tmp_path / "t"
    text = (b"word" + b" 0.12345" * 64 + b"\n") * 40_000
    records = Block(40_000, 64, len(text)).records
    calls = {
        "embedding_bag": lambda: pe.embedding_bag(rows.reshape(-1, 100), matrix),
        "interact": lambda: pe.interact(matrix[:2000], matrix.reshape(2000, -1)),
        "quantize": lambda: pe.quantize(matrix, "int4", method="mse"),
        "index_remapping": lambda: pe.TableBatch([matrix], index_remapping=[(ids, rows)]),
        "Vocabulary": lambda: pe.Vocabulary(ids),
        "save": lambda: pe.save(path, {"w": matrix}),
        "load": lambda: pe.load(path, verify=True, huge_pages=True),
        "word files": lambda: records.read_text(memoryview(text), ord("\n"), True),
    }
    for name, call in calls.items():  # on a busy machine, the watcher seldom runs in a short call
        assert any(longest_stall(call) < 0.4 for _ in range(300)), name
