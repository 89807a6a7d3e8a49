import copy
import os
import pickle
import signal
import threading
import zlib

import numpy as np
import pyarrow as pa
import pytest
from helpers import SMALL_STACK, byte_swapped, read_only, run_python, spread, unaligned
from hypothesis import given, settings
from hypothesis import strategies as st

import pyembed as pe

WORDS = ["", "a", "ab", "abc", "four", "a\0", "naïve", "日本語", "x" * 16, "x" * 17, "long " * 30]
SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def restored(vocabulary):
    arrays, seed = vocabulary._to_arrays()
    return pe.Vocabulary._from_arrays({k: read_only(v) for k, v in arrays.items()}, seed)


@pytest.mark.parametrize("keys", [[70, -1, 0, 2**63 - 1, 1 - 2**63], [2**64 - 1, 0, 5], WORDS])
def test_key_i_is_row_i(keys):
    built = pe.Vocabulary(keys)
    for words in built, pickle.loads(pickle.dumps(built)), copy.copy(built), restored(built):
        assert len(words) == len(keys)
        assert words.rows(keys[::-1]).tolist() == list(range(len(keys)))[::-1]
        assert words.keys().tolist() == list(words) == keys
        assert {type(key) for key in words} == {type(keys[0])}
        assert words.keys([[2], [0]]).tolist() == [[keys[2]], [keys[0]]]
        assert all(key in words for key in keys)
        assert not any(key in words for key in [1, "b", None, 0.0, False, 2**70, b"a", (0,)])
        assert words.rows(keys[1]) == 1 and words.keys(1) == keys[1]


def test_unknown_keys_get_the_default():
    assert pe.Vocabulary([7, 9]).rows([9, 8, 0], -1).tolist() == [1, -1, -1]
    assert pe.Vocabulary(["a"]).rows(["b", "a", "\ud800"], default=5).tolist() == [5, 0, 5]
    assert pe.Vocabulary([]).rows(["a"], 3).tolist() == pe.Vocabulary().rows([0], 3).tolist() == [3]
    assert pe.Vocabulary(["a"]).rows([]).shape == (0,)


@pytest.mark.parametrize(
    ("known", "sought", "place"),
    [
        (["a", "b"], ["b", "z", "y"], r"keys\[1\] = 'z'"),
        (["a", "b"], "z", "keys = 'z'"),
        (["a", "b"], pa.array(["a"] * 999 + ["z"]), r"keys\[999\] = 'z'"),
        (["a", "b"], [["a"], [], ["b", "z"]], r"keys\[2\]\[1\] = 'z'"),
        ([7, 9], np.int32([7, 8]), r"keys\[1\] = 8"),
        ([7, 9], np.int64([[7, 9], [-1, 9]]), r"keys\[1, 0\] = -1"),
        ([], [pe.NO_ROW], rf"keys\[0\] = {pe.NO_ROW}"),
    ],
)
def test_an_unknown_key_is_an_error(known, sought, place):
    with pytest.raises(KeyError, match=f"{place} is not in the vocabulary"):
        pe.Vocabulary(known).rows(sought)


def test_no_row_has_no_key():
    rows = [[1, pe.NO_ROW], [pe.NO_ROW, 0]]
    assert pe.Vocabulary(["a", "b"]).keys(rows).tolist() == [["b", None], [None, "a"]]
    assert pe.Vocabulary([7, 9]).keys(rows).tolist() == [[9, pe.NO_ROW], [pe.NO_ROW, 7]]
    assert pe.Vocabulary([2**63, 9]).keys(rows).tolist() == [[9, None], [None, 2**63]]
    assert pe.Vocabulary(["a"]).keys(pe.NO_ROW) is None
    with pytest.raises(IndexError, match=r"rows\[1\] = 5 is out of range"):
        pe.Vocabulary([7]).keys([pe.NO_ROW, 5])
    with pytest.raises(IndexError, match="out of range"):
        pe.Vocabulary([7]).keys([2**63])


