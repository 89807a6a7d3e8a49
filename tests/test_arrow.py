import numpy as np
import pyarrow as pa
import pytest
from helpers import W

import pyembed as pe

BAGS = [[3], [0, 1], None, [], [2, 2]]
SUMS = [1000, 11, 0, 0, 200]


def sums(column, **options):
    return pe.embedding_bag(column, W, mode="sum", **options)[:, 0].tolist()


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view])
@pytest.mark.parametrize("item", [pa.int32(), pa.int64(), pa.uint8()], ids=str)
def test_whole_sliced_and_chunked(kind, item):
    column = pa.array(BAGS, kind(item))
    assert sums(column) == SUMS
    assert sums(column[1:4]) == SUMS[1:4]
    assert sums(pa.chunked_array([column[3:], column[:0], column[:3]])) == SUMS[3:] + SUMS[:3]
    assert sums(pa.chunked_array([], column.type)) == []


def test_values_behind_a_null_list_are_ignored():
    column = pa.ListArray.from_arrays([0, 1, 2, 3], [1, 99, 2], mask=pa.array([False, True, False]))
    assert sums(column) == [10, 0, 100]
    assert sums(pa.array([[0, 1], None], pa.list_(pa.int32(), 2))) == [11, 0]
    assert sums(pa.array([[], []])) == [0, 0]


def test_weights_as_lists_or_flat():
    column, weights = pa.array(BAGS), pa.array([[1], [2, 3], [], None, [0.5, 1]])
    assert sums(column, per_sample_weights=weights) == [1000, 32, 0, 0, 150]
    assert sums(column, per_sample_weights=np.ones(5)) == SUMS


@pytest.mark.parametrize(
    ("column", "options", "error", "message"),
    [
        ([[0], [], [1, None]], {}, ValueError, r"input\[2\] holds a null"),
        ([[0.5]], {}, TypeError, "input must hold integers"),
        ([[0, 1], [], [2, 4]], {}, IndexError, r"input\[2\]\[1\] = 4 .* 4 rows"),
        ([[0]], {"offsets": [0]}, ValueError, "offsets must be None"),
        (
            [[0], [1]],
            {"per_sample_weights": pa.array([[1.0, 2.0], []])},
            ValueError,
            r"input\[0\] differ",
        ),
        ([[0], [1]], {"per_sample_weights": pa.array([[1.0]])}, ValueError, "1 lists"),
        ([[0]], {"per_sample_weights": pa.array([None], pa.float32())}, ValueError, "null"),
    ],
)
def test_bad_columns(column, options, error, message):
    with pytest.raises(error, match=message):
        sums(pa.array(column), **options)
