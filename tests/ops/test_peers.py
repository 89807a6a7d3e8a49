"""The same bytes and the same answers as PyTorch and FBGEMM, on valid input."""

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.tbe.utils import quantize_embs
from helpers import awkward_rows, make_bags, make_table, pool, random_requests
from numpy.testing import assert_array_equal
from peers import assert_close, make_tbe
from torch import from_numpy

import pyembed as pe

pytestmark = pytest.mark.slow

TORCH_NAMES = {"int8": "byte", "int4": "4bit", "int2": "2bit"}
FBGEMM = torch.ops.fbgemm


def torch_op(fmt, action):
    return getattr(torch.ops.quantized, f"embedding_bag_{TORCH_NAMES[fmt]}_{action}")


@pytest.mark.parametrize("fmt", TORCH_NAMES)
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_quantised_bytes_and_values(isa, rng, fmt, dtype):
    for dim in [8, 24, 72, 384]:
        matrix = (
            awkward_rows(rng, dim).astype(dtype) + 0
        )  # without -0, whose place decides its sign
        table = pe.quantize(matrix, fmt, method="minmax")
        theirs = torch_op(fmt, "prepack")(from_numpy(matrix))
        assert_array_equal(table.packed, theirs)
        assert_array_equal(table.dequantize(), torch_op(fmt, "unpack")(theirs))
        codes, params = quantize_embs(from_numpy(matrix.astype("f4")), SparseType(fmt))
        assert_array_equal(
            pe.quantize(matrix, fmt, layout="tbe", method="minmax").packed,
            np.hstack([params, codes]),
        )


@pytest.mark.parametrize(("bits", "bias"), [(4, 7), (4, 15), (5, 15), (3, 3), (2, 1)])
def test_fp8_bytes(isa, rng, bits, bias):
    largest = 2.0 ** (2**bits - 1 - bias) * (2 - 2.0 ** (bits - 7))
    matrix = (rng.uniform(-1, 1, (200, 50)) ** 9 * largest).astype("f4")
    table = pe.quantize(matrix, "fp8", exponent_bits=bits, exponent_bias=bias)
    theirs = FBGEMM.FloatToHFP8Quantized(from_numpy(matrix), bits, bias, largest)
    assert_array_equal(table.packed, theirs)
    assert_array_equal(table.dequantize(), FBGEMM.HFP8QuantizedToFloat(theirs, bits, bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 2])
def test_embedding_bag_on_tensors(isa, rng, dtype, mode, padding):
    weight = torch.nn.Parameter(from_numpy(rng.standard_normal((37, 30))).to(dtype).T.contiguous())
    ids, offsets = map(from_numpy, make_bags(rng, 30, rng.integers(0, 9, 20)))
    weights = from_numpy(rng.random(len(ids))).to(dtype) if mode == "sum" else None
    options = {"mode": mode, "padding_idx": padding, "per_sample_weights": weights}
    assert_close(
        pe.embedding_bag(ids, weight, offsets[:-1], **options),
        torch.nn.functional.embedding_bag(ids, weight, offsets[:-1], **options),
    )


def test_tensors_as_out_and_ones_that_cannot_be_read():
    out = torch.zeros(1, 2, dtype=torch.bfloat16)
    pe.embedding([0], torch.ones(1, 2), dtype=torch.bfloat16, out=out)
    assert out.tolist() == [[1, 1]]
    with pytest.raises(ValueError, match="weight is on the device meta"):
        pe.embedding([0], torch.ones(1, 2, device="meta"))
    with pytest.raises(TypeError, match="weight is a tensor that NumPy cannot view"):
        pe.embedding([0], torch.eye(2).to_sparse())


