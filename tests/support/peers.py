"""FBGEMM's table-batched module, filled with given tables."""

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_common as common
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu.split_embedding_configs import SparseType


def make_tbe(tables, pooling="sum", output="fp32", **options):
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", *t.shape, SparseType(t.format), common.EmbeddingLocation.HOST) for t in tables],
        device="cpu",
        pooling_mode=common.PoolingMode[pooling.upper()],
        output_dtype=SparseType(output),
        **options,
    )
    module.initialize_weights()
    for (rows, _), table in zip(module.split_embedding_weights(False), tables, strict=True):
        rows[:, : table.packed.shape[1]] = torch.from_numpy(table.packed)
    return module


def assert_close(ours, theirs):
    """To the rounding of their type: FBGEMM rounds bfloat16 ties the other way."""
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[theirs.dtype]
    assert str(ours.dtype).removeprefix("torch.") == str(theirs.dtype).removeprefix("torch.")
    values = ours.float().numpy() if isinstance(ours, torch.Tensor) else ours.astype(np.float32)
    np.testing.assert_allclose(values, theirs.detach().float().numpy(), tolerance, tolerance)