def test_no_row_is_no_key_unless_it_was_stored():
    with pytest.raises(ValueError, match="NO_ROW"):
        pe.Vocabulary([1, pe.NO_ROW])
    for known in [], [1], np.uint64([1]):
        words = pe.Vocabulary(known)
        with pytest.raises(ValueError, match="NO_ROW"):
            words.extend([2, pe.NO_ROW])
        assert 2 not in words and words.extend([3]).tolist() == [len(known)]
    stored = object.__new__(pe.Vocabulary)
    stored.__setstate__({"keys": np.int64([pe.NO_ROW, 4])})
    for words in stored, restored(stored):
        assert words.extend([5, pe.NO_ROW]).tolist() == [2, 0]
        assert words.keys([0, pe.NO_ROW]).tolist() == [pe.NO_ROW, None]


def test_the_same_bits_are_the_same_key():
    unsigned = np.uint64([2**63 + 5, 7, 2**64 - 1])
    for known, sought in (unsigned, unsigned.view("i8")), (unsigned.view("i8"), unsigned):
        words = pe.Vocabulary(known)
        assert words.rows(sought).tolist() == words.extend(sought.tolist()).tolist() == [0, 1, 2]
        assert sought[0] in words
        assert words.extend(np.append(sought, sought[1:2] * 2)).tolist() == [0, 1, 2, 3]
        assert words.keys().tolist() == [*known.tolist(), 14]


def test_no_type_holds_new_keys_of_both_signs():
    words = pe.Vocabulary([3])
    assert words.extend(np.uint64([2**64 - 1, 3])).tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"keys\[2\] = -2 does not fit"):
        words.extend([8, -1, -2])
    assert words.keys().tolist() == [3, 2**64 - 1]


@pytest.mark.parametrize("form", [list, tuple, pa.array, lambda bags: [np.array(b) for b in bags]])
@pytest.mark.parametrize("bags", [[["a", "b"], [], ["c"]], [["c", "a"], ["b", "b"]], [[]]])
def test_lists_of_keys_give_bags_whatever_their_lengths(form, bags):
    words, expected = pe.Vocabulary(list("abc")), [["abc".index(k) for k in bag] for bag in bags]
    for rows in words.rows(form(bags)), words.extend(form(bags)):
        assert type(rows) is list and [bag.tolist() for bag in rows] == expected
        pooled = pe.embedding_bag(rows, np.float32([[1], [10], [100]]), mode="sum")
        assert pooled[:, 0].tolist() == [sum(10**row for row in bag) for bag in expected]


@pytest.mark.parametrize("bend", [spread, unaligned, byte_swapped, np.uint8, np.int32, pa.array])
def test_integers_as_users_hold_them(bend):
    keys = np.int64([5, 200, 17])
    assert pe.Vocabulary(bend(keys)).rows(keys).tolist() == [0, 1, 2]
    assert pe.Vocabulary(keys).extend(bend(keys[::-1].copy())).tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    "bend",
    [
        tuple,
        iter,
        lambda words: dict.fromkeys(words).keys(),
        lambda words: np.array(words, object),
        lambda words: [np.str_(word) if "\0" not in word else word for word in words],
        pa.array,
        lambda words: pa.array(words, pa.large_string()),
        lambda words: pa.array(["?", *words], pa.string_view())[1:],
        lambda words: pa.array([None, *words]).dictionary_encode()[1:],
        lambda words: pa.chunked_array([words[:3], [], words[3:]], pa.string()),
    ],
)
def test_strings_as_users_hold_them(bend):
    assert pe.Vocabulary(bend(WORDS)).keys().tolist() == WORDS
    assert pe.Vocabulary(WORDS).rows(bend(WORDS)).tolist() == list(range(len(WORDS)))


@pytest.mark.parametrize("kind", ["U", ">U9", "T"])
def test_numpy_strings(kind):
    if kind == "T" and not hasattr(np.dtypes, "StringDType"):
        pytest.skip("this NumPy has no StringDType")
    keys = ["", "a\0b", "\x7f\x80", "\u07ff\u0800", "\uffff\U00010000", "\U0010ffff"]
    assert pe.Vocabulary(np.array(keys, kind)).keys().tolist() == keys
    many = np.array(keys * 7000, kind)[::-1]
    assert np.array_equal(pe.Vocabulary(keys).rows(many), np.arange(42_000)[::-1] % 6)
    lookup = pe.TableBatch([np.eye(6)], index_remapping=pe.Vocabulary(keys))
    assert (lookup({0: many.reshape(-1, 12)}) == 2).all()


