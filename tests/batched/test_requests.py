"""A TableBatch called with bags by feature, or with requests."""

import numpy as np
import pyarrow as pa
import pytest
import reference
from helpers import W, make_table
from hypothesis import given, settings
from hypothesis import strategies as st

import pyembed as pe

COLUMNS = {"tags": [["a", "b"], [], ["z", "d"]], "other": [0.5, 1.5, 2.5], "user": [7, 9, None]}
POOLED = [[10, 11], [100, 0], [0, 1000]]


def users_and_tags(**options):
    remappings = {"user": {7: 1, 9: 2}, "tags": pe.Vocabulary(list("abcd"))}
    return pe.TableBatch({"user": W, "tags": W}, index_remapping=remappings, **options)


@pytest.mark.parametrize(
    "form",
    [
        dict,
        lambda columns: {name: pa.array(column) for name, column in columns.items()},
        pa.table,
        pa.record_batch,
        lambda columns: pa.table(columns).to_reader(max_chunksize=2),
        lambda columns: pa.table(columns).to_struct_array(),
        lambda columns: pa.record_batch(
            {k: v[:1] + v for k, v in columns.items()}
        ).to_struct_array()[1:],
        lambda columns: pa.table({**columns, "when": pa.array([1, 2, 3], pa.timestamp("s"))}),
    ],
)
def test_bags_by_feature_name(form):
    lookup = users_and_tags()
    assert lookup(form(COLUMNS))[:, ::8].tolist() == POOLED
    assert lookup.missing_counts == {"user": 0, "tags": 1}


def test_columns_of_any_shape():
    lookup = pe.TableBatch({"a": W, "b": W})
    assert lookup({"a": np.uint8([[0, 1], [2, 3]]), "b": (3, -1)})[:, ::8].tolist() == [
        [11, 1000],
        [1100, 0],
    ]
    records = np.array([(1, 2)], [("b", "i2"), ("a", ">i8")])
    assert lookup(records)[:, ::8].tolist() == [[100, 10]]
    for empty in {"a": [], "b": []}, pa.table({"a": [1], "b": [[2]]})[:0]:
        assert lookup(empty).shape == (0, 16)


def test_some_features_may_have_weights(isa):
    lookup = users_and_tags(pooling=["max", "sum"])
    weights = {"tags": [[2, 3], [], [1, 0.5]]}
    assert lookup(COLUMNS, per_sample_weights=weights)[:, ::8].tolist() == [
        [10, 32],
        [100, 0],
        [0, 500],
    ]
    pooled = users_and_tags()(COLUMNS, per_sample_weights={"user": [2, 3, None]})
    assert pooled[:, ::8].tolist() == [[20, 11], [300, 0], [0, 1000]]


def test_without_pooling_there_is_a_row_for_each_id():
    lookup, columns = users_and_tags(pooling="none"), {"user": [9], "tags": [["d", "z", "a"]]}
    assert lookup(columns)[:, 0].tolist() == [100, 1000, 0, 1]
    assert np.array_equal(lookup.take(columns).dequantize(), lookup(columns))
    with pytest.raises(ValueError, match=r"nulls, the first at indices\['user'\]\[2\]"):
        lookup(COLUMNS)
    with pytest.raises(ValueError, match="split needs pooling"):
        lookup.split(lookup(columns))


def test_flat_strings():
    lookup = pe.TableBatch(
        [W, W], index_remapping=[pe.Vocabulary(["a", "b"]), pe.Vocabulary(["b"])]
    )
    for keys in ["b", "a", "b"], pa.array(["b", "a", "b"]):
        assert lookup(keys, [0, 2, 3])[0, ::8].tolist() == [11, 1]
        pooled = lookup.for_requests([1, 1, 1], keys, [2], broadcast={0: True})
        assert pooled[:, ::8].tolist() == [[10, 0], [10, 1]]
    with pytest.raises(ValueError, match=r"offsets\[1\] = 4 is past|offsets\[2\] = 3 is below"):
        lookup(["b", "a", "b"], [0, 4, 3])


