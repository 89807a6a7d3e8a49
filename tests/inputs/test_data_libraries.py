"""Bags, keys and weights as pandas, Polars, datasets, SciPy and torch hold them."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from helpers import W, run_python

import pyembed as pe

BAGS = [[3], [0, 1], None, [], [2, 2]]
FULL = [bag or [] for bag in BAGS]
SUMS = [1000, 11, 0, 0, 200]
COLUMNS = {"tags": [["a", "b"], [], ["z", "d"]], "other": [0.5, 1.5, None], "user": [7, 9, 8]}

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")]


def sums(bags, **options):
    return pe.embedding_bag(bags, W, mode="sum", **options)[:, 0].tolist()


def tensors(bags, dtype=torch.int64):
    return [torch.tensor(bag, dtype=dtype) for bag in bags]


def dataset(**columns):
    return datasets.Dataset.from_dict(columns)


FORMS = {
    "pandas": lambda: pd.Series(BAGS, index=list("edcba")),
    "pandas with gaps": lambda: pd.Series({0: [3], 1: [0, 1], 3: pd.NA, 4: [2, 2]}).reindex(
        range(5)
    ),
    "pandas of arrays": lambda: pa.array(BAGS).to_pandas(),
    "pandas on Arrow": lambda: pd.Series(BAGS, dtype=pd.ArrowDtype(pa.list_(pa.int32()))),
    "Polars": lambda: pl.Series(BAGS),
    "Polars, cut": lambda: pl.concat([pl.Series([[9], *BAGS[:2]]), pl.Series(BAGS[2:])])[1:],
    "datasets": lambda: dataset(ids=BAGS)["ids"],
    "datasets, selected": lambda: dataset(ids=BAGS[::-1]).select([4, 3, 2, 1, 0])["ids"],
    "datasets as torch": lambda: dataset(ids=FULL).with_format("torch")["ids"],
    "datasets, nested": lambda: dataset(text=[{"ids": bag} for bag in BAGS])["text"]["ids"],
    "datasets, transformed": lambda: dataset(
        ids=[[3 - i for i in bag] for bag in FULL]
    ).with_transform(lambda batch: {"ids": [[3 - i for i in bag] for bag in batch["ids"]]})["ids"],
    "tensors": lambda: tensors(FULL),
    "jagged": lambda: torch.nested.nested_tensor(tensors(FULL), layout=torch.jagged),
    "nested": lambda: torch.nested.nested_tensor(tensors(FULL, torch.int32)),
    "jagged with holes": lambda: torch.nested.nested_tensor_from_jagged(
        *tensors([[9, 3, 9, 0, 1, 9, 2, 2], [1, 3, 5, 6, 6, 8], [1, 2, 0, 0, 2]])
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_list_columns(form):
    assert sums(FORMS[form]()) == SUMS
    assert sums(FORMS[form](), per_sample_weights=FORMS[form]()) == [3000, 10, 0, 0, 400]
    assert pe.TableBatch({"a": W})({"a": FORMS[form]()})[:, 0].tolist() == SUMS


def test_polars_needs_no_pyarrow():
    code = """
        import sys
        sys.modules["pyarrow"] = None
        import numpy as np, polars as pl, pyembed as pe
        lookup = pe.TableBatch({"a": np.eye(2)}, index_remapping=pe.Vocabulary(["x", "y"]))
        print(lookup(pl.DataFrame({"a": [["y", "y"], None]})).tolist())
    """
    assert run_python(code).stdout == "[[0.0, 2.0], [0.0, 0.0]]\n"


@pytest.mark.parametrize("column", [pd.Series, pl.Series, pa.array])
def test_lists_of_one_length_work_wherever_a_matrix_does(column):
    table = pe.quantize(column([[1.0, 2.0], [3.0, 4.0]]), "fp16")
    assert pe.embedding(column([[1], [0]]), table).tolist() == [[[3, 4]], [[1, 2]]]
    with pytest.raises(ValueError, match="input is not a rectangular array"):
        pe.embedding(column([[1], [0, 1]]), table)


def test_frames_and_fixed_size_lists_are_matrices():
    ids = [[0, 1], [2, 3]]
    fixed = pl.Series(ids, dtype=pl.Array(pl.Int32, 2))
    for matrix in pd.DataFrame(ids), pl.DataFrame(ids, orient="row"), fixed:
        assert sums(matrix, per_sample_weights=matrix) == [10, 3200]
        assert pe.embedding(matrix, W).shape == (2, 2, 8)


@pytest.mark.parametrize("kind", ["csr_matrix", "csr_array", "csc_array", "coo_matrix", "torch"])
def test_the_data_of_a_sparse_matrix_are_its_weights(kind):
    dense = np.int64([[0, 2, 0, 1], [0, 0, 0, 0], [3, 0, -1, 0]])
    matrix = (
        torch.tensor(dense).to_sparse() if kind == "torch" else getattr(scipy.sparse, kind)(dense)
    )
    assert sums(matrix) == pe.TableBatch([W])({0: matrix})[:, 0].tolist() == [1020, 0, -97]
    with pytest.raises(ValueError, match="mode must be given"):
        pe.embedding_bag(matrix, W)
    assert pe.embedding_bag(matrix, W, mode="mean")[:, 0].tolist() == [510, 0, -48.5]
    with pytest.raises(ValueError, match="has weights of its own"):
        sums(matrix, per_sample_weights=np.ones(4))
    with pytest.raises(ValueError, match="its own weights works with mode 'sum' or 'mean'"):
        pe.embedding_bag(matrix, W, mode="max")


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 0, 2, 1]])
def test_an_entry_of_a_coo_matrix_may_come_in_parts(order):
    data, rows, columns = np.int64([[1, 5, 2, 4], [1, 1, 1, 3], [2, 0, 2, 1]])[:, order]
    matrix = scipy.sparse.coo_matrix((data, (rows, columns)), (5, 4))
    assert sums(matrix) == [0, 305, 0, 40, 0]
    assert pe.embedding_bag(matrix, W, mode="mean")[:, 0].tolist() == [0, 152.5, 0, 40, 0]


def test_a_coo_matrix_of_bools_counts_an_entry_once():
    assert sums(scipy.sparse.coo_matrix(([True, True], ([0, 0], [1, 1])), (1, 4))) == [10]


def test_torchrec_containers():
    from torchrec import KeyedJaggedTensor

    values, lengths = tensors([[0, 1, 2, 3], [1, 0, 2, 1]])
    batch = KeyedJaggedTensor(["b", "a"], values, torch.tensor([1.0, 2, 3, 4]), lengths)
    assert sums(batch["a"]) == [320, 4000]
    assert pe.TableBatch({"a": W, "b": W})(batch)[:, ::8].tolist() == [[320, 1], [4000, 0]]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame,
        lambda columns: pa.table(columns).to_pandas(),
        lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame,
        lambda columns: pl.DataFrame(columns).cast({"tags": pl.List(pl.Categorical)}),
        datasets.Dataset.from_dict,
    ],
)
def test_a_frame_is_a_mapping(frame):
    remappings = {"user": pe.Vocabulary([0, 7, 9]), "tags": pe.Vocabulary(list("abcd"))}
    lookup = pe.TableBatch({"user": W, "tags": W}, index_remapping=remappings)
    assert lookup(frame(COLUMNS))[:, ::8].tolist() == [[10, 11], [100, 0], [0, 1000]]
    with pytest.raises(KeyError, match="lacks the feature 'user'; it has 'tags'"):
        lookup(frame({"tags": COLUMNS["tags"]}))


WORDS, NUMBERS = ["b", "a long word that is not inline", "é"], [5, 2**60 + 1, -3]
KEY_COLUMNS = [
    *((WORDS, kind) for kind in (object, "str", "string[python]", "string[pyarrow]", "category")),
    *((NUMBERS, kind) for kind in (object, "Int64", "int64[pyarrow]", "category")),
    *((WORDS, kind) for kind in (pl.String, pl.Categorical, pl.Enum(WORDS[::-1]))),
    (NUMBERS, pl.Int64),
]


@pytest.mark.parametrize(("keys", "kind"), KEY_COLUMNS, ids=str)
def test_key_columns(keys, kind):
    def column(items):
        if kind is object or isinstance(kind, str):
            return pd.Series(items, dtype=object).astype(kind)
        return pl.Series(items, dtype=kind)

    words = pe.Vocabulary(column(keys))
    assert words.keys().tolist() == keys
    assert words.rows(column(keys[::-1])).tolist() == [2, 1, 0]
    with pytest.raises(ValueError, match=r"nulls, the first at keys\[1\]"):
        words.rows(column([keys[1], None]))
    lookup = pe.TableBatch([W], index_remapping=words)
    assert lookup({0: column([keys[1], None])})[:, 0].tolist() == [10, 0]


FLOAT_COLUMNS = [
    pd.Series,
    pd.Index,
    lambda ids: pd.Series(ids, dtype="Float64"),
    lambda ids: pd.Series(ids).astype("category"),
    lambda ids: pl.Series(pd.Series(ids).to_numpy()),
    lambda ids: pa.array(pd.Series(ids)),
]


@pytest.mark.parametrize("column", FLOAT_COLUMNS)
def test_ids_that_a_null_made_floats(column):
    words = pe.Vocabulary(column([7.0, 9.0]))
    assert list(words) == [7, 9] and words.rows(column([9.0, 7.0])).tolist() == [1, 0]
    assert pe.embedding(column([2.0, 1.0]), W)[:, 0].tolist() == [100, 10]
    assert sums(column([2.0, 1.0]), lengths=column([2.0])) == [110]
    lookup = pe.TableBatch([W], index_remapping=words)
    assert lookup({0: column([9, None, 7])})[:, 0].tolist() == [10, 0, 1]
    for call in words.rows, lambda ids: pe.embedding(ids, W):
        with pytest.raises(ValueError, match=r"nulls, the first at \w+\[1\]"):
            call(column([9, None, 7]))
        with pytest.raises(TypeError, match=r"not float64, which is at \w+\[1\]"):
            call(column([1, 1.5]))
        for large in 2.0**53, -(2.0**53), np.inf:
            with pytest.raises(ValueError, match=r"\[1\] is a float so large"):
                call(column([1.0, large]))


def test_float_ids_in_frames_and_labels():
    frame = pd.DataFrame({"a": [1, None], "b": [2, 3]})
    assert sums(frame, mask=frame.notna()) == [110, 1000]
    assert pe.embedding(frame.dropna(), W)[..., 0].tolist() == [[10, 100]]
    assert pe.TableBatch({"a": W})(pa.table(frame))[:, 0].tolist() == [10, 0]
    lookup = pe.TableBatch([W], index_remapping=[pd.Series([2.0, 1.0], index=[9.0, 7.0])])
    assert lookup({0: [7, 9]})[:, 0].tolist() == [10, 100]
    assert list(pe.Vocabulary(pd.Series([2.0**53 - 1]))) == [2**53 - 1]
    with pytest.raises(ValueError, match="may have been rounded"):
        pe.Vocabulary(pd.Series([2**24], dtype="float32"))


def test_nulls_never_become_ids():
    coded = pa.chunked_array([pa.array([2, None, 1]).dictionary_encode()])
    for column in pd.Series(pd.arrays.ArrowExtensionArray(coded)), coded.to_pandas():
        with pytest.raises(ValueError, match=r"nulls, the first at input\[1\]"):
            pe.embedding(column, W)
        with pytest.raises(ValueError, match=r"nulls, the first at input\[1, 0\]"):
            pe.embedding(column.to_frame(), W)
    for nulls in pd.Series([None, None]), pd.Series([np.nan] * 2), pl.Series([None, None]):
        assert sums(nulls) == sums(nulls, per_sample_weights=nulls) == [0, 0]


def test_a_tensor_given_as_out_counts_as_written():
    factor, out = torch.ones(1, requires_grad=True), torch.zeros(1, 8)
    loss = (factor * out).sum()
    pe.embedding_bag([[1]], W, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert pe.embedding([1], W, out=torch.zeros(1, 8))[0, 0] == 10


def test_a_pandas_index_gives_keys():
    for index in pd.Index(WORDS), pd.Index(NUMBERS), pd.RangeIndex(3), pd.Series(WORDS).unique():
        assert pe.Vocabulary(index).keys().tolist() == list(index)
    with pytest.raises(TypeError, match="keys must hold integers or strings"):
        pe.Vocabulary(pd.Series(pd.to_datetime(["2026-01-01"])))


@pytest.mark.parametrize(
    "weights",
    [
        *(
            pd.Series([1, None], dtype=kind)
            for kind in (None, object, "Float32", "Int64", "double[pyarrow]", "category")
        ),
        pd.Index([1, None]),
        pd.array([1.0, None]),
        pl.Series([1, None]),
        pl.Series([1.0, None]),
    ],
    ids=lambda weights: f"{type(weights).__name__}-{weights.dtype}",
)
def test_null_weights(weights):
    for call in (
        lambda: pe.embedding_bag([0, 1], W, [0], per_sample_weights=weights),
        lambda: pe.embedding_bag([[0]], W[:2], row_weights=weights),
        lambda: pe.TableBatch([W])([0, 1], [0, 2], weights),
        lambda: pe.reorder_requests([2], [0, 1], [1], weights),
    ):
        with pytest.raises(ValueError, match=r"the first at \w*weights\[1\]"):
            call()


def test_null_weights_in_lists_and_frames():
    weights = [[1.0, 2.0], [3.0, None]]
    for given in (
        pd.Series(weights),
        pa.array(weights).to_pandas(),
        pl.Series(weights),
        pl.Series(weights, dtype=pl.Array(pl.Float32, 2)),
        pd.DataFrame(weights),
        pl.DataFrame(weights, orient="row"),
    ):
        with pytest.raises(ValueError, match=r"per_sample_weights\[1(\]\[|, )1\]"):
            sums(np.int64([[0, 1], [2, 3]]), per_sample_weights=given)
