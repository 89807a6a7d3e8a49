import tracemalloc

import numpy as np
import pytest
import reference
from helpers import (
    BLOCK_ROWS,
    W,
    byte_swapped,
    make_bags,
    make_table,
    pool,
    read_only,
    spread,
    unaligned,
)
from reference import BF16, FORMATS, KINDS, assert_pooled

import pyembed as pe

MODES = ["sum", "mean", "max"]


def first_column(ids, offsets=None, table=W, mode="sum", **options):
    return pe.embedding_bag(ids, table, offsets, mode=mode, **options)[:, 0].tolist()


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
def test_random_lookups_match_the_oracle(isa, rng, fmt, layout):
    for _ in range(25):
        table = make_table(rng, fmt, int(rng.choice([5, 40, 400]) * rng.random()) + 1, layout)
        ids, offsets = make_bags(
            rng, 50, rng.integers(0, rng.choice([3, 45]), 9), rng.choice(["i4", "i8"])
        )
        mode, padding = rng.choice(MODES), rng.choice([None, 3])
        weights = (
            rng.standard_normal(len(ids), "f4") if mode != "max" and rng.random() < 0.5 else None
        )
        dtype = [None, "f2", BF16][rng.integers(3)]
        result = pool(ids, table, offsets, mode, weights, padding_idx=padding, dtype=dtype)
        assert result.dtype == (dtype or np.float32)
        assert_pooled(result, table, ids, offsets, mode, weights, padding)


