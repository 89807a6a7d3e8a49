"""Takes the stored rows out of PyTorch's, FBGEMM's and TorchRec's quantised modules, unchanged."""

from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from .._table.table import Table
from ._lookups import Plan
from ._views import describe, to_tensor

OUTPUT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def fbgemm(use: str = "inference") -> Any:
    return import_module(f"fbgemm_gpu.split_table_batched_embeddings_ops_{use}")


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


def remappings_of_tbe(module: Any) -> dict[int, torch.Tensor]:
    """Of the tables that have one."""
    if (hashed := module.index_remapping_hash_table_cpu) is not None:
        if list(module.feature_table_map) != list(range(len(module.embedding_specs))):
            raise ValueError("it has both a hashed index_remapping and a feature_table_map")
        # The map is opaque, so ask it about every id.
        sizes = module.original_rows_per_table.tolist()
        ids = torch.cat([torch.arange(size, dtype=torch.int32) for size in sizes])
        borders = torch.from_numpy(np.cumsum([0, *sizes], dtype=np.int32))
        return dict(enumerate(hashed.lookup(ids, borders).split(sizes)))
    joined, starts = module.index_remappings_array, module.index_remappings_array_offsets
    parts = joined.split(starts.diff().tolist()) if joined.numel() else ()
    return {number: part for number, part in enumerate(parts) if len(part)}


def plan_of_tbe(module: Any) -> Plan:
    """Its tables go by number."""
    output = fbgemm().SparseType.from_int(module.output_dtype).value
    if output not in OUTPUT_DTYPES:
        raise ValueError(f"its output_dtype is {output}; TableBatch.take gives undecoded rows")
    repairs = fbgemm().BoundsCheckMode(module.bounds_check_mode_int).name.endswith("IGNORE")
    names, features = map(str, range(len(module.embedding_specs))), list(module.feature_table_map)
    pooling = [fbgemm().PoolingMode(module.pooling_mode).name.lower()] * len(features)
    policy = "row0" if repairs else "raise"
    return Plan(list(names), features, pooling, OUTPUT_DTYPES[output], policy, prunes=True)


def adapt_state(holder: Any, state: dict[str, Any], prefix: str) -> None:
    """Rewrites the entries of a table that torch.ao or TorchRec has quantised as ours."""
    is_bytes = getattr(state.get(prefix + "weight"), "dtype", None) == torch.uint8
    if (weight := state.pop(prefix + "_packed_params._packed_weight", None)) is not None:
        state.pop(prefix + "_packed_params.dtype", None)
        table = table_of_quantized_weight(weight)
        state[prefix + "packed"] = to_tensor(table.packed)
        state[prefix + "row_format"] = torch.tensor(describe(table))
    elif is_bytes and "row_format" in holder._verbatim and holder.table.layout == "tbe":
        parts = [state.pop(prefix + n, None) for n in ("weight_qscale", "weight_qbias", "weight")]
        # Codes of 4 and 2 bits are wrapped in a tensor subclass, which view() takes off.
        rows, *rest = [part.view(torch.uint8) for part in parts if part is not None]
        if rest:  # split rows are saved without their padding
            rows = torch.hstack([rows, *rest])
            rows = pad(rows, (0, max(holder.packed.shape[1] - rows.shape[1], 0)))
        state[prefix + "packed"], state[prefix + "row_format"] = rows, holder.row_format
