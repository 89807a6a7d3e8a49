"""What sharded tables read from a file and write to one. Each rank runs this file."""

import os
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch.distributed as dist
from helpers import ROOT, W
from numpy.testing import assert_array_equal
from ranks import join_group, start_ranks

import pyembed as pe
from pyembed.distributed import ShardedTableBatch

pytestmark = pytest.mark.slow


def on_rank_0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def save(path, model, **options):
    on_rank_0(lambda: pe.save(path, model, **options))


def keys_are_not_taken_for_row_numbers(rank):
    model = {
        "w": W,
        "ids": pe.Vocabulary([2, 0, 1]),
        "v": W * 2,
        "words": pe.Vocabulary(["a", "é"]),
    }
    save("keyed", model)
    with pytest.raises(ValueError, match=r"integer keys in \['ids'\].*vocabulary="):
        ShardedTableBatch.load("keyed")
    with pytest.raises(ValueError, match="must name one of the vocabularies"):
        ShardedTableBatch.load("keyed", vocabulary="w")
    assert ShardedTableBatch.load("keyed", vocabulary=False)([2, 0], [0, 1, 2])[0, 0] == 100
    options = {"vocabulary": {"w": "ids", "v": "words"}, "pooling": "mean"}
    bags = {"w": [[2], [0, 77]], "v": [["é", "new"], []]}
    for policy, expected in (
        ("drop", [1, 20, 10, 0]),
        ("prune", [1, 10, 5, 0]),
        (0, [1, 11, 5.5, 0]),
    ):
        lookup = ShardedTableBatch.load("keyed", **options, on_missing=policy)
        assert pickle.loads(pickle.dumps(lookup))(bags)[:, ::8].ravel().tolist() == expected
    strict = ShardedTableBatch.load("keyed", **options, on_missing={"v": "raise"})
    with pytest.raises(KeyError, match=r"'new' \(feature 'v', sample 0\) has no row"):
        strict(bags if rank == 1 else {"w": [77], "v": ["a"]})


def damage_is_refused_on_every_rank(rank):
    rows = np.arange(900_000, dtype="f4").reshape(-1, 9)  # shares end inside blocks
    save("large", {"w": rows})
    assert ShardedTableBatch.load("large")([99_999], [0, 1])[0, 0] == rows[-1, 0]
    old = ROOT / "tests/data/version-1.safetensors"
    assert ShardedTableBatch.load(old).nbytes
    for source, victim, from_end in [("large", 2, 1), ("large", 1, 2_399_000), (old, None, 1)]:
        shutil.copy(source, own := f"copy-{rank}")
        if victim in (rank, None):
            with open(own, "r+b") as file:
                file.seek(-from_end, os.SEEK_END)
                file.write(b"!")
        with pytest.raises(ValueError, match="is damaged: the checksum is wrong"):
            ShardedTableBatch.load(own)


def a_save_keeps_the_rest(rank):
    words, table = pe.Vocabulary(list("abcd")), W.copy()
    model = {
        "item": table,
        "alias": table,
        "unread": pe.quantize(W, "int4", method="mse"),
        "read": pe.quantize(W, "int2", method="minmax"),
        "words": words,
        "bias": np.float32([1, 2]),
        "model": pe.TableBatch({"item": table}, index_remapping=words, pooling="max"),
    }
    save("whole", model, metadata={"owner": "ranking", "steps": "0"})
    lookup = ShardedTableBatch.load("whole", feature_table_map=["item", "alias", "read"])
    optimizer = pe.Optimizer(lookup, "sgd", 1, tables=["item", "alias"])
    optimizer.step(np.ones((1, 24)), [3, 3, 3], lengths=[1, 1, 1])
    on_rank_0(lambda: os.remove("whole"))
    for each in lookup, lookup, pickle.loads(pickle.dumps(lookup)):
        each.save("whole", metadata={"steps": "1"})
        loaded = pe.load("whole")
        assert pe.read_metadata("whole") == {"owner": "ranking", "steps": "1"}
        assert (list(loaded), loaded["bias"].tolist()) == (list(model), [1, 2])
        assert (loaded["item"], loaded["words"].rows("d")) == (loaded["alias"], 3)
        assert loaded["model"]({"item": [["a", "d"]]})[0, 0] == 994
        assert (loaded["unread"].method, loaded["read"].method) == ("mse", "minmax")
        assert_array_equal(loaded["unread"].packed, model["unread"].packed)
    orphan = pickle.loads(pickle.dumps(lookup))
    save("whole", model | {"unread": pe.quantize(-W, "int4")})
    with pytest.raises(ValueError, match=r"'unread', which no feature reads.*sharded_only=True"):
        orphan.save("next")
    orphan.save("next", sharded_only=True)
    assert list(pe.load("next")) == ["item", "alias", "read"]


def test_three_ranks_on_gloo(tmp_path):
    start_ranks(__file__, 3, tmp_path)


if __name__ == "__main__":
    with join_group(*sys.argv[1:]) as (rank, _):
        keys_are_not_taken_for_row_numbers(rank)
        damage_is_refused_on_every_rank(rank)
        a_save_keeps_the_rest(rank)
