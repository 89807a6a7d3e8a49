"""The test starts this file once for each rank."""

import pickle
import sys

import numpy as np
import pytest
from helpers import make_bags, snippets
from ranks import join_group, start_ranks
from training_reference import METHODS

import pyembed as pe
from pyembed.distributed import ShardedTableBatch, _saving

pytestmark = pytest.mark.slow

RANKS, PATH = 3, "tables.safetensors"
SHAPES = {"item": (301, 9), "user": (12, 4), "frozen": (5, 3), "empty": (0, 2), "unread": (1, 1)}
FEATURES = ["user", "item", "frozen", "item", "empty"]
TRAINED = ["item", "user", "empty"]


def draw_call(rank, step, weighted):
    rng, batch = np.random.default_rng([rank, step]), 0 if step == rank else 20 + rank
    bags = [make_bags(rng, SHAPES[name][0] + 1, rng.integers(0, 6, batch)) for name in FEATURES]
    grad = rng.standard_normal((batch, sum(SHAPES[name][1] for name in FEATURES)), "f4")
    weights = [rng.random(len(ids)) if weighted and rank else np.ones(len(ids)) for ids, _ in bags]
    return grad, [ids - 1 for ids, _ in bags], [np.diff(offsets) for _, offsets in bags], weights


def step_on(optimizer, ranks, step, weighted):
    grads, *by_feature = zip(*(draw_call(rank, step, weighted) for rank in ranks), strict=True)
    ids, lengths, weights = (np.hstack(sum(zip(*each, strict=True), ())) for each in by_feature)
    weights = weights if weighted and ranks != [0] else None
    optimizer.step(np.vstack(grads), ids, None, weights, lengths=lengths)


def matches_one_process(rank):
    _saving.BYTES_PER_PIECE = 1000
    poolings = "max", "mean", ["max", "mean", "sum", "max", "max"], "sum"
    for method, pooling in zip(METHODS, poolings, strict=True):
        options = {"pooling": pooling, "feature_table_map": FEATURES}
        settings = {"eps": 0.1, "tables": TRAINED, "weight_decay": 0.1, "max_gradient": 1.5}
        tables = pe.load(PATH)
        alone = pe.Optimizer(pe.TableBatch(tables, **options), method, 0.1, **settings)
        sharded = pe.Optimizer(ShardedTableBatch.load(PATH, **options), method, 0.1, **settings)
        for step in range(4):
            step_on(alone, list(range(RANKS)), step, "max" not in pooling)
            step_on(sharded, [rank], step, "max" not in pooling)
            sharded = pickle.loads(pickle.dumps(sharded))
        sharded.lookup.save(f"{method}.safetensors", metadata={"steps": "4"})
        trained = pe.load(f"{method}.safetensors")
        assert set(trained) == set(SHAPES)
        for name, table in trained.items():
            assert (table.format, table.shape) == (tables[name].format, SHAPES[name])
            np.testing.assert_allclose(table.dequantize(), tables[name].dequantize(), atol=1e-5)


def an_error_on_one_rank_changes_nothing_anywhere(rank):
    lookup = ShardedTableBatch.load(PATH, feature_table_map=["item"])
    optimizer, ones = pe.Optimizer(lookup, "adagrad"), np.ones((1, 9))
    for arguments, error, message in [
        ((ones, [301], [0, 1]), IndexError, "301 rows"),
        ((ones[:, 1:], [1], [0, 1]), ValueError, "grad_output has shape"),
        ((ones * np.nan, [1], [0, 1]), ValueError, r"grad_output\[0, 0\] = nan"),
        ((ones, [1], [0, 1], [np.inf]), ValueError, r"per_sample_weights\[0\] = inf"),
        ((ones * 1e30, [300], [0, 1]), ValueError, "row 300 of table 'item' .* too large"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.step(*(arguments if rank == 1 else (ones, [1, 150], [0, 2])))
    with pytest.raises(FileNotFoundError):
        lookup.save("missing/folder/tables.safetensors")
    lookup.save("same.safetensors")
    assert optimizer.steps == 0
    assert (pe.load("same.safetensors")["item"].packed == pe.load(PATH)["item"].packed).all()
    with pytest.raises(ValueError, match="table 'frozen' is int8"):
        pe.Optimizer(ShardedTableBatch.load(PATH), "sgd")


def test_three_ranks_on_gloo(tmp_path, rng):
    # Few values, so that owners tie under max.
    tables = {name: rng.integers(0, 3, shape).astype("f4") for name, shape in SHAPES.items()}
    pe.save(tmp_path / PATH, tables | {"frozen": pe.quantize(tables["frozen"], "int8")})
    start_ranks(__file__, RANKS, tmp_path)


if __name__ == "__main__":
    with join_group(*sys.argv[1:]) as (rank, _):
        matches_one_process(rank)
        an_error_on_one_rank_changes_nothing_anywhere(rank)
        exec("\n".join(text for text in snippets("docs/scaling-out.md") if "dist" in text), {})
