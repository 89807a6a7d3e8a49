"""A lookup chooses its loop by its bags, tables and tuning. All loops must give the same bits."""

import contextlib

import numpy as np
import pytest
from helpers import BLOCK_ROWS, make_bags, make_table, pool
from reference import KINDS, assert_pooled, decode

import pyembed as pe
from pyembed._kernels import bag, runtime

# Cache sizes that put a small table in each place.
RESIDENCES = {
    "warm": {"l2_bytes": 0},
    "in L3": {"l2_bytes": 0, "warm_bytes": 0},
    "in memory": {"l2_bytes": 0, "warm_bytes": 0, "l3_bytes": 0},
}
SHORT, MIXED = [0, 1, 2, 3, 15, 1] * 9, [0, 1, 17, 40, BLOCK_ROWS + 1, 2]
SCALED, NARROW = ["int8", "int4", "int2"], ["int4", "int2"]
COMMON = ["fp32", "fp16", "bf16", "fp8", *SCALED]
# Each special loop, with its formats and with bags that fit it.
SPECIAL_LOOPS = {
    "short_bag_loop": (SCALED, SHORT),
    "single_row_loop": (COMMON, [1] * 40),
    "one_prefetch_loop": (COMMON, MIXED),
    "unweighted_loop": (NARROW, MIXED),
}
STORE_LOOPS = ["plain_stores", "prefetched_stores", "streamed_stores"]


@contextlib.contextmanager
def runs_only(loop, force=True):
    bag.start_probe(loop if force else None)
    try:
        yield
    finally:
        ran = bag.stop_probe()
    assert ran == {loop}


def skip_without_special_loops(isa):
    if isa in ("sse4", "scalar"):
        pytest.skip(f"{isa} has the general loops alone")


def test_every_loop_has_a_test():
    assert {"general_loop", "max_loop", *SPECIAL_LOOPS, *STORE_LOOPS} == set(bag.LOOPS)


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
@pytest.mark.parametrize(("loop", "mode"), [("general_loop", "mean"), ("max_loop", "max")])
def test_the_loops_that_fit_any_bags(isa, rng, fmt, layout, loop, mode):
    table = make_table(rng, fmt, 20, layout)
    ids, offsets = make_bags(rng, 50, [*SHORT, *MIXED])
    with runs_only(loop):
        assert_pooled(pool(ids, table, offsets, mode), table, ids, offsets, mode)


@pytest.mark.parametrize("loop", SPECIAL_LOOPS)
def test_a_special_loop_has_the_bits_of_the_general_one(isa, rng, tuning, loop):
    skip_without_special_loops(isa)
    formats, lengths = SPECIAL_LOOPS[loop]
    tuning(**RESIDENCES["in memory"])
    for fmt in formats:
        for dim in [1, 7, 16, 17, 32, *([] if isa == "neon" else [33, 64])]:
            table = make_table(rng, fmt, dim, rng.choice(["torch", "tbe"]))
            ids, offsets = make_bags(rng, 50, lengths)
            weighted = dim % 2 and loop != "unweighted_loop"
            weights = rng.standard_normal(len(ids), "f4") if weighted else None
            with runs_only("general_loop"):
                expected = pool(ids, table, offsets, "sum", weights, padding_idx=3)
            with runs_only(loop):
                result = pool(ids, table, offsets, "sum", weights, padding_idx=3)
            assert_pooled(result, table, ids, offsets, "sum", weights, 3)
            assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("loop", "fmt", "lengths"),
    [
        ("short_bag_loop", "int8", [2, 3] * 9),
        ("single_row_loop", "fp32", [1] * 9),
        ("one_prefetch_loop", "int8", [40] * 9),
        ("unweighted_loop", "int4", [40] * 9),
    ],
)
def test_each_special_loop_is_chosen_for_its_kind_of_work(isa, rng, tuning, loop, fmt, lengths):
    skip_without_special_loops(isa)
    tuning(prefetch_results=False)
    ids, offsets = make_bags(rng, 50, lengths)
    with runs_only(loop, force=False):
        pool(ids, make_table(rng, fmt, 32), offsets)


