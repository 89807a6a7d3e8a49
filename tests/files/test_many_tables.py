"""Work grows in step with the number of tables, and descriptors do not grow at all."""

import pickle
import resource
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from commands import run, write, write_shards

import pyembed as pe


@pytest.fixture(autouse=True)
def few_descriptors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def matrices(count):
    return {f"emb_{number}": np.full((2, 4), number, "f4") for number in range(count)}


def calls_in(action):
    """A measure of work that a busy machine does not disturb."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


def work_for(count):
    tables = matrices(count)
    write({"source": tables})
    work = {"save": calls_in(lambda: pe.save("t", tables))}
    work["load"] = calls_in(lambda: pe.load("t"))
    for number in range(6):
        pe.save(f"part {number}", tables)
    parts = [pe.load(f"part {n}", mmap=True, verify=False, live=True) for n in range(6)]
    live = {f"{name} {n}": part[name] for name in tables for n, part in enumerate(parts)}
    work["save live tables from six files"] = calls_in(lambda: pe.save("changed", live))
    work["TableBatch"] = calls_in(lambda: pe.TableBatch(tables, feature_table_map=list(tables)))
    mapped = pe.load("t", mmap=True)
    work["send to a worker"] = calls_in(lambda: pickle.loads(ForkingPickler.dumps(mapped)))
    work["quantize"] = calls_in(lambda: run("quantize source out --format fp16"))
    work["inspect"] = calls_in(lambda: run("inspect out --verify"))
    return work


def test_work_is_linear():
    few, many = work_for(30), work_for(300)
    assert [name for name in few if many[name] > 11 * few[name]] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_thousand_tables_share_one_mapping(tmp_path):
    pe.save("t", matrices(10_000))
    lookup = pickle.loads(ForkingPickler.dumps(pe.TableBatch(pe.load("t", mmap=True))))
    assert lookup([1] * 10_000, lengths=[1] * 10_000)[0, ::4].tolist() == list(range(10_000))

    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(f"{tmp_path}/t\n")

    assert mappings() == 1
    del lookup
    assert mappings() == 0


def test_more_files_than_descriptors():
    tables = matrices(300)
    write_shards("model", **{name: {name: matrix} for name, matrix in tables.items()})
    run("quantize model out --format fp32")
    loaded = pe.load("out")
    assert [loaded[name].dequantize()[0, 0] for name in tables] == list(range(300))
    pe.save("one", {"w": tables["emb_7"]})
    with open("one", "rb") as file:
        write(dict.fromkeys(tables, file.read()))
    mapped = [pe.load(name, mmap=True)["w"] for name in tables]
    assert {table.dequantize()[0, 0] for table in mapped} == {7}
