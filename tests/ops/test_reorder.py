import numpy as np
import pytest
import reference
from helpers import random_requests, spread
from numpy.testing import assert_array_equal
from reference import BF16, offsets_of

import pyembed as pe


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("dtype", ["u1", BF16, "i4", "f8", "c16"], ids=str)
def test_the_fbgemm_signatures_match_the_oracle(isa, rng, shared, dtype):
    for _ in range(20):
        flags = [shared] * rng.integers(1, 4)
        lengths, values, candidates = random_requests(rng, flags, dtype)
        moved_lengths, moved = reference.reorder(lengths, values, candidates, flags)
        source, target, requests = (
            offsets_of(x).astype(rng.choice(["i4", "i4", "i8", "u4"]))
            for x in (lengths, moved_lengths, candidates)
        )
        total = candidates.sum()
        pe.set_num_threads(rng.integers(1, 4))
        assert_array_equal(
            pe.reorder_batched_ad_lengths(lengths, requests, total, shared), moved_lengths
        )
        result = pe.reorder_batched_ad_indices(
            source, values, target, requests, total, shared, len(moved)
        )
        assert (result.dtype, result.tobytes()) == (dtype, moved.tobytes())
        borders = source[(np.arange(len(requests)) if shared else requests) * len(flags)]
        pieces = np.split(values, borders)[1:-1]
        result = pe.cat_reorder_batched_ad_indices(source, pieces, target, requests, None, shared)
        assert result.tobytes() == moved.tobytes()


def test_reorder_requests_matches_the_oracle(isa, rng):
    for _ in range(40):
        flags = rng.random(rng.integers(1, 5)) < 0.5
        lengths, values, candidates = random_requests(rng, flags)
        moved_lengths, moved = reference.reorder(lengths, values, candidates, flags)
        ids, offsets, weights = pe.reorder_requests(
            spread(lengths), spread(values), candidates, values / 2, broadcast=flags
        )
        assert_array_equal(ids, moved)
        assert_array_equal(offsets, offsets_of(moved_lengths))
        assert_array_equal(weights, moved / 2)


@pytest.mark.parametrize("shared", [False, True])
def test_any_wrong_offset_is_found(isa, rng, shared):
    candidates = np.array([70, 0, 3, 17])
    lengths = rng.integers(1, 4, 2 * (4 if shared else 90))
    values = np.arange(lengths.sum())
    moved_lengths, _ = reference.reorder(lengths, values, candidates, [shared] * 2)
    for dtype in ["i4", "i8"]:
        for side in range(2):
            for at in range(len([lengths, moved_lengths][side]) + 1):
                pair = [offsets_of(lengths).astype(dtype), offsets_of(moved_lengths).astype(dtype)]
                harmless = shared and side == 0 and at == 3  # inside the request without candidates
                pair[side][at] += rng.choice([-5, 2**30] if harmless else [-1, 1, 2**30, -(2**30)])
                with pytest.raises(ValueError, match="offsets"):
                    pe.reorder_batched_ad_indices(
                        pair[0], values, pair[1], offsets_of(candidates), None, shared
                    )


@pytest.mark.parametrize("shared", [False, True])
def test_a_few_candidates_each(isa, rng, shared):
    candidates, flags = np.array([1, 4, 2, 3, 5, 4]), [shared] * 9
    lengths = rng.integers(1, 6, 9 * (6 if shared else 19))
    lengths[20] = 90
    values = rng.integers(0, 2**30, lengths.sum(), "i4")
    moved_lengths, moved = reference.reorder(lengths, values, candidates, flags)
    source, target = (offsets_of(x).astype("i4") for x in (lengths, moved_lengths))

    def reorder():
        requests = offsets_of(candidates)
        return pe.reorder_batched_ad_indices(source, values, target, requests, None, shared)

    assert_array_equal(reorder(), moved)
    for offsets in source, target:
        for at in range(len(offsets)):
            change = rng.choice([-1, 1, 2**30, -(2**30)])
            offsets[at] += change
            with pytest.raises(ValueError, match="offsets"):
                reorder()
            offsets[at] -= change


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", ">i4"])
def test_a_negative_length_is_found_anywhere(isa, rng, dtype):
    pe.set_num_threads(3)
    for count, places in [(70, range(70)), (3_000_001, rng.integers(0, 3_000_001, 3))]:
        lengths, requests = np.full(count, np.iinfo(dtype).max, dtype), np.array([0, count])
        assert_array_equal(pe.reorder_batched_ad_lengths(lengths, requests), lengths)
        for at in places:
            lengths[at] = -128
            with pytest.raises(ValueError, match=rf"cat_ad_lengths\[{at}\] = -128"):
                pe.reorder_batched_ad_lengths(lengths, requests)
            lengths[at] = 1


def test_large_unsigned_lengths_are_not_negative(isa):
    lengths = np.array([255, 128, 3, 4], "u1")
    assert pe.reorder_batched_ad_lengths(lengths, np.arange(3)).tolist() == [255, 3, 128, 4]


def test_offsets_that_fall_on_both_sides_are_found(isa):
    offsets = np.arange(0, 3000, 5, "i4")[:401]
    offsets[10] = offsets[11] + 1
    with pytest.raises(ValueError, match="offsets"):
        pe.reorder_batched_ad_indices(offsets, np.arange(2000), offsets, [0, 4])


