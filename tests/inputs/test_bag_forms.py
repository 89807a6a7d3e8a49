"""Bags as users have them, but for the forms of Arrow and of other libraries."""

import array
import sys
import threading
from collections import deque

import numpy as np
import pyarrow as pa
import pytest
import reference
from helpers import W, byte_swapped, spread, unaligned
from hypothesis import given, settings
from hypothesis import strategies as st

import pyembed as pe

BAGS = [[3], [0, 1], None, [], [2, 2]]
SUMS = [1000, 11, 0, 0, 200]
SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def sums(bags, **options):
    return pe.embedding_bag(bags, W, mode="sum", **options)[:, 0].tolist()


def objects(items):
    return np.fromiter(items, object)


@pytest.mark.parametrize("outer", [list, tuple, objects, deque, iter])
@pytest.mark.parametrize(
    "inner",
    [
        list,
        tuple,
        np.array,
        np.int32,
        np.uint64,
        objects,
        lambda bag: spread(np.int16(bag)),
        lambda bag: byte_swapped(np.int64(bag)),
        lambda bag: unaligned(np.int32(bag)),
        lambda bag: array.array("i", bag),
        lambda bag: list(map(np.int8, bag)),
        lambda bag: list(map(np.array, bag)),
        lambda bag: pa.array(bag, pa.int32()),
    ],
)
def test_lists_of_lists_or_of_arrays(outer, inner):
    assert sums(outer([None if bag is None else inner(bag) for bag in BAGS])) == SUMS


def test_nothing_to_do():
    assert pe.embedding_bag([], W).shape == pe.embedding_bag(objects([]), W).shape == (0, 8)
    assert pe.embedding_bag([], W, lengths=[]).shape == (0, 8)
    assert pe.embedding_bag([], W, mode="sum", mask=[], per_sample_weights=[]).shape == (0, 8)
    assert sums([[], None]) == sums([None, None]) == sums([], lengths=[0, 0]) == [0, 0]
    assert sums(np.empty((2, 0), int), mask=np.empty((2, 0))) == [0, 0]


@pytest.mark.parametrize(
    "weights",
    [
        [[1], [2, 3], [], None, [0.5, True]],
        [np.float16([1]), np.int8([2, 3]), [], [], np.float32([0.5, 1])],
        [1, 2, 3, 0.5, 1],
        pa.array([[1], [2, 3], [], None, [0.5, 1]]),
    ],
)
def test_weights_are_ragged_alike_or_flat(weights):
    assert sums(BAGS, per_sample_weights=weights) == [1000, 32, 0, 0, 150]


@pytest.mark.parametrize("ids", [list, np.array, pa.array])
@pytest.mark.parametrize("weights", [list, np.array, pa.array])
def test_lists_of_one_length_go_with_matrices(ids, weights):
    given = weights([[1, 2], [3, 4]])
    assert sums(ids([[0, 1], [2, 3]]), per_sample_weights=given) == [21, 4300]


def test_lengths_divide_flat_indices():
    assert sums([3, 0, 1, 2, 2], lengths=spread(np.uint8([1, 2, 0, 0, 2]))) == SUMS


@pytest.mark.parametrize("form", [list, np.array, np.asfortranarray, pa.array])
@pytest.mark.parametrize("flag", [bool, np.uint8, np.int16, np.int32, int, np.float16])
def test_what_lies_outside_a_bag_is_not_checked(form, flag):
    ids = form([[-100, 1, 2], [3, 99, 2**40], [-1, -1, -1], [0, 7, 1]])
    mask = np.array([[0, 1, 1], [1, 0, 0], [0, 0, 0], [1, 0, 1]], flag)
    weights = np.where(mask, 2, np.nan)
    assert sums(ids, mask=mask) == sums(ids, mask=mask.tolist()) == [110, 1000, 0, 11]
    assert sums(ids, mask=mask, per_sample_weights=weights) == [220, 2000, 0, 22]
    assert sums(ids, lengths=[0, 1, 0, 1], per_sample_weights=weights) == [0, 2000, 0, 2]
    assert pe.embedding_bag(ids, W, mask=mask)[:, 0].tolist() == [55, 1000, 0, 5.5]


def test_padding_in_lists_may_be_anything():
    ids, weights = [[1, None, "pad"], [2, 3, 0.5, 2**70, []]], [[2, None, ""], [1, 1, 0, [], None]]
    assert sums(ids, lengths=[1, 2], per_sample_weights=weights) == [20, 1100]
    assert sums(pa.array([[None, 1], [2]]), mask=[[0, 1], [1]]) == [10, 100]


