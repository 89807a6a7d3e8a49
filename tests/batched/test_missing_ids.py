"""What a TableBatch does with an id that has no row, and with padding."""

import pickle
import sys
import threading
import time

import numpy as np
import pytest
import reference
from helpers import W, make_bags, make_table

import pyembed as pe

# Each takes the ids 5 and 7 to the rows 1 and 2, and 6 to none.
REMAPPINGS = {
    "dense": lambda: [-1, -1, -1, -1, -1, 1, -1, 2],
    "dict": lambda: {5: 1, 7: 2},
    "pair": lambda: ([7, 6, 5], [2, -1, 1]),
    "vocabulary": lambda: pe.Vocabulary([99, 5, 7]),
}


@pytest.mark.parametrize("kind", REMAPPINGS)
@pytest.mark.parametrize(
    ("policy", "means"), [("prune", [27.5, 0]), ("drop", [55, 0]), (3, [527.5, 1000]), (0, [28, 1])]
)
def test_policies(isa, kind, policy, means):
    lookup = pe.TableBatch(
        [W], pooling="mean", index_remapping=[REMAPPINGS[kind]()], on_missing=policy
    )
    assert lookup([5, 6, 7, -1, 6], lengths=[4, 1])[:, 0].tolist() == means
    copy = pickle.loads(pickle.dumps(lookup))
    assert copy({0: [[5, 6, 7, -1], [6]]})[:, 0].tolist() == means
    assert (lookup.missing_counts, copy.missing_counts) == ({0: 3}, {0: 6})
    assert lookup.bad_index_count == 0
    assert b"pyembed._" not in pickle.dumps(lookup)


@pytest.mark.parametrize("kind", REMAPPINGS)
def test_raise_names_the_id_as_it_was_given(kind):
    lookup = pe.TableBatch(
        {"a": W, "b": W}, index_remapping={"b": REMAPPINGS[kind]()}, on_missing={"b": "raise"}
    )
    with pytest.raises(KeyError, match=r"^indices\[3\] = 6 \(feature 'b', sample 1\) has no row"):
        lookup([-1, 0, 5, 6], lengths=[1, 1, 1, 1])
    with pytest.raises(
        IndexError, match=r"^indices\['b'\]\[1\]\[0\] = 6 \(feature 'b', sample 1\)"
    ):
        lookup({"a": [-1, 0], "b": [[5, 7], [6]]})
    assert lookup.missing_counts == {"a": 0, "b": 0}


def test_settings_go_by_table_and_counts_by_feature(isa):
    lookup = pe.TableBatch(
        {"a": W, "b": W},
        feature_table_map={"x": "a", "y": "a", "z": "b"},
        pooling=["mean", "max", "mean"],
        on_missing=["drop", 3],
        padding_idx={"a": -2, "b": 3},
    )
    pooled = lookup({"x": [[1, 2, -1]], "y": [[-1, 2, 0, -1]], "z": [[3, 2, -1, 1]]})
    assert pooled[0, ::8].tolist() == [10, 1, 55]
    assert lookup.missing_counts == {"x": 1, "y": 2, "z": 1}


def test_without_pooling(isa):
    lookup = pe.TableBatch([W, W], pooling="none", on_missing=["drop", 2], padding_idx=1)
    arguments = [-1, 1, 3, -1, 1], [0, 3, 5]
    assert lookup(*arguments)[:, 0].tolist() == [0, 0, 1000, 100, 0]
    assert lookup.take(*arguments).dequantize()[:, 0].tolist() == [0, 0, 1000, 100, 0]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("fmt", "dim"), [("fp16", 16), ("int4", 64), ("int8", 5000)])
