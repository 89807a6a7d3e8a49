import numpy as np
import pytest
import reference
from helpers import W, make_bags, make_table, pool, spread, unaligned
from reference import BF16, KINDS
from training_reference import assert_gradient, backward

import pyembed as pe
from pyembed._training.backward import batch_weights_gradient, weights_gradient

WIDTHS = [1, 3, 8, 17, 64, 100, 255]


def columns_of(values):
    return np.repeat(np.float32(values)[:, None], 8, axis=1)


def dense(grad, *arguments, **options):
    rows, sums = pe.embedding_bag_backward(columns_of(grad), *arguments, **options)
    assert sums.dtype == np.float32
    return np.bincount(rows, sums[:, 0], 4).tolist()


def differentiate(grad, ids, table, offsets, mode, weights=None, of=None, **options):
    options |= {"mode": mode, "per_sample_weights": weights, "include_last_offset": True}
    return (of or pe.embedding_bag_backward)(grad, ids, table, offsets, **options)


def test_known_gradients(isa):
    assert dense([3, 5, 7], [0, 2, 1], W, [0, 2, 2], mode="max") == [0, 7, 3, 0]
    assert dense([3], [2, 2], W, [0], mode="max") == [0, 0, 3, 0]
    assert dense([6, 5, 7], [0, 3, 1, 3], W, [0, 3, 3], padding_idx=3) == [3, 3, 0, 0]
    for dtype in np.float16, BF16:
        assert dense([1] * 4096, np.ones((4096, 1), int), W.astype(dtype)) == [0, 4096, 0, 0]


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
def test_the_first_of_equals_wins_a_max_and_so_does_nan(isa, dtype):
    table = columns_of([5, 5, np.nan, -np.inf]).astype(dtype)
    for bag, winner in ([1, 0], 1), ([0, 2, 1], 2), ([2, 0], 2), ([3], 3):
        rows, sums = pe.embedding_bag_backward(np.ones((1, 8)), [bag], table, mode="max")
        assert sums.tolist() == [[float(row == winner)] * 8 for row in rows]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_against_the_oracle(isa, rng, mode):
    for dim in [*WIDTHS, 1100]:
        table = rng.integers(-3, 4, (40, dim)).astype("f4")  # with ties
        ids, offsets = make_bags(rng, 40, [*rng.integers(0, 7, 20), 1300 if dim < 9 else 0])
        grad = rng.standard_normal((21, dim), "f4")
        for weights, padding in (None, None), (rng.standard_normal(len(ids)), 7):
            weights = None if mode == "max" else weights
            actual = differentiate(grad, ids, table, offsets, mode, weights, padding_idx=padding)
            assert_gradient(
                actual, backward(table, grad, ids, offsets, mode, weights, padding), dim
            )


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
def test_every_format_gives_max_and_weights_their_gradients(isa, rng, fmt, layout):
    for dim in 5, 64, 1061:
        table = make_table(rng, fmt, dim, layout, rows=12)
        values, grad = reference.decode(table), rng.standard_normal((4, dim), "f4")
        ids, offsets = make_bags(rng, 12, [3, 0, 5, 1])
        expected = backward(values.astype("f4"), grad, ids, offsets, "max")
        assert_gradient(differentiate(grad, ids, table, offsets, "max"), expected, dim)
        dots = (values[ids] * np.repeat(grad, np.diff(offsets), axis=0)).sum(1)
        actual = differentiate(grad, ids, table, offsets, "sum", np.ones(9), weights_gradient)
        np.testing.assert_allclose(actual, dots, atol=1e-3)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("normalize", [False, True])
def test_float64_agrees_with_finite_differences(rng, mode, normalize):
    table, grad = rng.standard_normal((6, 3)), rng.standard_normal((4, 3))
    ids, offsets = np.array([0, 1, 5, 1, 2, 2, 4, 5]), [0, 4, 4, 7, 8]
    weights = None if mode == "max" else rng.standard_normal(8)
    options = {"padding_idx": 5, "normalize": normalize}
    options["row_weights"] = None if mode == "max" else rng.standard_normal(6)

    def slopes(array):
        found = np.empty(array.shape)
        for at in np.ndindex(array.shape):
            before, losses = array[at], []
            for change in 1e-6, -1e-6:
                array[at] = before + change
                losses.append((pool(ids, table, offsets, mode, weights, **options) * grad).sum())
            array[at], found[at] = before, (losses[0] - losses[1]) / 2e-6
        return found

    rows, sums = differentiate(grad, ids, table, offsets, mode, weights, **options)
    assert (rows.tolist(), sums.dtype) == ([0, 1, 2, 4], np.float64)
    np.testing.assert_allclose(sums, slopes(table)[rows], atol=1e-7)
    narrow = differentiate(grad, ids, table.astype("f4"), offsets, mode, weights, **options)[1]
    np.testing.assert_allclose(narrow, sums, atol=1e-4)
    if weights is not None:
        actual = differentiate(
            grad, ids, table, offsets, mode, weights, weights_gradient, **options
        )
        np.testing.assert_allclose(actual, slopes(weights), atol=1e-7)


