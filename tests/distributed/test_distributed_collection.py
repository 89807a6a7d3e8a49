"""A Collection that is split by the hash of its keys, against one process. Each rank runs this."""

import pickle
import shutil
import sys

import numpy as np
import pytest
import torch.distributed as dist
from numpy.testing import assert_allclose, assert_array_equal
from ranks import join_group, start_ranks

import pyembed as pe
from pyembed.distributed import ShardedTableBatch, _saving, top_k

pytestmark = pytest.mark.slow

RANKS, COUNT, DIM = 3, 3000, 33  # so that rows straddle the pieces in which the file is read
KEYS = {
    "signed": np.arange(-50, COUNT + 50) * 3,
    "unsigned": np.arange(COUNT + 100, dtype="u8") * np.uint64(2**63 // 2000),
    "strings": np.array([f"é{number}" for number in range(COUNT + 100)], object),
}
FEATURES = {"seen": "items", "shop": "plain", "bought": "items", "few": "tiny", "none": "empty"}


def write_files():
    rng = np.random.default_rng(0)
    for kind, keys in KEYS.items():
        columns = {"bias": rng.random(COUNT, "f4"), "shelf": rng.integers(0, 9, COUNT, "i2")}
        rows = rng.standard_normal((COUNT, DIM), "f4")
        items = pe.Collection.from_table(rows, keys[:COUNT], columns=columns, capacity=COUNT)
        items.remove(keys[5:25])
        model = {"items": items, "plain": rows[:7, :4], "empty": pe.Collection(2)}
        pe.save(kind, model | {"tiny": pe.Collection.from_table(rows[:1, :3], keys[-1:])})


def draw_bags(keys, rank, step):
    rng, batch = np.random.default_rng([rank, step]), 0 if rank == step else 12
    pools = dict.fromkeys(FEATURES, keys) | {"shop": np.arange(7), "few": keys[-2:]}
    pools["bought"] = keys[:40]
    return {
        f: [rng.choice(pool, rng.integers(6)) for _ in range(batch)] for f, pool in pools.items()
    }


def lookups_match(kind, rank):
    keys, model = KEYS[kind], pe.load(kind)
    for pooling, policy in ("mean", "drop"), ("mean", "prune"), ("max", keys.tolist()[99]):
        options = {"feature_table_map": FEATURES, "pooling": pooling}
        options["on_missing"] = {"items": policy}
        sharded, alone = ShardedTableBatch.load(kind, **options), pe.TableBatch(model, **options)
        assert 0.28 < sharded.nbytes / (COUNT * DIM * 4) < 0.38
        for step in range(3):
            bags = draw_bags(keys, rank, step)
            assert_allclose(sharded(bags), alone(bags), atol=1e-5)
    strict = ShardedTableBatch.load(kind, feature_table_map=["items"] * 2, on_missing="raise")
    flat = keys[[0, 1, 2]], [0, 1, 3], [1, 2, 3]
    assert_allclose(strict(*flat), pe.TableBatch([model["items"]] * 2)(*flat), atol=1e-5)
    with pytest.raises(KeyError, match=r"feature 1, sample 0\) has no row in .* of 2980 rows"):
        strict(keys[[0, 5 if rank == 1 else 1]], [0, 1, 2])
    with pytest.raises(TypeError, match="strings"):
        strict(([1] if kind == "strings" else ["a"]) if rank == 2 else keys[:1], [0, 1, 1])
    with pytest.raises(ValueError, match="nor a key of table 'items'"):
        ShardedTableBatch.load(kind, on_missing={"items": keys.tolist()[5]})


def searches_match(kind, rank):
    keys, items = KEYS[kind], pe.load(kind)["items"]
    lookup, rng = ShardedTableBatch.load(kind), np.random.default_rng(rank)
    shard, queries = lookup.shard("items"), rng.standard_normal((rank * 2, DIM))
    some = [rng.choice(items.keys(), size, replace=False) for size in range(len(queries))]
    for k, options in [
        (7, {"bias": "bias", "exclude": keys[::2]}),
        (40, {"metric": "l2", "where": {"shelf": [rank, 8]}, "exclude": some}),
        (3, {"metric": "cosine", "rows": some}),
        (COUNT, {"rows": set(keys[100:110].tolist())} if rank else {}),
    ]:
        ours, alone = top_k(queries, shard, k, **options), pe.top_k(queries, items, k, **options)
        assert_array_equal(ours[0], alone[0])
        assert ours[1].tolist() == alone[1].tolist()
        assert ours[1].dtype == alone[1].dtype
    filler = pe.NO_ROW if kind == "signed" else None
    assert top_k(np.ones(3), lookup.shard("tiny"), 2)[1].tolist() == [keys[-1], filler]
    with pytest.raises(KeyError, match="which is in no rank's shard"):
        top_k(queries, shard, 1, rows=keys[5:6] if rank == 1 else None)
    with pytest.raises(TypeError, match="must be a Collection, or else none"):
        top_k(queries, shard if rank else np.ones((1, DIM)), 1)


def training_matches_and_is_saved(kind, rank):
    keys, model, follower = KEYS[kind], pe.load(kind), pe.load(kind)["items"]
    options = {"feature_table_map": FEATURES, "pooling": "mean"}
    alone = pe.Optimizer(pe.TableBatch(model, **options), "adagrad", 0.1, eps=0.1)
    sharded = pe.Optimizer(ShardedTableBatch.load(kind, **options), "adagrad", 0.1, eps=0.1)
    sharded.lookup.save("same")
    assert pe.load("same")["items"].version == follower.version
    for step in range(3):
        by_rank = [draw_bags(keys, each, step) for each in range(RANKS)]
        joined = {name: [bag for bags in by_rank for bag in bags[name]] for name in FEATURES}
        alone.step(alone.lookup(joined) - 1, joined)
        sharded.step(sharded.lookup(by_rank[rank]) - 1, by_rank[rank])
        sharded = pickle.loads(pickle.dumps(sharded))
    for sharded_only in False, True:
        sharded.lookup.save(path := f"trained {sharded_only}", sharded_only=sharded_only)
        saved, known = pe.load(path)["items"], model["items"].keys()
        assert (set(saved), saved.capacity) == (set(known.tolist()), COUNT)
        assert_allclose(pe.embedding(known, saved), pe.embedding(known, model["items"]), atol=1e-5)
        assert_array_equal(saved.column("shelf", known), model["items"].column("shelf", known))
    saved.save_changes(f"changes {rank}")
    follower.apply_changes(f"changes {rank}")
    assert_array_equal(pe.embedding(known, follower), pe.embedding(known, saved))


def damage_is_refused(rank):
    with open(shutil.copy("signed", own := f"copy {rank}"), "r+b") as file:
        file.seek(200_000)
        file.write(b"!!" if rank == 2 else b"")
    with pytest.raises(ValueError, match=r"is damaged: the checksum is wrong for \['items/rows'\]"):
        ShardedTableBatch.load(own)


def test_three_ranks_on_gloo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()
    start_ranks(__file__, RANKS, tmp_path)


if __name__ == "__main__":
    _saving.BYTES_PER_PIECE = 50_000
    with join_group(*sys.argv[1:]) as (rank, _):
        for kind in KEYS:
            lookups_match(kind, rank)
            searches_match(kind, rank)
            training_matches_and_is_saved(kind, rank)
            dist.barrier()
        damage_is_refused(rank)