def test_split_gives_views():
    lookup = pe.TableBatch({"a": W, "b": W[:, :3]})
    out = np.empty((1, 11), np.float32)
    parts = lookup.split(lookup({"b": [1], "a": [2]}, out=out))
    assert {name: part.tolist() for name, part in parts.items()} == {
        "a": [[100] * 8],
        "b": [[10] * 3],
    }
    assert all(np.shares_memory(part, out) for part in parts.values())
    with pytest.raises(ValueError, match=r"shape \(1, 10\), not 11 columns"):
        lookup.split(out[:, 1:])


def test_out_may_not_overlap_a_column():
    out = np.zeros((2, 8), np.float32)
    with pytest.raises(ValueError, match="out shares memory"):
        pe.TableBatch([W])({0: out.view(np.int32)[0, :2]}, out=out)


@pytest.mark.parametrize(
    ("columns", "options", "error", "message"),
    [
        ({"usr": [7]}, {}, KeyError, "^indices lacks the features 'user', 'tags'; it has 'usr'"),
        (pa.table({"user": [7]}), {}, ValueError, "lacks the feature 'tags'"),
        (pa.table([[7], [7]], ["user", "user"]), {}, ValueError, "two columns named 'user'"),
        (
            {"user": [7, 9], "tags": [[]]},
            {},
            ValueError,
            r"'tags'\] has 1 samples, .*'user'\] has 2",
        ),
        ({"user": ["a"], "tags": [[]]}, {}, TypeError, r"not str, .* at indices\['user'\]\[0\]"),
        ({"user": [7], "tags": [[1]]}, {}, TypeError, r"'tags'\] holds integers, .* are strings"),
        ({"user": [7], "tags": [["a", None]]}, {}, ValueError, r"at indices\['tags'\]\[0\]\[1\]"),
        ({"user": [None, 7.0], "tags": [[], []]}, {}, TypeError, r"at indices\['user'\]\[1\]"),
        ({"user": 7, "tags": [[]]}, {}, ValueError, r"indices\['user'\] must have 1 or 2 dim"),
        (COLUMNS, {"lengths": [1, 1]}, TypeError, "not a mapping"),
        (COLUMNS, {"per_sample_weights": [1]}, TypeError, "must be a mapping by feature"),
        (COLUMNS, {"per_sample_weights": {"tag": []}}, ValueError, "'tag', which names no feature"),
        (COLUMNS, {"per_sample_weights": {"user": [1, 1, 1]}}, ValueError, "need 'sum' or 'mean'"),
        ([[7], [9]], {}, TypeError, "give either offsets or lengths, or a mapping"),
    ],
)
def test_bad_mappings(columns, options, error, message):
    with pytest.raises(error, match=message):
        users_and_tags(pooling=["max", "sum"])(columns, **options)