@pytest.mark.parametrize(
    ("bags", "options", "error", "message"),
    [
        ([[0], [1, 4]], {}, IndexError, r"input\[1\]\[1\] = 4 is out of range"),
        ([[0], [1, 2**63]], {}, IndexError, r"input\[1\]\[1\] = 9223372036854775808 is out"),
        ([[0], [1, 2**64]], {}, IndexError, r"input\[1\]\[1\] is a number that no 64-bit"),
        ([[-1], np.uint64([0, 2**63])], {}, IndexError, r"input\[1\]\[1\] is 2\*\*63 or more"),
        ([[0], [1, 2.0]], {}, TypeError, r"integers, not float, which is at input\[1\]\[1\]"),
        ([[0], np.ones(2)], {}, TypeError, r"not float64, which is at input\[1\]\[0\]"),
        ([[0], [1, True]], {}, TypeError, r"not bool, which is at input\[1\]\[1\]"),
        ([[], ["1"]], {}, TypeError, r"not str, which is at input\[1\]\[0\]"),
        ([[0], np.array([1], "m8[ns]")], {}, TypeError, r"timedelta64, which is at input\[1\]"),
        ([[0], [1, None]], {}, ValueError, r"a null, at input\[1\]\[1\]"),
        ([[0], np.ma.array([1, 2], mask=[0, 1])], {}, ValueError, r"null, at input\[1\]\[1\]"),
        ([[0], [1, [2]]], {}, ValueError, r"input\[1\]\[1\] is a list: it is nested too deep"),
        ([[0], np.int32([[1]])], {}, ValueError, r"input\[1\]\[0\] is a list"),
        ([[0], 1], {}, ValueError, r"input\[1\] must be a list or an array, .* not int"),
        ([[0], "12"], {}, ValueError, r"input\[1\] must be a list or an array, .* not str"),
        ([[0], {1: 2}], {}, ValueError, r"input\[1\] must be a list or an array, .* not dict"),
        ([0, [1]], {"lengths": [2]}, ValueError, r"input\[1\] is a list"),
        ({"input_ids": [[0]]}, {}, TypeError, "input must be a sequence or an array, not dict"),
        ({0, 1}, {"lengths": [1, 1]}, TypeError, "input must have an order"),
        ([[0], []], {"offsets": [0]}, ValueError, "offsets must be None"),
        ([0], {"offsets": [0], "lengths": [1]}, ValueError, "only one of"),
        ([[0]], {"mask": [[1]], "lengths": [1]}, ValueError, "only one of"),
        ([0, 1], {"lengths": [1]}, ValueError, "add up to 1, but input has 2"),
        ([0, 1], {"lengths": [3, -1]}, ValueError, r"lengths\[1\] = -1 is not a length"),
        ([0], {"lengths": [2**63 - 1, 2**63 - 1, 3]}, ValueError, r"lengths\[0\]"),
        ([0, 1], {"lengths": [1.0, 1.0]}, TypeError, "lengths must hold integers"),
        ([[0, 1], [2]], {"lengths": [1, 2]}, ValueError, r"\[1\] = 2, but input\[1\] has 1"),
        ([[0, 1]], {"lengths": [1, 1]}, ValueError, "lengths has 2 entries, but input has 1 rows"),
        (np.int8([[9, 0], [1, 7]]), {"lengths": [0, 2]}, IndexError, r"input\[1, 1\] = 7"),
        ([[9], [1, 9, 7]], {"mask": [[0], [1, 0, 1]]}, IndexError, r"input\[1\]\[2\] = 7"),
        ([0, 1], {"mask": [1, 1]}, ValueError, "mask needs input to be 2-D"),
        (np.int8([[0, 1]]), {"mask": [[0, -np.inf]]}, ValueError, r"mask\[0, 1\] = -inf"),
        (np.int8([[0, 1]]), {"mask": np.ones((2, 1))}, ValueError, r"mask has shape \(2, 1\)"),
        ([[0], [1]], {"mask": [[1], [None]]}, ValueError, r"null, at mask\[1\]\[0\]"),
        ([[0], [1]], {"mask": [[1], [1, 0]]}, ValueError, r"mask\[1\] and input\[1\] differ"),
    ],
)
def test_errors_give_the_position(bags, options, error, message):
    with pytest.raises(error, match=message):
        sums(bags, **options)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([[1], [2], [3]], ValueError, "has 3 lists, but input has 2"),
        ([[1, 2], [3]], ValueError, r"per_sample_weights\[0\] and input\[0\] differ"),
        ([1, 2], ValueError, "one weight for each index"),
        ([[1], [2, None]], ValueError, r"null, at per_sample_weights\[1\]\[1\]"),
        ([1, 2, None], ValueError, r"nulls, the first at per_sample_weights\[2\]"),
        ([[1], [2, "3"]], TypeError, r"not str, which is at per_sample_weights\[1\]\[1\]"),
        ([[1j], [2, 3]], TypeError, r"not complex, which is at per_sample_weights\[0\]\[0\]"),
        ([[10**400], [2, 3]], ValueError, r"per_sample_weights\[0\]\[0\] is a number that no"),
    ],
)
def test_bad_weights(weights, error, message):
    with pytest.raises(error, match=message):
        sums([[0], [1, 2]], per_sample_weights=weights)