@pytest.mark.parametrize("length", [1, 3, 20, 255, 256, 1000, 5000])
def test_one_request_broadcast_to_many(isa, rng, length):
    values = rng.integers(0, 256, length, np.uint8)
    for threads, count in [(1, 601), (3, 4_000_000 // length)]:
        pe.set_num_threads(threads)
        out = np.zeros(length * count + 2, np.uint8)
        target = np.arange(count + 1, dtype="i4") * length
        pe.reorder_batched_ad_indices(
            [0, length], values, target, [0, count], count, True, out=out[1:-1]
        )
        assert_array_equal(out, np.pad(np.tile(values, count), 1))


def test_padding_to_a_batch_size(isa):
    lengths = pe.reorder_batched_ad_lengths([1, 2, 0, 1, 2, 1], [0, 2, 3], 3, max_batch_size=4)
    assert lengths.tolist() == [1, 2, 2, 0, 0, 1, 1, 0]
    pieces = [[10, 11, 12, 13], [20, 21, 22]]
    result = pe.cat_reorder_batched_ad_indices(
        [0, 1, 3, 3, 4, 6, 7], pieces, offsets_of(lengths), [0, 2, 3], 3, False, 7, max_batch_size=4
    )
    assert result.tolist() == [10, 11, 12, 20, 21, 13, 22]


def test_sequence_embeddings_move_whole_rows(isa):
    rows = np.arange(21, dtype="f2").reshape(3, 7).T
    result = pe.reorder_batched_sequence_embeddings(
        [0, 1, 3, 3, 4, 6, 7], rows, [0, 1, 3, 5, 5, 6, 7], [0, 2, 3], 3
    )
    assert_array_equal(result, rows[[0, 1, 2, 4, 5, 3, 6]])


def test_pieces_of_one_size_but_different_types_are_refused():
    offsets, pieces = np.arange(3), [np.ones(1, "i4"), np.ones(1, "f4")]
    with pytest.raises(TypeError, match=r"cat_ad_indices\[1\] is float32"):
        pe.cat_reorder_batched_ad_indices(offsets, pieces, offsets, offsets)


def test_lists_of_64_bit_ids_keep_every_bit():
    assert pe.reorder_requests([1, 1], [3, 2**63 + 5], [2])[0].tolist() == [3, 2**63 + 5]


def test_no_requests():
    assert pe.reorder_batched_ad_lengths([], [0], 0).size == 0
    assert pe.reorder_batched_ad_indices([0], [], [0], [0], 0, True).size == 0
    assert pe.cat_reorder_batched_ad_indices([0], [], [0], [0], 0, False, 0).size == 0
    assert pe.reorder_requests([], [], [])[1].tolist() == [0]


def broadcast_pair(*arguments, **options):
    return pe.reorder_batched_ad_indices([0, 2], [7, 8], [0, 2, 4], [0, 2], *arguments, **options)


def test_sizes_are_optional():
    assert broadcast_pair(broadcast_indices=True).tolist() == [7, 8, 7, 8]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: broadcast_pair(2, True, 2), "num_indices_after_broadcast=2"),
        (lambda: broadcast_pair(2, True, 6), "num_indices_after_broadcast=6"),
        (lambda: broadcast_pair(3, True), "num_ads_in_batch=3"),
        (lambda: broadcast_pair(2, False), "not a multiple of the 2 candidates"),
        (lambda: broadcast_pair(2, True, out=np.empty(5, int)), "out has shape"),
        (lambda: pe.reorder_batched_ad_lengths([1, 1], [0, 2, 1]), r"batch_offsets\[2\] = 1"),
        (lambda: pe.reorder_batched_ad_lengths([1, -1], [0, 2]), r"cat_ad_lengths\[1\] = -1"),
        (lambda: pe.reorder_batched_ad_lengths([1, 1], [0, 2], 2, False, 1), "max_batch_size=1"),
        (lambda: pe.reorder_batched_ad_lengths([1], [0, 2], 2, True, 4), "max_batch_size"),
        (
            lambda: pe.reorder_batched_ad_lengths([1], [0, 2**50], None, True),
            "more than this machine",
        ),
        (
            lambda: pe.cat_reorder_batched_ad_indices(
                [0, 1, 3], [[1, 2], [3]], [0, 1, 3], [0, 1, 2]
            ),
            r"cat_ad_indices\[0\] has 2 entries",
        ),
        (
            lambda: pe.reorder_batched_ad_indices([0, 1, 3], [7, 8, 9], [0, 2, 3], [0, 2]),
            r"reordered_cat_ad_offsets\[0:2\] makes a segment of 2",
        ),
        (
            lambda: pe.reorder_batched_ad_indices([0, 4, 3], [7, 8, 9], [0, 4, 3], [0, 2]),
            r"^cat_ad_offsets\[2\] = 3 is below",
        ),
        (lambda: pe.reorder_batched_ad_indices([0, 1], [7], [1, 2], [0, 1]), "must be 0"),
        (lambda: pe.reorder_batched_ad_indices([0, 1], [7], [0, 1], []), "batch_offsets is empty"),
        (lambda: pe.reorder_batched_ad_lengths(np.array([1, -1], ">i4"), [0, 2]), r"\[1\] = -1"),
        (lambda: pe.reorder_requests([1, 1], [5], [2]), "lengths add up to 2"),
        (lambda: pe.reorder_requests([1], [5], [-1]), r"candidates\[0\] = -1"),
        (lambda: pe.reorder_requests([1], [5], [2], broadcast=[True, False]), "need 3"),
        (lambda: pe.reorder_requests([1], [5], [1], [1.0, 2.0]), "weights has 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
