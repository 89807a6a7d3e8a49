import contextlib
import copy
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import reference
from helpers import (
    W,
    byte_swapped,
    forks_beside_threads,
    make_bags,
    make_table,
    pool,
    read_only,
    run_python,
    spread,
)
from numpy.testing import assert_array_equal
from reference import KINDS

import pyembed as pe


def rows_of(*values, dim=8):
    return np.repeat(np.float32(values)[:, None], dim, axis=1)


def column(table):
    return table.dequantize()[:, 0].tolist()


@contextlib.contextmanager
def repeating(*actions):
    """Runs each action in a loop, in a thread of its own."""
    stop, failures = threading.Event(), []

    def loop(action):
        try:
            while not stop.is_set():
                action()
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=loop, args=[action]) for action in actions]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not failures


def rewriter(live):
    """Sets every row to all ones, then all twos, and so on."""
    everything, values = np.arange(len(live)), iter(range(1, 10**9))
    return lambda: live.update(
        everything, np.full((len(everything), live.shape[1]), next(values), "f4")
    )


def assert_whole(rows):
    assert (rows == rows[:, :1]).all()


def assert_whole_sums(scores):
    assert (scores % 2048 == 0).all()


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
def test_any_series_of_changes_gives_the_oracles_bytes(isa, rng, fmt, layout):
    dim = int(rng.integers(1, 70))
    packed = make_table(rng, fmt, dim, layout, rows=20).packed
    source = pe.Table.from_packed(packed, fmt, dim=dim, layout=layout, method="minmax")
    original, expected, live = source.packed.copy(), source.packed.copy(), pe.LiveTable(source)
    for _ in range(12):
        values = rng.standard_normal((rng.integers(0, 40), dim), "f4")
        encoded = reference.encode(values, fmt, layout) if len(values) else expected[:0]
        as_table = pe.Table.from_packed(encoded, fmt, dim=dim, layout=layout)
        given = as_table if rng.random() < 0.3 else values
        if rng.random() < 0.5:
            rows = rng.integers(0, len(live), len(values))
            live.update(rows, given)
            for row, stored in zip(rows, encoded, strict=True):
                expected[row] = stored
        else:
            assert live.append(given).tolist() == list(range(len(expected), len(live)))
            expected = np.vstack([expected, encoded])
        assert_array_equal(live.packed, expected)
    ids, offsets = make_bags(rng, len(live), [3, 0, 30])
    reference.assert_pooled(pool(ids, live, offsets), live, ids, offsets, "sum")
    assert_array_equal(source.packed, original)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_last_value_for_a_row_wins(threads):
    pe.set_num_threads(threads)
    live = pe.LiveTable(W)
    live.update([1, 2, 1], rows_of(5, 6, 7))
    assert column(live) == [1, 7, 6, 1000]


@pytest.mark.parametrize("bend", [read_only, spread, byte_swapped, np.asfortranarray, np.float64])
def test_matrices_as_users_have_them(bend):
    matrix = bend(W.copy())
    live = pe.LiveTable(matrix)
    live.update(spread(np.uint8([0, 3])), bend(rows_of(2, 4)))
    assert (live.format, column(live), matrix[0, 0]) == ("fp32", [2, 10, 100, 4], 1)


def test_one_row_needs_no_list_and_no_row_is_fine():
    live = pe.LiveTable(np.empty((0, 2), "f2"))
    assert live.append([1, 2]).tolist() == [0] and live.append([]).tolist() == []
    live.update(0, [3.0, 4.0])
    live.update([], [])
    assert (live.format, live.dequantize().tolist()) == ("fp16", [[3, 4]])


def test_a_search_sees_the_new_rows_norm(isa):
    live, query = pe.LiveTable(pe.quantize(W, "int8")), np.arange(8.0)
    assert pe.top_k(query, live, 1, metric="cosine")[0] < 0.9
    live.update([2], 3 * query)
    (score,), (row,) = pe.top_k(query, live, 1, metric="cosine")
    assert (row, score) == (2, pytest.approx(1, abs=1e-4))


def test_the_source_is_not_watched():
    matrix = W.copy()
    live = pe.LiveTable(matrix)
    again = pe.LiveTable(live)
    matrix[0] = 5
    live.update([1], rows_of(6))
    assert (column(live), column(again)) == ([1, 6, 100, 1000], [1, 10, 100, 1000])


def test_a_table_can_give_itself_its_values():
    live = pe.LiveTable(W)
    live.update([3, 2, 1, 0], live)
    live.append(live[:1])
    assert column(live) == [1000, 100, 10, 1, 1000]