@pytest.mark.parametrize("dtype", ["f4", "f2", BF16, "f8"], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_arrays_keep_their_dtype(isa, rng, dtype, mode):
    table = rng.standard_normal((30, 333)).astype(dtype)
    ids, offsets = make_bags(rng, 30, [3, 0, 1, 2 * BLOCK_ROWS + 90, 20])
    weights = None if mode == "max" else rng.standard_normal(len(ids)).astype(dtype)
    result = pool(ids, table, offsets, mode, weights, padding_idx=-1)
    assert result.dtype == dtype
    assert_pooled(result, table, ids, offsets, mode, weights, 29)


@pytest.mark.parametrize("fmt", ["fp32", "int4"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dim", [3, 64, 11001])
def test_long_bags_among_many_short_ones(isa, rng, fmt, mode, dim):
    table = make_table(rng, fmt, dim, rows=9)
    ids, offsets = make_bags(
        rng,
        9,
        [
            BLOCK_ROWS,
            BLOCK_ROWS + 1,
            0,
            2 * BLOCK_ROWS + 99,
            *rng.integers(0, 3, 1500 if dim < 99 else 3),
        ],
    )
    ids[2 * BLOCK_ROWS + 1 : 3 * BLOCK_ROWS + 30] = 2  # a whole block of padding
    result = pool(ids, table, offsets, mode, padding_idx=2)
    assert_pooled(result, table, ids, offsets, mode, padding=2)


@pytest.mark.parametrize("fmt", ["int8", "int4", "int2"])
@pytest.mark.parametrize("length", [40, 20000])
def test_biases_do_not_cancel_badly(isa, rng, fmt, length):
    table = make_table(rng, fmt, 64, rows=1000)
    ids, offsets = make_bags(rng, 1000, [length] * 4)
    weights = rng.random(len(ids), "f4")
    exact = reference.pool(reference.decode(table), ids, offsets, "sum", weights)
    error = np.linalg.norm(pool(ids, table, offsets, "sum", weights) - exact)
    assert error < 1.5e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", ["f2", BF16], ids=str)
@pytest.mark.parametrize("source", ["f4", "f8"])
def test_results_are_rounded_once_with_ties_to_even(isa, dtype, source):
    codes = np.arange(0x7C00 if dtype == "f2" else 0x7F00, dtype=np.uint16)
    grid = codes.view(dtype).astype(np.float64)
    ties = ((grid[:-1] + grid[1:]) / 2).astype(source)
    table = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    result = pe.embedding_bag([[0], [1], [2]], table, dtype=dtype).view(np.uint16)
    np.testing.assert_array_equal(result, [codes[:-1], codes[:-1] + codes[:-1] % 2, codes[1:]])


@pytest.mark.parametrize("dtype", ["f2", BF16], ids=str)
def test_every_half_precision_value_survives(isa, dtype):
    table = np.arange(65536, dtype=np.uint16).view(dtype)[None]
    expected = table.astype("f4")
    np.testing.assert_array_equal(pe.embedding_bag([[0]], table, dtype="f4"), expected)
    np.testing.assert_array_equal(pe.embedding_bag([[0]], table).astype("f4"), expected)


def test_overflow_in_the_result_gives_infinity(isa):
    assert first_column([[3] * 100], dtype="f2") == [np.inf]


def test_half_precision_sums_do_not_overflow(isa):
    assert first_column([[3] * 100], table=W.astype("f2"), mode="mean") == [1000]


@pytest.mark.parametrize("fmt", ["int8", "int4", "int2"])
def test_modes_on_packed_rows(isa, fmt):
    table = pe.quantize(W, fmt)
    assert [first_column([[1, 2]], table=table, mode=m) for m in MODES] == [[110], [55], [100]]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    "ids", [[0, 1], [1, 0], [0] + [1] * BLOCK_ROWS, [1] * BLOCK_ROWS + [0]], ids=len
)
def test_max_keeps_nan(isa, dtype, ids):
    table = np.array([[np.nan] * 20, [5] * 20], dtype)
    assert np.isnan(pe.embedding_bag([ids], table, mode="max")).all()


def test_max_of_negative_infinity_is_not_an_empty_bag(isa):
    assert first_column([0], [0, 1], np.full((1, 4), -np.inf, "f4"), "max") == [-np.inf, 0]


@pytest.mark.parametrize("mode", MODES)
def test_nothing_to_do(isa, mode):
    assert pe.embedding_bag([], W, [], mode=mode).shape == (0, 8)
    assert first_column([1], [0, 0, 1], mode=mode) == [0, 10, 0]
    assert first_column(np.empty((2, 0), int), mode=mode) == [0, 0]
    assert first_column([], [0], W[:0], mode) == [0]
    assert pe.embedding_bag([[1]], W[:, :0], mode=mode).shape == (1, 0)


def test_defaults_are_torchs():
    assert pe.embedding_bag([0, 1, 2], W, [0, 2])[:, 0].tolist() == [5.5, 100]


@pytest.mark.parametrize("last", [False, True])
def test_fixed_size_bags(last):
    assert first_column([[0, 1], [2, 3]], include_last_offset=last) == [11, 1100]


def test_padding_is_not_counted(isa):
    assert first_column([0, 1, 3, 3, 3], [0, 3], mode="mean", padding_idx=3) == [5.5, 0]
    assert first_column([[0, 3]], padding_idx=-1, per_sample_weights=[[2, np.nan]]) == [2]


def test_weighted_mean_divides_by_the_count():
    assert first_column([[0, 1]], mode="mean", per_sample_weights=[[0.5, 2]]) == [10.25]


@pytest.mark.parametrize("change", [unaligned, spread, read_only, byte_swapped, np.ndarray.tolist])
def test_arguments_as_users_have_them(isa, rng, change):
    table = make_table(rng, "int4", 40)
    ids, offsets = make_bags(rng, 50, rng.integers(0, 9, 300))
    weights = rng.random(len(ids), "f4")
    result = pool(change(ids), table, change(offsets), "sum", change(weights))
    np.testing.assert_array_equal(result, pool(ids, table, offsets, "sum", weights))


@pytest.mark.parametrize("dtype", [*np.typecodes["AllInteger"], "O"])
def test_any_integer_type(dtype):
    assert first_column(np.array([0, 1, 3], dtype), np.array([0, 2], dtype)) == [11, 1000]


def test_strided_matrices_of_indices_and_weights(isa, rng):
    ids, weights = rng.integers(0, 4, (300, 9))[:, 2:7], rng.random((5, 300), "f4").T
    np.testing.assert_array_equal(
        pe.embedding_bag(ids, W, mode="mean", per_sample_weights=weights),
        pe.embedding_bag(ids.copy(), W, mode="mean", per_sample_weights=weights.copy()),
    )


@pytest.mark.parametrize("change", [unaligned, spread, read_only, lambda t: t[:, 3:40]])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_tables_are_read_in_place(isa, rng, change, dtype):
    table = change(rng.standard_normal((5000, 64)).astype(dtype))
    ids, offsets = make_bags(rng, 5000, [4, 7])
    tracemalloc.start()
    result = pool(ids, table, offsets)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20000
    assert_pooled(result, table, ids, offsets, "sum")


def test_indices_are_read_in_place():
    ids, offsets = np.zeros(2_000_000, np.int32)[::2], np.array([0, 500])
    tracemalloc.start()
    assert first_column(ids, offsets) == [500, 999_500]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20000


def test_memory_mapped_table(tmp_path):
    np.save(tmp_path / "w.npy", W)
    assert first_column([[1, 2]], table=np.load(tmp_path / "w.npy", mmap_mode="r")) == [110]


@pytest.mark.parametrize(
    "out",
    [np.ones((2, 8), "f4"), np.ones((2, 20), "f2")[:, 4:12], np.ones((8, 2), BF16).T],
    ids=["plain", "columns", "transposed"],
)
def test_out(isa, out):
    assert pe.embedding_bag([0, 1], W, [0, 2], mode="sum", out=out) is out
    assert out.astype("f4").tolist() == [[11] * 8, [0] * 8]


def test_large_results_that_are_still_in_use_are_not_recycled():
    ids = np.zeros((40_000, 1), int)
    kept = [pe.embedding_bag(ids + row, W)[5:, 0] for row in range(4)]
    assert [set(view.tolist()) for view in kept] == [{1}, {10}, {100}, {1000}]


def test_out_may_not_overlap_an_input_that_is_converted_first():
    ids = np.zeros((1, 8), ">i4")
    with pytest.raises(ValueError, match="out shares memory"):
        pe.embedding_bag(ids, W, out=ids.view("f4"))


def test_out_may_interleave_with_the_table():
    both = np.hstack([W, W])
    pe.embedding_bag([[3], [2], [1], [0]], both[:, :8], out=both[:, 8:])
    np.testing.assert_array_equal(both, np.hstack([W, W[::-1]]))


LAST = {"include_last_offset": True}
SAME_ROW = np.lib.stride_tricks.as_strided(np.empty(8, "f4"), (2, 8), (0, 4))


@pytest.mark.parametrize(
    ("ids", "offsets", "options", "error", "message"),
    [
        ([0, 1, 2], [0, 2, 1], {}, ValueError, r"offsets\[2\] = 1 is below offsets\[1\] = 2"),
        ([], [0, 5, 0], {}, ValueError, r"offsets\[2\] = 0"),
        ([0], [0, 5], {}, ValueError, r"offsets\[1\] = 5 is past"),
        ([1, 2], [], {}, ValueError, "in no bag"),
        ([1, 2], [1], {}, ValueError, r"offsets\[0\] = 1"),
        ([0, 1, 2, 3], [0, 1, 3], LAST, ValueError, "leaves out"),
        ([0, 1, 2], [2, 1], {}, ValueError, "look like lengths"),
        ([0], [0], LAST, ValueError, "leaves out"),
        ([], [], LAST, ValueError, "at least one"),
        ([0], None, {}, ValueError, "offsets is required"),
        ([[0]], [0], {}, ValueError, "offsets must be None"),
        ([[[0]]], None, {}, ValueError, "input must have 1 or 2 dimensions"),
        ([0, 4], [0], {}, IndexError, r"input\[1\] = 4 .* 4 rows"),
        ([[0, -1]], None, {}, IndexError, r"input\[0, 1\] = -1"),
        ([2**32 + 1], [0], {}, IndexError, "4294967297"),
        ([1, 2**64 - 1], [0], {}, IndexError, "18446744073709551615"),
        ([2**70], [0], {}, IndexError, "input"),
        ([0.0], [0], {}, TypeError, "input must hold integers"),
        (np.array([True]), [0], {}, TypeError, "input must hold integers"),
        (np.ma.masked_equal([0, 1], 1), [0], {}, ValueError, "input has masked"),
        ([0, 1, 2], [0], {"per_sample_weights": [1]}, ValueError, "one weight for each index"),
        ([0], [0], {"per_sample_weights": [1j]}, TypeError, "per_sample_weights"),
        ([0], [0], {"per_sample_weights": [1], "mode": "max"}, ValueError, "not 'max'"),
        ([0], [0], {"mode": "avg"}, ValueError, "mode must be one of"),
        ([0], [0], {"padding_idx": 4}, ValueError, "padding_idx=4"),
        ([0], [0], {"padding_idx": 1.0}, TypeError, "padding_idx"),
        ([0], [0], {"dtype": "int8"}, TypeError, "dtype must be"),
        ([0], [0], {"dtype": "f8"}, TypeError, "float64 table"),
        ([0], [0], {"out": np.empty((1, 7), "f4")}, ValueError, "out has shape"),
        ([0], [0], {"out": np.empty((1, 8), "f4"), "dtype": "f2"}, TypeError, "out has dtype"),
        ([0], [0], {"out": read_only(W[:1])}, ValueError, "out is read-only"),
        ([0], [0], {"out": W[:1]}, ValueError, "out shares memory"),
        ([0], [0, 1], {"out": SAME_ROW}, ValueError, "out overlaps itself"),
        ([0], [0], {"out": [[0.0] * 8]}, TypeError, "out must be an array"),
    ],
)
def test_bad_input_is_named(isa, ids, offsets, options, error, message):
    with pytest.raises(error, match=message):
        pe.embedding_bag(ids, W, offsets, **options)


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        (np.asfortranarray(W), ValueError, "ascontiguousarray"),
        (byte_swapped(W), ValueError, "byte order"),
        (W.view(np.uint8), TypeError, "from_packed"),
        (W.astype("c8"), TypeError, "weight has dtype"),
        (W[0], ValueError, "weight must have 2 dimensions"),
    ],
)
def test_unreadable_tables_say_what_to_do(table, error, message):
    with pytest.raises(error, match=message):
        pe.embedding_bag([[0]], table)


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
def test_embedding_decodes_exactly(isa, rng, fmt, layout):
    for dim in [1, 7, 32, 77, 260]:
        table = make_table(rng, fmt, dim, layout)
        ids = rng.integers(0, 50, 600)
        expected = reference.decode(table).astype("f4")[ids]
        for dtype in ["f4", "f2", BF16]:
            assert (
                pe.embedding(ids, table, dtype=dtype).tobytes() == expected.astype(dtype).tobytes()
            )


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3), (2, 0, 3), (2, 3, 4)])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", BF16], ids=str)
def test_embedding_keeps_the_shape_of_its_input(rng, shape, dtype):
    ids, table = rng.integers(0, 4, shape).T, W.astype(dtype)
    result = pe.embedding(ids, table)
    assert (result.dtype, result.shape) == (dtype, (*ids.shape, 8))
    assert result.tobytes() == table[ids].tobytes()


