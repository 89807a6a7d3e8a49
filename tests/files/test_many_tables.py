"""Work grows in step with the number of tables, and descriptors do not grow at all."""

import os
import pickle
import resource
import sys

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
    work["load"] = calls_in(lambda: pe.load("t", verify=True))
    changed = pe.load("t", huge_pages=True)
    for table in changed.values():
        table.packed[0, 0] = 1
    work["save changed"] = calls_in(lambda: pe.save("changed", changed))
    work["TableBatch"] = calls_in(lambda: pe.TableBatch(tables, feature_table_map=list(tables)))
    together = pickle.dumps(pe.TableBatch(pe.load("t")))
    apart = list(map(pickle.dumps, pe.load("t").values()))
    os.utime("t")  # so that nothing is remembered of it
    work["unpickle one by one"] = calls_in(lambda: [len(pickle.loads(each)) for each in apart])
    work["unpickle"] = calls_in(lambda: pickle.loads(together))
    work["quantize"] = calls_in(lambda: run("quantize source out --format fp16"))
    work["inspect"] = calls_in(lambda: run("inspect out --verify"))
    return work


def test_work_is_linear():
    few, many = work_for(60), work_for(600)
    assert [name for name in few if many[name] > 11 * few[name]] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_thousand_tables_share_one_mapping(tmp_path):
    pe.save("t", matrices(10_000))
    tables = pe.load("t")
    lookup = pickle.loads(pickle.dumps(pe.TableBatch(tables)))
    assert lookup([1] * 10_000, lengths=[1] * 10_000)[0, ::4].tolist() == list(range(10_000))

    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(f"{tmp_path}/t\n")

    assert mappings() == 1
    del tables, lookup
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
    assert {table.dequantize()[0, 0] for table in [pe.load(name)["w"] for name in tables]} == {7}