def test_a_list_that_holds_itself():
    bags = [[0]]
    bags.append(bags)
    with pytest.raises(ValueError, match=r"input\[1\]\[0\] is a list"):
        sums(bags)


class Meddler:
    """An integer that changes a list when it is read."""

    def __init__(self, change):
        self.change = change

    def __index__(self):
        self.change()
        return 1


@pytest.mark.parametrize("change", [list.clear, list.pop, lambda items: items.extend(items * 999)])
@pytest.mark.parametrize("victim", ["own bag", "outer", "later bag"])
def test_lists_that_change_during_the_call(change, victim):
    bags = [[0], [2, None, 2], [3, 3]]
    target = {"own bag": bags[1], "outer": bags, "later bag": bags[2]}[victim]
    bags[1][1] = Meddler(lambda: change(target))
    if victim == "later bag":
        assert sums(bags) == [1, 210, 1000 * len(target)]
    else:
        with pytest.raises(ValueError, match=r"input\[1\]") as caught:
            sums(bags)
        assert "changed size" in str(caught.value)


def test_lists_that_another_thread_changes():
    bags, done = [[np.array(1)] * 40 for _ in range(20)], threading.Event()

    def meddle():
        while not done.is_set():
            for bag in bags:
                bag[:] = [np.array(1)] * (100 - len(bag))

    interval, thread = sys.getswitchinterval(), threading.Thread(target=meddle)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(30):
            try:
                assert set(sums(bags)) <= {400, 600}
            except ValueError as error:
                assert "] changed size" in str(error)
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


STRANGERS = [None, 1.0, float("nan"), True, "1", b"1", [1], (), 4, -1, 2**63, 2**64, 1j, object()]
SPELLINGS = [int, np.int64, np.uint8, np.array]


@SEEDED
@given(st.data())
def test_bent_lists_give_the_right_answer_or_the_position(data):
    clean = data.draw(st.lists(st.lists(st.integers(0, 3), max_size=5), min_size=1, max_size=5))
    places = [(b, i) for b, bag in enumerate(clean) for i in range(len(bag))]
    bags = [[data.draw(st.sampled_from(SPELLINGS))(item) for item in bag] for bag in clean]
    weights = [[data.draw(st.integers(-3, 3)) for _ in bag] for bag in clean]
    kept = [[True] * len(bag) for bag in clean]
    options = {"per_sample_weights": [list(bag) for bag in weights]}
    if (selection := data.draw(st.sampled_from(["all", "mask", "lengths"]))) == "mask":
        options["mask"] = kept = [[data.draw(st.booleans()) for _ in bag] for bag in clean]
    elif selection == "lengths":
        options["lengths"] = lengths = [data.draw(st.integers(0, len(bag))) for bag in clean]
        kept = [[i < n for i in range(len(bag))] for bag, n in zip(clean, lengths, strict=True)]
    culprit = None
    if places and (bent := data.draw(st.sampled_from(["", "input", "per_sample_weights"]))):
        b, i = data.draw(st.sampled_from(places))
        if bent == "input":
            bags[b][i] = data.draw(st.sampled_from(STRANGERS))
        else:
            options[bent][b][i] = data.draw(st.sampled_from([None, "1", [1], 1j]))
        culprit = rf"{bent}\[{b}(\]\[|, ){i}\]" if kept[b][i] else None
    bags = data.draw(st.sampled_from([list, tuple, objects]))(bags)
    if culprit:
        with pytest.raises((TypeError, ValueError, IndexError), match=culprit):
            sums(bags, **options)
        return
    used = [(b, i) for b, i in places if kept[b][i]]
    offsets = reference.offsets_of([sum(flags) for flags in kept])
    ids, factors = [clean[b][i] for b, i in used], [weights[b][i] for b, i in used]
    assert sums(bags, **options) == reference.pool(W, ids, offsets, "sum", factors)[:, 0].tolist()
