"""A lookup takes different paths by its bags, tables and processor. All must give the same bits."""

import numpy as np
import pytest
from helpers import PIECE, make_bags, make_table, pool
from reference import KINDS, assert_pooled

import pyembed as pe

BEYOND_L2, BEYOND_L3 = 600_000, 34_000_000  # bytes


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_of_one_row_do_not_depend_on_their_neighbours(isa, rng, fmt, layout, mode):
    for dim in [1, 7, 16, 33, 64, 100, 128, 129, 400]:
        table = make_table(rng, fmt, dim, layout)
        ids, offsets = make_bags(rng, 50, [1] * 40)
        weights = rng.standard_normal(40, "f4") if dim % 2 else None
        options = {"padding_idx": int(ids[3]), "dtype": rng.choice(["f4", "f2"])}
        alone = pool(ids, table, offsets, mode, weights, **options)
        assert_pooled(alone, table, ids, offsets, mode, weights, ids[3])
        among_empty_bags = pool(ids, table, offsets.repeat(2), mode, weights, **options)
        assert among_empty_bags[1::2].tobytes() == alone.tobytes()


@pytest.mark.parametrize(("fmt", "layout"), [kind for kind in KINDS if kind[0] != "fp64"])
@pytest.mark.parametrize("lengths", [[1] * 40, [0, 1, 2, 30, PIECE + 1, 3]], ids=["ones", "mixed"])
def test_float16_results_are_the_float32_ones_rounded(isa, rng, fmt, layout, lengths):
    for dim in [*range(6, 70), 127, 128, 130, 132, 324, 700]:
        table = make_table(rng, fmt, dim, layout)
        ids, offsets = make_bags(rng, 50, lengths)
        mode = rng.choice(["sum", "mean"])
        expected = np.full((len(lengths), dim + 2), 7, "f2")
        wider = expected.copy()
        expected[:, 1:-1] = pool(ids, table, offsets, mode, dtype="f4")
        pool(ids, table, offsets, mode, out=wider[:, 1:-1])
        assert wider.tobytes() == expected.tobytes()


@pytest.mark.parametrize("fmt", ["int4", "int2"])
def test_no_weights_are_weights_of_one(isa, rng, fmt):
    for dim in [1, 16, 33, 64, 100, 128, 129]:
        table = make_table(rng, fmt, dim)
        ids, offsets = make_bags(rng, 50, [0, 1, 17, 40, PIECE + 1])
        weighted = pool(ids, table, offsets, "sum", np.ones(len(ids), "f4"), padding_idx=3)
        assert pool(ids, table, offsets, "sum", padding_idx=3).tobytes() == weighted.tobytes()


@pytest.mark.parametrize("fmt", ["int8", "int4", "int2"])
@pytest.mark.parametrize("longest", [3, 15, 16, 17, 40])
def test_short_bags_do_not_depend_on_their_neighbours(isa, rng, prefetching, fmt, longest):
    lengths = [*rng.integers(0, 4, 20), longest, *rng.integers(0, 4, 20)]
    for dim in [1, 7, 16, 33, 64, 65]:
        table = make_table(rng, fmt, dim)
        ids, offsets = make_bags(rng, 50, [*lengths, 300])
        weights = rng.standard_normal(len(ids), "f4") if dim % 2 else None
        beside_a_long_bag = pool(ids, table, offsets, "sum", weights, padding_idx=3)
        ids, offsets = ids[:-300], offsets[:-1]
        weights = None if weights is None else weights[:-300]
        alone = pool(ids, table, offsets, "sum", weights, padding_idx=3)
        assert_pooled(alone, table, ids, offsets, "sum", weights, 3)
        assert alone.tobytes() == beside_a_long_bag[:-1].tobytes()


def test_bags_that_only_average_one_row(isa, rng):
    table = make_table(rng, "int8", 20)
    ids, offsets = make_bags(rng, 50, [1, 1, 2, 0, 1, 1])
    assert_pooled(pool(ids, table, offsets), table, ids, offsets, "sum")


@pytest.mark.parametrize("fmt", ["fp32", "fp16", "int8", "int4"])
@pytest.mark.parametrize("dim", [20, 128, 700])
@pytest.mark.parametrize("size", [BEYOND_L2, BEYOND_L3])
def test_tables_too_large_for_the_cache(isa, rng, prefetching, fmt, dim, size):
    small = make_table(rng, fmt, dim)
    copies = size // small.nbytes + 1
    large = pe.Table.from_packed(np.tile(small.packed, (copies, 1)), fmt, dim=dim)
    lengths = [*[1] * 600, *rng.integers(0, 60, 80), 257, PIECE, 0, 2 * PIECE + 1, 3]
    ids, offsets = make_bags(rng, len(large), lengths)
    for mode, dtype in [("sum", "f4"), ("mean", "f2"), ("max", "f4")]:
        expected = pool(ids % 50, small, offsets, mode, dtype=dtype)
        assert pool(ids, large, offsets, mode, dtype=dtype).tobytes() == expected.tobytes()
    assert pe.embedding(ids, large).tobytes() == pe.embedding(ids % 50, small).tobytes()


@pytest.mark.parametrize("fmt", ["fp32", "fp16", "int8", "int4"])
@pytest.mark.parametrize("dim", [20, 700])
def test_tables_that_one_call_reads_many_times(isa, rng, prefetching, fmt, dim):
    small = make_table(rng, fmt, dim)
    copies = BEYOND_L2 // small.nbytes + 1
    large = pe.Table.from_packed(np.tile(small.packed, (copies, 1)), fmt, dim=dim)
    ids, offsets = make_bags(rng, len(large), [*rng.integers(0, 4, len(large)), 40, PIECE + 1])
    assert pool(ids, large, offsets).tobytes() == pool(ids % 50, small, offsets).tobytes()
    assert pe.embedding(ids, large).tobytes() == pe.embedding(ids % 50, small).tobytes()


@pytest.mark.parametrize(
    ("fmt", "dim", "dtype"),
    [("int4", 48, "f4"), ("int2", 96, "f2"), ("int8", 64, "f4"), ("fp16", 96, "f2")],
)
def test_sequences_too_large_for_the_cache(isa, rng, prefetching, fmt, dim, dtype):
    table = make_table(rng, fmt, dim)
    rows = np.vstack([pe.embedding(np.arange(50), table, dtype=dtype), np.zeros(dim, dtype)])
    ids = rng.integers(-1, 50, BEYOND_L3 // rows[0].nbytes)
    result = pe.TableBatch([table], pooling="none", dtype=dtype)(ids, [0, len(ids)])
    assert np.array_equal(result.view("u8"), rows.view("u8")[ids])
