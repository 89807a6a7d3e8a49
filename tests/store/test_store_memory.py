"""Memory follows the live keys. Each case runs in a process of its own."""

import sys

import pytest
from helpers import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

START = """
    import ctypes, re
    import numpy as np, pyembed as pe

    def private():
        ctypes.CDLL(None).malloc_trim(0)
        return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.parametrize("has_strings", [False, True])
@pytest.mark.parametrize("capacity", [None, 1_000_000])
def test_endless_churn_takes_64_bytes_a_row_beyond_the_data(has_strings, capacity):
    code = f"""
    size, step, rows = 1_000_000, 10_000, np.ones((10_000, 64), "f4")

    def keys(first):
        numbers = np.arange(first, first + step) + 10**11
        return [f"{{number:036}}" for number in numbers.tolist()] if {has_strings} else numbers

    pe.Collection(64, "int8").upsert(keys(0), rows)
    before, items = private(), pe.Collection(64, "int8", columns={{"n": "i4"}}, capacity={capacity})
    for first in range(0, 3 * size, step):
        if first >= size and not items.capacity:
            assert items.remove(keys(first - size)) == step
        items.upsert(keys(first), rows)
        if first >= size and first % 100_000 == 0:
            overhead = (private() - before) / size - (72 + 4 + (36 if {has_strings} else 8))
            assert len(items) == size and overhead <= 64, (first, overhead)
    """
    run_python(START + code, timeout=600)


def test_memory_is_given_back():
    code = """
    keys, rows = np.arange(300_000), np.broadcast_to(np.float32(1), (300_000, 256))
    before, items = private(), pe.Collection(256)
    for _ in range(3):
        items.upsert(keys, rows)
        assert private() - before < 1.1 * items.nbytes
    items.remove(keys[1000:])
    assert private() - before < 20e6
    """
    run_python(START + code)


@pytest.mark.parametrize("is_keyed", [False, True])
def test_changing_a_twentieth_of_a_mapped_file_makes_about_that_private(tmp_path, is_keyed):
    code = f"""
    matrix, path = np.ones((500_000, 128), "f4"), {str(tmp_path / "file")!r}
    items = pe.Collection.from_table(matrix, range(500_000))
    pe.save(path, {{"t": items if {is_keyed} else matrix}})
    changed = np.random.default_rng(0).permutation(500_000)[:25_000]
    before, table = private(), pe.load(path, mmap=True, live=True)["t"]
    opened = private()
    for part in np.split(changed, 25):
        (table.upsert if {is_keyed} else table.update)(part, np.zeros((1000, 128)))
    assert opened - before < 0.07 * matrix.nbytes and private() - opened < 0.08 * matrix.nbytes
    assert pe.top_k(-np.ones(128), table, 25_001)[0][-2:].tolist() == [0, -128]
    """
    run_python(START + code)


def test_a_step_after_an_append_takes_no_memory_for_untouched_state():
    code = """
    table = pe.LiveTable(np.zeros((500_000, 64), "f4"))
    optimizer, before = pe.Optimizer(pe.TableBatch([table]), "adam"), private()
    optimizer.step(np.ones((1, 64)), table.append(np.ones(64)), [0, 1])
    assert private() - before < 20e6
    """
    run_python(START + code)


def test_tens_of_thousands_of_live_tables_open(tmp_path):
    code = f"""
    path = {str(tmp_path / "file")!r}
    pe.save(path, {{str(n): np.full((2, 2), n, "f4") for n in range(35_000)}})
    for mmap in False, True:
        assert pe.load(path, live=True, mmap=mmap)["34999"].dequantize()[1, 1] == 34_999
    """
    run_python(START + code, timeout=600)