def test_padded_rows_stay_padded():
    packed = pe.quantize(W, "int8", layout="tbe").packed
    live = pe.LiveTable(
        pe.Table.from_packed(np.pad(packed, [(0, 0), (0, 4)]), "int8", dim=8, layout="tbe")
    )
    live.update([0], rows_of(2))
    live.append(rows_of(*[3] * 100))
    assert (live.packed.shape, column(live)[:6]) == ((104, 16), [2, 10, 100, 1000, 3, 3])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: t.update([1, 4], rows_of(5, 6)), IndexError, r"rows\[1\] = 4 .* of 4 rows"),
        (lambda t: t.update([2, 2, -1], rows_of(5, 6, 7)), IndexError, r"rows\[2\] = -1"),
        (lambda t: t.update(np.uint64([0, 2**63]), rows_of(5, 6)), IndexError, r"rows\[1\]"),
        (lambda t: t.update([0.5], rows_of(5)), TypeError, "rows must hold integers"),
        (lambda t: t.update([[0]], rows_of(5)), ValueError, "rows must have 1 dimension"),
        (lambda t: t.update([0, 1], rows_of(5)), ValueError, "values has 1 rows"),
        (lambda t: t.update([0, 1], rows_of(5, np.nan)), ValueError, "row 1 of values"),
        (lambda t: t.append(rows_of(5, np.inf)), ValueError, "row 1 of values"),
        (lambda t: t.append(rows_of(5, dim=7)), ValueError, "8 columns"),
        (lambda t: t.append([["a"] * 8]), TypeError, "values must"),
        (lambda t: t.append(pe.quantize(W, "int4")), ValueError, "pyembed.quantize converts"),
        (lambda t: t.packed.fill(0), ValueError, "read-only"),
    ],
)
def test_an_error_changes_nothing(change, error, message):
    live = pe.LiveTable(pe.quantize(W, "int8"))
    with pytest.raises(error, match=message):
        change(live)
    assert column(live) == [1, 10, 100, 1000]


def test_a_batch_and_a_slice_follow_their_table_as_it_grows():
    live = pe.LiveTable(W)
    backwards = live[::-1][1:]
    lookup = pe.TableBatch({"items": live, "slice": backwards}, on_bad_index="skip")
    assert lookup({"items": [4], "slice": [1]})[0, ::8].tolist() == [0, 10]
    live.append(rows_of(*range(5, 500)))
    live.update([1], rows_of(7))
    assert lookup({"items": [[4, 1]], "slice": [1]})[0, ::8].tolist() == [12, 7]
    assert (column(backwards), lookup.bad_index_count) == ([100, 7, 1], 1)


def test_a_table_that_is_tied_to_a_vocabulary_cannot_grow():
    live = pe.LiveTable(W)
    lookup = pe.TableBatch([live], index_remapping=pe.Vocabulary(list("abcd")))
    with pytest.raises(ValueError, match="Collection"):
        live.append(W)
    live.update([1], rows_of(7))
    assert (len(live), lookup({0: ["b"]})[0, 0]) == (4, 7)


def test_search_goes_by_row_number_wherever_the_rows_lie(isa, rng):
    matrix = rng.integers(0, 3, (3000, 8)).astype("f4")  # with many ties
    live, bias, mask = pe.LiveTable(matrix), rng.integers(0, 2, 3000), rng.random(3000) < 0.6
    for _ in range(3):
        rows = rng.permutation(3000)[:900]
        live.update(rows, matrix[rows])
    for options in (
        {},
        {"where": mask, "bias": bias},
        {"rows": [*rows, pe.NO_ROW], "exclude": rows[:9]},
    ):
        for ours, due in zip(
            *(pe.top_k(W, each, 40, **options) for each in (live, matrix)), strict=True
        ):
            assert ours.tolist() == due.tolist()
    assert pe.score(W, live, bias=bias).tolist() == pe.score(W, matrix, bias=bias).tolist()
    with pytest.raises(IndexError, match=r"rows\[1\] = 3000"):
        pe.score(W, live, [0, 3000])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))]
)
def test_a_copy_is_live_and_separate(duplicate):
    live = pe.LiveTable(W)
    other, part = duplicate(live), duplicate(live[1:])
    other.append(rows_of(5))
    live.update([1], rows_of(6))
    assert (column(other), column(part)) == ([1, 10, 100, 1000, 5], [10, 100, 1000])


