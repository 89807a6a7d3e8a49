"""Pickles that the first release wrote, of objects that need torch or Spark."""

import pickle

import pytest
import torch.distributed as dist
from helpers import ROOT

from pyembed.spark import with_embedding

pytestmark = pytest.mark.slow


def stored(name):
    return pickle.loads((ROOT / f"tests/data/version-1-{name}.pickle").read_bytes())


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


def test_the_spark_function():
    assert stored("spark") is with_embedding
