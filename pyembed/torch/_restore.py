"""Swaps pyembed's modules for those that they stand for."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

from .._table.table import Table
from . import _peers
from ._batched import ManyTables, TableBatchedEmbeddingBags
from ._convert import check_model
from ._fused import OPTIONS, Fused, SplitTableBatchedEmbeddingBags
from ._interaction import InteractionArch
from ._lookups import Plan
from ._modules import QuantizedEmbedding, QuantizedEmbeddingBag
from ._patterns import Tree
from ._replace import check_replaceable, made_like, members_of, take_over
from ._rows import StoredRows
from ._transformers import restore_ties
from ._views import identity_of

_OURS = (
    *("_verbatim", "_row_format", "_result_like", "_saves_placeholder", "_loads_packed", "store"),
    *("_plan", "_inputs", "_keys", "_widths", "_feature_tables"),
    *("_feature_plans", "_method", "packed"),
)


def _warn(message: str) -> None:
    warnings.warn(f"a restored module {message}", stacklevel=5)


def _weight(module: StoredRows, made: dict[Any, Any]) -> Any:
    """Its Parameter, or a frozen copy of its values, which modules on one table share."""
    table, dtype = module.table, module._asked_dtype()
    if "weight" in module._parameters and dtype in (None, module.weight.dtype):
        return module.weight
    key = id(table) if "store" in module._modules else identity_of(module._rows()), dtype
    if key not in made:
        if module._row_format and not isinstance(table, Table):
            raise ValueError("torch has no module that takes raw ids")
        values = torch.from_numpy(table.dequantize()) if module._row_format else module.weight
        made[key] = nn.Parameter(values.detach().to(dtype, copy=not module._row_format), False)
    return made[key]


def _float_table(module: Any, weight: Any) -> Any:
    kind: Any = nn.EmbeddingBag if isinstance(module, nn.EmbeddingBag) else nn.Embedding
    new = made_like(module, kind, *weight.shape, padding_idx=module.padding_idx, device="meta")
    new.weight = weight
    return take_over(new, module, _OURS)


def _torch_ao(module: Any) -> Any:
    from torch.ao.nn import quantized

    table, is_bag = module.table, isinstance(module, nn.EmbeddingBag)
    if is_bag and module.mode != "sum":
        raise ValueError(f"torch's quantised EmbeddingBag has no mode {module.mode!r}")
    kind, dtype = (np.half, torch.quint4x2) if table.format == "int4" else (np.single, torch.quint8)
    ends = table.packed[:, -2 * kind().itemsize :]
    scale, bias = torch.from_numpy(ends.copy().view(kind)).float().T
    values, scale = torch.from_numpy(table.dequantize()), torch.where(scale == 0, 1, scale)
    original: Any = quantized.EmbeddingBag if is_bag else quantized.Embedding
    new = made_like(module, original, *table.shape, dtype=dtype)
    new.set_weight(torch.quantize_per_channel(values, scale, -bias / scale, 0, dtype))
    return new


def _fbgemm(module: Any, made: dict[Any, Any]) -> Any:
    training = _peers.fbgemm("training")
    holders, ignores = module._holders().values(), Plan.from_json(module._plan).on_bad_index
    options = {
        "feature_table_map": module.feature_table_map,
        "pooling_mode": module.pooling_mode,
        "output_dtype": training.SparseType.from_int(module.output_dtype),
        "bounds_check_mode": training.BoundsCheckMode["IGNORE" if ignores == "row0" else "WARNING"],
        "device": torch.device("cpu"),
    }
    if isinstance(module, Fused):
        options |= {name: module._groups[0][name] for name in OPTIONS}
        for name in "optimizer", "weights_precision", "table_names":
            options[name] = getattr(module, name)
        decay = training.WeightDecayMode[module._groups[0]["decay"]]
        kind = training.SplitTableBatchedEmbeddingBagsCodegen
        new = kind(module.embedding_specs, weight_decay_mode=decay, **options)
        return _filled(new, module, module._groups[0], made)
    for table in (holder.table for holder in holders if holder.table.format == "fp8"):
        options |= {f"fp8_{n}": getattr(table, n) for n in ("exponent_bits", "exponent_bias")}
    remappings = [vars(holder).get("index_remapping") for holder in holders]
    new = _peers.fbgemm().IntNBitTableBatchedEmbeddingBagsCodegen(
        module.embedding_specs, index_remapping=remappings, **options
    )
    new.initialize_weights()
    for holder, (rows, _) in zip(holders, new.split_embedding_weights(False), strict=True):
        width = min(rows.shape[1], holder.packed.shape[1])  # their padding may differ
        rows[:, :width] = holder.packed[:, :width]
    return new


def _filled(inner: Any, module: Any, group: dict[str, Any], made: dict[Any, Any]) -> Any:
    """Copies a group's tables and state into FBGEMM's training module."""
    inner.set_learning_rate(group["lr"] * module._learns())  # FBGEMM has no other way to freeze
    for number, holder in enumerate(module._members(group)):
        inner.split_embedding_weights()[number].copy_(_weight(holder, made).detach())
        for state in module._sums_of(holder):
            inner.split_optimizer_states()[number][0].copy_(state)
    return inner


def _collection(module: Any, made: dict[Any, Any]) -> Any:
    import torchrec
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    configs, meta = getattr(module, module._CONFIGS), torch.device("meta")
    if hasattr(module, "fused_optimizer"):
        settings = module.optimizer_type(), module.optimizer_kwargs(), module.is_weighted()
        new = FusedEmbeddingBagCollection(configs, *settings)
        for lookups, group in zip(new._emb_modules, module._groups, strict=True):
            inner = _filled(lookups._emb_module, module, group, made)
            lookups._optim.param_groups[0]["lr"] = inner.get_learning_rate()
        return new
    configs = sorted(configs, key=lambda config: list(module._holders()).index(config.name))
    if isinstance(module, torchrec.EmbeddingBagCollection):
        new = torchrec.EmbeddingBagCollection(configs, module.is_weighted(), meta)
    else:
        new = torchrec.EmbeddingCollection(configs, meta, module.need_indices())
        keys = iter(module._keys)  # a quantised collection names them in its own way
        new._embedding_names_by_table = [[next(keys) for _ in c.feature_names] for c in configs]
    new._device = module.device
    members_of(new).update({name: _original(t, made) for name, t in module._holders().items()})
    return take_over(new, module, _OURS)


def _original(module: Any, made: dict[Any, Any]) -> Any:
    """What `module` stands for, or None if it is not ours."""
    if module in made or not isinstance(module, StoredRows | ManyTables | InteractionArch):
        return made.get(module)
    check_replaceable(module, _warn)
    if isinstance(module, InteractionArch):
        new = take_over(module.restored(), module)
    elif isinstance(module, QuantizedEmbedding | QuantizedEmbeddingBag):
        new = _torch_ao(module)
    elif isinstance(module, StoredRows):
        new = _float_table(module, _weight(module, made))
    elif isinstance(module, TableBatchedEmbeddingBags | SplitTableBatchedEmbeddingBags):
        new = _fbgemm(module, made)
    else:
        new = _collection(module, made)
    return made.setdefault(module, new.train(module.training))


def restore(model: nn.Module) -> nn.Module:
    """Undo `convert`, in place, so that the model can be saved and loaded without pyembed.

    Float tables keep their Parameters. Tables that `convert` quantised, and those of TorchRec's
    quantised collections, become frozen float tables of the decoded values. A fused table that
    was frozen gets a learning rate of 0. If `model` is itself one of pyembed's modules, its
    replacement is returned.

    Raises:
        ValueError: A module has forward hooks, or is over a `Collection`. None is swapped then.

    Example:
        >>> import torch, pyembed.torch
        >>> bag = pyembed.torch.convert(torch.nn.EmbeddingBag(100, 64), "int8")
        >>> type(pyembed.torch.restore(bag)) is torch.nn.EmbeddingBag
        True
    """
    check_model(model)
    made: dict[Any, Any] = {}
    for path, module in model.named_modules():
        try:
            _original(module, made)
        except ValueError as error:
            raise ValueError(f"cannot restore {f'model.{path}'.rstrip('.')}: {error}") from None
    for old, new in made.items():
        if hasattr(old, "fused_optimizer") and old._learns():
            new._optim = old._steer(lookups._emb_module for lookups in new._emb_modules)
    for parent in list(model.modules()):
        for name, child in parent._modules.items() if parent not in made else ():
            parent._modules[name] = made.get(child, child)
    restore_ties(Tree(model))
    return made.get(model, model)  # type: ignore[no-any-return]