def test_a_file_is_shared_until_it_is_touched(tmp_path):
    path = tmp_path / "tables.safetensors"
    pe.save(path, {"a": W, "b": np.ones((50_000, 256), "f4"), "c": W})
    stored = path.read_bytes()
    grown = run_python(f"""
        import resource, numpy as np, pyembed as pe
        tables = pe.load({str(path)!r}, mmap=True)
        pe.LiveTable(tables["a"]).update([0], np.ones(8))
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        before, live = peak(), pe.LiveTable(tables["b"])
        live.update([0, 49_999], np.full((2, 256), 2.0))
        live.append(np.full((9, 256), 3.0))
        assert pe.embedding([0, 1, 49_999, 50_008], live)[:, 0].tolist() == [2, 1, 2, 3]
        assert tables["b"][-1:].dequantize()[0, 0] == tables["c"].dequantize()[0, 0] == 1
        print(peak() / before)
    """)
    assert float(grown.stdout) < 1.3 and path.read_bytes() == stored


@pytest.mark.parametrize("rows", [slice(None), slice(1, None), slice(None, None, 2)])
@pytest.mark.parametrize("replaced", [False, True])
def test_the_rows_are_those_that_were_loaded(tmp_path, rows, replaced):
    path = tmp_path / "tables.safetensors"
    pe.save(path, {"t": W})
    table = pe.load(path, mmap=True)["t"][rows]
    if replaced:
        pe.save(path, {"t": 2 * W})
    live = pe.LiveTable(table)
    live.append(rows_of(*[5] * 1000))
    assert column(live) == [*W[rows, 0], *[5] * 1000]


def test_readers_see_whole_rows():
    first, second = (pe.LiveTable(np.zeros((64, 2048), "f4")) for _ in range(2))
    ids, lookup = np.arange(64), pe.TableBatch([second, first, second])
    reads = [
        lambda: assert_whole(pe.embedding(ids, first)),
        lambda: assert_whole(pe.embedding_bag(ids[:, None], first[:64], mode="max")),
        lambda: assert_whole_sums(pe.top_k(np.ones(2048), second, 64)[0]),
        lambda: assert_whole(second.take(ids).dequantize()),
        lambda: assert_whole(lookup(np.tile(ids, 3), np.arange(193)).reshape(-1, 2048)),
    ]
    with repeating(rewriter(first), rewriter(second), *reads):
        for _ in range(20):
            (row,) = first.append(np.full(2048, 0.5))
            assert pe.embedding([row], first)[0, 0] == 0.5
            for read in reads:
                read()


def test_appends_from_many_threads_get_rows_of_their_own():
    live, placed = pe.LiveTable(W), {}

    def add():
        value = threading.get_native_id() % 1000
        placed[live.append(rows_of(value))[0]] = value

    with repeating(add, add):
        while len(live) < 300:
            add()
    assert column(live)[4:] == [placed[row] for row in range(4, len(live))]


def test_saves_and_pickles_fall_between_updates(tmp_path):
    live = pe.LiveTable(np.zeros((2000, 300), "f4"))
    with repeating(rewriter(live)):
        for _ in range(5):
            pe.save(tmp_path / "t", {"t": live, "part": live[:9]})
            saved = pe.load(tmp_path / "t", verify=True)
            assert len({*column(saved["t"]), *column(saved["part"])}) == 1
            assert len(set(column(pickle.loads(pickle.dumps(live))))) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@forks_beside_threads
def test_a_fork_during_updates_leaves_a_usable_table():
    live = pe.LiveTable(np.zeros((500, 1024), "f4"))
    with repeating(rewriter(live), live.dequantize):
        for _ in range(10):
            if not (child := os.fork()):
                status = 1
                try:
                    signal.alarm(60)
                    assert_whole(live.dequantize())
                    live.update([0], np.full(1024, -1.0))
                    status = int(column(live)[0] != -1)
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0


def test_values_may_be_a_view_of_the_tables_own_bytes():
    live = pe.LiveTable(W)
    live.update([1, 0], pe.Table.from_packed(live.packed, "fp32")[:2])
    assert column(live) == [10, 1, 100, 1000]


def test_a_negative_padding_row_stays_put_as_the_table_grows():
    live = pe.LiveTable(W)
    lookup = pe.TableBatch([live], padding_idx=-1)
    live.append(rows_of(5))
    assert lookup([3, 4], [0, 1, 2])[:, 0].tolist() == [0, 5]