def test_results_have_the_shape_of_the_keys():
    words = pe.Vocabulary(np.array(["a", "bc"]))
    assert words.rows(np.array([[["bc"], ["z"]]]), -1).tolist() == [[[1], [-1]]]
    assert words.extend(np.array([["z", "a"], ["y", "z"]])).tolist() == [[2, 0], [3, 2]]
    assert words.rows(pa.table({"x": ["a", "y"], "y": ["z", "a"]})).tolist() == [[0, 2], [3, 0]]
    rows = pe.Vocabulary([4, 5]).rows(np.int32([[5, 4], [6, 5]]).T, -1)
    assert rows.tolist() == [[1, -1], [0, 1]]


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ([4, 5, 4], ValueError, r"keys\[2\] repeats keys\[0\], which is 4"),
        (["a", "b", "b"], ValueError, r"keys\[2\] repeats keys\[1\], which is 'b'"),
        ([1, "a"], TypeError, r"mixes integers and strings, at keys\[1\]"),
        (["a", "b", 1], TypeError, r"mixes integers and strings, at keys\[2\]"),
        ([1, 2.0], TypeError, r"not float, which is at keys\[1\]"),
        ([1, True], TypeError, r"not bool, which is at keys\[1\]"),
        ([b"a"], TypeError, r"not bytes"),
        (np.float32([1]), TypeError, "not float32"),
        (["a", None], ValueError, r"nulls, the first at keys\[1\]"),
        (pa.array([1, 2, None]), ValueError, r"nulls, the first at keys\[2\]"),
        ([1, 2**64], ValueError, r"keys\[1\] is a number that no 64-bit type"),
        ([-1, 2**63], ValueError, r"keys\[1\] is 2\*\*63 or more"),
        ([[1], [2, 3]], ValueError, "1 dimension"),
        ([None], ValueError, r"nulls, the first at keys\[0\]"),
        ({"a", "b"}, TypeError, "a set lacks"),
        ([[1], [2]], ValueError, "1 dimension"),
        ("abc", ValueError, "1 dimension"),
        ({"b": 1, "a": 0}, TypeError, "in the order of their rows"),
    ],
)
def test_bad_keys(keys, error, message):
    with pytest.raises(error, match=message):
        pe.Vocabulary(keys)


def test_an_error_changes_nothing():
    words = pe.Vocabulary(["a"])
    with pytest.raises(ValueError, match=r"keys\[1\]"):
        words.extend(["b", None])
    with pytest.raises(TypeError, match="keys holds integers, but the vocabulary's keys are str"):
        words.extend([1])
    with pytest.raises(IndexError, match=r"rows\[1\] = -1 is out of range"):
        words.keys([0, -1])
    assert words.extend(["c", "b"]).tolist() == [1, 2]


@SEEDED
@given(
    st.one_of(
        st.lists(st.lists(kind, max_size=40), max_size=8)
        for kind in (
            st.integers(-9, 60),
            st.integers(0, 2**64 - 1),
            st.text("aé\0\udc80", max_size=40),
        )
    ),
    st.booleans(),
)
def test_it_agrees_with_a_dict(batches, reopens):
    words, expected = pe.Vocabulary(), {}
    for keys in batches:
        assert words.rows(keys, -1).tolist() == [expected.get(key, -1) for key in keys]
        assert words.extend(keys).tolist() == [expected.setdefault(k, len(expected)) for k in keys]
        words = restored(words) if reopens else words
    assert words.keys().tolist() == list(expected)


@pytest.mark.parametrize("size", [1, 20, 3000, 8192, 8193])
def test_many_lookups_among_few_strings(rng, size):
    pool = WORDS + [f"{'k' * (number % 23)}{number}" for number in range(2 * size)]
    words, drawn = pe.Vocabulary(pool[:size]), rng.integers(0, len(pool), 20 * size + 600)
    sought = [pool[at] for at in drawn]
    pe.set_num_threads(1)
    for given_as in list, pa.array:
        rows = words.rows(given_as(sought), default=-7)
        assert np.array_equal(rows, np.where(drawn < size, drawn, -7))


