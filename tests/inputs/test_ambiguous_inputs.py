"""Sets, nulls and weights, where a guess would give a wrong answer."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import W

import pyembed as pe

CODED = pa.chunked_array([pa.array([2, None, 1]).dictionary_encode()])


def test_a_pooled_bag_may_be_a_set():
    bags = [{0, 1}, frozenset(), [2]]
    assert pe.embedding_bag(bags, W, mode="sum")[:, 0].tolist() == [11, 0, 100]
    assert pe.TableBatch([W])({0: bags})[:, 0].tolist() == [11, 0, 100]


@pytest.mark.parametrize(
    "call",
    [
        lambda: pe.Vocabulary().extend(frozenset("ab")),
        lambda: pe.Vocabulary([1, 2]).rows({1, 2}),
        lambda: pe.Vocabulary([1, 2]).rows([{1, 2}]),
        lambda: pe.embedding_bag({0, 1}, W, [0, 1]),
        lambda: pe.embedding_bag({(0,), (1, 2)}, W),
        lambda: pe.embedding_bag([{0, 1}], W, lengths=[1]),
        lambda: pe.embedding_bag([{0, 1}], W, mask=[[1, 0]]),
        lambda: pe.embedding_bag([{0, 1}], W, mode="sum", per_sample_weights=[[1, 2]]),
        lambda: pe.embedding_bag([[0, 1]], W, mode="sum", per_sample_weights=[{1, 2}]),
        lambda: pe.embedding({0, 1}, W),
        lambda: pe.score(W[0], W, {0, 1}),
        lambda: pe.TableBatch([W])({0: {0, 1}}),
        lambda: pe.TableBatch([W])({0, 1}, [0, 1, 2]),
        lambda: pe.TableBatch([W], pooling="none")({0: [{0, 1}]}),
        lambda: pe.TableBatch([W]).take({0: [{0, 1}]}),
        lambda: pe.TableBatch({"a": W, "b": W}, feature_table_map={"a", "b"}),
        lambda: pe.TableBatch([W, W], pooling={"sum", "max"}),
    ],
)
def test_a_set_is_refused_where_order_matters(call):
    with pytest.raises(TypeError, match=r"\bset\b"):
        call()


@pytest.mark.parametrize(
    "column", [CODED, CODED.chunk(0), pa.array([2, None, 1]), pa.table({"a": CODED})]
)
@pytest.mark.parametrize(
    "call",
    [
        lambda ids: pe.embedding(ids, W),
        lambda ids: pe.index_select(W, 0, ids),
        lambda ids: pe.quantize(W, "int8").take(ids),
        lambda ids: pe.Vocabulary([5, 6, 7]).keys(ids),
        lambda values: pe.jagged_to_padded(values, [0, 3]),
        pe.lengths_to_offsets,
    ],
)
def test_a_null_is_never_a_number(column, call):
    with pytest.raises(ValueError, match=r"nulls, the first at \w+\[1(, 0)?\]"):
        call(column)


@pytest.mark.parametrize("nulls", [[None] * 2, pa.nulls(2), pa.chunked_array([pa.nulls(1)] * 2)])
def test_nulls_alone_are_empty_bags(nulls):
    zeros = np.zeros((2, W.shape[1]))
    assert np.array_equal(pe.embedding_bag(nulls, W), zeros)
    assert np.array_equal(pe.embedding_bag(nulls, W, mode="sum", per_sample_weights=nulls), zeros)
    assert np.array_equal(pe.TableBatch([W])({0: nulls}, None, {0: nulls}), zeros)
    with pytest.raises(ValueError, match="holds nulls"):
        pe.TableBatch([W], pooling="none")({0: nulls})


@pytest.mark.parametrize(
    "weights", [{"per_sample_weights": [[0.5, 0.5]]}, {"row_weights": [0.5] * len(W)}]
)
def test_weights_need_a_mode(weights):
    with pytest.raises(ValueError, match="with weights, mode must be given"):
        pe.embedding_bag([[0, 1]], W, **weights)
    assert pe.embedding_bag([[0, 1]], W, mode="sum", **weights)[0, 0] == 5.5
    assert pe.embedding_bag([[0, 1]], W, mode="mean", **weights)[0, 0] == 2.75
    assert pe.embedding_bag([[0, 1]], W[:, :1], normalize=True, **weights)[0, 0] == 1
    with pytest.raises(ValueError, match="with weights, mode must be given"):
        pe.embedding_bag_backward(W[:1], [[0, 1]], W, **weights)