def test_embedding_refuses_negative_indices(isa):
    with pytest.raises(IndexError, match=r"input\[1, 0\] = -1"):
        pe.embedding([[0], [-1]], W)


@pytest.mark.parametrize("fmt", FORMATS)
def test_thread_count_does_not_change_a_bit(isa, rng, fmt):
    table = make_table(rng, fmt, 100)
    ids, offsets = make_bags(rng, 50, np.minimum(rng.zipf(1.5, 3000), 2000) - 1)
    weights = rng.random(len(ids), "f4")
    results = set()
    for threads in [1, 2, 7]:
        pe.set_num_threads(threads)
        results.add(pool(ids, table, offsets, "mean", weights).tobytes())
    assert len(results) == 1


def test_threads_find_any_bad_offset_or_index(rng):
    pe.set_num_threads(4)
    ids, offsets = make_bags(rng, 4, rng.integers(1, 40, 5000))
    for at in rng.integers(1, 5000, 30):
        broken = offsets.copy()
        broken[at] = rng.choice([-1, offsets[at - 1] - 1, offsets[at + 1] + 1, 2**62])
        with pytest.raises(ValueError, match="offsets"):
            pool(ids, W, broken)
        with pytest.raises(IndexError, match=rf"input\[{offsets[at]}\]"):
            pool(np.where(np.arange(len(ids)) == offsets[at], 4, ids), W, offsets)