@pytest.mark.parametrize("hashing", [pe.Vocabulary, lambda keys: (keys, np.arange(len(keys)))])
def test_against_the_oracle(isa, rng, threads, fmt, dim, hashing):
    pe.set_num_threads(threads)
    table, keys = make_table(rng, fmt, dim), rng.permutation(60) << 40
    rows, offsets = make_bags(rng, 60, [0, 1, 2500, *rng.integers(0, 6, 100_000 // dim)])
    lookup = pe.TableBatch(
        [table],
        pooling="mean",
        index_remapping=[hashing(keys[:50])],
        on_missing="drop",
        padding_idx=4,
    )
    dropped = np.where(rows < 50, rows, 4)
    expected = pe.embedding_bag(dropped, table, offsets[:-1], padding_idx=4)
    assert np.array_equal(lookup(keys[rows], offsets), expected)
    reference.assert_pooled(expected[:9], table, dropped, offsets[:10], "mean", padding=4)
    assert lookup.missing_counts == {0: (rows >= 50).sum()}


def test_a_vocabulary_serves_keys_as_they_are_added():
    words = pe.Vocabulary(["a", "b"])
    lookup = pe.TableBatch([W], index_remapping=words)
    keys = {0: ["d", "b", "e"]}
    assert lookup(keys)[:, 0].tolist() == [0, 10, 0]
    words.extend(["c", "d", "e"])
    for each in lookup, pickle.loads(pickle.dumps(lookup)):
        assert each(keys)[:, 0].tolist() == [1000, 10, 0]  # the table has no row for "e"
        assert each.missing_counts == {0: 3}


@pytest.mark.parametrize("kind", REMAPPINGS)
@pytest.mark.parametrize("options", [{}, {"on_missing": {}}, {"on_missing": [None]}])
def test_a_missing_id_does_not_shrink_a_mean(kind, options):
    lookup = pe.TableBatch([W], pooling="mean", index_remapping=[REMAPPINGS[kind]()], **options)
    assert lookup({0: [[5, 6, -1]]})[0, 0] == lookup.for_requests([2], [5, 6], [1])[0, 0] == 10
    rows, moved = W.copy(), np.ones((1, W.shape[1]), np.float32)
    lookup = pe.TableBatch([rows], pooling="mean", index_remapping=[REMAPPINGS[kind]()], **options)
    pe.Optimizer(lookup, "sgd", learning_rate=1).step(moved, {0: [[5, 6]]})
    assert rows[1, 0] == 9


@pytest.mark.parametrize(
    "hashing",
    [pe.Vocabulary, lambda keys: (keys, [0, 1]), lambda keys: {int(keys[0]): 0, int(keys[1]): 1}],
)
def test_a_hash_may_change_its_sign(hashing):
    unsigned = np.uint64([7, 2**63 + 5])
    for known, sought in (unsigned, unsigned.view("i8")), (unsigned.view("i8"), unsigned):
        lookup = pe.TableBatch([W], index_remapping=[hashing(known)], on_missing="raise")
        assert lookup(sought, [0, 2])[0, 0] == lookup({0: [sought.tolist()]})[0, 0] == 11


@pytest.mark.parametrize(
    ("on_missing", "mean"), [("drop", 10), ("raise", 10), (0, 10), ("prune", 5)]
)
def test_a_skipped_index_counts_only_where_missing_ids_do(isa, on_missing, mean):
    lookup = pe.TableBatch([W], pooling="mean", on_bad_index="skip", on_missing=on_missing)
    for each in lookup, pickle.loads(pickle.dumps(lookup)):
        assert each([1, 99], [0, 2])[0, 0] == mean
    earlier = object.__new__(pe.TableBatch)
    earlier.__setstate__(lookup.__getstate__() | {"on_bad_index": "skip"})
    assert pickle.loads(pickle.dumps(earlier))([1, 99], [0, 2])[0, 0] == 5


def test_a_batch_shows_its_tables_and_vocabularies(tmp_path):
    words, table = pe.Vocabulary(["a"]), pe.quantize(W, "fp16")
    lookup = pe.TableBatch({"a": table, "b": W}, index_remapping={"a": words, "b": {5: 1}})
    assert lookup.tables["a"] is table and lookup.vocabularies == {"a": words}
    with pytest.raises(TypeError):
        lookup.tables["a"] = W
    pe.save(tmp_path / "file", {"lookup": lookup})
    loaded = pe.load(tmp_path / "file")["lookup"]
    assert list(loaded.tables) == ["a", "b"] and list(loaded.vocabularies["a"]) == ["a"]


def test_the_largest_unsigned_id_is_not_taken_for_a_missing_one():
    top = np.uint64([2**64 - 1])
    tables = {"signed": W, "hashed": W, "plain": W}
    remappings = {"signed": pe.Vocabulary([3, -1]), "hashed": {2**63: 2}}
    lookup = pe.TableBatch(tables, index_remapping=remappings)
    assert lookup({"signed": top, "hashed": top, "plain": [0]})[0, ::8].tolist() == [10, 0, 1]
    assert lookup({"signed": [-1], "hashed": [2**63], "plain": [0]})[0, ::8].tolist() == [
        10,
        100,
        1,
    ]
    with pytest.raises(IndexError, match=r"indices\[2\] = 18446744073709551615 "):
        lookup(top.repeat(3), lengths=[1, 1, 1])


def test_a_hashed_remapping_reaches_rows_past_32_bits():
    table = np.broadcast_to(np.float32(3), (2**33, 1))
    remapping = {1: 2**32 - 1, 2: 2**32 + 5, 3: 5, 4: -1}
    lookup = pe.TableBatch([table], index_remapping=[remapping], padding_idx=2**32 + 5)
    assert lookup({0: [1, 2, 3, 4, 5]})[:, 0].tolist() == [3, 0, 3, 0, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads another thread's clock")
@pytest.mark.parametrize(
    "build",
    [
        pe.Vocabulary,
        lambda ids: pe.Vocabulary().extend(ids),
        lambda ids: pe.TableBatch([W], index_remapping=[(ids, np.zeros(len(ids), np.int8))]),
    ],
)
def test_building_a_hash_table_lets_other_threads_run(build):
    """With switching off, this thread only runs while the other has let go of the GIL."""
    ids, spent = np.arange(1_000_000) << 20, [0.0]

    def timed():
        build(ids)
        spent.append(time.thread_time())
        checked.wait()

    checked, interval = threading.Event(), sys.getswitchinterval()
    thread = threading.Thread(target=timed)
    sys.setswitchinterval(100)
    try:
        thread.start()
        clock, seen = time.pthread_getcpuclockid(thread.ident), [0.0]
        while len(spent) == 1 and thread.is_alive():
            seen.append(time.clock_gettime(clock))
            time.sleep(1e-4)
    finally:
        checked.set()
        sys.setswitchinterval(interval)
    assert np.diff([*seen, spent[1]]).max() < spent[1] / 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"on_missing": "skip"}, ValueError, "on_missing must be one of 'prune', 'drop', 'raise'"),
        ({"on_missing": 4}, ValueError, "on_missing=4 is out of range for table 'a' of 4 rows"),
        ({"on_missing": -1}, ValueError, "on_missing=-1"),
        ({"on_missing": True}, TypeError, "on_missing"),
        ({"on_missing": {"b": "drop"}}, ValueError, "'b', which names no table"),
        ({"padding_idx": {"a": -5}}, ValueError, "padding_idx=-5 is out of range for table 'a'"),
        ({"padding_idx": [1, 2]}, ValueError, "2 entries for 1 tables"),
        ({"padding_idx": 1.0}, TypeError, "padding_idx must be an integer"),
        ({"index_remapping": [pe.Vocabulary(range(5))]}, ValueError, "5 keys, .* 4 rows"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        pe.TableBatch({"a": W}, **options)


@pytest.mark.parametrize("position", [0, 65_535, 65_536, 199_999])
@pytest.mark.parametrize("step", [1, -1, 3])
def test_a_bad_row_of_a_long_remapping_is_named(position, step):
    rows = np.zeros(200_000 * abs(step), np.int32)[::step]
    rows[position:] = 4
    with pytest.raises(ValueError, match=rf"\[{position}\] = 4 is neither -1 nor one of"):
        pe.TableBatch([np.ones((4, 8), "f4")], index_remapping=[rows])
