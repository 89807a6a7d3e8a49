"""Narrow rows and few rows, which have loops of their own."""

import numpy as np
import pytest

import pyembed as pe

pytestmark = pytest.mark.usefixtures("isa")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("fmt", ["fp32", "fp16", "fp8", "int8", "int4", "int2"])
def test_every_narrow_width_is_copied_and_decoded(fmt):
    ids = np.random.default_rng(0).integers(0, 1100, 70)
    for dim in range(1, 41):
        table = pe.quantize(normal(1100, dim), fmt)
        np.testing.assert_array_equal(table.take(ids).packed, table.packed[ids])
        # Bags of one reach the same values through other loops.
        pooled = pe.embedding_bag(np.arange(1100)[:, None], table, mode="max")
        np.testing.assert_array_equal(pe.embedding(ids, table), pooled[ids])
        np.testing.assert_array_equal(table.dequantize(), pooled)
        np.testing.assert_array_equal(table[::2].dequantize(), pooled[::2])


@pytest.mark.parametrize("dim", [1, 3, 8, 50])
def test_joined_float_rows_are_encoded_and_the_first_bad_one_is_named(dim):
    matrix = normal(5000, dim)
    for rows in matrix, matrix[::2]:
        np.testing.assert_array_equal(
            pe.quantize(rows, "fp16").packed.view(np.float16), rows.astype(np.float16)
        )
    matrix[4321, -1], matrix[4322, 0] = 70_000, np.nan
    with pytest.raises(ValueError, match="row 4321 of matrix"):
        pe.quantize(matrix, "fp16")
    with pytest.raises(ValueError, match="row 4322 of matrix"):
        pe.quantize(matrix, "bf16")


@pytest.mark.parametrize("fmt", ["fp32", "int8", "int4", "int2"])
@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_a_batch_scores_narrow_rows_to_the_bit_as_one_query_does(fmt, metric):
    for dim in range(1, 19):
        table, queries = pe.quantize(normal(139, dim), fmt), normal(5, dim)
        alone = np.stack([pe.score(query, table, metric=metric) for query in queries])
        assert pe.score(queries, table, metric=metric).tobytes() == alone.tobytes()


@pytest.mark.parametrize("dim", [5, 70])
def test_cosines_hold_among_rows_of_every_size(dim):
    rows, queries = normal(150, dim).astype(float), normal(4, dim)
    sizes = np.resize([1, 1e-36, 1e-22, 0, 1e30, 1, 1], (150, 1))
    table = (rows * sizes).astype(np.float32)
    lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(rows, axis=1))
    cosines = pe.score(queries, table, metric="cosine")
    np.testing.assert_allclose(cosines, queries @ rows.T / lengths * (sizes.T > 0), atol=1e-5)
    assert cosines[0].tobytes() == pe.score(queries[0], table, metric="cosine").tobytes()


@pytest.mark.parametrize("k", [1, 2, 4, 8, 16, 17, 700])
def test_the_best_of_few_rows_come_in_order_through_ties_and_nans(k):
    table, queries = normal(1000, 4).round(), normal(9, 4).round()
    table[::3] = np.nan
    table[::9] = normal(112, 4)
    scores = pe.score(queries, table)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(pe.top_k(queries, table, k)[1], order)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.complex128])
def test_a_few_columns_are_selected(dtype):
    matrix = np.arange(1200).reshape(300, 4).astype(dtype)
    for source in matrix, matrix[::-1], matrix[:, ::2]:
        np.testing.assert_array_equal(pe.index_select(source, 1, [1, 0, 1]), source[:, [1, 0, 1]])
    with pytest.raises(IndexError, match=r"index\[1\] = 4"):
        pe.index_select(matrix, 1, [0, 4, 5])
