"""PyTorch's and FBGEMM's equivalents of the lookups, which import a peer only when called."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, tensor

QUANTIZED_OPS = {
    "int8": "embedding_bag_byte",
    "int4": "embedding_bag_4bit",
    "int2": "embedding_bag_2bit",
}


def quantized_op(format: str, action: str) -> Any:
    import torch

    return getattr(torch.ops.quantized, f"{QUANTIZED_OPS[format]}_{action}").default


def fbgemm_ops() -> Any:
    import fbgemm_gpu  # noqa: F401 (registers the ops)
    import torch

    return torch.ops.fbgemm


def stepping(forward: Call, gradient: Any, optimizer: Any = None) -> Call:
    """A training step under torch. A module that steps inside backward needs no optimiser."""
    import torch

    def step(ids: Any) -> Any:
        with torch.enable_grad():
            pooled = forward(ids)
        pooled.backward(gradient)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        return pooled.detach()

    return step


def embedding_bag(table: Any, offsets: Any, weights: Any, mode: str, padding: int | None) -> Call:
    from torch.nn import functional

    starts, factors = tensor(offsets), tensor(weights)
    if isinstance(table, pe.Table):
        op, rows = quantized_op(table.format, "rowwise_offsets"), tensor(table.packed)
        return lambda ids: op(rows, ids, starts, False, 0, False, factors, None, True)
    rows = tensor(table)
    return lambda ids: functional.embedding_bag(
        ids,
        rows,
        starts,
        mode=mode,
        per_sample_weights=factors,
        include_last_offset=True,
        padding_idx=padding,
    )


def table_batch(
    tables: Sequence[pe.Table], offsets: Any, pooling: str, dtype: str, remappings: Any
) -> Call:
    """At its fastest: without the separate pass that checks bounds."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_common as common
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
    from fbgemm_gpu.split_embedding_configs import SparseType

    host = common.EmbeddingLocation.HOST
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", *table.shape, SparseType(table.format), host) for table in tables],
        device="cpu",
        index_remapping=remappings and [tensor(mapping) for mapping in remappings],
        pooling_mode=common.PoolingMode[pooling.upper()],
        bounds_check_mode=common.BoundsCheckMode.NONE,
        output_dtype=SparseType(dtype.replace("float", "fp")),
    )
    module.initialize_weights()
    views = module.split_embedding_weights(split_scale_shifts=False)
    for (rows, _), table in zip(views, tables, strict=True):
        np.copyto(rows.numpy(), table.packed)
    starts = tensor(offsets)
    return lambda ids: module(ids, starts)
