"""The search and training workloads of `pyembed bench`."""

import json

import numpy as np
import pytest
from commands import run

import pyembed as pe
from pyembed.cli import _bench

SEARCH = "bench --workload search --num-embeddings 1500 --iters 3"
TRAIN = "bench --workload train --num-tables 3 --num-embeddings 50 --batch-size 4 --iters 3"


def test_search_times_top_k_over_distinct_rows(monkeypatch):
    calls = []

    def top_k(queries, table, k, metric):
        calls.append((queries.shape, len(np.unique(table.packed, axis=0)), k, metric))
        return pe.top_k(queries, table, k, metric=metric)

    monkeypatch.setattr(_bench, "top_k", top_k)
    record = json.loads(run(f"{SEARCH} --num-queries 4 --k 7 --metric l2 --json"))
    assert calls == [((4, 128), 1500, 7, "l2")] * 3
    assert record["bytes_per_batch"] == 1500 * 64
    assert record["rows_per_second"] == pytest.approx(4 * 1500 * 1e6 / record["median_us"])
    assert "num_tables" not in record
    assert "1,500 fp16 rows (384kB), top 10 by dot" in run(f"{SEARCH} --weights-precision fp16")


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--optimizer adam --weights-precision bf16 --pooling none",
        "--optimizer sgd --weights-precision fp16 --pooling max --mixed",
        "--optimizer adagrad --pooling mean --weighted --index-remapping --alpha 1.2",
    ],
)
def test_train_takes_a_step_for_each_batch(monkeypatch, options):
    made = []
    monkeypatch.setattr(_bench, "Optimizer", lambda *a: made.append(pe.Optimizer(*a)) or made[0])
    report = run(f"{TRAIN} {options}")
    assert made[0].steps == 3
    assert f"trained by {made[0].method}" in report


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{SEARCH} --bag-size 3", "--bag-size does not apply to --workload search"),
        ("bench --k 3", "--k does not apply to --workload lookup"),
        (f"{TRAIN} --weights-precision int4", "needs --weights-precision fp32"),
        (f"{SEARCH} --k 2000000000 --num-queries 9999", "of memory"),
        (f"{TRAIN} --optimizer adam --num-embeddings 2000000000", "of memory"),
    ],
)
def test_refusals(command, message):
    assert message in run(command, fails=True)
