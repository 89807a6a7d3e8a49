"""Each test starts this file once for each rank."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist
from helpers import ROOT, W, make_bags, make_table, run, snippets
from index_reference import embeddings
from ranks import join_group, start_ranks

import pyembed as pe
from pyembed._files.format import Entry
from pyembed.distributed import ShardedTableBatch, top_k
from pyembed.distributed._placement import place_tables

pytestmark = pytest.mark.slow

ROWS = {"item": 3001, "user": 40, "tag": 30, "tiny": 1, "empty": 0}
PATH = "tables.safetensors"


def start(scenario, ranks, folder):
    rng = np.random.default_rng(0)
    formats = ["int4", "fp16", "int8", "fp8", "int2"]
    tables = {
        n: make_table(rng, f, 5 + r % 17, rows=r)
        for (n, r), f in zip(ROWS.items(), formats, strict=True)
    }
    pe.save(folder / PATH, tables)
    pe.save(folder / "other.safetensors", {"w": W})
    start_ranks(__file__, ranks, folder, scenario.__name__)


def matches_one_process(rank, ranks):
    rng, tables = np.random.default_rng(rank), pe.load(PATH)
    table_map = ["tag", "item", "user", "item", "tiny", "empty"]
    for pooling in "sum", "mean", "max", ["max", "mean", "sum", "max", "mean", "max"]:
        options = {"pooling": pooling, "feature_table_map": table_map}
        if isinstance(pooling, list):
            options["on_missing"] = {"item": "prune", "tag": 3}
        sharded, alone = ShardedTableBatch.load(PATH, **options), pe.TableBatch(tables, **options)
        assert sharded.columns == alone.columns
        assert sharded.nbytes < 1.2 * sum(table.nbytes for table in tables.values()) / ranks
        for step in range(5):
            batch = 0 if step in (rank, 4) else 30 + rank
            bags = [make_bags(rng, ROWS[name] + 1, rng.integers(0, 6, batch)) for name in table_map]
            ids = np.hstack([ids - 1 for ids, _ in bags])
            lengths = np.array([np.diff(offsets) for _, offsets in bags])
            weights = rng.random(len(ids)) if "max" not in pooling and (step + rank) % 2 else None
            np.testing.assert_allclose(
                sharded(ids, None, weights, lengths=lengths),
                alone(ids, None, weights, lengths=lengths),
                atol=1e-5,
            )
    for code in snippets("docs/scaling-out.md"):
        if "ShardedTableBatch" in code:
            exec(code, {})


def bad_input_raises_everywhere(rank, ranks):
    lookup = ShardedTableBatch.load(PATH, feature_table_map={"seen": "item"})
    for arguments, error, message in [
        (([3001], [0, 1]), IndexError, "feature 'seen', sample 0.* 3001 rows"),
        (([1, 2], [0, 2, 1]), ValueError, "is below"),
        (([0.5], [0, 1]), TypeError, "indices must hold integers"),
        (([1], [0, 1], [1, 1]), ValueError, "per_sample_weights"),
    ]:
        with pytest.raises(error, match=message if rank == 1 else f"on rank 1: .*{message}"):
            lookup(*(arguments if rank == 1 else ([1], [0, 1])))
    out = np.empty((1, lookup.columns[0].stop), "f4")
    assert lookup([7], [0, 1], out=out) is out
    np.testing.assert_array_equal(out, pe.embedding([7], pe.load(PATH)["item"]))
    with pytest.raises(FileNotFoundError, match="missing"):
        ShardedTableBatch.load("missing" if rank == 1 else PATH)
    with pytest.raises(ValueError, match="another file"):
        ShardedTableBatch.load("other.safetensors" if rank == 1 else PATH)


def search_matches_one_process(rank, ranks):
    rng, items = np.random.default_rng(rank), pe.load(PATH)["item"]
    table = items.take(np.arange(900) % 200)  # ties within and across ranks
    bias = np.resize([0, 0, -np.inf, 0.5, np.nan], 900)
    mask = np.arange(900) % 7 > 2
    for ends in np.linspace(0, 900, ranks + 1, dtype=int), [0, 0, 3, 900][-ranks - 1 :]:
        mine = slice(ends[rank] * (rank > 0), ends[rank + 1])
        for step, metric in enumerate(["dot", "cosine", "l2"] * 3):
            queries = rng.standard_normal((0 if step == rank else 3 + rank, table.shape[1]))
            bags = [rng.integers(0, 900, rng.integers(0, 400)) for _ in queries]
            forms = [None, rng.integers(0, 900, 50), bags, rng.integers(0, 900, (len(bags), 9))]
            k = [1, 30, 1000][(step // 3 + rank) % 3]
            options = {"metric": metric, "rows": forms[step % 4], "exclude": forms[-step % 4]}
            biases = (bias[mine], bias) if step % 2 else (None, None)
            masks = (mask[mine], mask) if step % 3 == 1 else (None, None)
            ours = top_k(queries, table[mine], k, bias=biases[0], where=masks[0], **options)
            alone = pe.top_k(queries, table, k, bias=biases[1], where=masks[1], **options)
            assert [part.dtype for part in ours] == [np.float32, np.int64]
            assert all(map(np.array_equal, ours, alone))
    lookup, query = ShardedTableBatch.load(PATH), np.ones(items.shape[1])
    assert np.array_equal(top_k(query, lookup.shard("item"), 5), pe.top_k(query, items, 5))
    assert top_k(np.ones(6), lookup.shard("tiny"), 2)[1].tolist() == [0, pe.NO_ROW]
    good = {"queries": np.ones(8), "shard": W, "k": 2}
    for arguments, error, message in [
        ({"rows": [0, 4 * ranks]}, IndexError, rf"rows\[1\] .* table of {4 * ranks} rows"),
        ({"exclude": [[0], [1, 2]]}, ValueError, "exclude has 2 bags"),
        ({"queries": [np.nan] * 8}, ValueError, "a query must be finite"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"bias": [1]}, ValueError, "bias has shape"),
    ]:
        with pytest.raises(error, match=message if rank == 1 else f"on rank 1: .*{message}"):
            top_k(**good | (arguments if rank == 1 else {}))
    with pytest.raises(ValueError, match="must have the same width"):
        top_k(np.ones(8 - rank), W[:, rank:], 2)
    assert top_k(**good)[1].tolist() == [3, 7]
    short = top_k(**good, rows=[pe.NO_ROW, 5, 3], exclude={3, pe.NO_ROW})[1]
    assert short.tolist() == [5, pe.NO_ROW]


def each_rank_searches_its_index(rank, ranks):
    rows = embeddings(np.random.default_rng(0), 6000 * ranks, 96)
    bias, keys = rows[:, 0].copy(), np.arange(len(rows)) * 3
    mine, queries = slice(6000 * rank, 6000 * (rank + 1)), rows[rank : rank + 99 : 3] + 0.1
    items = pe.Collection.from_table(rows[mine], keys[mine], columns={"bias": bias[mine]})
    for index, step in (
        (pe.Index(rows[mine], "l2", bias[mine]), 1),
        (pe.Index(items, "l2", "bias"), 3),
    ):
        exact = pe.top_k(queries, rows, 11, metric="l2", bias=bias)[1] * step
        recalls = {}
        for recall in 0.95, 1:
            pairs = zip(queries, exact, strict=True)
            found = [top_k(each, index, 10, recall=recall, exclude=due[:1]) for each, due in pairs]
            scores, ids = map(np.array, zip(*found, strict=True))
            assert np.array_equal(
                scores, pe.score(queries, rows, ids // step, metric="l2", bias=bias)
            )
            recalls[recall] = (ids[:, :, None] == exact[:, None, 1:]).any(2).mean()
        assert recalls[1] == 1 and recalls[0.95] > 0.9, recalls
        with mock.patch.object(pe.Index, "top_k", wraps=index.top_k) as spy:
            top_k(queries[0], index, 10, recall=0.3)
        assert {call.kwargs["recall"] for call in spy.call_args_list} == {0.3}
        assert top_k(queries[0], index, 1, rows=[6 * step])[1] == [6 * step]
    with pytest.raises(ValueError, match="leave out metric and bias"):
        top_k(queries, index, 1, metric="dot" if rank else None)
    with pytest.raises(ValueError, match="one metric"):
        top_k(queries, items if rank else index, 1)


def a_dead_rank_is_an_error(rank, ranks):
    lookup = ShardedTableBatch.load(PATH, feature_table_map=["item"])
    dist.barrier()
    if rank != 1:
        with pytest.raises(RuntimeError):
            lookup([1], [0, 1])


def works_in_a_subgroup(rank, ranks):
    group = dist.new_group(list(range(1, ranks)))
    if rank:
        assert (
            ShardedTableBatch.load("other.safetensors", group=group)([0, 3], [0, 2])[0, 0] == 1001
        )
        assert top_k(-W[0], W * rank, 1, group=group)[1] == 0
    dist.barrier()


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "scenario",
    [
        matches_one_process,
        bad_input_raises_everywhere,
        search_matches_one_process,
        each_rank_searches_its_index,
        a_dead_rank_is_an_error,
        works_in_a_subgroup,
    ],
)
def test_on_gloo(scenario, ranks, tmp_path):
    start(scenario, ranks, tmp_path)


def test_placement_covers_every_row_once_and_balances_bytes(rng):
    for ranks in 1, 2, 7, 16:
        entries = {
            str(n): Entry(None, int(rng.zipf(1.3) % 10**6) * 100, 8, 8, "") for n in range(40)
        }
        splits = place_tables(entries, ranks)
        for name, split in splits.items():
            parts = [rows for rank in range(ranks) if (rows := split.rows_of(rank))]
            assert [0, *(rows.stop for rows in parts)] == [
                *(rows.start for rows in parts),
                entries[name].rows,
            ]
        loads = [
            sum(len(split.rows_of(rank)) for split in splits.values()) for rank in range(ranks)
        ]
        assert max(loads) <= 1.5 * np.mean(loads)


def test_the_example(purchases):
    def one(rank):
        store = f"file://{purchases.parent}/store?rank={rank}&world_size=2"
        example = ROOT / "examples/sharded_households.py"
        return run(sys.executable, example, purchases, store, timeout=120, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as threads:
        assert all("10 households" in done.stdout for done in threads.map(one, "01"))


if __name__ == "__main__":
    with join_group(*sys.argv[2:]) as place:
        globals()[sys.argv[1]](*place)