@pytest.mark.parametrize("distance", [-1, 97, 2**31 - 1])
def test_a_distance_past_the_walk_is_refused(distance):
    for field in filter(lambda name: name.endswith("distance"), runtime.get_tuning()):
        with pytest.raises(ValueError, match="prefetch distance"):
            runtime.set_tuning(runtime.get_tuning() | {field: distance})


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
@pytest.mark.parametrize(
    "lengths", [[1] * 40, [0, 1, 2, 30, BLOCK_ROWS + 1, 3]], ids=["ones", "mixed"]
)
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


@pytest.mark.parametrize("lengths", [[1] * 40, [0, 1, 2, 30, 3]], ids=["ones", "mixed"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bfloat16_results_are_the_float32_ones_rounded(isa, rng, lengths, mode):
    for dim in [1, 7, 8, 17, 64, 130, 700]:
        table = make_table(rng, "bf16", dim)
        ids, offsets = make_bags(rng, 50, lengths)
        result = pool(ids, table, offsets, mode, dtype="bfloat16")
        expected = pool(ids, table, offsets, mode, dtype="f4").astype(result.dtype)
        assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("fmt", ["fp32", "bf16", "int8", "int4"])
def test_very_wide_rows_give_the_same_bits_from_memory(isa, rng, tuning, fmt):
    table = make_table(rng, fmt, 4100)
    ids, offsets = make_bags(rng, 50, [0, 0, 63, 1, 1, 200, 0, 2])
    tuning(l2_bytes=2**30)
    from_cache = pool(ids, table, offsets, "mean")
    tuning(**RESIDENCES["in memory"])
    assert pool(ids, table, offsets, "mean").tobytes() == from_cache.tobytes()


@pytest.mark.parametrize("fmt", ["int4", "int2"])
def test_no_weights_are_weights_of_one(isa, rng, fmt):
    for dim in [1, 16, 33, 64, 100, 128, 129]:
        table = make_table(rng, fmt, dim)
        ids, offsets = make_bags(rng, 50, [0, 1, 17, 40, BLOCK_ROWS + 1])
        weighted = pool(ids, table, offsets, "sum", np.ones(len(ids), "f4"), padding_idx=3)
        assert pool(ids, table, offsets, "sum", padding_idx=3).tobytes() == weighted.tobytes()


@pytest.mark.parametrize("fmt", ["int8", "int4", "int2"])
@pytest.mark.parametrize("longest", [3, 15, 16, 17, 40])
def test_short_bags_do_not_depend_on_their_neighbours(isa, rng, tuning, fmt, longest):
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
@pytest.mark.parametrize("residence", RESIDENCES)
def test_prefetching_changes_no_result(isa, rng, tuning, fmt, dim, residence):
    table = make_table(rng, fmt, dim)
    lengths = [*[1] * 600, *rng.integers(0, 60, 80), 257, BLOCK_ROWS, 0, 2 * BLOCK_ROWS + 1, 3]
    ids, offsets = make_bags(rng, 50, lengths)

    def results():
        cases = [("sum", "f4"), ("mean", "f2"), ("max", "f4")]
        pooled = [pool(ids, table, offsets, mode, dtype=dtype) for mode, dtype in cases]
        return [result.tobytes() for result in [*pooled, pe.embedding(ids[:1500], table)]]

    expected = results()
    tuning(**RESIDENCES[residence])
    assert results() == expected


@pytest.mark.parametrize(
    ("fmt", "dim", "dtype"),
    [("int4", 48, "f4"), ("int2", 96, "f2"), ("int8", 64, "f4"), ("fp16", 160, "f2")],
)
@pytest.mark.parametrize("loop", STORE_LOOPS)
def test_each_way_to_store_a_sequence(isa, rng, fmt, dim, dtype, loop):
    if loop == "streamed_stores" and isa not in ("avx512", "avx2"):
        pytest.skip(f"{isa} has no streaming stores")
    table = make_table(rng, fmt, dim)
    rows = np.vstack([decode(table).astype(dtype), np.zeros(dim, dtype)])
    ids = rng.integers(-1, 50, 1500)
    with runs_only(loop):
        result = pe.TableBatch([table], pooling="none", dtype=dtype)(ids, [0, len(ids)])
    np.testing.assert_array_equal(result, rows[ids])