@pytest.mark.parametrize("fmt", TORCH_NAMES)
@pytest.mark.parametrize("length", [30, 5000])
def test_quantised_sums_are_about_as_accurate_as_torchs(isa, rng, fmt, length):
    table = make_table(rng, fmt, 72, rows=500)
    ids, offsets = make_bags(rng, 500, [length] * 20)
    weights = rng.random(len(ids), "f4")
    tensors = map(from_numpy, (table.packed, ids, offsets))
    theirs = torch_op(fmt, "rowwise_offsets")(
        *tensors, False, 0, False, from_numpy(weights), None, True
    )
    exact = pool(ids, table.dequantize().astype("f8"), offsets, "sum", weights)
    ours = pool(ids, table, offsets, "sum", weights)
    assert np.linalg.norm(ours - exact) < (8 if length < 100 else 1.2) * np.linalg.norm(
        theirs.numpy() - exact
    )


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize("output", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("variation", ["plain", "weighted", "shared", "pruned"])
def test_table_batch(isa, rng, pooling, output, variation):
    # FBGEMM gets pruned fp8 rows wrong.
    formats = ["fp32", "fp16", "int8", "int4", "int2", *(["fp8"] if variation != "pruned" else [])]
    tables = [
        make_table(rng, f, 36 if pooling == "none" else 4 * rng.integers(1, 40), "tbe")
        for f in formats
    ]
    table_map = [*rng.permutation(len(tables)).tolist(), 0, 3] if variation == "shared" else None
    remappings = [rng.integers(-1, 50, 50, "i4") for _ in tables] if variation == "pruned" else None
    ids, offsets = make_bags(rng, 50, rng.integers(0, 9, 7 * len(table_map or tables)), "i4")
    weights = (
        from_numpy(rng.random(len(ids), "f4"))
        if variation == "weighted" and pooling != "none"
        else None
    )
    theirs = make_tbe(
        tables,
        pooling,
        output,
        feature_table_map=table_map,
        index_remapping=remappings and list(map(from_numpy, remappings)),
    )(from_numpy(ids), from_numpy(offsets).int(), weights)
    lookup = pe.TableBatch(
        tables,
        feature_table_map=table_map,
        pooling=pooling,
        dtype=theirs.dtype,
        index_remapping=remappings,
        on_missing="prune",
    )
    assert_close(lookup(ids, offsets, weights), theirs)


@pytest.mark.parametrize("shared", [False, True])
def test_reordering(isa, rng, shared):
    for _ in range(30):
        features = int(rng.integers(1, 4))
        lengths, values, candidates = map(from_numpy, random_requests(rng, [shared] * features))
        if not (total := int(candidates.sum())):
            continue  # FBGEMM divides by it
        lengths, requests = lengths.int(), FBGEMM.asynchronous_complete_cumsum(candidates.int())
        source = FBGEMM.asynchronous_complete_cumsum(lengths)
        assert_array_equal(pe.lengths_to_offsets(lengths), source)
        moved = FBGEMM.reorder_batched_ad_lengths(lengths, requests, total, shared)
        target = FBGEMM.asynchronous_complete_cumsum(moved)
        borders = source[(torch.arange(len(requests)) if shared else requests) * features]
        pieces, count = list(values.split(borders.diff().tolist())), int(target[-1])
        calls = {
            "reorder_batched_ad_lengths": (
                lengths,
                requests,
                total,
                shared,
                0 if shared else total + 2,
            ),
            "reorder_batched_ad_indices": (source, values, target, requests, total, shared, count),
            "cat_reorder_batched_ad_indices": (
                source,
                pieces,
                target,
                requests,
                total,
                shared,
                count,
            ),
        }
        if not shared:
            calls["reorder_batched_sequence_embeddings"] = (
                source,
                values[:, None] * torch.ones(3),
                target,
                requests,
                total,
            )
        for name, arguments in calls.items():
            names = [argument.name for argument in getattr(FBGEMM, name).default._schema.arguments]
            ours = getattr(pe, name)(**dict(zip(names, arguments, strict=False)))
            assert_array_equal(ours, getattr(FBGEMM, name)(*arguments).numpy(), strict=True)


def test_jagged_helpers(isa, rng):
    lengths, order = from_numpy(rng.integers(0, 6, (5, 9))), from_numpy(rng.integers(0, 5, 7, "i4"))
    values = from_numpy(rng.integers(0, 99, int(lengths.sum())))
    arguments = order, lengths, values, values / 2
    for ours, theirs in zip(
        pe.permute_features(*arguments), FBGEMM.permute_2D_sparse_data(*arguments), strict=True
    ):
        assert_array_equal(ours, theirs)
    offsets = from_numpy(pe.lengths_to_offsets(lengths.ravel()))
    assert_array_equal(
        pe.jagged_to_padded(values, offsets, 3, -1),
        FBGEMM.jagged_to_padded_dense(values, [offsets], [3], -1),
    )


def test_gather(isa, rng):
    for _ in range(50):
        shape = rng.integers(1, 20, rng.integers(1, 4))
        source, dim = (
            from_numpy(rng.random(shape)).transpose(0, -1),
            int(rng.integers(-len(shape), len(shape))),
        )
        index = from_numpy(
            rng.integers(0, source.shape[dim], rng.integers(0, np.array(source.shape) + 1))
        )
        assert_array_equal(pe.gather(source, dim, index), torch.gather(source, dim, index))
        assert_array_equal(
            pe.index_select(source, dim, index.ravel()),
            torch.index_select(source, dim, index.ravel()),
        )
