import itertools
import sys

import numpy as np
import pyarrow as pa
import pytest
from helpers import W
from hypothesis import given, settings
from hypothesis import strategies as st

import pyembed as pe
from pyembed._inputs.bags import read_bags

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
        ([[[0]]], {}, ValueError, r"input\[0\]\[0\] is a list: it is nested too deep"),
        ([[], ["a"]], {}, TypeError, r"not str, which is at input\[1\]\[0\]"),
        ([[b"a"]], {}, TypeError, "not binary"),
        ([{"a": 1}], {}, TypeError, "input is a table or a struct"),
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


class Exported:
    """Offers the C interfaces and nothing else, as an unknown library would."""

    def __init__(self, data):
        self.data = data

    def __arrow_c_stream__(self, requested_schema=None):
        return pa.chunked_array(self.data).__arrow_c_stream__()


def test_any_exporter_works_for_any_argument():
    ids, offsets, weights = (Exported([each]) for each in ([0, 1, 2], [0, 2], [1.0, 2, 3]))
    assert sums(ids, offsets=offsets, per_sample_weights=weights) == [21, 300]
    assert sums(Exported([BAGS[:2], BAGS[2:]])) == SUMS
    assert pe.embedding(Exported([[[0, 1], [2, 3]]]), W)[..., 0].tolist() == [[1, 10], [100, 1000]]


def test_pyarrow_is_not_called(monkeypatch):
    capsules = pa.array(BAGS).__arrow_c_array__()
    column = type("Column", (), {"__arrow_c_array__": lambda self: capsules})()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert sums(column) == SUMS
    with pytest.raises(ValueError, match="has been consumed"):
        sums(column)


def test_it_is_read_in_place_and_released():
    before = pa.total_allocated_bytes()
    column = pa.array([[1, 2], [3]] * 1000)[1:]
    bags = read_bags(column)
    assert np.shares_memory(bags.indices, column.values.to_numpy())
    del column
    assert pa.total_allocated_bytes() > before and bags.indices[:3].tolist() == [3, 1, 2]
    del bags
    assert pa.total_allocated_bytes() == before


def test_views_may_overlap_and_dictionaries_may_hold_lists_or_ids():
    assert sums(pa.LargeListViewArray.from_arrays([2, 0, 1], [2, 3, 0], [0, 1, 2, 3])) == [
        1100,
        111,
        0,
    ]
    coded = pa.DictionaryArray.from_arrays(pa.array([1, None, 0], pa.int8()), [[3], [0, 1]])
    assert sums(coded) == [11, 0, 1000]
    ids = pa.DictionaryArray.from_arrays([2, 0, 2], [3, None, 1])
    assert sums(pa.ListArray.from_arrays([0, 2, 3], ids)) == [1010, 10]


NULL_WEIGHTS = [
    pa.array([1, None]),
    pa.chunked_array([[1.0], [None]], pa.float32()),
    pa.array([1.0, None]).dictionary_encode(),
    pa.array([1.0, None]).dictionary_encode(null_encoding="encode"),
    Exported([[1.0, None]]),
    np.ma.array([1.0, 2], mask=[0, 1]),
    [1, None],
]


@pytest.mark.parametrize("weights", NULL_WEIGHTS)
@pytest.mark.parametrize(
    "call",
    [
        lambda weights: pe.embedding_bag([0, 1], W, [0], per_sample_weights=weights),
        lambda weights: pe.embedding_bag([[0]], W[:2], row_weights=weights),
        lambda weights: pe.TableBatch([W])([0, 1], [0, 2], weights),
        lambda weights: pe.TableBatch([W]).for_requests([2], [0, 1], [1], weights),
        lambda weights: pe.reorder_requests([2], [0, 1], [1], weights),
        lambda weights: pe.permute_features([0], [[2]], [0, 1], weights),
    ],
)
def test_null_weights_are_refused_by_position(call, weights):
    with pytest.raises(ValueError, match=r"the first at \w*weights\[1\]"):
        call(weights)


def test_nan_is_no_null():
    assert np.isnan(sums([[0]], per_sample_weights=pa.array([[np.nan]]))).all()


def damaged(column, offsets):
    """pyarrow checks offsets when it makes an array, so they change afterwards."""
    memory = np.int32([0] * len(offsets))
    buffers = [None, pa.py_buffer(memory), *column.buffers()[2:][: column.type == pa.string()]]
    children = [column.values] if pa.types.is_list(column.type) else None
    array = pa.Array.from_buffers(column.type, len(offsets) - 1, buffers, children=children)
    memory[:] = offsets
    return array


@pytest.mark.parametrize("offsets", [[0, 9, 3], [0, -1, 3], [-5, 1, 3], [2, 1, 0]])
@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: pa.chunked_array([array] * 2)])
def test_damaged_offsets_are_refused(offsets, wrap):
    bags = wrap(damaged(pa.array([[0, 1], [2]]), offsets))
    for options in {}, {"lengths": [0] * len(bags)}:
        with pytest.raises(ValueError, match="offsets"):
            sums(bags, **options)
    with pytest.raises(ValueError, match="damaged"):
        pe.Vocabulary(["a"]).rows(wrap(damaged(pa.array(["ab", "c"]), offsets)))


@pytest.mark.parametrize("size", [1, 1000])
def test_chunks_with_dictionaries_of_their_own(size):
    chunks = [pa.array([key] * size).dictionary_encode() for key in ("b", "a", "b")]
    rows = pe.Vocabulary(["a", "b"]).rows(pa.chunked_array(chunks))
    assert rows.tolist() == [1] * size + [0] * size + [1] * size


def test_a_stream_that_fails_says_why():
    def batches():
        yield pa.record_batch({"a": [1]})
        raise OSError("the disk is gone")

    reader = pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), batches())
    with pytest.raises(ValueError, match=r"Arrow stream of indices failed.*the disk is gone"):
        pe.TableBatch({"a": W})(reader)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.none() | st.lists(st.sampled_from([0, 1, 2, 3] * 5 + [None]), max_size=3), max_size=20
    ),
    st.sampled_from([pa.list_, pa.large_list, pa.list_view, pa.large_list_view]),
    st.lists(st.integers(0, 20), min_size=2, max_size=4).map(sorted),
)
def test_slices_and_chunks_agree_with_lists(bags, kind, cuts):
    whole = pa.array(bags, kind(pa.int16()))
    column = pa.chunked_array([whole[a:b] for a, b in itertools.pairwise(cuts)])
    bags = [bag or [] for bag in bags[cuts[0] : cuts[-1]]]
    for number, bag in enumerate(bags):
        if None in bag:
            with pytest.raises(ValueError, match=rf"at input\[{number}\]\[{bag.index(None)}\]"):
                sums(column)
            return
    assert sums(column) == [sum(10**row for row in bag) for bag in bags]


def test_runs_of_ids():
    ids = pa.RunEndEncodedArray.from_arrays([2, 3, 6], [3, 0, 1])
    assert pe.embedding(ids[1:5], W)[:, 0].tolist() == [1000, 1, 10, 10]
    assert sums(pa.ListArray.from_arrays([0, 3, 6], ids)) == [2001, 30]
    assert pe.embedding(ids[:0], W).shape == (0, 8)


def test_chunks_from_another_library():
    class Chunked:
        num_chunks = 2

        def __arrow_c_stream__(self, requested_schema=None):
            return pa.chunked_array([BAGS[:2], BAGS[2:]]).__arrow_c_stream__()

    assert sums(Chunked()) == SUMS
