"""Pickles that earlier releases wrote, of objects that need torch or Spark."""

import pickle

import numpy as np
import pytest
import torch.distributed as dist
from helpers import ROOT

import pyembed as pe
from pyembed import distributed
from pyembed.spark import with_embedding, with_top_k

pytestmark = pytest.mark.slow


def stored(name, version=1):
    return pickle.loads((ROOT / f"tests/data/version-{version}-{name}.pickle").read_bytes())


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_sharded_batch(one_rank):
    lookup = stored("sharded")
    assert (lookup.features, lookup.nbytes) == (("x", "y"), 90)
    assert lookup([0, 1, 1, 2], lengths=[2, 2]).tolist() == [
        [-2.25, -1.75, -1.25, -0.75, -0.25, 0.75, 1, 1.25, 1.5, 1.75]
    ]


def test_a_sharded_batch_half_way_through_a_run(one_rank, tmp_path):
    lookup, optimizer, top_k = stored("sharded", 2).values()
    assert (optimizer.lookup, optimizer.steps, top_k) == (lookup, 1, distributed.top_k)
    pooled = lookup([0, -1, 1], lengths=[2, 1])  # the pruned id still counts in the mean
    np.testing.assert_allclose(pooled[0], [0.25] * 4 + [-0.5, -0.25, 0, 0.25, 0.5], atol=0.002)
    optimizer.step(np.ones((1, 9)), [0, 1], lengths=[1, 1])
    lookup.save(tmp_path / "trained")
    trained = pe.load(tmp_path / "trained")["a"].dequantize()
    np.testing.assert_allclose(trained[:, 0], [0.5 - 0.5 / 2**0.5, 10, 100], rtol=1e-6)


def test_the_spark_functions():
    assert stored("spark") is with_embedding
    assert stored("spark", 2) == [with_embedding, with_top_k]