def test_normalizing_keeps_its_range_and_passes_nothing_through_zeros():
    table = np.float32([[0, 0], [3e30, 4e30], [3e-30, 4e-30]])
    _, sums = pe.embedding_bag_backward([[4, -3]] * 3, [[0], [1], [2]], table, normalize=True)
    np.testing.assert_allclose(sums, [[0, 0], [8e-31, -6e-31], [8e29, -6e29]], rtol=1e-6)


def test_every_form_of_bags():
    padded, grad = np.array([[1, 2, 99], [99, 99, 99], [2, 99, 99]]), [4, 5, 6]
    for input, options in [
        ([[1, 2], [], [2]], {}),
        ([1, 2, 2], {"lengths": [2, 0, 1]}),
        (spread(np.uint8([1, 2, 2])), {"offsets": spread(np.int16([0, 2, 2]))}),
        (padded, {"lengths": [2, 0, 1]}),
        (padded[:, ::-1], {"mask": padded[:, ::-1] < 99, "dtype": "float16"}),
        (np.asfortranarray(np.minimum(padded, 3)), {"padding_idx": -1}),
    ]:
        assert dense(grad, input, W, **options) == [0, 2, 8, 0]


def test_gradients_as_users_have_them(rng):
    grad, ids = rng.integers(-9, 9, (5, 8)).astype("f4"), rng.integers(0, 4, (5, 6))
    expected = pe.embedding_bag_backward(grad, ids, W)[1]
    kinds = [grad.astype(kind) for kind in ("f2", "f8", ">f4", "i4", BF16)]
    for each in *kinds, spread(grad), unaligned(grad), np.asfortranarray(grad), grad.tolist():
        np.testing.assert_array_equal(pe.embedding_bag_backward(each, ids, W)[1], expected)


def test_what_is_not_finite_reaches_its_own_rows_alone():
    grad = columns_of([np.inf, 1])
    assert pe.embedding_bag_backward(grad, [[1, 2], [0, 0]], W, mode="max")[1][:, 0].tolist() == [
        1,
        0,
        np.inf,
    ]


def test_nothing_to_do():
    for grad, ids, offsets in (np.ones((0, 8)), [], []), (np.ones((2, 8)), [], [0, 0]):
        rows, sums = pe.embedding_bag_backward(grad, ids, W, offsets)
        assert (rows.shape, sums.shape) == ((0,), (0, 8))
    assert pe.embedding_bag_backward(np.ones((1, 0)), [[2]], W[:, :0])[1].shape == (1, 0)


def test_errors_name_their_cause():
    for grad, ids, offsets, error, message in [
        ([1], [0, 4], [0], IndexError, r"input\[1\] = 4 is out of range for a table of 4 rows"),
        ([1], [0, -1], [0], IndexError, r"input\[1\] = -1"),
        ([1, 1, 1], [0, 1, 2], [0, 2, 1], ValueError, r"offsets\[2\] = 1 is below"),
        ([1], [0, 1], [1], ValueError, r"offsets\[0\] = 1"),
        ([1, 1], [0, 1], [0, 3], ValueError, "past the 2 entries"),
        ([], [0, 1], [], ValueError, "in no bag"),
        ([1, 1], [0, 1], [0], ValueError, r"grad_output has shape \(2, 8\), but .* \(1, 8\)"),
    ]:
        for normalize in False, True:
            with pytest.raises(error, match=message):
                dense(grad, ids, W, offsets, normalize=normalize)


@pytest.mark.parametrize("num_rows", [3, 70_000, 2**40])
def test_threads_change_no_bit_and_cost_follows_the_batch(rng, num_rows):
    table = np.broadcast_to(W[0, :3], (num_rows, 3))
    ids = np.where(rng.random(200_000) < 0.7, 2, rng.integers(0, num_rows, 200_000))
    grad, results = rng.standard_normal((20_000, 3), "f4"), []
    for threads in 1, 2, 5:
        pe.set_num_threads(threads)
        results.append(pe.embedding_bag_backward(grad, ids.reshape(-1, 10), table, mode="sum"))
    rows, places = np.unique(ids, return_inverse=True)
    for actual_rows, sums in results:
        np.testing.assert_array_equal(actual_rows, rows)
        np.testing.assert_array_equal(sums, results[0][1])
    np.testing.assert_allclose(sums[:, 0], np.bincount(places, grad[:, 0].repeat(10)), atol=2e-3)


def test_keys_too_long_are_refused():
    table = np.broadcast_to(np.float16([1]), (2**61, 1))
    with pytest.raises(ValueError, match="rows times the batch's ids"):
        pe.embedding_bag_backward(np.ones((64, 1)), np.ones((64, 1), int), table)


def test_table_batches():
    tables = {"a": W, "b": pe.quantize(W, "int8")}
    lookup = pe.TableBatch(
        tables, feature_table_map=["a", "b", "a"], pooling="mean", on_missing="prune"
    )
    call = np.ones((1, 24)), [1, -1, 2, 1], [0, 2, 3, 4], [2, 3, 4, 5]
    assert batch_weights_gradient(lookup, *call).tolist() == [40, 0, 800, 80]
