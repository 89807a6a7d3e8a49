"""Takes the stored rows out of PyTorch's, FBGEMM's and TorchRec's quantised modules, unchanged."""

from typing import Any

import numpy as np
import torch

from .._table.table import Table

OUTPUT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def table_of_quantized_weight(weight: torch.Tensor) -> Table:
    """torch.ao keeps codes, scales and zero points apart, so they are joined into rows."""
    is_4_bit = weight.dtype == torch.quint4x2
    if is_4_bit and weight.shape[1] % 2:
        raise ValueError("its 4-bit rows have an odd width, so they do not start on whole bytes")
    scale = weight.q_per_channel_scales().float()
    params = torch.stack([scale, -(weight.q_per_channel_zero_points().float() * scale)], 1)
    codes = weight.int_repr().reshape(len(scale), -1)
    rows = torch.hstack([codes, (params.half() if is_4_bit else params).view(torch.uint8)])
    return Table.from_packed(rows.numpy(), "int4" if is_4_bit else "int8")


def tables_of_tbe(module: Any) -> list[Table]:
    if not module.use_cpu or module.scale_bias_size_in_bytes != 4 or module.reverse_qparam:
        raise ValueError("it is not on the CPU, or has reverse_qparam or scale_bias_size_in_bytes")
    tables = []
    stored = module.split_embedding_weights(split_scale_shifts=False)
    for (_, _, dim, kind, _), (rows, _) in zip(module.embedding_specs, stored, strict=True):
        names = ("exponent_bits", "exponent_bias") if kind.value == "fp8" else ()
        fp8 = {name: getattr(module, "fp8_" + name) for name in names}
        tables.append(Table.from_packed(rows, kind.value, dim=dim, layout="tbe", **fp8))
    return tables


def remappings_of_tbe(module: Any) -> list[torch.Tensor | None]:
    count = len(module.embedding_specs)
    if (hashed := module.index_remapping_hash_table_cpu) is not None:
        if list(module.feature_table_map) != list(range(count)):
            raise ValueError("it has both a hashed index_remapping and a feature_table_map")
        # The map is opaque, so ask it about every id.
        sizes = module.original_rows_per_table.tolist()
        ids = torch.cat([torch.arange(size, dtype=torch.int32) for size in sizes])
        borders = torch.from_numpy(np.cumsum([0, *sizes], dtype=np.int32))
        return list(hashed.lookup(ids, borders).split(sizes))
    if not module.index_remappings_array.numel():
        return [None] * count
    parts = module.index_remappings_array.split(
        module.index_remappings_array_offsets.diff().tolist()
    )
    return [part if len(part) else None for part in parts]


def settings_of_tbe(module: Any) -> dict[str, Any]:
    """The fields of a Plan that say how results and bad indices are treated."""
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode

    output = SparseType.from_int(module.output_dtype).value
    if output not in OUTPUT_DTYPES:
        raise ValueError(f"its output_dtype is {output}; TableBatch.take gives undecoded rows")
    repairs = BoundsCheckMode(module.bounds_check_mode_int).name.endswith("IGNORE")
    policy = "row0" if repairs else "raise"
    return {"dtype": OUTPUT_DTYPES[output], "on_bad_index": policy, "prunes": True}


def pooling_of_tbe(module: Any) -> str:
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode

    return str(PoolingMode(module.pooling_mode).name.lower())


def pop_torchrec_rows(state: dict[str, Any], prefix: str, row_bytes: int) -> torch.Tensor:
    """Takes one table's rows out of the state dict of a quantised TorchRec collection."""
    names = [prefix + name for name in ("weight_qscale", "weight_qbias", "weight")]
    parts = [state.pop(name, None) for name in names]
    # Codes of 4 and 2 bits are wrapped in a tensor subclass, which view() takes off.
    joined = [part.view(torch.uint8) for part in parts if part is not None]
    if len(joined) == 1:
        return joined[0]  # type: ignore[no-any-return]
    rows = torch.hstack(joined)  # split rows are saved without their padding
    return torch.nn.functional.pad(rows, (0, max(row_bytes - rows.shape[1], 0)))
