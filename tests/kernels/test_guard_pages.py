"""Every kernel, with each array against a guard page. One byte too far ends the process."""

import numpy as np
import pytest
import reference
from guard import Guarded
from helpers import BLOCK_ROWS, make_bags, make_table, pool
from numpy.testing import assert_array_equal
from reference import BF16, KINDS, offsets_of

import pyembed as pe
from pyembed._kernels.quantize import encode
from pyembed._table.formats import row_format

TWO_TILES = {"avx512": 640, "avx2": 256, "sse4": 96, "neon": 160, "scalar": 96}
ROOMS = [Guarded(2 << 20) for _ in range(6)]
RESULT_DTYPES = [np.dtype("f4"), np.dtype("f2"), np.dtype("f4"), BF16, np.dtype("f4")]


def guarded(*arrays):
    """The arrays at the start of their rooms, and then at the end."""
    for at_end in (False, True):
        yield [room.place(array, at_end) for room, array in zip(ROOMS, arrays, strict=False)]


def dirty(shape, dtype):
    return np.full(shape, 77, dtype)


@pytest.mark.parametrize(("fmt", "layout"), [*KINDS, ("fp8-e5", "torch"), ("fp64", "torch")])
def test_lookups(isa, rng, fmt, layout):
    ids, offsets = np.array([2, 0, 1, 2, 0, 0, 2, 1, 2]), np.array([0, 1, 1, 9])
    weights = rng.standard_normal(9, "f4")
    name = fmt.removesuffix("-e5")
    options = {"exponent_bits": 5, "exponent_bias": 24} if fmt == "fp8-e5" else {}

    def wrap(rows, dim):
        return (
            rows
            if fmt == "fp64"
            else pe.Table.from_packed(rows, name, dim=dim, layout=layout, **options)
        )

    for dim in range(1, TWO_TILES[isa] + 6):
        stored = rng.standard_normal((3, dim))
        if fmt != "fp64":
            stored = make_table(rng, name, dim, layout, rows=3).packed
        dtype, index = RESULT_DTYPES[dim % 5], ["i4", "i8"][dim // 5 % 2]
        clean = wrap(stored, dim)
        sums, maxima = (
            pool(ids, clean, offsets, "sum", weights, dtype=dtype),
            pool(ids, clean, offsets, "max", dtype=dtype),
        )
        reference.assert_pooled(sums, clean, ids, offsets, "sum", weights)
        reference.assert_pooled(maxima, clean, ids, offsets, "max")
        rows = reference.decode(clean).astype("f4")[ids]
        singles = pool(ids, clean, np.arange(10), dtype="f4")
        arrays = (
            stored,
            ids.astype(index),
            offsets.astype(index),
            weights,
            dirty((3, dim), dtype),
            dirty((9, dim), "f4"),
        )
        for packed, i, o, w, out, sequence in guarded(*arrays):
            table = wrap(packed, dim)
            assert pool(i, table, o, "sum", w, out=out).tobytes() == sums.tobytes()
            assert pool(i, table, o, "max", out=out).tobytes() == maxima.tobytes()
            assert pe.embedding(i, table, out=sequence).tobytes() == rows.tobytes()
            assert pool(i, table, np.arange(10), out=sequence).tobytes() == singles.tobytes()


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
def test_bags_that_fold_prefetch_and_span_blocks(isa, rng, tuning, fmt, layout):
    tuning(l2_bytes=0, warm_bytes=0, l3_bytes=0)
    ids, offsets = make_bags(rng, 3, [9, 17, 0, 97, BLOCK_ROWS, 2 * BLOCK_ROWS + 1, 33])
    weights = rng.standard_normal(len(ids), "f4")
    for dim, mode in [(3, "sum"), (37, "max"), (64, "sum"), (TWO_TILES[isa] + 3, "mean")]:
        clean = make_table(rng, fmt, dim, layout, rows=3)
        weighted = mode != "max" and dim % 2
        expected = pool(ids, clean, offsets, mode, weights if weighted else None)
        reference.assert_pooled(expected, clean, ids, offsets, mode, weights if weighted else None)
        arrays = clean.packed, ids, offsets, weights, dirty(expected.shape, "f4")
        for packed, i, o, w, out in guarded(*arrays):
            table = pe.Table.from_packed(packed, fmt, dim=dim, layout=layout)
            result = pool(i, table, o, mode, w if weighted else None, out=out)
            assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("index", ["i4", "i8"])
def test_ids_offsets_and_remappings_of_every_length(isa, rng, index):
    table = np.arange(1, 4, dtype="f2")[:, None]
    for count in [*range(1, 40), 127, 128, 129, 300, 2100]:
        ids = rng.integers(0, 3, count).astype(index)
        arrays = (
            ids,
            np.arange(count + 1, dtype=index),
            np.arange(3, dtype=index),
            dirty((count, 1), "f2"),
        )
        for i, offsets, mapping, out in guarded(*arrays):
            for remapping in None, mapping:
                for pooling in "sum", "none":
                    lookup = pe.TableBatch(
                        [table], pooling=pooling, dtype="f2", index_remapping=[remapping]
                    )
                    assert_array_equal(lookup(i, offsets, out=out), table[ids])


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
def test_quantisers(isa, rng, fmt, layout):
    kind = row_format(fmt, layout, 4, 7)
    for dim in range(1, 135):
        matrix = rng.standard_normal((2, dim)).astype(["f4", "f2", BF16][dim % 3])
        expected = reference.encode(matrix, fmt, layout)
        for source, target in guarded(matrix, dirty(expected.shape, "u1")):
            assert encode(source, kind.describe(target, dim), "mse") is None
            assert encode(source, kind.describe(target, dim), "minmax") is None
            assert_array_equal(target, expected)


@pytest.mark.parametrize("index", ["i4", "i8"])
@pytest.mark.parametrize("shared", [False, True])
def test_reordering_and_padding(isa, rng, index, shared):
    for size in range(1, 300):
        count = size % 41 + 1
        lengths = np.full(1, size) if shared else rng.multinomial(size, [1 / count] * count)
        values = rng.integers(0, 256, size, np.uint8)
        moved_lengths, moved = reference.reorder(lengths, values, [count], [shared])
        borders = (offsets_of(x).astype(index) for x in (lengths, moved_lengths, [count]))
        padded = dirty((len(lengths), lengths.max() + size % 2), "u1")
        for source, target, requests, v, out, wide in guarded(*borders, values, moved * 0, padded):
            pe.reorder_batched_ad_indices(source, v, target, requests, count, shared, out=out)
            assert_array_equal(out, moved)
            pe.jagged_to_padded(v, source, wide.shape[1], out=wide)
            assert_array_equal(pe.padded_to_jagged(wide, source, out=v), values)
        for given, out in guarded(lengths.astype(index), dirty(len(lengths) + 1, index)):
            assert_array_equal(pe.lengths_to_offsets(given, out=out), offsets_of(lengths))
            moved = pe.reorder_batched_ad_lengths(given, np.array([0, count]), count, shared)
            assert_array_equal(moved, moved_lengths)


@pytest.mark.parametrize("index", ["i4", "i8"])
@pytest.mark.parametrize("longest", [400, 6000])
def test_copies_into_results_too_large_for_the_cache(isa, rng, tuning, index, longest):
    lengths = rng.integers(0, longest, 6 * (220_000 // longest))
    lengths[-1] = longest
    values = rng.integers(0, 256, lengths.sum(), np.uint8)
    moved_lengths, moved = reference.reorder(lengths, values, [1, 2], [False] * (len(lengths) // 3))
    borders = (offsets_of(x).astype(index) for x in (lengths, moved_lengths, [1, 2]))
    padded = np.full((len(lengths), longest), 9, np.uint8)
    padded[np.arange(longest) < lengths[:, None]] = values
    for source, target, requests, v, out, wide in guarded(*borders, values, moved * 0, padded * 0):
        pe.reorder_batched_ad_indices(source, v, target, requests, out=out)
        assert_array_equal(out, moved)
        assert_array_equal(pe.jagged_to_padded(v, source, longest, 9, out=wide), padded)
        assert_array_equal(pe.padded_to_jagged(wide, source, out=out), values)


@pytest.mark.parametrize("dim", [129, 161, 1111])
def test_sequences_too_large_for_the_cache(isa, rng, tuning, dim):
    table = rng.standard_normal((300_000 // dim, dim)).astype("f2")
    order = np.arange(len(table))
    for ids in order, order[::-1]:
        for rows, given, out in guarded(table, ids, table * 0):
            assert_array_equal(pe.embedding(given, rows, out=out), table[ids])


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_reordering_short_runs(isa, rng, shared, count):
    for features in range(1, 30):
        lengths = rng.integers(0, 12, 2 * features * (1 if shared else count))
        values = rng.integers(0, 99, lengths.sum(), "i4")
        moved_lengths, moved = reference.reorder(lengths, values, [count] * 2, [shared] * features)
        borders = (offsets_of(x).astype("i4") for x in (lengths, moved_lengths, [count] * 2))
        for source, target, requests, v, out in guarded(*borders, values, moved * 0):
            pe.reorder_batched_ad_indices(source, v, target, requests, None, shared, out=out)
            assert_array_equal(out, moved)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "c16"])
def test_gather(isa, rng, dtype):
    for width in [*range(1, 70), 257, 300]:
        source = rng.integers(0, 99, (17, width)).astype(dtype)
        for dim, size in enumerate(source.shape):
            index = rng.choice([0, size - 1], source.shape).astype(["i4", "i8"][width % 2])
            chosen = np.arange(size)[::-1]
            for s, i, c, out in guarded(source, index, chosen, source * 0):
                assert_array_equal(
                    pe.gather(s, dim, i, out=out), reference.gather(source, dim, index)
                )
                assert_array_equal(pe.index_select(s, dim, c, out=out), source.take(chosen, dim))
