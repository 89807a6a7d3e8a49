import numpy as np
import pytest
from helpers import spread
from numpy.testing import assert_array_equal
from reference import BF16, offsets_of

import pyembed as pe


@pytest.mark.parametrize(("given", "result"), [("i4", "i4"), ("i8", "i8"), ("u1", "i8")])
@pytest.mark.parametrize("count", [0, 3, 4, 7, 8, 2001])
def test_lengths_to_offsets(isa, rng, given, result, count):
    lengths = rng.integers(0, 200, count).astype(given)
    for offsets in map(pe.lengths_to_offsets, [lengths, spread(lengths)]):
        assert offsets.dtype == result
        assert_array_equal(offsets, offsets_of(lengths))


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_a_bad_length_is_found_anywhere(isa, dtype):
    largest = np.iinfo(dtype).max
    for at in range(14):
        for bad, message in [
            ([-1], "= -1"),
            ([largest], "overflows"),
            ([largest] * 4, "overflows"),
        ]:
            with pytest.raises(ValueError, match=message):
                pe.lengths_to_offsets(np.insert(np.full(13, 3, dtype), at, bad))


def test_offsets_never_wrap(isa):
    lengths = np.full(2, 2**30, np.int32)
    assert pe.lengths_to_offsets(lengths, dtype="int64")[-1] == 2**31
    with pytest.raises(ValueError, match="2147483648, which overflows int32"):
        pe.lengths_to_offsets(lengths)
    with pytest.raises(ValueError, match="overflows int64"):
        pe.lengths_to_offsets([2**62] * 4)


def test_permute_features(isa, rng):
    for _ in range(30):
        lengths = rng.integers(0, 5, (rng.integers(1, 5), rng.integers(0, 6)))
        values = rng.integers(0, 99, lengths.sum())
        order = rng.integers(0, len(lengths), rng.integers(0, 7))
        features = np.split(values, offsets_of(lengths.sum(1))[1:-1])
        expected = np.concatenate([values[:0], *(features[f] for f in order)])
        new_lengths, new_values, weights = pe.permute_features(order, lengths, values, values / 2)
        assert_array_equal(new_lengths, lengths[order])
        assert_array_equal(new_values, expected)
        assert_array_equal(weights, expected / 2)


@pytest.mark.parametrize("dtype", ["i1", BF16, "f4", ">i8", "c16"], ids=str)
@pytest.mark.parametrize("item_shape", [(), (3,), (2, 150)])
def test_padding_and_back(isa, rng, dtype, item_shape):
    offsets = offsets_of(rng.integers(0, 12, 200))
    values = rng.integers(0, 99, (offsets[-1], *item_shape)).astype(dtype)
    expected = np.full((200, 11, *item_shape), -1, dtype)
    for row, segment in zip(expected, np.split(values, offsets[1:-1]), strict=True):
        row[: len(segment)] = segment
    padded = pe.jagged_to_padded(values, offsets, padding_value=-1)
    assert_array_equal(padded, expected)
    assert_array_equal(pe.jagged_to_padded(values, offsets, 4, -1), expected[:, :4])
    assert_array_equal(pe.padded_to_jagged(padded, offsets), values)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pe.lengths_to_offsets([1, -1]), ValueError, r"lengths\[1\] = -1"),
        (lambda: pe.lengths_to_offsets([1], dtype="f4"), TypeError, "int32 or int64"),
        (lambda: pe.permute_features([2], [[1], [0]], [5]), IndexError, r"permute\[0\] = 2"),
        (lambda: pe.permute_features([0], [[2]], [5]), ValueError, "values has 1"),
        (lambda: pe.jagged_to_padded([1, 2], [0, 3, 2], 2), ValueError, r"offsets\[2\] = 2"),
        (lambda: pe.jagged_to_padded([1, 2], [0, 1], 2), ValueError, "leaves out"),
        (lambda: pe.jagged_to_padded([1], [0, 1], -1), ValueError, "max_length"),
        (lambda: pe.jagged_to_padded([1], [0, 1], 2**60), ValueError, "more than this machine"),
        (lambda: pe.jagged_to_padded([1], [0, 1], 2, 0.5), ValueError, "padding_value"),
        (lambda: pe.jagged_to_padded(np.uint8([1]), [0, 1], 2, -1), ValueError, "padding_value"),
        (lambda: pe.jagged_to_padded(["a"], [0, 1]), TypeError, "values must hold numbers"),
        (lambda: pe.padded_to_jagged([[1], [2]], [0, 2, 2]), ValueError, "2 items from row 0"),
        (lambda: pe.padded_to_jagged([[1], [2]], [0, 1]), ValueError, "2 rows need"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