@pytest.mark.parametrize("size", [1, 20, 3000, 8192, 8193])
@pytest.mark.parametrize("dtype", ["i2", "i8", "u8"])
def test_many_lookups_among_few_integers(rng, size, dtype):
    pool = (rng.permutation(2 * size + 5) * (1 if dtype == "i2" else 2**48)).astype(dtype)
    words, drawn = pe.Vocabulary(pool[:size]), rng.integers(0, len(pool), 20 * size + 600)
    pe.set_num_threads(1)
    rows = words.rows(spread(pool[drawn]), default=-7)
    assert np.array_equal(rows, np.where(drawn < size, drawn, -7))


@pytest.mark.parametrize("spell", [int, str])
def test_new_keys_after_long_runs_of_known_ones(rng, spell):
    drawn = rng.integers(0, 50, 150_000)
    drawn[[9000, 9001, 40_000, 100_000, -1]] = [70, 71, 70, 72, 73]
    keys, rows = [spell(each) for each in drawn], {}
    expected = [rows.setdefault(key, len(rows)) for key in keys]
    words = pe.Vocabulary()
    assert words.extend(pa.array(keys)).tolist() == expected and list(words) == list(rows)


@pytest.mark.parametrize("shift", [0, 8, 20, 32, 47])
def test_strided_ids_spread_like_random_ones(shift):
    keys = np.arange(60_000) << shift
    arrays, seed = pe.Vocabulary(keys)._to_arrays()
    overflowed = arrays["buckets"].view(np.uint32)[:, -1] != 0
    assert seed == 0 and overflowed.mean() < 0.13


@pytest.mark.parametrize("spell", [int, "k{}".format, "{:0100}".format])
def test_a_key_takes_at_most_32_bytes_beyond_its_text(spell):
    words, text = pe.Vocabulary(), 0
    for start in range(0, 20_000, 100):
        keys = [spell(key) for key in range(start, start + 100)]
        text += 0 if spell is int else sum(map(len, keys))
        assert words.extend(keys).tolist() == list(range(start, start + 100))
        assert words.nbytes - text <= 32 * len(words) + 200


def unhash(hashes):
    """The ids that have these hashes under the seed 0."""
    ids = hashes ^ hashes >> np.uint64(32)
    for factor in (0xD6E8FEB86659FD93, 0x9E3779B97F4A7C15):
        ids = ids * np.uint64(pow(factor, -1, 2**64))
        ids ^= ids >> np.uint64(32)
    return ids


def test_ids_that_collide_bring_another_seed():
    keys = unhash(np.arange(5000, dtype=np.uint64))
    grown = pe.Vocabulary()
    grown.extend(keys)
    for words in pe.Vocabulary(keys), grown, restored(grown):
        assert words._to_arrays()[1] != 0
        assert np.array_equal(words.rows(keys), np.arange(5000))


@pytest.mark.parametrize(("keys", "checksum"), [(range(-50, 50), 1678686875), (WORDS, 2420395149)])
def test_stored_buckets_depend_on_the_keys_alone(keys, checksum):
    """Table files hold these bytes, so the checksums may never change."""
    grown = pe.Vocabulary()
    for key in keys:
        grown.extend([key])
    for words in pe.Vocabulary(keys), grown:
        arrays, seed = words._to_arrays()
        words.extend(words.keys([1]) * 99)
        assert (zlib.crc32(arrays["buckets"]), seed) == (checksum, 0)