def draw_requests(rng, candidates, broadcast, longest, high=50):
    count = sum(1 if shared else n for n in candidates for shared in broadcast)
    lengths = rng.integers(0, longest + 1, count)
    return lengths, rng.integers(-1, high, lengths.sum())


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("candidates", "longest"),
    [([3, 0, 1, 40], 5), ([2, 3], 2500), ([1500], 9), ([1, 0, 2] * 20, 2), ([5, 6] * 20, 2)],
)
@pytest.mark.parametrize("shares", [False, True])
def test_for_requests_has_the_bits_of_reordering_first(
    isa, rng, dtype, candidates, longest, shares
):
    kinds = [("int4", 64), ("fp16", 5), ("int8", 300), ("fp32", 32)]
    tables, broadcast = [make_table(rng, *kind) for kind in kinds], [shares, False] * 2
    lookup = pe.TableBatch(tables, pooling=["mean", "sum", "sum", "mean"], dtype=dtype)
    lengths, values = draw_requests(rng, candidates, broadcast, longest)
    for threads, weights in (1, None), (3, rng.random(len(values))):
        pe.set_num_threads(threads)
        arguments = lengths, values, candidates, weights
        expected = lookup(*pe.reorder_requests(*arguments, broadcast=broadcast))
        wide = np.full((len(expected), expected.shape[1] + 2), 7, dtype)
        lookup.for_requests(*arguments, broadcast=broadcast, out=wide[:, 1:-1])
        assert wide[:, 1:-1].tobytes() == expected.tobytes() and (wide[:, [0, -1]] == 7).all()


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 4), max_size=4),
    st.lists(st.booleans(), min_size=1, max_size=3),
    st.sampled_from(["sum", "mean", "max", "none"]),
    st.sampled_from(["prune", "drop", 2]),
    st.booleans(),
)
def test_for_requests_agrees_with_the_oracle(candidates, broadcast, pooling, policy, has_keys):
    lengths, values = draw_requests(
        np.random.default_rng(len(candidates)), candidates, broadcast, 3, 6
    )
    remappings = [pe.Vocabulary([5, 1, 0]) if has_keys else None, None, {4: 3}][: len(broadcast)]
    options = {"pooling": pooling, "on_missing": policy, "on_bad_index": "skip"}
    ours, theirs = (
        pe.TableBatch([W] * len(broadcast), index_remapping=remappings, **options) for _ in "ab"
    )
    moved_lengths, moved = reference.reorder(lengths, values, candidates, broadcast)
    result = ours.for_requests(lengths, values, candidates, broadcast=broadcast)
    assert np.array_equal(result, theirs(moved, lengths=moved_lengths))
    assert ours.missing_counts == theirs.missing_counts
    assert ours.bad_index_count == theirs.bad_index_count


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            ([1, 1, 1], [0, 1, 4], [2]),
            IndexError,
            r"values\[2\] = 4 \(feature 1, request 0, candidate 1\)",
        ),
        (([1, 1, 1], [9, 4, 1], [0, 1]), IndexError, r"values\[1\] = 4 \(feature 0, request 1\)"),
        (([1, 1], [0, 1], [2]), ValueError, "lengths has 2 entries; .* need 3"),
        (([1, 1], [0, 1], [2**62, 2**62, 2**62, 2**62]), ValueError, "lengths has 2 entries"),
        (([1, 1], [0, 1], [-1]), ValueError, r"candidates\[0\] = -1 is not a length"),
        (([3, -1], [0, 1], [1]), ValueError, r"lengths\[1\] = -1 is not a length"),
        (([1, 2], [0, 1], [1]), ValueError, "lengths add up to 3, but values has 2"),
        (([1, 1], [[0], [1]], [1]), ValueError, "values must have 1 dimension"),
        (([1, 1], [0, 1.0], [1]), TypeError, r"not float, which is at values\[1\]"),
        (([1, 1], [0, 1], [1], [1]), ValueError, "one weight for each index"),
        (([1, 1], [0, 1], [1], pa.array([1, None])), ValueError, r"the first at weights\[1\]"),
    ],
)
def test_bad_requests(arguments, error, message):
    with pytest.raises(error, match=message):
        pe.TableBatch([W, W]).for_requests(*arguments, broadcast=[True, False])


def test_broadcast_has_a_flag_for_all_features_or_for_each():
    lookup = pe.TableBatch([W, W])
    assert (
        lookup.for_requests([1, 1], [1, 2], [2], broadcast=True)[:, ::8].tolist() == [[10, 100]] * 2
    )
    with pytest.raises(ValueError, match="broadcast has 1 entries for 2 features"):
        lookup.for_requests([1, 1], [1, 2], [2], broadcast=[True])
    with pytest.raises(MemoryError, match="more than this machine can hold"):
        lookup.for_requests([1, 1], [1, 2], [2**50], broadcast=True)
