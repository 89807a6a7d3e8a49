"""Past 2**31 elements and 4 GiB, and over many calls."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, W, run_python
from numpy.testing import assert_array_equal

import pyembed as pe

pytestmark = pytest.mark.slow


def status_bytes(field, process="self"):
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(field)), 0)


def test_tables_past_4_gib(isa):
    table = np.zeros((35_000_000, 64), "f2")  # untouched pages cost nothing
    ids = np.array([len(table) - 1, 2**25 + 1, 2**24 + 1, 1] * 5, "i4")
    table[ids[:4]] = [[1], [2], [4], [8]]
    assert set(pe.embedding_bag([ids], table, mode="sum").flat) == {75}
    assert set(pe.TableBatch([table])(ids, [0, 20]).flat) == {75}
    assert_array_equal(pe.embedding(ids, table), table[ids])
    assert_array_equal(pe.index_select(table, 0, ids), table[ids])
    assert pe.gather(table, 0, ids[None, :4]).tolist() == [[1, 2, 4, 8]]


def test_more_than_2_to_the_32_rows(isa):
    rows = np.zeros((2**32 + 10, 1), np.uint8)
    rows[[2**32 + 5, 2**31 + 5], 0] = 0x38, 0x40
    ids = [[2**32 + 5, 2**31 + 5, 5] * 9]
    assert pe.embedding_bag(ids, pe.Table.from_packed(rows, "fp8"), mode="sum").tolist() == [[27]]


def test_results_past_4_gib():
    count, table = 2**21 + 1000, np.repeat(W[:, :1], 1024, axis=1).astype("f2")
    ids = (np.arange(count) % 3).astype("i4")
    offsets = np.arange(count + 1) * 1024
    for call in (
        lambda: pe.embedding(ids, table),
        lambda: pe.embedding_bag(ids[:, None], table),
        lambda: pe.index_select(table, 0, ids),
        lambda: pe.jagged_to_padded(table[ids, 0], offsets // 1024, 1024, 7)[:, :1],
    ):
        result = call()
        assert_array_equal(result[:, 0], table[ids, 0])
        assert_array_equal(result[:, -1], table[ids, 0])
        del result
    copies = pe.reorder_batched_ad_indices(
        [0, 1024], np.arange(1024, dtype="i2"), offsets, [0, count], count, True
    )
    assert_array_equal(copies[-2048:], np.arange(2048) % 1024)


def test_a_bag_of_more_than_2_to_the_31_ids():
    ids = np.broadcast_to(np.int8(1), 2**31 + 5)
    assert pe.embedding_bag(ids, W[:, :1], [0, 2**31 + 2], mode="max").tolist() == [[10], [10]]


def test_impossible_results_are_refused():
    endless = np.broadcast_to(0, (2**45, 1))
    for call in (
        lambda: pe.embedding_bag(endless, W),
        lambda: pe.embedding(endless, W),
        lambda: pe.gather(W, 0, endless),
        lambda: pe.quantize(np.broadcast_to(W[0], (2**45, 8)), "int4"),
        lambda: pe.lengths_to_offsets(endless[:, 0]),
    ):
        with pytest.raises(ValueError, match="more than this machine can hold"):
            call()


def growth_over_a_million_calls():
    table, good, bad = pe.quantize(W, "int4"), np.array([0, 1]), np.array([0, 9])
    lookup, offsets = pe.TableBatch([table]), np.array([0, 2])
    calls = [
        lambda ids: pe.embedding_bag(ids, table, offsets),
        lambda ids: pe.embedding(ids, W, dtype="f2"),
        lambda ids: lookup(ids, offsets),
        lambda ids: pe.TableBatch([W], index_remapping=[(good, ids)]),
        lambda ids: pe.reorder_batched_ad_indices(offsets, good, ids * 2, good),
        lambda ids: pe.jagged_to_padded(good, ids * 2, 3),
        lambda ids: pe.index_select(W, 0, ids),
        lambda ids: pe.quantize(W * ids[1] ** 3, "int4"),
    ]

    def repeat(times):
        for call in calls:
            for ids in [good] * 3 * times + [bad] * times:
                with suppress(IndexError, ValueError):
                    call(ids)
        return status_bytes("RssAnon")

    before = repeat(1000)
    return repeat(1_000_000 // 32) - before


def test_memory_stays_flat_over_a_million_calls():
    """In a new process: in this one, Linux may still be making huge pages of other tests' heap."""
    done = run_python(f"""
        import runpy, sys
        sys.path.insert(0, {str(ROOT / "tests" / "support")!r})
        print(runpy.run_path({__file__!r})["growth_over_a_million_calls"]())
    """)
    assert int(done.stdout) < 500_000


def test_quantising_4_gb_streams(tmp_path):
    source = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", "f4", (8_400_000, 128))
    source[-1] = np.arange(128)
    source.flush()
    command = "quantize", tmp_path / "big.npy", tmp_path / "out", "--format", "fp32"
    with subprocess.Popen([sys.executable, "-m", "pyembed", *command]) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, status_bytes("RssAnon", process.pid))
            time.sleep(0.02)
    assert process.returncode == 0
    assert 0 < peak < 300e6
    before = status_bytes("VmRSS")
    table = pe.load(tmp_path / "out", mmap=True, verify=False)["big"]
    assert status_bytes("VmRSS") - before < 20e6
    assert table.nbytes > 2**32
    assert_array_equal(pe.embedding(len(table) - 1, table), np.arange(128))
    for path in tmp_path.iterdir():
        path.unlink()