@pytest.mark.parametrize("keys", [list(range(0, 900, 3)), [f"w{n}" * 5 for n in range(300)]])
def test_damaged_arrays_give_errors_or_rows_in_range(keys, rng):
    arrays, seed = pe.Vocabulary(keys)._to_arrays()
    for name in list(arrays) * 10:
        part = arrays[name].copy()
        raw = part.reshape(-1).view(np.uint8)
        raw[rng.random(raw.size) < rng.choice([0.01, 0.5, 1])] = rng.choice([0, 1, 127, 255])
        words = pe.Vocabulary._from_arrays({**arrays, name: part}, seed)
        rows = words.rows(keys, -1)
        assert rows.min() >= -1 and rows.max() < len(keys)
        rows = words.rows(pa.array(keys * 20), -1)
        assert rows.min() >= -1 and rows.max() < len(keys)
        try:
            assert len(words.keys()) == len(keys)
            assert words.extend([keys[1] * 1000]).tolist() == [len(keys)]
        except ValueError:
            assert name != "buckets"
    for name, part in arrays.items():
        for wrong in part.astype(np.float32), part[None]:
            with pytest.raises(ValueError, match="damaged"):
                pe.Vocabulary._from_arrays({**arrays, name: wrong}, seed)
    with pytest.raises(ValueError, match="300 keys and 0 buckets"):
        pe.Vocabulary._from_arrays({**arrays, "buckets": arrays["buckets"][:0]}, seed)


@pytest.mark.parametrize("spell", [np.asarray, lambda ids: pa.array(ids).cast(pa.string())])
def test_readers_see_whole_extensions(spell):
    keys, words, wrong = spell(np.arange(100_000)), pe.Vocabulary(), []

    def read():
        while len(words) < len(keys) and not wrong:
            before, rows = len(words), words.rows(keys, -1)
            known = int((rows >= 0).sum())
            if known < before or known % 500 or (rows[:known] != np.arange(known)).any():
                wrong.append(known)

    def write():
        for stop in range(500, len(keys) + 1, 500):
            words.extend(keys[max(stop - 1000, 0) : stop])

    threads = [threading.Thread(target=job) for job in (read, read, write, write)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and np.array_equal(words.rows(keys), np.arange(len(keys)))


def during_an_extension(monkeypatch, action):
    """Keys that collide make `extend` ask for a seed, half way through its work."""
    words, urandom = pe.Vocabulary(np.uint64([1])), os.urandom

    def seed(size):
        monkeypatch.setattr(os, "urandom", urandom)
        action(words)
        return urandom(size)

    monkeypatch.setattr(os, "urandom", seed)
    return words, unhash(np.arange(5000, dtype=np.uint64))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_an_extension_can_extend(monkeypatch):
    codes = []

    def fork(words):
        if not (child := os.fork()):
            try:
                os._exit(int(words.extend([3])[0]))
            finally:
                os._exit(99)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    words, keys = during_an_extension(monkeypatch, fork)
    words.extend(keys)
    assert codes == [1]


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda words: words.extend([3]), RuntimeError),
        (lambda words: signal.default_int_handler(signal.SIGINT, None), KeyboardInterrupt),
    ],
)
def test_an_interrupted_extension_changes_nothing(monkeypatch, action, error):
    words, keys = during_an_extension(monkeypatch, action)
    with pytest.raises(error):
        words.extend(keys)
    assert list(words) == [1] and keys[0] not in words
    assert np.array_equal(words.extend(keys[::-1]), np.arange(1, 5001))


def test_signals_at_any_moment_leave_it_working():
    code = """
        import signal, threading, pyembed as pe
        words, armed, caught = pe.Vocabulary(), False, 0
        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        while caught < 300:
            try:
                armed = True
                words.extend([len(words), len(words) + 1])
                armed = False
            except KeyboardInterrupt:
                caught += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        other = threading.Thread(target=words.extend, args=([-1],), daemon=True)
        other.start()
        other.join(60)
        print(list(words) == [*range(len(words) - 1), -1], len(words) % 2)
    """
    assert run_python(code).stdout == "True 1\n"


def test_string_keys_on_a_small_stack():
    code = f"""
        import threading, numpy as np, pyembed as pe
        keys = [f"key {{number}}" for number in range(20_000)]
        def work():
            words = pe.Vocabulary(keys[:9000])
            words.extend(keys)
            lookup = pe.TableBatch([np.ones((20_000, 1), "f4")], index_remapping=words)
            print(words.rows(keys)[-1], words.rows(np.array(keys))[-1], lookup({{0: [keys]}})[0, 0])
        threading.stack_size({SMALL_STACK})
        threading.Thread(target=work).start()
    """
    assert run_python(code).stdout == "19999 19999 20000.0\n"
